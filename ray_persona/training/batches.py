"""Samples the batches of an epoch. They depend on the seed alone, not on the number of workers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as distributed

from ray_persona.arrays import get_column
from ray_persona.datasets.shards import Shards, get_label_matrix
from ray_persona.models.devices import to_device
from ray_persona.models.network import Network
from ray_persona.models.settings import Settings

# Examples are sorted by length within a bucket: large enough to limit padding, and small enough that batches
# differ between epochs.
BATCHES_PER_BUCKET = 20


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this worker's rank and the number of workers: (0, 1) outside a process group."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


@dataclass(frozen=True)
class TrainingBatch:
    """One worker's slice of a global batch."""

    inputs: Sequence[Any]  # from `Network.prepare`
    labels: torch.Tensor  # [examples, targets]
    weights: torch.Tensor  # [examples], divided by the global batch size


class BatchSampler:
    """Batches shards of training examples. A batch never spans two shards."""

    def __init__(self, example_shards: Shards, network: Network, settings: Settings) -> None:
        self.example_shards, self.network, self.settings = example_shards, network, settings
        self.rank, self.world_size = get_rank_and_world_size()
        self._batch_counts = [math.ceil(count / settings.batch_size) for count in example_shards.collect(len)]
        self._cached_inputs: Sequence[Any] | None = None

    def __len__(self) -> int:
        return sum(self._batch_counts)

    def sample_examples(self, max_count: int) -> tuple[Sequence[Any], np.ndarray, np.ndarray]:
        """Sample the same examples on every worker. Return their prepared inputs, labels and weights."""
        shard = self.example_shards[int(np.argmax(self._batch_counts))]
        indices = np.random.default_rng(self.settings.seed).permutation(len(shard))[:max_count]
        labels = get_label_matrix(shard, len(self.network.task.targets))
        weights = get_column(shard, "weight").to_numpy()
        return self._prepare_inputs(get_column(shard, "input"), indices), labels[indices], weights[indices]

    def iter_epoch(self, epoch: int, skip_count: int) -> Iterator[TrainingBatch]:
        """Yield this worker's slice of each batch of `epoch`, after the first `skip_count` batches."""
        shard_order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(self._batch_counts))
        for shard_index in shard_order.tolist():
            if skip_count < self._batch_counts[shard_index]:
                yield from self._iter_shard(shard_index, epoch, skip_count)
            skip_count = max(skip_count - self._batch_counts[shard_index], 0)

    def _iter_shard(self, shard_index: int, epoch: int, skip_count: int) -> Iterator[TrainingBatch]:
        shard, batch_size = self.example_shards[shard_index], self.settings.batch_size
        inputs, labels = get_column(shard, "input"), get_label_matrix(shard, len(self.network.task.targets))
        weights = get_column(shard, "weight").to_numpy() / batch_size
        rng = np.random.default_rng([self.settings.seed, epoch, shard_index])
        order = rng.permutation(len(shard))
        if not self.network.task.per_user:
            bucket_indices = np.arange(len(order)) // (batch_size * BATCHES_PER_BUCKET)
            order = order[np.lexsort((get_column(shard, "length").to_numpy()[order], bucket_indices))]
        for batch_index in rng.permutation(self._batch_counts[shard_index])[skip_count:]:
            global_indices = order[batch_index * batch_size : (batch_index + 1) * batch_size]
            if len(global_indices) > self.rank:
                indices, multiplier = global_indices[self.rank :: self.world_size], 1
            else:  # a worker with no example must still join the all-reduce, so it gets one of weight 0
                indices, multiplier = global_indices[:1], 0
            yield TrainingBatch(
                self._prepare_inputs(inputs, indices),
                to_device(labels[indices], self.network.device),
                to_device(weights[indices] * multiplier, self.network.device),
            )

    def _prepare_inputs(self, inputs: pa.Array, indices: np.ndarray) -> Sequence[Any]:
        if sum(map(bool, self._batch_counts)) > 1:  # several shards are too large to cache
            return self.network.prepare(inputs.take(indices))
        if self._cached_inputs is None:
            self._cached_inputs = self.network.prepare(inputs)
        return [self._cached_inputs[index] for index in indices]
