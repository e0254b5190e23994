"""The Ray side of scoring. Only item indices pass through Ray: the stages read and write files."""

import pickle
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from itertools import islice
from typing import Any

import pyarrow as pa
import ray

from ray_persona.corpus.options import ReadOptions
from ray_persona.errors import InputError, RunError
from ray_persona.models.config import list_shared_locations
from ray_persona.runtime.capacity import require_capacity
from ray_persona.runtime.memory import tune_memory
from ray_persona.runtime.ray_patches import reduce_scheduler_polling
from ray_persona.runtime.session import RayOptions, Session
from ray_persona.runtime.visibility import require_shared, require_visible
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.pipeline import Placement, StageFunction
from ray_persona.scoring.sources import PostSource, TableSource, hash_table
from ray_persona.storage.location import Location

_MAX_CHECKED_INPUTS = 8
_MAX_TASK_THREADS = 4
_MAX_TASKS_IN_FLIGHT = 2048  # running or waiting for a CPU
_CANCEL_TIMEOUT_SECONDS = 10


class RayExecutor:
    """An Executor that uses Ray tasks, and a Ray Data actor pool for the models."""

    def __init__(self, job: ScoringJob, source: PostSource, session: Session, options: RayOptions) -> None:
        gpu_fraction = job.options.gpu_share
        self.is_homogeneous = self._is_embedded = session.embedded
        self.worker_count = options.workers or session.workers * int(1 / gpu_fraction + 1e-9)
        self._max_workers = self.worker_count if session.embedded else options.workers
        self._uses_gpu = options.gpu
        self._actor_resources: dict[str, Any] = (
            {"num_cpus": 0, "num_gpus": gpu_fraction} if options.gpu else {"num_cpus": 1}
        )
        # Ray gives torch one thread for each CPU that the task reserves.
        thread_count = min(self.worker_count, _MAX_TASK_THREADS) if session.embedded else 1
        self._model_task_resources = self._actor_resources if options.gpu else {"num_cpus": thread_count}
        if options.gpu or not session.embedded:
            require_capacity(
                options.workers or 1,
                cpus=0 if options.gpu else 1,
                gpus=gpu_fraction * options.gpu,
                spare_cpus=int(options.gpu),
            )
        if not session.embedded:
            _require_storage_access(job, source)

    def run(self, function: StageFunction, items: Sequence[int], placement: Placement) -> Generator[int]:
        """Call `function` on each item, and yield the items as they finish. Closing cancels the rest."""
        match placement:
            case Placement.ANY_NODE:
                return self._run_tasks(function, items, {})
            case Placement.MODEL_NODE:
                return self._run_tasks(function, items, self._model_task_resources)
            case Placement.MODEL_POOL:
                return self._run_actor_pool(function, items)

    def _run_tasks(
        self, function: StageFunction, items: Sequence[int], resources: dict[str, Any]
    ) -> Generator[int]:
        """Use plain tasks, which start immediately, whereas Ray Data takes seconds."""
        # With num_gpus here rather than in `.options`, Ray ends the worker after the task, freeing the GPU.
        task, function_ref = ray.remote(max_retries=-1, **resources)(_run_item), ray.put(function)
        max_in_flight = _MAX_TASKS_IN_FLIGHT if self._uses_gpu else self._max_workers or _MAX_TASKS_IN_FLIGHT
        pending_items = iter(items)
        in_flight: list[ray.ObjectRef] = []
        try:
            for _ in items:
                next_items = islice(pending_items, max_in_flight - len(in_flight))
                in_flight += [task.remote(function_ref, item, self._is_embedded) for item in next_items]
                (finished,), in_flight = ray.wait(in_flight)
                yield ray.get(finished)
        finally:
            for task_ref in in_flight:  # the caller's Ray may outlive this call
                ray.cancel(task_ref, force=True)
            if in_flight:  # so that no task writes to the output directory after its cleanup
                ray.wait(in_flight, num_returns=len(in_flight), timeout=_CANCEL_TIMEOUT_SECONDS)

    def _run_actor_pool(self, function: StageFunction, items: Sequence[int]) -> Generator[int]:
        from ray import data

        max_size = min(self._max_workers or len(items), len(items))
        # One shard per actor at a time: none queues behind a slow one, and a crash loses only one.
        pool = data.ActorPoolStrategy(
            min_size=max_size if self._is_embedded else 1,
            initial_size=min(self.worker_count, max_size),
            max_size=max_size,
            max_tasks_in_flight_per_actor=1,
        )
        with reduce_scheduler_polling() if self._is_embedded else nullcontext():
            dataset = data.from_blocks([pa.table({"item": [item]}) for item in items])
            # A long task is not a failure, and RetryingTask ends one that keeps crashing.
            dataset.context.execution_no_progress_timeout_s = -1
            # By default a pool grows only when tasks queue at its actors, which never happens here.
            dataset.context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.9
            # Each block has one row. Ray rejects batch_size=None together with num_gpus.
            batching: dict[str, Any] = {"batch_format": "pyarrow", "batch_size": 1}
            results: Any = dataset.map_batches(
                PoolActor, compute=pool, fn_constructor_args=(function,), **batching, **self._actor_resources
            )
            with closing(iter(results.iter_batches(prefetch_batches=0, **batching))) as batches:
                for row in (row for batch in batches for row in batch.to_pylist()):
                    if row["error"]:
                        raise pickle.loads(row["error"])
                    yield row["item"]


