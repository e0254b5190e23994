"""The progress display of `score`, `train` and `crossval`: a bar on a terminal, periodic lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as rich_progress
from rich.console import Console

from ray_persona.progress import Progress

_LOG_INTERVAL_SECONDS = 20
_METRIC_FORMATS = {
    "epoch": "epoch {:.0f}",
    "loss": "loss {:.4f}",
    "dev_loss": "dev loss {:.4f}",
    "dev_metric": "dev metric {:.3f}",
}


class ProgressDisplay:
    """A ProgressCallback that writes to stderr. It prints a line for every new dev result."""

    def __init__(self, bar: rich_progress.Progress) -> None:
        self.has_updates = False
        self._bar = bar
        self._task = bar.add_task("starting", total=None, remaining="")
        self._stage = ""
        self._stage_start_time = 0.0
        self._initial_completed = 0.0  # above 0 in a resumed stage
        self._next_log_time = 0.0
        self._dev_loss: float | None = None

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        self.has_updates = True
        if progress.stage != self._stage:
            self._stage, self._initial_completed = progress.stage, progress.completed
            self._stage_start_time = self._next_log_time = now
        metrics = ", ".join(
            template.format(progress.metrics[name])
            for name, template in _METRIC_FORMATS.items()
            if name in progress.metrics
        )
        remaining = self._format_remaining_time(progress, now)
        self._bar.update(
            self._task,
            description=metrics or progress.stage,
            completed=progress.completed,
            total=progress.total,
            remaining=remaining,
        )
        dev_loss = progress.metrics.get("dev_loss", self._dev_loss)
        is_log_due = not self._bar.console.is_terminal and now >= self._next_log_time
        if is_log_due or dev_loss != self._dev_loss:
            self._next_log_time, self._dev_loss = now + _LOG_INTERVAL_SECONDS, dev_loss
            status = f"{progress.stage}: {progress.completed / progress.total:.0%}"
            self._bar.console.print(", ".join(filter(None, [status, metrics, remaining])), soft_wrap=True)

    def _format_remaining_time(self, progress: Progress, now: float) -> str:
        if not self._initial_completed < progress.completed < progress.total:
            return ""
        seconds_per_unit = (now - self._stage_start_time) / (progress.completed - self._initial_completed)
        seconds = seconds_per_unit * (progress.total - progress.completed)
        return f"about {timedelta(seconds=round(seconds))} left"


@contextmanager
def show_progress() -> Iterator[ProgressDisplay]:
    """Yield a ProgressDisplay whose bar is removed when the block ends."""
    console = Console(stderr=True)
    with rich_progress.Progress(
        rich_progress.TextColumn("{task.description}"),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.fields[remaining]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as bar:
        yield ProgressDisplay(bar)
