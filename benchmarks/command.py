"""The wall time and peak memory of the `score` command, from process start to exit."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpora import MILLION, count_timeline_rows, write_corpus
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial
from benchmarks.time_slicing import CORE_COUNT, Program, time_programs
from tests.factories import TRAITS, save_tiny_model

_BARE_MODELS_MODULE = "benchmarks.bare_models"
_BARE_POSTS_PER_CORE = 150_000
_STOCK_POSTS_PER_CORE = 1024
_ONE_WORKER_SLOWDOWN = 0.9 * CORE_COUNT  # an estimate, used only to size time slices


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure `score` on corpora of several sizes."""
    for measure in (measure_timelines, measure_large_corpus, measure_small_corpus, measure_scaling):
        with tempfile.TemporaryDirectory() as directory:
            yield from measure(runner, Path(directory))


def prepare_score_program(
    corpus: Path, output_directory: Path, *flags: Any, relative_duration: float = 1
) -> Program:
    """Build a `score` command, and delete `output_directory` so that it does not find a finished run."""
    shutil.rmtree(output_directory, ignore_errors=True)
    return Program("ray_persona", ["score", corpus, "-o", output_directory, *flags], relative_duration)


def measure_timelines(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Compare with stock MiniLM on both long and short timelines, because TrigNet samples long ones."""
    post_count = runner.scale_size(count_timeline_rows())
    short_post_count = post_count // 5
    corpus = write_corpus(directory / "long", post_count)
    short_corpus = write_corpus(directory / "short", short_post_count, lambda indices: indices // 50)
    timings = time_programs(
        lambda: {
            "default": prepare_score_program(corpus, directory / "out"),
            "short": prepare_score_program(short_corpus, directory / "out-short"),
            "one_worker": _prepare_one_worker_program(corpus, directory),
            "stock": Program(_BARE_MODELS_MODULE, ["minilm", runner.scale_size(_STOCK_POSTS_PER_CORE)], 0.4),
        },
        runner.repeats,
    )
    workload, baseline = f"`score`, {post_count:,} posts of the timelines", "stock MiniLM-L6 on every post"
    rates, stock_rates = post_count / timings["default"].seconds, timings["stock"].parse_rates()
    short_rates = short_post_count / timings["short"].seconds
    one_worker_rates = post_count / timings["one_worker"].seconds
    yield ResultRow(workload, baseline, rates, stock_rates)
    yield ResultRow(f"`score`, {short_post_count:,} posts, 50 per user", baseline, short_rates, stock_rates)
    yield ResultRow(f"{workload}, {CORE_COUNT} workers", "one worker", rates, one_worker_rates)
    yield ResultRow(
        f"Peak memory of {workload}", "5 GB", timings["default"].peak_megabytes, np.array([5000]), "MB"
    )


def measure_large_corpus(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Compare with the bare predictors on a million posts. A repeat takes 15 minutes, so at most two run."""
    post_count = runner.scale_size(MILLION)
    corpus = write_corpus(directory / "corpus", post_count)
    posts_per_core = min(runner.scale_size(_BARE_POSTS_PER_CORE), post_count // CORE_COUNT)
    bare_fraction = posts_per_core * CORE_COUNT / post_count
    timings = time_programs(
        lambda: {
            "default": prepare_score_program(corpus, directory / "out"),
            "one_worker": _prepare_one_worker_program(corpus, directory),
            "bare": Program(_BARE_MODELS_MODULE, ["starters", posts_per_core, corpus], bare_fraction),
        },
        min(runner.repeats, 2),
    )
    workload, rates = f"`score`, {post_count:,} posts", post_count / timings["default"].seconds
    one_worker_rates = post_count / timings["one_worker"].seconds
    yield ResultRow(
        workload, "the bare predictors, one process per core", rates, timings["bare"].parse_rates()
    )
    yield ResultRow(f"{workload}, {CORE_COUNT} workers", "one worker", rates, one_worker_rates)


def measure_small_corpus(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Compare start-up with an empty Ray Data job, without time slicing: suspension would hide idle waits."""
    post_count = 1000

    def run_program(program: Program) -> int:
        subprocess.run(program.command, check=True, capture_output=True)
        return post_count

    corpus = write_corpus(directory / "corpus", post_count, lambda indices: indices // 50)
    empty_job = "benchmarks.stock.empty_job"
    baselines = {
        "an empty Ray Data job with an actor pool": Trial(partial(run_program, Program(empty_job))),
        "the same, its actors importing torch": Trial(partial(run_program, Program(empty_job, ["torch"]))),
    }
    score_trial = Trial(run_program, partial(prepare_score_program, corpus, directory / "out"))
    runner = replace(runner, repeats=3 * runner.repeats)
    rates = runner.measure_rates({"score": score_trial, **baselines}, one_core=False, warm_up=False)
    for name in baselines:
        yield ResultRow("`score`, 1,000 posts by 20 users", name, rates["score"], rates[name])


def measure_scaling(runner: BenchmarkRunner, directory: Path) -> Iterator[ResultRow]:
    """Compare throughput and memory across three corpus sizes, with a small model and one repeat."""
    model = save_tiny_model(directory / "model", "small", "c2w2s4pt", "traits", TRAITS)
    base_count = runner.scale_size(MILLION)
    sizes = ((base_count // 10, 100), (base_count, base_count // 5), (10 * base_count, 2 * base_count))
    programs, post_counts = {}, {}
    for post_count, user_count in sizes:
        name = f"{post_count:,} posts by {user_count:,} users"
        corpus = write_corpus(
            directory / str(post_count),
            post_count,
            lambda indices, posts_per_user=post_count // user_count: indices // posts_per_user,
        )
        programs[name] = prepare_score_program(corpus, directory / f"out-{post_count}", "--model", model)
        post_counts[name] = post_count
    timings = time_programs(lambda: programs, 1)
    rates = {name: post_counts[name] / timing.seconds for name, timing in timings.items()}
    megabytes = {name: timing.peak_megabytes for name, timing in timings.items()}
    *smaller_names, largest = timings
    for name in smaller_names:
        yield ResultRow(f"`score`, a small model, {largest}", name, rates[largest], rates[name])
        yield ResultRow(f"Peak memory, {largest}", name, megabytes[largest], megabytes[name], "MB")


def _prepare_one_worker_program(corpus: Path, directory: Path) -> Program:
    return prepare_score_program(
        corpus, directory / "out-one-worker", "--workers", 1, relative_duration=_ONE_WORKER_SLOWDOWN
    )
