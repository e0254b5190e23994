"""Single-label classification of posts."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ray_persona.corpus.labels.classes import LABEL_COLUMN
from ray_persona.tasks.base import Task
from ray_persona.tasks.metrics import compute_f1, compute_weighted_mean, count_confusion, divide_safely

if TYPE_CHECKING:
    from torch import Tensor

_MIN_PROBABILITY = 1e-12  # keeps the log loss finite


class Classes(Task):
    """Exactly one class per post, such as its sentiment. A row of labels is one-hot, soft, or all NaN."""

    name = "classes"
    primary_metric = "macro_f1"
    labelled_by = "post"

    def _compute_elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -labels * outputs.log_softmax(dim=1)

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Apply the softmax to each row."""
        exponentials = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def predict_labels(self, scores: np.ndarray, thresholds: list[float] | None = None) -> np.ndarray:
        """Mark the most probable class of each row; in a tie, the first."""
        return scores.argmax(axis=1)[:, None] == np.arange(len(self.targets))

    def build_label_columns(self, predicted_labels: np.ndarray) -> dict[str, pa.Array]:
        """Build the `label` column: the name of the predicted class."""
        return {LABEL_COLUMN: pa.array(self.targets, pa.string()).take(predicted_labels.argmax(axis=1))}

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Compute accuracy, F1, recall, the log loss and the ratio of mean probability to class rate."""
        true_positives, false_positives, false_negatives, _ = count_confusion(
            self.predict_labels(labels), predicted_labels, weights
        )
        total_weight = weights[:, 0].sum()
        return {
            "accuracy": divide_safely(true_positives.sum(), total_weight),
            "macro_f1": compute_f1(true_positives, false_positives, false_negatives),
            "macro_recall": divide_safely(true_positives, true_positives + false_negatives),
            "log_loss": divide_safely((compute_cross_entropy(labels, scores) * weights).sum(), total_weight),
            "probability_over_rate": divide_safely(
                compute_weighted_mean(scores, weights), compute_weighted_mean(labels, weights)
            ),
        }

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Score the most frequent class, with the classes' rates as the probabilities."""
        rates, label_rates = (
            np.broadcast_to(compute_weighted_mean(values, weights), labels.shape)
            for values in (labels, self.predict_labels(labels))
        )
        return self.compute_metrics(labels, rates, self.predict_labels(label_rates), weights)

    def build_confusion_matrix(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        """Count the rows of each pair of classes, as [true classes, predicted classes]."""
        return self.predict_labels(labels).T.astype(np.int64) @ predicted_labels


def compute_cross_entropy(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute each term of the cross-entropy, in nats. A row's sum is its log loss."""
    return -labels * np.log(np.maximum(scores, _MIN_PROBABILITY))
