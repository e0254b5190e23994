"""Training on Ray: shards in the object store, and workers under Ray Train (gloo on CPUs, NCCL on GPUs)."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from threading import Thread
from typing import Any

import pyarrow as pa
import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from ray_persona.datasets.dataset import LabelledDataset
from ray_persona.datasets.shards import Shards, concat_posts
from ray_persona.errors import InputError, RunError
from ray_persona.progress import Progress, ProgressCallback
from ray_persona.runtime.capacity import require_capacity
from ray_persona.runtime.gpu import require_usable_gpu
from ray_persona.runtime.memory import tune_memory
from ray_persona.storage.location import Location
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.examples import build_training_examples
from ray_persona.training.fitting import TrainingRun, fit_model
from ray_persona.training.recipe import Recipe
from ray_persona.training.teachers import label_posts, split_into_chunks

POSTS_PER_SHARD = 500_000
POSTS_PER_TEACHER_TASK = {"cpu": 2_000, "cuda": 100_000}  # enough to amortize loading the teachers
MAX_READ_TASKS_PER_SHARD = 8
MAX_PENDING_TASKS = 64
MAX_RESTARTS = 3
POLL_INTERVAL_SECONDS = 0.5


@ray.remote
def _apply_to_shard(function: Callable[[pa.Table], Any], shard: pa.Table) -> Any:
    return function(shard)


@ray.remote
def _apply_to_rows(function: Callable[[pa.Table], Any], shard: pa.Table, start: int, end: int) -> Any:
    return function(shard[start:end])


@ray.remote
def _concat_chunks(*chunks: pa.Table) -> pa.Table:
    return concat_posts(chunks).combine_chunks()


@dataclass(frozen=True)
class RayShards:
    """Shards in the object store. Ray reconstructs a shard from its lineage if its node is lost."""

    references: list[ray.ObjectRef]
    task_resources: dict[str, float] = field(default_factory=dict)  # for each task of `map`

    def __len__(self) -> int:
        return len(self.references)

    def __getitem__(self, index: int) -> pa.Table:
        return ray.get(self.references[index])

    def map(self, transform: Callable[[pa.Table], pa.Table]) -> RayShards:
        """Submit a task per shard that applies `transform`, without waiting for the results."""
        transform_reference, task = ray.put(transform), _apply_to_shard.options(**self.task_resources)
        return RayShards([task.remote(transform_reference, shard) for shard in self.references])

    def collect[Result](self, function: Callable[[pa.Table], Result]) -> Iterator[Result]:
        """Yield `function(shard)` for each shard, in order."""
        if len(self) == 1:  # fetching one shard is faster than starting a task
            yield function(self[0])
            return
        function_reference = ray.put(function)
        for start in range(0, len(self), MAX_PENDING_TASKS):
            shards = self.references[start : start + MAX_PENDING_TASKS]
            yield from map(ray.get, [_apply_to_shard.remote(function_reference, shard) for shard in shards])

    def wait(self) -> None:
        """Block until every shard exists, so that a failed task raises its error here."""
        ray.get([_apply_to_shard.remote(len, shard) for shard in self.references])


@dataclass(frozen=True)
class WorkerGroup:
    """The training workers of an open Ray session."""

    worker_count: int
    use_gpu: bool
    is_embedded: bool

    def read_shards(self, dataset: LabelledDataset) -> RayShards:
        """Read `dataset` with Ray Data, partition it by person, and preprocess each shard."""
        dataset_reference = ray.put(dataset)

        def read_splits(split_indices: pa.Table) -> Iterator[pa.Table]:
            for split_index in split_indices["id"].to_pylist():
                yield from ray.get(dataset_reference).read_split(split_index)

        shard_count = max(1, math.ceil(dataset.estimated_rows / POSTS_PER_SHARD))
        task_count = min(dataset.split_count, MAX_READ_TASKS_PER_SHARD * shard_count)
        splits = ray.data.range(dataset.split_count, override_num_blocks=task_count)
        posts = splits.map_batches(read_splits, batch_size=None, batch_format="pyarrow")
        posts = posts.repartition(shard_count, keys=["person"]) if shard_count > 1 else posts.repartition(1)
        shards = RayShards(posts.to_arrow_refs()).map(dataset.preprocess_shard)
        # Blocks arrive in any order, but the batches must depend on the seed alone.
        first_people = list(
            shards.collect(lambda shard: (shard["person"][:1].to_pylist() or [None])[0] or "")
        )
        order = sorted(range(len(shards)), key=first_people.__getitem__)
        return RayShards([shards.references[index] for index in order])

    def label_with_teachers(
        self, shards: Shards, recipe: Recipe, cache_directory: Location, progress: ProgressCallback
    ) -> RayShards:
        """Set the labels of `shards` to the teachers' scores, in chunks that use every CPU or GPU."""
        assert isinstance(shards, RayShards)
        self._require_workers()
        device = "cuda" if self.use_gpu else "cpu"
        label = ray.put(partial(label_posts, recipe=recipe, cache_directory=cache_directory, device=device))
        task = _apply_to_rows.options(num_gpus=int(self.use_gpu))
        row_ranges = shards.collect(
            partial(split_into_chunks, task=recipe.task, chunk_size=POSTS_PER_TEACHER_TASK[device])
        )
        chunks = [
            [task.remote(label, shard, start, end) for start, end in shard_ranges]
            for shard, shard_ranges in zip(shards.references, row_ranges, strict=True)
        ]
        pending = list(chain.from_iterable(chunks))
        chunk_count = len(pending)
        while pending:
            finished, pending = ray.wait(pending, num_returns=len(pending), timeout=POLL_INTERVAL_SECONDS)
            ray.get(finished)  # raises the first failure without waiting for the other chunks
            progress(Progress("teacher", chunk_count - len(pending), chunk_count))
        return RayShards([_concat_chunks.remote(*shard_chunks) for shard_chunks in chunks])

    def train(self, runs: Sequence[TrainingRun], progress: ProgressCallback) -> list[Any]:
        """Execute `runs`, and return each `finalize`'s result. A lost worker restarts from the checkpoint.

        The runs execute in sequence on the same workers, because starting workers takes many seconds.
        """
        self._require_workers()
        # Passed by reference: Ray Train would otherwise copy the dev posts into its controller.
        references = [ray.put(run._replace(shards=self._build_example_shards(run))) for run in runs]
        storage_directory = runs[0].checkpoint_store.directory
        trainer = TorchTrainer(
            _run_worker,
            train_loop_config={"run_references": references, "working_directory": os.getcwd()},
            torch_config=_LoopbackTorchConfig() if self.is_embedded else TorchConfig(),
            scaling_config=ScalingConfig(num_workers=self.worker_count, use_gpu=self.use_gpu),
            run_config=RunConfig(
                name=f"ray-{uuid.uuid4().hex}",
                storage_path=storage_directory.path,
                storage_filesystem=storage_directory.filesystem,
                failure_config=FailureConfig(max_failures=MAX_RESTARTS),
            ),
        )
        checkpoint_stores = [run.checkpoint_store for run in runs]
        results = _run_with_progress(trainer.fit, checkpoint_stores, progress).return_value
        if isinstance(results, InputError | RunError):
            raise results
        return results

    def _require_workers(self) -> None:
        require_capacity(self.worker_count, cpus=0 if self.use_gpu else 1, gpus=int(self.use_gpu))
        if self.use_gpu and not self.is_embedded:
            require_usable_gpu()  # the cluster may have had no GPU node when the session started

    def _build_example_shards(self, run: TrainingRun) -> RayShards:
        assert isinstance(run.shards, RayShards)
        needs_gpu = self.use_gpu and bool(run.recipe.teachers) and not run.recipe.is_labelled_by_teachers
        example_shards = RayShards(run.shards.references, {"num_gpus": int(needs_gpu)}).map(
            partial(build_training_examples, recipe=run.recipe, device="cuda" if needs_gpu else "cpu")
        )
        example_shards.wait()
        return example_shards


