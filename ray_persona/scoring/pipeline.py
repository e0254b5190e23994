"""The order of the stages. Each stage skips the items whose result file exists, which resumes a run."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

from ray_persona.corpus.posts import check_unparseable
from ray_persona.errors import InputError, RunError
from ray_persona.profiles.run import format_part_name
from ray_persona.progress import Progress, ProgressCallback, ignore_progress
from ray_persona.scoring.aggregation import VaryingGroupError, aggregate_split_user, write_ranked_users
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.output import OUTPUT_FLAG
from ray_persona.scoring.plan import ShardPlan, plan_shards
from ray_persona.scoring.read import FILTERED, read_unit
from ray_persona.scoring.record import build_run_record
from ray_persona.scoring.reuse import ScoreCache
from ray_persona.scoring.shards import ShardScorer, pin_precision, require_metadata_match, sample_split_user
from ray_persona.scoring.sources import PostSource
from ray_persona.scoring.summary import sum_counts, summarize_run
from ray_persona.storage.files import map_in_threads, read_json
from ray_persona.storage.location import Location
from ray_persona.storage.retry import RESUME_HINT, convert_storage_errors, retry_storage_errors

MAX_ATTEMPTS = 4
_MAX_SINGLE_TASK_ROWS = 2000  # one task scores this many rows before an actor pool has started

StageFunction = Callable[[int], object]  # processes the item with this index, from files to files


class Placement(Enum):
    """The workers that may run a stage."""

    ANY_NODE = auto()
    MODEL_NODE = auto()  # a task with the resources that the models need
    MODEL_POOL = auto()  # actors with those resources, which keep their state between items


class Executor(Protocol):
    """Runs the items of a stage."""

    worker_count: int
    is_homogeneous: bool  # whether all workers are known to have the same hardware

    def run(self, function: StageFunction, items: Sequence[int], placement: Placement) -> Generator[int]:
        """Call `function` on each item, and yield the items as they finish. Closing cancels the rest."""


class LocalExecutor:
    """An Executor that uses the calling process."""

    worker_count, is_homogeneous = 1, True

    def run(self, function: StageFunction, items: Sequence[int], placement: Placement) -> Generator[int]:
        """Call `function` on each item in order, and yield the item."""
        for item in items:
            function(item)
            yield item


@dataclass(frozen=True, repr=False)
class RetryingTask:
    """A StageFunction that restarts after a temporary storage error, but limits its worker crashes."""

    function: StageFunction
    attempt_directory: Location
    item_name: str

    def __call__(self, item: int) -> None:
        with convert_storage_errors(), self._track_attempt(f"{self.item_name} {item}"):
            retry_storage_errors(lambda: self.function(item))

    @contextmanager
    def _track_attempt(self, label: str) -> Iterator[None]:
        """Write a marker that only a crash leaves behind. Ray would retry a crashing task indefinitely."""
        marker_directory = self.attempt_directory / label
        if len(marker_directory.list_files()) >= MAX_ATTEMPTS:
            raise RunError(
                f"The worker on {label} died {MAX_ATTEMPTS} times, most likely for lack of memory. "
                f"With more memory or fewer --workers, {RESUME_HINT}"
            )
        marker = marker_directory / uuid.uuid4().hex
        marker.write_bytes(b"")
        try:
            yield
        finally:
            marker.delete()


class Pipeline:
    """Reads, plans, scores and aggregates a corpus."""

    def __init__(
        self,
        job: ScoringJob,
        source: PostSource,
        cache: ScoreCache | None,
        executor: Executor,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._job, self._source, self._cache = job, source, cache
        self._executor, self._progress = executor, progress
        self._stage_seconds: dict[str, float] = defaultdict(float)

    def run(self, start_time: float) -> None:
        """Run all stages and commit the output. `start_time` is the command's, from `time.time`."""
        job, source, cache = self._job, self._source, self._cache
        if source.estimated_rows > _MAX_SINGLE_TASK_ROWS or job.options.shard_size:
            self._run_stages(start_time)
            return

        def run_in_worker(_: int) -> None:
            Pipeline(job, source, cache, LocalExecutor())._run_stages(start_time)

        self._run_stage("scoring", "task", run_in_worker, [0], placement=Placement.MODEL_NODE)

    def _run_stages(self, start_time: float) -> None:
        with self._abort_on_input_error():
            read_counts, plan = self._read_and_plan()
            self._check_metadata(plan)
        migrated_shard_count = self._cache.resumed_shard_count if self._cache else 0
        resumed_shard_count = max(len(self._list_completed("scored")), migrated_shard_count)
        self._select_precision()
        with self._abort_on_input_error(VaryingGroupError):
            self._score_shards(plan)
        counts = self._summarize(plan, read_counts)
        self._rank_users()
        timings = {
            **{f"{stage}_seconds": round(seconds, 2) for stage, seconds in self._stage_seconds.items()},
            "total_seconds": round(time.time() - start_time, 2),
            "workers": self._executor.worker_count,
            "shards": len(plan.shards),
            "shards_resumed": resumed_shard_count,
        }
        self._job.output.commit(build_run_record(self._job, self._source, plan, counts, timings))

    def _read_and_plan(self) -> tuple[dict[str, Any], ShardPlan]:
        job, source = self._job, self._source
        units = range(retry_storage_errors(source.plan_units))
        self._run_stage(
            "reading", "input part", partial(read_unit, job, source), units, self._list_completed("read")
        )
        source.verify_unchanged()
        results = list(map_in_threads(read_json, job.list_scratch_files("read")))
        counts = sum_counts(result["counts"] for result in results)
        rejected_counts = dict(counts["rejected"])
        filtered_count = rejected_counts.pop(FILTERED, 0)
        check_unparseable(counts["rows"] - filtered_count, rejected_counts, job.read_options, filtered_count)
        _require_posts(counts)
        plan_file = job.scratch / "plan.json"
        if not plan_file.exists():
            key_samples = [key_sample for result in results for key_sample in result["marks"]]
            shards, blocks = plan_shards(
                key_samples, counts["posts"], self._executor.worker_count, job.options.shard_size
            )
            spill_names = [name for result in results for name in result["spill"]]
            plan = ShardPlan(spill=spill_names, shards=shards, blocks=blocks, posts=counts["posts"])
            plan_file.write_bytes(plan.model_dump_json().encode())
        return counts, ShardPlan.model_validate_json(plan_file.read_bytes())

    def _check_metadata(self, plan: ShardPlan) -> None:
        job = self._job
        if job.metadata:
            self._run_stage("reading", "metadata check", lambda _: require_metadata_match(job, plan), [0])

    def _select_precision(self) -> None:
        """Store the run's precision, unless every worker would resolve `auto` to the same one."""
        job, cache, precision_file = self._job, self._cache, self._job.scratch / "precision"
        if precision_file.exists():
            if cache and (precision := precision_file.read_bytes().decode()) != cache.precision:
                raise InputError(
                    f"The unfinished run in {job.output.directory} has precision {precision}, but the run "
                    f"that --reuse names has {cache.precision}. Remove --reuse."
                )
        elif cache or job.options.precision == "fp32":
            precision_file.write_bytes((cache.precision if cache else "fp32").encode())
        elif not self._executor.is_homogeneous:
            self._run_stage(
                "scoring", "precision", lambda _: pin_precision(job), [0], placement=Placement.MODEL_NODE
            )

    def _score_shards(self, plan: ShardPlan) -> None:
        job = self._job
        split_blocks = [
            index for index, shards in enumerate(plan.blocks) if len(shards) > 1 and job.has_users
        ]
        sample_user = partial(sample_split_user, job, plan)
        self._run_stage(
            "sampling", "sample of block", sample_user, split_blocks, self._list_completed("surveys")
        )
        self._run_stage(
            "scoring",
            "shard",
            ShardScorer(job, plan, self._cache),
            range(len(plan.shards)),
            self._list_completed("scored"),
            placement=Placement.MODEL_POOL,
            costs=[shard.work for shard in plan.shards],
        )
        aggregate_user = partial(aggregate_split_user, job, plan)
        self._run_stage(
            "summarising", "block", aggregate_user, split_blocks, self._list_completed("profiled")
        )

    def _summarize(self, plan: ShardPlan, read_counts: dict[str, Any]) -> dict[str, Any]:
        """Write the corpus-level tables, and return the run's counts once they reconcile."""
        job = self._job
        self._run_stage(
            "summarising", "summary", lambda _: summarize_run(job, plan), [0], self._list_completed("summary")
        )
        counts = sum_counts([read_counts | {"posts": 0}, read_json(job.scratch / "summary" / "0")])
        with self._abort_on_input_error():
            _require_posts(counts)
        if counts["rows"] != (output_count := counts["posts"] + sum(counts["rejected"].values())):
            raise RunError(
                f"{job.output.directory} is damaged: {counts['rows']:,} rows were read, but {output_count:,} "
                f"were scored or rejected. Give {OUTPUT_FLAG} a new directory."
            )
        return counts

    def _rank_users(self) -> None:
        job = self._job
        part_names = {file.name for file in (job.output.get_table_root() / "users").list_files()}
        blocks = sorted(self._list_completed("users"))
        ranked = {block for block in blocks if format_part_name(job.output.run_id, block) in part_names}
        self._run_stage("summarising", "ranking of block", partial(write_ranked_users, job), blocks, ranked)

    def _run_stage(
        self,
        stage: str,
        item_name: str,
        function: StageFunction,
        items: Sequence[int],
        completed_items: Set[int] = frozenset(),
        *,
        placement: Placement = Placement.ANY_NODE,
        costs: Sequence[float] | None = None,
    ) -> None:
        """Run `function` on the remaining `items`, the most expensive first, and report progress."""
        item_costs = {item: costs[item] if costs else 1 for item in items}
        remaining = sorted(set(items) - completed_items, key=lambda item: (-item_costs[item], item))
        if not remaining:
            return
        start_time, total_cost = time.monotonic(), sum(item_costs.values())
        completed_cost = total_cost - sum(item_costs[item] for item in remaining)
        self._progress(Progress(stage, completed_cost, total_cost))
        task = RetryingTask(function, self._job.scratch / "attempts" / self._job.invocation_id, item_name)
        with closing(self._executor.run(task, remaining, placement)) as finished_items:
            for item in finished_items:
                completed_cost += item_costs[item]
                self._progress(Progress(stage, completed_cost, total_cost))
        self._stage_seconds[stage] += time.monotonic() - start_time

    def _list_completed(self, directory_name: str) -> set[int]:
        return {int(file.name) for file in self._job.list_scratch_files(directory_name)}

    @contextmanager
    def _abort_on_input_error(self, error_class: type[InputError] = InputError) -> Iterator[None]:
        """Delete the run if its input is rejected, so that the corrected command needs no --overwrite."""
        try:
            yield
        except error_class:
            self._job.output.abort_run()
            raise


def _require_posts(counts: dict[str, Any]) -> None:
    if not counts["posts"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts["rejected"].items())
        raise InputError(
            f"None of the {counts['rows']:,} rows can be scored ({reasons}). "
            "Check the columns and the selection with `ray-persona inspect`."
        )
