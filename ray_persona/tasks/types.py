"""Binary classification of users on several dimensions."""

import numpy as np
import pyarrow as pa

from ray_persona.corpus.labels.targets import MBTI_LETTERS
from ray_persona.tasks.base import Task
from ray_persona.tasks.metrics import compute_auc, compute_f1, compute_weighted_mean, count_confusion

MAX_USER_WEIGHT = 8  # keeps the only user of a rare type from dominating the loss


class Types(Task):
    """Binary dimensions of a user, such as MBTI's four."""

    name = "types"
    primary_metric = "auc"
    per_user = True

    @property
    def is_mbti(self) -> bool:
        """Whether the targets are exactly the four MBTI dimensions."""
        return set(self.targets) == set(MBTI_LETTERS)

    def build_label_columns(self, predicted_labels: np.ndarray) -> dict[str, pa.Array]:
        """Build the `type` column if the targets are the MBTI dimensions."""
        return {"type": pa.array(self.get_type_names(predicted_labels), pa.string())} if self.is_mbti else {}

    def get_type_names(self, labels: np.ndarray) -> list[str]:
        """Return the four-letter MBTI type of each row of the boolean `labels`."""
        letters = [
            np.where(labels[:, self.targets.index(target)], positive, negative)
            for target, (negative, positive) in MBTI_LETTERS.items()
        ]
        return ["".join(row_letters) for row_letters in zip(*letters, strict=True)]

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Compute the AUC and the mean F1 of both classes, per target."""
        true_positives, false_positives, false_negatives, true_negatives = count_confusion(
            labels, predicted_labels, weights
        )
        positive_f1 = compute_f1(true_positives, false_positives, false_negatives)
        negative_f1 = compute_f1(true_negatives, false_negatives, false_positives)
        return {"macro_f1": (positive_f1 + negative_f1) / 2, "auc": compute_auc(labels, scores, weights)}

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Score each target's majority class. Where it is the only class, its `macro_f1` is 1."""
        positive_rates = compute_weighted_mean(labels, weights)
        majority_labels = np.broadcast_to(positive_rates >= 0.5, labels.shape)
        baselines = self.compute_metrics(labels, np.zeros_like(labels), majority_labels, weights)
        baselines["macro_f1"][np.isin(positive_rates, (0, 1))] = 1
        return baselines

    def compute_mix_weights(self, labels: np.ndarray, type_mix: dict[str, float]) -> np.ndarray:
        """Compute a weight per user, with mean 1, that reweights the users' types to `type_mix`."""
        type_names, type_indices, user_counts = np.unique(
            self.get_type_names(labels > 0.5), return_inverse=True, return_counts=True
        )
        frequencies = np.array([type_mix[name] for name in type_names])
        type_weights = frequencies / frequencies.sum() * len(labels) / user_counts
        weights = np.minimum(type_weights, MAX_USER_WEIGHT)[type_indices]
        return weights / weights.mean()