def _run_worker(config: dict[str, Any]) -> Any:
    """Execute the runs. Return a list of their results, or the InputError or RunError that stopped them."""
    if os.path.isdir(config["working_directory"]):
        os.chdir(config["working_directory"])  # settings may hold relative paths
    tune_memory()
    results = []
    try:
        for reference in config["run_references"]:
            recipe, example_shards, dev_posts, checkpoint_store, finalize = ray.get(reference)
            fit_result = fit_model(recipe, example_shards, dev_posts, checkpoint_store, str(get_device()))
            results.append(finalize(fit_result) if fit_result else None)
    except OSError:
        raise  # a storage failure may be temporary, so Ray Train restarts from the checkpoint
    except (InputError, RunError) as error:
        return error  # Ray Train would retry it if it were raised
    return results


def _run_with_progress(
    function: Callable[[], Any], checkpoint_stores: list[CheckpointStore], progress: ProgressCallback
) -> Any:
    """Call `function` in a thread, and poll the progress of the latest run that has reported any.

    On the main thread, Ray Train would also install a SIGINT handler that exits with status 0.
    """
    future: Future[Any] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread, run_index, run_count = Thread(target=run_function, daemon=True), 0, len(checkpoint_stores)
    thread.start()
    while thread.is_alive():
        thread.join(POLL_INTERVAL_SECONDS)
        while run_index + 1 < run_count and checkpoint_stores[run_index + 1].read_progress():
            run_index += 1
        if fields := checkpoint_stores[run_index].read_progress():
            progress(Progress(f"fold {run_index + 1}/{run_count}" if run_count > 1 else "training", **fields))
    return future.result()


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Rendezvous through a file: torch's TCP store listens on all interfaces without authentication."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Initialise the process group on every worker."""
        init_method = f"file://{os.environ['RAY_TMPDIR']}/{uuid.uuid4().hex}"
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_init_process_group, backend, init_method)


def _init_process_group(backend: str, init_method: str) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(context.get_local_rank()))
    torch.distributed.init_process_group(backend, init_method, rank=rank, world_size=world_size)


class _LoopbackTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_LoopbackBackend]:
        return _LoopbackBackend
