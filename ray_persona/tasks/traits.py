"""Regression of continuous traits of users."""

from typing import TYPE_CHECKING

import numpy as np

from ray_persona.tasks.base import Task
from ray_persona.tasks.metrics import compute_correlation, compute_weighted_mean

if TYPE_CHECKING:
    from torch import Tensor


class Traits(Task):
    """Continuous traits, such as the Big Five. A user's score is the mean of their posts' scores."""

    name = "traits"
    primary_metric = "r"

    def _compute_elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square()

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return `outputs` unchanged: calibration has already put them on the labels' scale."""
        return outputs

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Compute Pearson's r and the RMSE per target."""
        return {
            "r": compute_correlation(labels, scores, weights),
            "rmse": np.sqrt(compute_weighted_mean((labels - scores) ** 2, weights)),
        }

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Score the mean of `labels`, which minimises the RMSE."""
        means = np.broadcast_to(compute_weighted_mean(labels, weights), labels.shape)
        return self.compute_metrics(labels, means, np.zeros(labels.shape, bool), weights)
