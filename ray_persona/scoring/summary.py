"""The reduction over all shards and blocks: norms, group tables and the counts of `run.json`."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa

from ray_persona.corpus.posts import REJECTED_SCHEMA
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.disclosure import build_publishable_tables, suppress_user_totals
from ray_persona.profiles.groups import build_group_rows, fill_missing_sums, sum_observations
from ray_persona.profiles.norms import Norms
from ray_persona.profiles.reliability import compute_moments
from ray_persona.profiles.sums import sum_by_keys
from ray_persona.scoring.aggregation import write_ranked_users
from ray_persona.scoring.duplicates import (
    get_observation_path,
    read_independent_observations,
    read_partitions,
)
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.plan import ShardPlan
from ray_persona.storage.files import map_in_threads, read_arrow, read_json, write_json, write_parquet

_MAX_USERS_RANKED_INLINE = 50_000  # ranking this many takes less time than scheduling tasks for it


def summarize_run(job: ScoringJob, plan: ShardPlan) -> None:
    """Write the group tables, the norms and the summed counts."""
    count_files = job.list_scratch_files("scored") + job.list_scratch_files("profiled")
    counts = sum_counts(map_in_threads(read_json, count_files))
    row_counts = counts.pop("observations", {})
    if job.has_users:
        counts["moments"] = {config.name: _sum_moments(job, config, row_counts) for config in job.configs}
    varying_names = list(counts.get("varying", {}))
    write_json(job.varying_names_file, varying_names)
    configs = {table: job.get_group_configs(table, varying_names) for table in job.group_tables}
    sums = {table: _sum_groups(job, table, configs[table], row_counts) for table in job.group_tables}
    for table, rows in _build_group_tables(job, sums, configs).items():
        write_parquet(job.output.get_part_file(table, 0), rows)
        counts[table] = {"written": len(rows), "hidden": len(sums[table]) - len(rows)}
    if job.options.groups_only:
        suppress_user_totals(counts)
    if norm_files := job.list_scratch_files("norms"):
        norms = reduce(add, map(Norms.from_table, map_in_threads(read_arrow, norm_files)))
        write_parquet(job.output.get_part_file("norms", 0), norms.to_table())
        if counts["users"] <= _MAX_USERS_RANKED_INLINE:
            for file in job.list_scratch_files("users"):
                write_ranked_users(job, int(file.name))
    if job.writes_individual_rows:  # so that `rejected/` is readable even if no row was rejected
        write_parquet(job.output.get_part_file("rejected", len(plan.shards)), REJECTED_SCHEMA.empty_table())
    write_json(job.scratch / "summary" / "0", counts)


def sum_counts(counts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Add up nested dictionaries of numbers and arrays, key by key."""
    return reduce(_add_counts, counts, {})


def _add_counts(left: Any, right: Any) -> Any:
    if isinstance(right, dict):
        return left | {
            key: _add_counts(left[key], value) if key in left else value for key, value in right.items()
        }
    return np.add(left, right) if isinstance(right, list) else left + right


def _sum_moments(job: ScoringJob, config: ModelConfig, row_counts: dict[str, int]) -> np.ndarray:
    path = get_observation_path(job, "reliability", config)
    partitions = read_partitions(job.list_scratch_files(path), row_counts[path])
    return compute_moments(config, partitions, by_posts=not job.options.groups_only)


def _sum_groups(
    job: ScoringJob, table: str, configs: list[ModelConfig], row_counts: dict[str, int]
) -> pa.Table:
    """Return a row per key of `table`, with its member counts and each model's sums over observations."""
    keys = list(job.group_tables[table])

    def read_partial_sums() -> Iterator[pa.Table]:
        yield from map_in_threads(read_arrow, job.list_scratch_files(table))
        for config in configs:
            path = get_observation_path(job, table, config)
            files = job.list_scratch_files(path)
            for rows in read_independent_observations(job.scratch / path, files, row_counts[path], keys):
                yield sum_observations(rows, config, keys)

    return fill_missing_sums(_merge_sums(read_partial_sums(), keys), configs)


def _merge_sums(partial_sums: Iterable[pa.Table], keys: list[str]) -> pa.Table:
    pending: list[pa.Table] = []
    for table in partial_sums:
        pending.append(table)
        if sum(map(len, pending)) > 2 * len(pending[0]):  # merge on doubling, for amortised linear time
            pending = [sum_by_keys(pa.concat_tables(pending, promote_options="default"), keys)]
    return sum_by_keys(pa.concat_tables(pending, promote_options="default"), keys)


def _build_group_tables(
    job: ScoringJob, sums: dict[str, pa.Table], configs: dict[str, list[ModelConfig]]
) -> dict[str, pa.Table]:
    if job.options.groups_only:
        files = job.list_scratch_files("memberships")
        return build_publishable_tables(sums, job.group_tables, configs, lambda: map(read_arrow, files))
    return {table: build_group_rows(sums[table], configs[table], job.group_tables[table]) for table in sums}
