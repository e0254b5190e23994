"""Metrics of predictions, each with a trivial baseline and a bootstrap confidence interval over people."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_persona.datasets.cases import Cases
from ray_persona.inference.predictor import Predictor
from ray_persona.models.config import ModelConfig
from ray_persona.models.network import Outputs
from ray_persona.tasks import Classes, Task, Traits

RESAMPLE_COUNT = 500
CONFIDENCE_PERCENT = 95


@dataclass(frozen=True)
class Predictions:
    """Predictions paired with their labels. A row is a case, or a post for the `post_` metrics."""

    labels: np.ndarray  # [rows, targets]; NaN where missing
    scores: np.ndarray  # [rows, targets]
    predicted_labels: np.ndarray  # [rows, targets]
    person_indices: np.ndarray  # [rows]
    weights: np.ndarray  # [rows]
    fold_indices: np.ndarray  # [rows]


PredictionsByPrefix = dict[str, Predictions]  # by metric name prefix: "", "post_" or "mix_weighted_"


def predict_cases(predictor: Predictor, posts: pa.Table, fold_index: int = 0) -> PredictionsByPrefix:
    """Score the cases of `posts`, and pair the scores with their labels."""
    cases = Cases.from_posts(posts, predictor.task)
    return pair_with_labels(predictor, cases, predictor.score(cases.predictor_inputs), fold_index)


def pair_with_labels(
    predictor: Predictor, cases: Cases, outputs: Outputs, fold_index: int = 0
) -> PredictionsByPrefix:
    """Pair the calibrated `outputs` for `cases.predictor_inputs` with the labels of `cases`."""
    assert outputs.predicted_labels is not None
    groups, labels = cases.group_predictor_inputs(), cases.get_scaled_labels(predictor.settings)

    def build_predictions(
        case_indices: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray
    ) -> Predictions:
        return Predictions(
            labels=labels[case_indices],
            scores=scores.astype(float),
            predicted_labels=predicted_labels,
            person_indices=cases.person_indices[case_indices],
            weights=np.ones(len(case_indices)),
            fold_indices=np.full(len(case_indices), fold_index),
        )

    case_predictions = build_predictions(
        np.arange(len(cases)), groups.average(outputs.raw), groups.average(outputs.predicted_labels) >= 0.5
    )
    predictions = {"": case_predictions}
    if isinstance(predictor.task, Traits):
        predictions["post_"] = build_predictions(groups.group_indices, outputs.raw, outputs.predicted_labels)
    if predictor.settings.type_mix:
        weights = cases.compute_weights(predictor.task, predictor.settings)
        predictions["mix_weighted_"] = replace(case_predictions, weights=weights)
    return predictions


def concat_folds(folds: list[PredictionsByPrefix]) -> PredictionsByPrefix:
    """Concatenate the predictions of `folds`. Each fold indexes its people from 0, so they are reindexed."""
    pooled = {}
    for prefix in folds[0]:
        reindexed = [
            replace(fold[prefix], person_indices=fold[prefix].person_indices * len(folds) + fold_index)
            for fold_index, fold in enumerate(folds)
        ]
        names = [field.name for field in fields(Predictions)]
        pooled[prefix] = Predictions(
            **{name: np.concatenate([getattr(fold, name) for fold in reindexed]) for name in names}
        )
    return pooled


def compute_metrics(
    config: ModelConfig,
    predictions: PredictionsByPrefix,
    *,
    same_scale: bool = True,
    task: Task | None = None,
) -> dict[str, Any]:
    """Compute the result that `--json` prints. Without `same_scale`, the RMSE is meaningless and omitted.

    `task` defines the metrics, and defaults to the model's. The first of `predictions` has a row per case.
    """
    task, case_predictions = task or config.make_task(), next(iter(predictions.values()))
    person_indices = case_predictions.person_indices
    result: dict[str, Any] = {
        "model": config.name,
        "architecture": config.architecture,
        "task": config.task,
        "people": len(np.unique(person_indices)),
        "cases": len(person_indices),
        "metrics": {},
        "targets": {target: {} for target in config.targets},
    }
    for prefix, prefix_predictions in predictions.items():
        for name, (values, baseline) in _compute_bootstrap_metrics(task, prefix_predictions).items():
            if name == "rmse" and not same_scale:
                continue
            if values.ndim > 1:
                for index, target in enumerate(config.targets):
                    if np.isfinite(values[0, index]):
                        summary = _summarize_metric(values[:, index], baseline[index])
                        result["targets"][target][prefix + name] = summary
                values, baseline = (np.ma.masked_invalid(array).mean(axis=-1) for array in (values, baseline))
            if np.isfinite(values := np.ma.filled(values, np.nan))[0]:
                result["metrics"][prefix + name] = _summarize_metric(values, baseline)
    if isinstance(task, Classes):
        matrix = task.build_confusion_matrix(case_predictions.labels, case_predictions.predicted_labels)
        result["confusion_matrix"] = {
            target: dict(zip(task.targets, row, strict=True))
            for target, row in zip(task.targets, matrix.tolist(), strict=True)
        }
    return result


def _compute_bootstrap_metrics(
    task: Task, predictions: Predictions
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return, per metric, the point estimate followed by the bootstrap values, and the baseline."""
    labels, scores = np.nan_to_num(predictions.labels), predictions.scores
    weights = ~np.isnan(predictions.labels) * predictions.weights[:, None]
    centered_labels, centered_scores = (
        _center_within_folds(values, weights, predictions.fold_indices) for values in (labels, scores)
    )
    has_pooled_correlation = isinstance(task, Traits) and predictions.fold_indices.any()

    def compute_weighted_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        metrics = task.compute_metrics(labels, scores, predictions.predicted_labels, weights)
        if has_pooled_correlation:  # without centering, predicting each fold's training mean has r < 0
            metrics["r"] = task.compute_metrics(
                centered_labels, centered_scores, predictions.predicted_labels, weights
            )["r"]
        return metrics

    person_indices = np.unique(predictions.person_indices, return_inverse=True)[1]
    person_count, rng = person_indices.max() + 1, np.random.default_rng(0)
    samples = [compute_weighted_metrics(weights)]
    for _ in range(RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(person_count, size=person_count), minlength=person_count)
        samples.append(compute_weighted_metrics(weights * draw_counts[person_indices][:, None]))
    return {
        name: (np.array([sample[name] for sample in samples]), baseline)
        for name, baseline in task.compute_baselines(labels, weights).items()
    }


def _center_within_folds(values: np.ndarray, weights: np.ndarray, fold_indices: np.ndarray) -> np.ndarray:
    centered = values.copy()
    for fold_index in np.unique(fold_indices):
        mask = fold_indices == fold_index
        total_weights = np.maximum(weights[mask].sum(axis=0), 1e-12)
        centered[mask] -= (values[mask] * weights[mask]).sum(axis=0) / total_weights
    return centered


def _summarize_metric(values: np.ndarray, baseline: Any) -> dict[str, float]:
    low, high = np.nanpercentile(values, [50 - CONFIDENCE_PERCENT / 2, 50 + CONFIDENCE_PERCENT / 2])
    # F1 is undefined for a label that is neither present nor predicted; its baseline is reported as 0.
    baseline = np.nan_to_num(np.ma.filled(baseline, 0))
    summary = {"value": values[0], "low": low, "high": high, "baseline": baseline}
    return {name: round(float(value), 5) for name, value in summary.items()}