class PoolActor:
    """Runs a stage function on the `item` column of each batch, and adds an `error` column."""

    def __init__(self, function: StageFunction) -> None:
        tune_memory()
        self._function = function

    def __call__(self, batch: pa.Table) -> pa.Table:
        errors = [self._capture_error(item) for item in batch["item"].to_pylist()]
        return batch.append_column("error", pa.array(errors, pa.binary()))

    def _capture_error(self, item: int) -> bytes | None:
        """Return the pickled error: Ray Data ends its actors when the reader stops, but not on a failure."""
        try:
            self._function(item)
        except (InputError, RunError) as error:
            return pickle.dumps(error)
        return None


def open_ray_dataset(dataset: ray.data.Dataset, options: ReadOptions) -> TableSource:
    """Materialize `dataset` as a source. Its blocks stay in the object store, and bypass the driver."""
    arrow_dataset = dataset.map_batches(lambda table: table, batch_format="pyarrow", batch_size=None)
    arrow_dataset.context.execution_options.preserve_order = True  # so that row indices are the input's
    block_refs = arrow_dataset.materialize().to_arrow_refs()
    describe_block = ray.remote(_describe_block)
    descriptions = ray.get([describe_block.remote(block_ref) for block_ref in block_refs])
    non_empty_blocks = [
        (block_ref, row_count, digest, schema)
        for block_ref, (row_count, digest, schema) in zip(block_refs, descriptions, strict=True)
        if row_count
    ]
    if not non_empty_blocks:
        raise InputError("The input is empty: the Dataset has no rows. Pass a Dataset with a row per post.")
    block_refs, row_counts, digests, schemas = map(list, zip(*non_empty_blocks, strict=True))
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The Dataset's blocks have incompatible schemas ({error}). Give each column one type."
        ) from None

    def fetch_block(block_ref: ray.ObjectRef) -> pa.Table:
        return pa.concat_tables([schema.empty_table(), ray.get(block_ref)], promote_options="permissive")

    return TableSource(block_refs, row_counts, digests, fetch_block, options)


def _describe_block(table: pa.Table) -> tuple[int, str, pa.Schema]:
    return len(table), hash_table(table), table.schema


def _require_storage_access(job: ScoringJob, source: PostSource) -> None:
    """Check that every node can read the inputs and shares the output directory."""
    locations = source.files[:_MAX_CHECKED_INPUTS]
    locations += list_shared_locations(job.model_sources)
    if job.options.reuse:
        locations.append(Location.from_path(job.options.reuse))
    require_visible(*locations)
    require_shared(job.output.directory)


def _run_item(function: StageFunction, item: int, is_embedded: bool) -> int:
    if is_embedded:  # on a shared cluster, the worker process also runs other users' tasks
        tune_memory()
    function(item)
    return item
