"""The base class of all tasks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    from torch import Tensor

TaskName = Literal["traits", "types", "labels", "classes"]


class Task:
    """A set of targets. By default each target is binary, and the network's outputs are logits.

    `outputs`, `labels`, `scores`, `predicted_labels` and `weights` have the shape [rows, targets].
    """

    name: ClassVar[TaskName]
    primary_metric: ClassVar[str]  # reported during training
    labelled_by: ClassVar[Literal["user", "post"]] = "user"
    per_user: ClassVar[bool] = False  # whether the network reads a user's posts as one input

    def __init__(self, targets: Sequence[str]) -> None:
        self.targets = list(targets)

    def compute_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of each row. A NaN label is missing and adds no loss. Labels may be soft."""
        losses = self._compute_elementwise_loss(outputs.float(), labels.nan_to_num())
        return (losses * ~labels.isnan()).sum(dim=1)

    def _compute_elementwise_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.logaddexp(outputs.new_zeros(())) - outputs * labels

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Convert calibrated outputs to scores."""
        return 0.5 + 0.5 * np.tanh(outputs / 2)  # the logistic function, without overflow

    def predict_labels(self, scores: np.ndarray, thresholds: list[float] | None = None) -> np.ndarray:
        """Convert `scores` to boolean `predicted_labels`. The default threshold is 0.5."""
        return scores >= np.array(thresholds or 0.5)

    def build_label_columns(self, predicted_labels: np.ndarray) -> dict[str, pa.Array]:
        """Build the non-numeric output columns from the boolean `predicted_labels`."""
        return {}

    def compute_metrics(
        self, labels: np.ndarray, scores: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Compute each metric as a scalar, or per target. Callers report the mean under the same name."""
        raise NotImplementedError

    def compute_baselines(self, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Compute, for each metric, the best value that a constant prediction achieves on `labels`."""
        raise NotImplementedError
