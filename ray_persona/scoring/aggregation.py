"""Aggregation of a block of complete users into their rows, and into sums that are additive across blocks."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from ray_persona.arrays import concat_columns
from ray_persona.errors import InputError
from ray_persona.profiles.attributes import merge_constant_columns
from ray_persona.profiles.disclosure import build_memberships
from ray_persona.profiles.groups import (
    build_observations,
    build_period_rows,
    count_group_members,
    drop_missing_keys,
    sum_by_user,
)
from ray_persona.profiles.norms import Norms
from ray_persona.profiles.observations import compute_fingerprints, format_text_set_column, merge_duplicates
from ray_persona.profiles.reliability import build_split_halves
from ray_persona.profiles.run import format_part_name
from ray_persona.profiles.sums import sum_by_keys
from ray_persona.profiles.users import add_percentiles, build_user_rows, compute_norms, get_user_indices
from ray_persona.scoring.duplicates import get_observation_path, write_observations
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.metadata import look_up_users
from ray_persona.scoring.plan import ShardPlan
from ray_persona.storage.files import (
    read_arrow,
    read_json,
    read_parquet,
    write_arrow,
    write_json,
    write_parquet,
)


class VaryingGroupError(InputError):
    """A `--group-by` column varies within a user, and every model is a per-user model."""


def aggregate_block(
    job: ScoringJob,
    block_index: int,
    sums: pa.Table,
    text_hashes: pa.Table,
    kept_values: pa.Table,
    user_scores: pa.Table,
) -> None:
    """Write a block's users, observations and counts.

    `sums` has a row per user, group and period, and `kept_values` comes from `select_constant_columns`.
    """
    varying_names = [name for name in job.kept_output_names.values() if name not in kept_values.column_names]
    _require_group_models(job, varying_names)
    file_name, per_post_configs = str(block_index), job.per_post_configs
    user_totals = sum_by_keys(sums, ["user_id"]) if job.group_tables else sums
    users = build_user_rows(job.configs, user_totals, user_scores)
    fingerprints = compute_fingerprints(text_hashes)
    metadata_values, matched_count = pa.table({}), 0
    if job.metadata:
        metadata_values, matched_count = look_up_users(
            job.metadata_file, users["user_id"], job.metadata_names
        )
    if job.writes_individual_rows and len(users):
        text_sets = _build_text_set_columns(job, users, fingerprints)
        kept_columns = _build_kept_columns(job, users, kept_values)
        write_arrow(
            job.scratch / "users" / file_name, concat_columns(users, text_sets, metadata_values, kept_columns)
        )
        write_arrow(job.scratch / "norms" / file_name, compute_norms(users, job.configs).to_table())
        if job.options.period:
            part_file = job.output.get_part_file("periods", block_index)
            write_parquet(part_file, build_period_rows(sums, per_post_configs))

    observations = {
        get_observation_path(job, "reliability", config): build_split_halves(
            config, users, user_totals, user_scores, fingerprints[f"fingerprint:{config.name}"]
        )
        for config in job.configs
    }
    for table, key_names in job.group_tables.items():
        keys, configs = list(key_names), job.get_group_configs(table, varying_names)
        user_sums = sum_by_user(keys, sums)
        member_counts = count_group_members(user_sums, users, configs, keys)
        write_arrow(job.scratch / table / file_name, member_counts)
        user_indices = get_user_indices(user_sums, users)
        per_user_names = [name for config in configs if config.per_user for name in config.score_columns]
        user_sums = concat_columns(user_sums, users.select(per_user_names).take(user_indices))
        user_fingerprints = fingerprints.take(user_indices)
        row_fingerprints = compute_fingerprints(drop_missing_keys(text_hashes, keys), keys)
        for config in configs:
            column = f"fingerprint:{config.name}"
            rows = build_observations(
                user_sums, config, keys, user_fingerprints[column], row_fingerprints[column]
            )
            observations[get_observation_path(job, table, config)] = merge_duplicates(rows, keys)
    for path, rows in observations.items():
        write_observations(job.scratch / path / file_name, rows)

    if job.options.groups_only:
        keys = list(dict.fromkeys(key for key_names in job.group_tables.values() for key in key_names))
        memberships = build_memberships(sums, fingerprints, per_post_configs, keys)
        write_arrow(job.scratch / "memberships" / file_name, memberships)
    counts = {
        "users": len(users),
        "matched_users": matched_count,
        "varying": dict.fromkeys(varying_names, 1),
        "languages": Counter(users["language"].drop_null().to_pylist()),
        "statuses": {
            config.name: Counter(users[f"{config.name}_status"].to_pylist()) for config in job.configs
        },
        "observations": {path: len(rows) for path, rows in observations.items()},
    }
    write_json(job.scratch / "profiled" / file_name, counts)


def _require_group_models(job: ScoringJob, varying_names: Sequence[str]) -> None:
    if job.group_keys and not job.get_group_configs("groups", varying_names):
        name = next(name for name in job.group_keys.values() if name in varying_names)
        raise VaryingGroupError(
            f"--group-by {name} varies within a user, so it needs a model that scores posts. "
            "Add one with --model, or name a column with one value per user."
        )


def _build_text_set_columns(job: ScoringJob, users: pa.Table, fingerprints: pa.Table) -> pa.Table:
    """Return each model's fingerprints as text, with null for a user of whom it read no post."""
    columns = {}
    for config in job.configs:
        texts = [f"{value:016x}" for value in fingerprints[f"fingerprint:{config.name}"].to_pylist()]
        hashes = pa.array(texts, pa.string(), mask=users[f"{config.name}_n_posts"].to_numpy() == 0)
        name = format_text_set_column(config.name)
        columns[name] = job.pseudonymizer.hash_values(hashes) if job.pseudonymizer else hashes
    return pa.table(columns)


