"""Converts a shard of posts to training examples, with the teachers' soft labels for distillation."""

import numpy as np
import pyarrow as pa

from ray_persona.arrays import build_list_array
from ray_persona.corpus.labels.corpus import LABELS_COLUMN
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.shards import get_label_matrix
from ray_persona.models.examples import make_examples
from ray_persona.training.recipe import Recipe
from ray_persona.training.teachers import compute_soft_labels


def build_training_examples(posts: pa.Table, recipe: Recipe, device: str = "cpu") -> pa.Table:
    """Build a row per example, with labels on the network's scale. The teachers run on `device`."""
    task, settings = recipe.task, recipe.settings
    cases = Cases.from_posts(posts, task)
    case_weights = _dampen_weights(cases.compute_weights(task, settings))
    if recipe.is_labelled_by_teachers and not task.per_user:  # each post is a case, for traits too
        examples, case_weights = make_examples(cases.predictor_inputs, settings), np.ones(len(posts))
        labels = get_label_matrix(posts, len(task.targets))[examples.group_indices]
    else:
        examples = cases.build_examples(settings)
        labels = recipe.get_scaled_labels(cases)[examples.group_indices]
    if recipe.teachers and not recipe.is_labelled_by_teachers:
        soft_labels = compute_soft_labels(examples.inputs, recipe, device)
        blended_labels = settings.teacher_weight * soft_labels + (1 - settings.teacher_weight) * labels
        labels = np.where(np.isnan(labels), soft_labels, blended_labels)
    labels = recipe.to_network_scale(labels).astype(np.float32)
    return pa.table(
        {
            "input": examples.inputs,
            LABELS_COLUMN: build_list_array(labels.ravel(), np.full(len(labels), len(task.targets))),
            "weight": case_weights[examples.group_indices].astype(np.float32),
            "length": examples.lengths,
            "case_index": examples.group_indices,
            "case_fraction": examples.weights,  # the example's weight in its case's mean score
        }
    )


def _dampen_weights(weights: np.ndarray) -> np.ndarray:
    """Take square roots, which keeps a larger effective sample size. Calibration uses the full weights."""
    return np.sqrt(weights) * len(weights) / max(np.sqrt(weights).sum(), 1e-12)
