"""`train` on two single-threaded workers against one, with the same batches. Start-up is not timed."""

import tempfile
import time
from collections.abc import Iterator, Mapping

import numpy as np

import ray_persona
from benchmarks.corpora import get_data_path
from benchmarks.harness import BenchmarkRunner, ResultRow
from ray_persona.progress import Progress
from ray_persona.runtime.session import RayOptions, start_session

CASES = (  # architecture, corpus, batch size, epochs
    ("c2w2s4pt", "pan15/english-train", 128, 3),
    ("su4mlc", "goemotions/train.tsv", 256, 1),
    ("su4mlc", "goemotions/train.tsv", 1024, 1),
)


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure the speed-up from a second worker."""
    with start_session(RayOptions(workers=2)):
        for architecture, corpus, batch_size, epochs in CASES[: 1 if runner.quick else None]:
            settings = {
                "batch_size": batch_size,
                "mixed_precision": True,
                "dev_share": 0.02,
                "epochs": epochs,
            }
            step_rates = [
                [_measure_step_rate(architecture, corpus, worker_count, settings) for worker_count in (2, 1)]
                for _ in range(runner.repeats)
            ]
            two_worker_rates, one_worker_rates = np.array(step_rates).T * batch_size
            workload = f"`train {architecture}`, batches of {batch_size}, two workers"
            yield ResultRow(workload, "one worker", two_worker_rates, one_worker_rates)


def _measure_step_rate(
    architecture: str, corpus: str, worker_count: int, settings: Mapping[str, object]
) -> float:
    """Measure steps per second between the first and the last step count that `train` reports."""
    step_times: dict[float, float] = {}

    def record_progress(progress: Progress) -> None:
        step_times.setdefault(progress.completed, time.perf_counter())

    with tempfile.TemporaryDirectory() as directory:
        ray_persona.train(
            architecture,
            get_data_path(corpus),
            directory,
            name="model",
            workers=worker_count,
            set=settings,
            progress=record_progress,
        )
    first_step, *_, last_step = step_times
    return (last_step - first_step) / (step_times[last_step] - step_times[first_step])