def _build_kept_columns(job: ScoringJob, users: pa.Table, kept_values: pa.Table) -> pa.Table:
    rows = kept_values.take(get_user_indices(users, kept_values))
    names = job.kept_user_names
    return pa.table({names[name]: rows[name] for name in names if name in rows.column_names})


def write_partial_sums(
    job: ScoringJob,
    shard_index: int,
    sums: pa.Table,
    text_hashes: pa.Table,
    kept_values: pa.Table,
    user_scores: pa.Table | None,
) -> None:
    """Store one shard's sums for a split user. Only the user's first shard has `user_scores`."""
    write_arrow(job.scratch / "sums" / str(shard_index), sums)
    write_arrow(job.scratch / "text hashes" / str(shard_index), text_hashes)
    write_arrow(job.scratch / "kept values" / str(shard_index), kept_values)
    if user_scores is not None:
        write_arrow(job.scratch / "user scores" / str(shard_index), user_scores)


def aggregate_split_user(job: ScoringJob, plan: ShardPlan, block_index: int) -> None:
    """Add up the partial sums of a split user, and aggregate their block."""
    shard_indices = plan.blocks[block_index]
    sums, text_hashes = (
        pa.concat_tables(read_arrow(job.scratch / directory / str(index)) for index in shard_indices)
        for directory in ("sums", "text hashes")
    )
    keys = [name for name in sums.column_names if ":" not in name]
    user_scores = read_arrow(job.scratch / "user scores" / str(shard_indices[0]))
    kept_values = merge_constant_columns(
        [read_arrow(job.scratch / "kept values" / str(index)) for index in shard_indices]
    )
    aggregate_block(job, block_index, sum_by_keys(sums, keys), text_hashes, kept_values, user_scores)


def write_ranked_users(job: ScoringJob, block_index: int) -> None:
    """Write a block's part of `users/`. This runs last: its percentiles and columns depend on all users."""
    table_root, run_id = job.output.get_table_root(), job.output.run_id
    norms = job.norms or Norms.from_table(read_parquet(table_root / "norms" / format_part_name(run_id, 0)))
    users = add_percentiles(read_arrow(job.scratch / "users" / str(block_index)), job.configs, norms)
    varying_names = read_json(job.varying_names_file)
    dropped_names = {user_name for name, user_name in job.kept_user_names.items() if name in varying_names}
    users = users.drop_columns([name for name in users.column_names if name in dropped_names])
    write_parquet(table_root / "users" / format_part_name(run_id, block_index), users)
