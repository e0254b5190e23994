"""Multi-label classification of posts."""

import numpy as np
import pyarrow as pa

from ray_persona.arrays import build_list_array
from ray_persona.tasks.base import Task
from ray_persona.tasks.metrics import compute_f1, compute_weighted_mean, count_confusion, divide_safely

FREQUENT_LABEL_COUNT = 3  # `rare_micro_f1` excludes this many of the most frequent labels


class Labels(Task):
    """Any number of labels on a post, such as emotions or topics."""

    name = "labels"
    primary_metric = "micro_f1"
    labelled_by = "post"

    def build_label_columns(self, predicted_labels: np.ndarray) -> dict[str, pa.Array]:
        """Build the `labels` column: a list of the predicted label names per row."""
        target_indices = predicted_labels.nonzero()[1].tolist()
        names = pa.array([self.targets[index] for index in target_indices], pa.string())
        return {"labels": build_list_array(names, predicted_labels.sum(axis=1))}

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Compute F1, precision, recall, Hamming loss and the ratio of mean probability to label rate."""
        label_counts = count_confusion(labels, predicted_labels, weights)[:3]
        true_positives, false_positives, false_negatives = label_counts.sum(axis=1)
        return {
            "micro_f1": compute_f1(true_positives, false_positives, false_negatives),
            "macro_f1": compute_f1(*label_counts),
            "rare_micro_f1": compute_f1(*label_counts[:, _find_rare_labels(labels)].sum(axis=1)),
            "precision": divide_safely(true_positives, true_positives + false_positives, 0),
            "recall": divide_safely(true_positives, true_positives + false_negatives),
            "hamming_loss": divide_safely(false_positives + false_negatives, weights.sum()),
            "probability_over_rate": divide_safely(
                compute_weighted_mean(scores, weights), compute_weighted_mean(labels, weights)
            ),
        }

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Score the best constant label set for each metric. `recall` and `macro_f1` predict every label."""
        positives, negatives = count_confusion(labels, np.ones(labels.shape, bool), weights)[:2]
        rare_indices = _find_rare_labels(labels)
        return {
            "micro_f1": _compute_best_constant_f1(positives, negatives),
            "macro_f1": compute_f1(
                positives, np.where(positives > 0, negatives, 0), np.zeros_like(positives)
            ),
            "rare_micro_f1": _compute_best_constant_f1(positives[rare_indices], negatives[rare_indices]),
            "precision": divide_safely(positives, positives + negatives, 0).max(),
            "recall": divide_safely(positives.sum(), positives.sum()),
            "hamming_loss": divide_safely(np.minimum(positives, negatives).sum(), weights.sum()),
            "probability_over_rate": divide_safely(positives, positives),
        }


def _find_rare_labels(labels: np.ndarray) -> np.ndarray:
    return np.argsort(-(labels > 0.5).sum(axis=0), kind="stable")[FREQUENT_LABEL_COUNT:]


def _compute_best_constant_f1(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Maximise micro-F1 over constant label sets. The optimum is a prefix of the labels sorted by rate."""
    order = np.argsort(-divide_safely(positives, positives + negatives, 0))
    true_positives, false_positives = np.cumsum(positives[order]), np.cumsum(negatives[order])
    f1_by_prefix = compute_f1(true_positives, false_positives, positives.sum() - true_positives)
    return np.nan_to_num(f1_by_prefix).max(initial=0)
