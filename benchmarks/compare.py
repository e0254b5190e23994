"""The time and peak memory of the `compare` command: a million users, 40 scores and three controls."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.corpora import MILLION
from benchmarks.harness import BenchmarkRunner, ResultRow
from ray_persona.profiles.observations import format_text_set_column
from tests.analysis.synthetic_run import write_run

_SCORE_COUNTS = {"traits": 5, "types": 4, "labels": 31}
_FLAGS = "--by party --control age --control gender --control followers"
_TARGET_SECONDS, _TARGET_MEGABYTES = 20, 2000
# A child's `ru_maxrss` starts at its parent's size on Linux, so a small process must be the parent.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "ray_persona", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
"""


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure the command from process start to exit, with its metadata join, figure and files."""
    user_count = runner.scale_size(MILLION)
    with tempfile.TemporaryDirectory() as directory:
        out, metadata_file = Path(directory, "out"), Path(directory, "users.csv")
        write_study(out, metadata_file, user_count)
        arguments = ["compare", str(out), "--metadata", str(metadata_file), *_FLAGS.split()]
        wall_seconds, cpu_seconds, megabytes = np.array(
            [measure_command(arguments) for _ in range(runner.repeats)]
        ).T
    workload = f"`compare`, {user_count:,} users, {sum(_SCORE_COUNTS.values())} scores, three controls"
    seconds = cpu_seconds if runner.clock is time.process_time else wall_seconds
    yield ResultRow(workload, f"{_TARGET_SECONDS} s", seconds, np.array([_TARGET_SECONDS]), "s")
    yield ResultRow(f"Peak memory of {workload}", "2 GB", megabytes, np.array([_TARGET_MEGABYTES]), "MB")


def write_study(out: Path, metadata_file: Path, user_count: int) -> None:
    """Write a run with random scores, and a CSV table of its users in another order."""
    rng = np.random.default_rng(0)
    user_ids = pc.binary_join_element_wise("user", pa.array(np.arange(user_count)).cast(pa.string()), "-")
    post_counts = np.ceil(rng.lognormal(2, 1, user_count)).astype(np.int64)
    users = {"user_id": user_ids, "n_posts": post_counts, "n_words": rng.poisson(20 * post_counts)}
    columns = {
        model: [f"{model}_{index}" for index in range(count)] for model, count in _SCORE_COUNTS.items()
    }
    for model, names in columns.items():
        users[f"{model}_status"] = pa.array(np.where(users["n_words"] >= 100, "ok", "thin"))
        users[format_text_set_column(model)] = pa.array(rng.integers(2**62, size=user_count)).cast(
            pa.string()
        )
        users |= {name: rng.random(user_count, np.float32) for name in names}
    write_run(out, {"users": pa.table(users)}, columns, file_count=100)
    metadata = {
        "user_id": user_ids.take(rng.permutation(user_count)),
        "party": rng.choice(["green", "red", "blue"], user_count),
        "age": rng.integers(18, 80, user_count),
        "gender": rng.choice(["f", "m", "x"], user_count),
        "followers": rng.lognormal(5, 1, user_count).round(),
    }
    csv.write_csv(pa.table(metadata), metadata_file)


def measure_command(arguments: list[str]) -> tuple[float, ...]:
    """Run `ray-persona` with `arguments`, and return its wall seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *arguments], text=True)
    return time.perf_counter() - start, *map(float, output.split())
