"""The progress protocol of `score`, `train` and `crossval`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    """A snapshot of a running command: `completed` of the `total` units of work in `stage` are done.

    `metrics` holds the stage's latest measurements by name, such as the training loss.
    """

    stage: str
    completed: float
    total: float
    metrics: Mapping[str, float] = field(default_factory=dict)


ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default ProgressCallback."""
