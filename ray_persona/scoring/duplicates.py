"""An external sort of observations by fingerprint, which merges duplicate users in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ray_persona.models.config import ModelConfig
from ray_persona.profiles.observations import FINGERPRINT, ROW_FINGERPRINT, merge_duplicates
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.spill import KEY_LIMIT, read_key_range, write_spill
from ray_persona.storage.location import Location

PARTITION_ROWS = 200_000


def get_observation_path(job: ScoringJob, table: str, config: ModelConfig) -> str:
    """Return the directory, relative to `job.scratch`, of one model's observations for `table`."""
    return f"observations/{table}-{job.configs.index(config)}"


def write_observations(file: Location, observations: pa.Table) -> None:
    """Write `observations` sorted by fingerprint."""
    if len(observations):
        write_spill(file, observations.take(np.argsort(observations[FINGERPRINT].to_numpy(), kind="stable")))


def read_partitions(files: Sequence[Location], row_count: int) -> Iterator[pa.Table]:
    """Yield the `row_count` rows of `files` in partitions that each hold a range of fingerprints."""
    if files:
        partition_count = -(-row_count // PARTITION_ROWS)
        bounds = (KEY_LIMIT * index // partition_count for index in range(partition_count + 1))
        for low, high in pairwise(bounds):
            if len(partition := read_key_range(files, low, high)):
                yield partition


def read_independent_observations(
    directory: Location, files: Sequence[Location], row_count: int, keys: Sequence[str]
) -> Iterator[pa.Table]:
    """Merge the users whose complete sets of texts are equal, then those whose sets within the row are.

    The results of the first step are written to `directory`.
    """
    merged_files = []
    for index, partition in enumerate(read_partitions(files, row_count)):
        merged = merge_duplicates(partition, keys).drop_columns(FINGERPRINT)
        merged_files.append(directory / f"merged-{index}")
        write_observations(
            merged_files[-1], merge_duplicates(merged.rename_columns({ROW_FINGERPRINT: FINGERPRINT}), keys)
        )
    for partition in read_partitions(merged_files, row_count):
        yield merge_duplicates(partition, keys)
