"""Agreement of a student with the teachers that labelled its data, per post and per profile."""

from typing import Any

import numpy as np
import pyarrow as pa

from ray_persona.arrays import compute_run_ids, find_run_offsets
from ray_persona.datasets.cases import Cases, average_runs
from ray_persona.datasets.shards import get_label_matrix
from ray_persona.evaluation.metrics import Predictions, compute_metrics
from ray_persona.inference.predictor import Predictor
from ray_persona.tasks import Classes, Traits
from ray_persona.tasks.metrics import compute_weighted_mean

MIN_PROFILE_COUNT = 3  # two points always have a correlation of 1 or -1


class _ClassAgreement(Traits):
    """The metrics of continuous scores, and the fraction of rows whose most probable class is the same."""

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        is_same = labels.argmax(axis=1) == scores.argmax(axis=1)
        same_class = compute_weighted_mean(is_same, weights[:, 0])
        return super().compute_metrics(labels, scores, predicted_labels, weights) | {"same_class": same_class}

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        class_weights = np.bincount(labels.argmax(axis=1), weights[:, 0])
        same_class = np.asarray(class_weights.max() / class_weights.sum())
        return super().compute_baselines(labels, weights) | {"same_class": same_class}


def compute_agreement(predictor: Predictor, posts: pa.Table) -> dict[str, Any]:
    """Compare the predictor's scores with the labels of `posts`, which are the teachers' scores.

    The result has the format of `compute_metrics`. A profile is the mean of a user's scores.
    """
    task = predictor.task
    labels = get_label_matrix(posts, len(task.targets)).astype(float)
    scores = predictor.score(Cases.from_posts(posts, task).predictor_inputs).raw.astype(float)
    person_indices = compute_run_ids(posts, "person")
    offsets = find_run_offsets(compute_run_ids(posts, "person", "user_id"))
    has_user = posts["user_id"].is_valid().to_numpy()[offsets]
    predictions = {} if task.per_user else {"post_": _build_predictions(labels, scores, person_indices)}
    if task.per_user or has_user.sum() >= MIN_PROFILE_COUNT:
        profiles = scores if task.per_user else average_runs(scores, offsets)
        predictions["profile_"] = _build_predictions(
            average_runs(labels, offsets)[has_user], profiles[has_user], person_indices[offsets][has_user]
        )
    metrics_task = (_ClassAgreement if isinstance(task, Classes) else Traits)(task.targets)
    result = compute_metrics(predictor.config, predictions, task=metrics_task)
    return result | {"reference": "teacher", "posts": len(posts), "users": int(has_user.sum())}


def _build_predictions(labels: np.ndarray, scores: np.ndarray, person_indices: np.ndarray) -> Predictions:
    return Predictions(
        labels=labels,
        scores=scores,
        predicted_labels=np.zeros(labels.shape, bool),
        person_indices=person_indices,
        weights=np.ones(len(labels)),
        fold_indices=np.zeros(len(labels), int),
    )
