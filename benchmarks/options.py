"""The cost of the optional outputs of `score`, and the speed-up from `--reuse`."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.command import prepare_score_program
from benchmarks.corpora import MILLION, count_timeline_rows, write_corpus
from benchmarks.harness import BenchmarkRunner, ResultRow
from benchmarks.time_slicing import time_programs

_OPTIONAL_FLAGS = "--period month --group-by community --pseudonymise"


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure `score` with options against the default command."""
    for measure in (measure_optional_outputs, measure_reuse):
        with tempfile.TemporaryDirectory() as directory:
            yield from measure(runner, Path(directory))


def measure_optional_outputs(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Measure the combined cost of periods, groups and pseudonyms."""
    os.environ.setdefault("RAY_PERSONA_KEY", "benchmark key, not a secret")
    post_count = runner.scale_size(count_timeline_rows())
    corpus = write_corpus(directory / "corpus", post_count)
    timings = time_programs(
        lambda: {
            "options": prepare_score_program(corpus, directory / "out-options", *_OPTIONAL_FLAGS.split()),
            "default": prepare_score_program(corpus, directory / "out"),
        },
        runner.repeats,
    )
    yield ResultRow(
        f"`score`, {post_count:,} posts of the timelines, `{_OPTIONAL_FLAGS}`",
        "the default command",
        post_count / timings["options"].seconds,
        post_count / timings["default"].seconds,
    )


def measure_reuse(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Measure `--reuse` once with 5% new posts, by existing users and by new users.

    The cases differ because new posts almost always change the sample that a per-user model reads.
    """

    def time_score(corpus: Path, output_name: str, *flags: object) -> np.ndarray:
        program = prepare_score_program(corpus, directory / output_name, *flags)
        return time_programs(lambda: {"score": program}, 1)["score"].seconds

    post_count = runner.scale_size(MILLION)
    corpus, previous_corpus = write_corpus(directory / "corpus", post_count), directory / "previous.parquet"
    fresh_seconds, table = time_score(corpus, "fresh"), pq.read_table(corpus)
    previous_row_indices = {
        "by all users": np.flatnonzero(np.arange(post_count) % 20),
        "by new users": pc.sort_indices(table["user_id"])[post_count // 20 :],
    }
    for name, row_indices in previous_row_indices.items():
        pq.write_table(table.take(row_indices), previous_corpus, row_group_size=50_000)
        time_score(previous_corpus, "previous", "--reuse", directory / "fresh")  # set-up, not reported
        reuse_seconds = time_score(corpus, "reused", "--reuse", directory / "previous")
        workload = f"`score --reuse`, {post_count:,} posts, 5% new, {name}"
        yield ResultRow(workload, "a fresh run", post_count / reuse_seconds, post_count / fresh_seconds)
