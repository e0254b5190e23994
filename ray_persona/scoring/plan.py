"""Partitioning of the spill's key range into shards of about equal work."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from ray_persona.arrays import compute_ranks_in_runs, mark_run_starts
from ray_persona.scoring.spill import KEY_LIMIT, USER_SPAN

# One unit of work is one short post through the per-post models.
_SHORT_POST_BYTES = 250
_SAMPLED_POST_WORK = 8  # a per-user transformer also reads such a post
_MIN_SHARD_WORK, _MAX_SHARD_WORK = 2_000, 100_000
_MAX_SHARD_COUNT = 4096  # beyond this the shards grow instead, because each one reads every spill file
_KEY_SAMPLES_PER_FILE = 256

KeySample = tuple[int, float]  # a key, and the amount of work that it represents


class Shard(BaseModel):
    """The posts with `low <= key < high`, and their estimated work."""

    low: int
    high: int
    work: float


class ShardPlan(BaseModel):
    """The content of `plan.json`.

    A block is a list of shards that together hold complete users: one shard, or all those of a split user.
    """

    spill: list[str]  # file names
    shards: list[Shard]
    blocks: list[list[int]]
    posts: int

    def find_block(self, shard_index: int) -> int:
        """Return the index of the block that contains the shard."""
        return next(index for index, block in enumerate(self.blocks) if block[0] <= shard_index <= block[-1])


def sample_keys(posts: pa.Table, posts_per_user: int, seed: int) -> list[KeySample]:
    """Sample the keys of sorted `posts` at equal steps of work. `posts_per_user` of each user cost more."""
    keys = posts["_key"].to_numpy()
    work = np.maximum(pc.binary_length(posts["_masked"]).to_numpy() / _SHORT_POST_BYTES, 1)
    users = keys // USER_SPAN
    work += _SAMPLED_POST_WORK * (compute_ranks_in_runs(mark_run_starts(users)) < posts_per_user)
    cumulative_work, sample_count = np.cumsum(work), min(_KEY_SAMPLES_PER_FILE, len(posts))
    step = float(cumulative_work[-1] / sample_count)
    # All files have the same key distribution, so without a random offset they would sample the same keys.
    offsets = (np.arange(sample_count) + np.random.default_rng(seed).random()) * step
    indices = np.minimum(cumulative_work.searchsorted(offsets), len(keys) - 1)
    return [(key, step) for key in keys[indices].tolist()]


def plan_shards(
    key_samples: Sequence[KeySample], post_count: int, worker_count: int, shard_size: int | None
) -> tuple[list[Shard], list[list[int]]]:
    """Return the shards and the blocks. Later shards are smaller, so that the workers finish together."""
    keys, key_indices = np.unique(np.array([key for key, _ in key_samples], np.uint64), return_inverse=True)
    work_by_key = np.bincount(key_indices, [work for _, work in key_samples])
    cumulative_work = np.concatenate([[0], np.cumsum(work_by_key)])
    total_work = cumulative_work[-1]
    if shard_size:
        max_work = shard_size * total_work / post_count
    else:
        max_work = max(_MAX_SHARD_WORK, total_work / _MAX_SHARD_COUNT)

    def get_work_before(key: int) -> float:
        return float(cumulative_work[keys.searchsorted(np.uint64(key))] if key < KEY_LIMIT else total_work)

    bounds = [0]
    while bounds[-1] < KEY_LIMIT:
        low = bounds[-1]
        planned_work = get_work_before(low)
        balanced_work = (total_work - planned_work) / (2 * worker_count) if worker_count > 1 else math.inf
        target_work = min(max_work, max(balanced_work, _MIN_SHARD_WORK))
        next_index = max(
            int(cumulative_work.searchsorted(planned_work + target_work)),
            int(keys.searchsorted(np.uint64(low), "right")),
        )
        high = int(keys[next_index]) if next_index < len(keys) else KEY_LIMIT
        user_start = high // USER_SPAN * USER_SPAN
        if low % USER_SPAN:  # inside a split user, whose block contains no other user
            high = min(high, (low // USER_SPAN + 1) * USER_SPAN)
        elif user_start > low:
            high = user_start
        elif get_work_before(user_start + USER_SPAN) - planned_work <= 2 * max_work:
            high = user_start + USER_SPAN
        bounds.append(high)
    shards = [
        Shard(low=low, high=high, work=get_work_before(high) - get_work_before(low))
        for low, high in pairwise(bounds)
    ]
    block_starts = [index for index, shard in enumerate(shards) if shard.low % USER_SPAN == 0]
    return shards, [list(range(start, end)) for start, end in pairwise([*block_starts, len(shards)])]
