"""The base class of all architectures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ray_persona.models.examples import WindowSplitter
from ray_persona.models.settings import Settings
from ray_persona.tasks import Task, TaskName


@dataclass(frozen=True)
class Outputs:
    """The result of a fast path, with one row per example."""

    raw: np.ndarray  # float32 [examples, targets]: uncalibrated from a network, calibrated from a predictor
    vectors: np.ndarray | None = None  # the input of the last layer
    predicted_labels: np.ndarray | None = None  # bool [examples, targets], if the network decodes label sets


FastPath = Callable[[pa.Array], Outputs]


class Network(nn.Module):
    """An architecture. A subclass implements `prepare`, `forward` and `fast_path`; other hooks are optional.

    An example is a masked post or, for a per-user task, a list of masked posts. Attribute names of modules,
    parameters and buffers are the tensor keys of stored models: rename one with `register_stored_names`.
    """

    settings_class: ClassVar[type[Settings]]
    tasks: ClassVar[tuple[TaskName, ...]]

    def __init__(
        self, settings: Settings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        """Restore the files that `save_files` wrote to `directory`, or with None create a new network."""
        super().__init__()
        self.task = task
        self.vocabulary = list(vocabulary)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    @property
    def is_linear(self) -> bool:
        """Whether only a linear `head` on fixed features is trained, so that a solver can fit it exactly."""
        return False

    def prepare(self, examples: pa.Array) -> Sequence[Any]:
        """Preprocess `examples` into one item each. Training caches items, so they may not use weights."""
        raise NotImplementedError

    def forward(self, items: Sequence[Any]) -> Tensor:
        """Compute outputs [examples, targets]. This is the differentiable reference for `fast_path`."""
        raise NotImplementedError

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build an inference function for any number of examples, from the current weights and device."""
        raise NotImplementedError

    def build_window_splitter(self) -> WindowSplitter | None:
        """Build a function that splits windows further, if the network's limit is not in characters."""
        return None

    def compute_loss(self, items: Sequence[Any], labels: Tensor) -> Tensor:
        """Compute one loss per example."""
        return self.task.compute_loss(self(items), labels)

    @classmethod
    def extract_terms(cls, settings: Any, posts: pa.Array) -> pa.ListArray | None:
        """Return each post's vocabulary candidates, or None if the architecture stores no vocabulary."""
        return None

    def set_label_counts(self, counts: Tensor) -> None:
        """Receive, before training, the number of positive examples of each target."""

    def set_term_counts(self, user_counts: Sequence[int], total_users: int) -> None:
        """Receive, before training, the number of users who wrote each term of a new vocabulary."""

    def initialize_from_examples(self, items: Sequence[Any], labels: np.ndarray, weights: np.ndarray) -> None:
        """Initialize a new network from a sample of its training examples, before the first step."""

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups. A group may set its own `lr`."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def save_files(self, directory: Path) -> None:
        """Write the files that the network needs in addition to its state dict and vocabulary."""

    def get_card_notes(self) -> list[str]:
        """Return architecture-specific sentences for the model card."""
        return []
