"""Timing and the result table.

A benchmark is a module of this package that defines `run_benchmark(runner) -> Iterator[ResultRow]`.
"""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from threadpoolctl import threadpool_limits

from ray_persona.inference.predictor import DTYPES, resolve_precision
from ray_persona.models.layers.dense import PackedLinear


@dataclass(frozen=True)
class Trial:
    """`run` is timed, and returns the units of work done. It receives the result of the untimed `setup`."""

    run: Callable[..., float]
    setup: Callable[[], Any] | None = None


@dataclass(frozen=True)
class ResultRow:
    """The product's and a baseline's measurements of one workload, with one value per repeat."""

    workload: str
    baseline: str
    values: np.ndarray
    baseline_values: np.ndarray
    unit: str = "posts/s"

    def __str__(self) -> str:
        ratios = self.values / self.baseline_values
        medians = (
            f"{_format_number(np.median(values))} {self.unit}"
            for values in (self.values, self.baseline_values)
        )
        ratio_range = f"{ratios.min():.2f} to {ratios.max():.2f}" if len(ratios) > 1 else "measured once"
        return format_table_row(
            [self.workload, self.baseline, *medians, f"{np.median(ratios):.2f}x", ratio_range]
        )


@dataclass(frozen=True)
class BenchmarkRunner:
    """Times trials with the command line's workload size, repeat count and clock."""

    quick: bool = False
    repeats: int = 3
    clock: Callable[[], float] = time.perf_counter

    def scale_size(self, full_size: int) -> int:
        """Return `full_size`, or an eighth of it in quick mode."""
        return max(full_size // 8, 1) if self.quick else full_size

    def measure_rates(
        self, trials: dict[str, Trial], *, one_core: bool = True, warm_up: bool = True
    ) -> dict[str, np.ndarray]:
        """Measure each trial's rate per repeat. Interleaving exposes all trials to the same machine noise."""
        clock = self.clock if one_core else time.perf_counter  # CPU time excludes other processes
        with limit_to_one_core() if one_core else nullcontext():
            rates = [
                [_measure_rate(trial, clock) for trial in trials.values()]
                for _ in range(warm_up + self.repeats)
            ]
        return dict(zip(trials, np.array(rates[warm_up:]).T, strict=True))

    def measure_matmul_peak(self, precision: str) -> np.ndarray:
        """Measure one core's GOP/s on a large matrix product. `precision` is int8, bf16 or fp32."""
        weight, inputs = torch.randn(1024, 512), torch.randn(1024, 512)
        if precision == "int8":
            multiply = partial(torch._int_mm, inputs.to(torch.int8), weight.T.contiguous().to(torch.int8))
        else:
            multiply = partial(PackedLinear(weight, None, DTYPES[precision]), inputs.to(DTYPES[precision]))
        trial = Trial(lambda: sum(2 * 512 * multiply().numel() for _ in range(50)) / 1e9)
        return self.measure_rates({"peak": trial})["peak"]

    def measure_training_rates(
        self, trials: dict[str, Trial], build_stock_trial: Callable[[str], Trial], device: str
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Measure `trials` and stock training: fp32 on a CPU, and the faster precision on a GPU."""
        precisions = ["fp32"] if device == "cpu" else list_precisions(device)
        stock_trials = {f"stock {precision}": build_stock_trial(precision) for precision in precisions}
        rates = self.measure_rates(trials | stock_trials)
        return rates, max((rates[name] for name in stock_trials), key=np.median)


def list_precisions(device: str = "cpu") -> list[str]:
    """List the precision that `auto` resolves to on `device`, then fp32 if that differs."""
    return list(dict.fromkeys([resolve_precision("auto", device), "fp32"]))


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    """Limit torch, Arrow, BLAS and the tokenizers to one thread."""
    torch_threads, arrow_threads = torch.get_num_threads(), pa.cpu_count()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(torch_threads)
        pa.set_cpu_count(arrow_threads)


def describe_hardware() -> str:
    """Describe the CPU, its vector extensions, the GPU, and the versions of Python and torch."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    extensions = [
        flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in fields.get("flags", "")
    ]
    family = [f"family {fields['cpu family']}"] if "cpu family" in fields else []
    processor = fields.get("model name", platform.processor() or platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{processor} ({', '.join(family + extensions)}), {os.cpu_count()} cores, {gpu}; "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


def format_table_row(cells: Iterable[str]) -> str:
    """Format one row of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def _measure_rate(trial: Trial, clock: Callable[[], float]) -> float:
    run = trial.run if trial.setup is None else partial(trial.run, trial.setup())
    start = clock()
    work_units = run()
    return work_units / (clock() - start)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
