"""`report` on a million simulated users against its time and size limits, and `export` against pandas."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import ray_persona
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial
from ray_persona.arrays import hash_strings
from ray_persona.profiles.run import RECORD_FILE, FinishedRun, format_part_name
from ray_persona.storage.files import write_json, write_parquet

USER_COUNT, POSTS_PER_USER, USERS_PER_FILE = 1_000_000, 5, 12_500
MAX_SECONDS, MAX_MEGABYTES = 60, 5
EXAMPLE_CORPUS = Path(__file__).parents[1] / "examples" / "posts.csv"


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Score the example corpus, upsample the run, and measure `report` and `export` on it."""
    user_count = runner.scale_size(USER_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "out")
        ray_persona.score(EXAMPLE_CORPUS, run_directory, keep="text", group_by="community", period="week")
        upsample_run(FinishedRun.open(run_directory), user_count)
        yield from measure_report(runner, run_directory, user_count)
        yield measure_export(runner, run_directory, user_count)


def measure_report(runner: BenchmarkRunner, run_directory: Path, user_count: int) -> Iterator[ResultRow]:
    """Compare the report's time and size with their limits."""

    def write_report() -> int:
        ray_persona.report(run_directory)
        return user_count

    rates = runner.measure_rates({"report": Trial(write_report)}, warm_up=False)["report"]
    seconds = np.median(user_count / rates)
    workload = f"`report`, {user_count:,} users and {user_count * POSTS_PER_USER:,} posts: {seconds:.0f} s"
    min_rate = np.array([user_count / MAX_SECONDS])
    yield ResultRow(workload, f"a limit of {MAX_SECONDS} s", rates, min_rate, "users/s")
    megabytes = (run_directory / "report.html").stat().st_size / 1e6
    yield ResultRow(
        f"report.html: {megabytes:.1f} MB",
        f"a limit of {MAX_MEGABYTES} MB",
        np.array([user_count / megabytes]),
        np.array([user_count / MAX_MEGABYTES]),
        "users/MB",
    )


def measure_export(runner: BenchmarkRunner, run_directory: Path, user_count: int) -> ResultRow:
    """Compare exporting the users table with pandas' `to_csv` on one of its files."""

    def export_users() -> int:
        ray_persona.export(run_directory, table="users")
        return user_count

    def export_with_pandas() -> int:
        frame = pq.read_table(min((run_directory / "users").iterdir())).to_pandas()
        frame.to_csv(run_directory.parent / "pandas.csv", index=False)
        return len(frame)

    trials = {"product": Trial(export_users), "pandas": Trial(export_with_pandas)}
    rates = runner.measure_rates(trials, warm_up=False)
    workload = f"`export`, {user_count:,} users"
    return ResultRow(workload, "pandas, on one of the files", rates["product"], rates["pandas"], "users/s")


def upsample_run(run: FinishedRun, user_count: int) -> None:
    """Replace a run's users and posts with rows resampled from them, with new ids and noisy scores."""
    rng, record = np.random.default_rng(0), run.record
    source_tables = {name: pa.concat_tables(run.read(name)) for name in ("users", "posts")}
    for file in (*run.list_files("users"), *run.list_files("posts")):
        file.delete()
    user_ids = pa.array(np.arange(user_count)).cast(pa.string())
    user_ids = user_ids.take(np.argsort(hash_strings(user_ids)))  # `score` partitions by this hash
    starts = range(0, user_count, USERS_PER_FILE)
    for file_index, start in enumerate(starts):
        file_user_ids = user_ids[start : start + USERS_PER_FILE]
        for table_name, rows_per_user in (("users", 1), ("posts", POSTS_PER_USER)):
            row_user_ids = file_user_ids.take(np.arange(len(file_user_ids)).repeat(rows_per_user))
            source = source_tables[table_name]
            rows = source.take(rng.integers(len(source), size=len(row_user_ids)))
            columns = {name: _add_noise(rows[name], rng) for name in rows.column_names}
            write_parquet(
                run.directory / table_name / format_part_name(record["id"], file_index),
                pa.table(columns | {"user_id": row_user_ids}),
            )
    for model in record["models"].values():
        model["statuses"] = {
            status: count * user_count // record["users"] for status, count in model["statuses"].items()
        }
    record["files"] |= dict.fromkeys(source_tables, len(starts))
    post_count = user_count * POSTS_PER_USER
    totals = {
        "users": user_count,
        "posts_scored": post_count,
        "rows_read": post_count + sum(record["rejected"].values()),
        "words": record["words"] * post_count // record["posts_scored"],
    }
    write_json(run.directory / RECORD_FILE, record | totals)


def _add_noise(values: pa.ChunkedArray, rng: np.random.Generator) -> pa.ChunkedArray:
    if values.type != pa.float32():
        return values
    return pc.multiply(values, 0.9 + 0.2 * rng.random(len(values), np.float32))
