"""Reading and cleaning a million posts: against pandas, on all cores, and peak memory at ten times the size.

It writes up to 3 GB of temporary files. For another size: python -m benchmarks.reading ROWS
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from compression import zstd
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.corpora import MILLION, TIMELINES_FILE, get_data_path
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial
from benchmarks.stock.reading import read_posts
from ray_persona.corpus.reading import Corpus, Split, open_corpus

MEMORY_SCALE_FACTOR = 10
FORMAT_NAMES = {".parquet": "Parquet", ".csv": "CSV", ".zst": "Reddit .zst"}
# The unused fields of a comment in a Reddit dump, which are most of the bytes to parse.
UNUSED_COMMENT_FIELDS = {
    **dict.fromkeys(("author_flair_css_class", "author_flair_text", "distinguished", "removal_reason")),
    **dict.fromkeys(("collapsed", "edited", "is_submitter", "locked", "no_follow", "stickied"), False),
    "score": 3,
    "gilded": 0,
    "controversiality": 0,
    "retrieved_on": 1573370603,
    "all_awardings": [],
    "subreddit": "politics",
    "subreddit_id": "t5_2cneq",
    "link_id": "t3_aaaaaa",
    "parent_id": "t1_aaaaaaa",
}
# Runs in a subprocess that does not import torch. Linux only: getrusage would report the parent's peak.
PEAK_MEMORY_SCRIPT = """
import re, sys
from ray_persona.corpus.reading import open_corpus
corpus = open_corpus(sys.argv[1])
for split in corpus.splits:
    for batch in corpus.read(split):
        pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure reading at the default size."""
    return measure_reading(runner, runner.scale_size(MILLION))


def measure_reading(runner: BenchmarkRunner, row_count: int) -> Iterator[ResultRow]:
    """Measure throughput and peak memory for each format."""
    timelines = pq.read_table(get_data_path(TIMELINES_FILE))
    posts = timelines.take(np.arange(row_count) % len(timelines))
    posts = posts.set_column(0, "post_id", pa.array(np.arange(row_count) + 10**18).cast(pa.string()))
    for suffix, format_name in FORMAT_NAMES.items():
        with tempfile.TemporaryDirectory() as directory:
            path = write_posts(posts, Path(directory, f"posts{suffix}"))
            trials = {
                "product": Trial(partial(count_file_posts, path)),
                "pandas": Trial(partial(count_posts_with_pandas, path)),
            }
            rates = runner.measure_rates(trials, warm_up=False)
            workload = f"read and clean {row_count:,} posts, {format_name}"
            yield ResultRow(workload, "pandas", rates["product"], rates["pandas"])
            if suffix == ".csv":
                yield measure_parallel_reading(runner, path)
            if sys.platform == "linux":
                base_peak = np.array([measure_peak_megabytes(path)])
                scaled_peak = np.array(
                    [measure_peak_megabytes(write_posts(posts, path, MEMORY_SCALE_FACTOR))]
                )
                workload = (
                    f"peak memory at {MEMORY_SCALE_FACTOR * row_count:,} rows, {format_name} (1x is flat)"
                )
                yield ResultRow(workload, f"at {row_count:,} rows", scaled_peak, base_peak, "MB")


def count_file_posts(path: Path) -> int:
    """Read and clean a file, and return its post count."""
    corpus = open_corpus(path)
    return sum(count_split_posts(corpus, split) for split in corpus.splits)


def count_split_posts(corpus: Corpus, split: Split) -> int:
    """Read and clean one split, and return its post count."""
    return sum(len(batch.posts) for batch in corpus.read(split))


def count_posts_with_pandas(path: Path) -> int:
    """Read and clean a file with the baseline, and return its post count."""
    return len(read_posts(path))


def measure_parallel_reading(runner: BenchmarkRunner, path: Path) -> ResultRow:
    """Compare one process per core with a single process. The time includes finding the splits."""
    core_count = os.cpu_count() or 1
    with multiprocessing.get_context("spawn").Pool(core_count) as pool:

        def read_in_parallel() -> int:
            corpus = open_corpus(path)
            return sum(pool.map(partial(count_split_posts, corpus), corpus.splits, chunksize=1))

        trials = {"parallel": Trial(read_in_parallel), "serial": Trial(partial(count_file_posts, path))}
        rates = runner.measure_rates(trials, one_core=False)
    workload = f"one CSV file in {core_count} processes"
    return ResultRow(workload, "one process", rates["parallel"], rates["serial"])


def measure_peak_megabytes(path: Path) -> float:
    """Measure the peak RSS of a process that reads `path`."""
    return int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path])) / 1024


def write_posts(posts: pa.Table, path: Path, copy_count: int = 1) -> Path:
    """Write `posts` `copy_count` times, in the format that the suffix of `path` names."""
    if path.suffix != ".zst":
        with (pq.ParquetWriter if path.suffix == ".parquet" else csv.CSVWriter)(path, posts.schema) as writer:
            for _ in range(copy_count):
                writer.write_table(posts)
        return path
    frame_path = path.with_suffix(".frame")  # compressed once: concatenated zstd frames are a valid stream
    if not frame_path.exists():
        with zstd.open(frame_path, "wb") as stream:
            for batch in posts.to_batches(50_000):
                stream.write(b"".join(map(_serialize_comment, batch.to_pylist())))
    with path.open("wb") as destination:
        for _ in range(copy_count):
            with frame_path.open("rb") as source:
                shutil.copyfileobj(source, destination)
    return path


def _serialize_comment(post: dict) -> bytes:
    fields = {
        "id": post["post_id"],
        "author": post["user_id"],
        "body": post["text"],
        "created_utc": int(post["created_at"].timestamp()),
    }
    return orjson.dumps(fields | UNUSED_COMMENT_FIELDS) + b"\n"


if __name__ == "__main__":
    for row in measure_reading(BenchmarkRunner(), int(sys.argv[1])):
        print(row, flush=True)
