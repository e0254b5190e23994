"""The rows of `periods/`, `groups/` and `trends/`: profiles by period and statistics of groups of users."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.models.config import ModelConfig
from ray_persona.profiles.observations import FINGERPRINT, ROW_FINGERPRINT
from ray_persona.profiles.sums import (
    compute_half_widths,
    compute_means_and_errors,
    compute_sum_terms,
    sum_by_keys,
    to_float_column,
    to_matrix,
)
from ray_persona.profiles.users import THIN, get_user_indices

Period = Literal["day", "week", "month", "year"]


def compute_period_starts(times: pa.ChunkedArray, period: Period) -> pa.ChunkedArray:
    """Return the UTC date on which the `period` of each time starts. A week starts on Monday."""
    return pc.floor_temporal(times, unit=period).cast(pa.date32())


def drop_missing_keys(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Drop the rows in which one of `keys` is null or NaN."""
    for key in keys:
        table = table.filter(pc.invert(pc.is_null(table[key], nan_is_null=True)))
    return table


def sum_by_user(keys: Sequence[str], sums: pa.Table) -> pa.Table:
    """Sum by user and `keys`, excluding the rows in which one of `keys` is missing."""
    return sum_by_keys(drop_missing_keys(sums, keys), ["user_id", *keys])


def build_period_rows(sums: pa.Table, configs: Sequence[ModelConfig]) -> pa.Table:
    """Return the rows of `periods/`: each user's mean scores and standard errors per period."""
    sums = sum_by_user(["period"], sums)
    columns = {name: sums[name] for name in ("user_id", "period")}
    columns |= {"n_posts": sums["all:posts"], "n_words": sums["all:words"]}
    for config in configs:
        columns[f"{config.name}_n_posts"] = sums[f"count:{config.name}"]
        means, errors = compute_means_and_errors(sums, config)
        for name, mean, error in zip(config.score_columns, means, errors, strict=True):
            columns |= {name: to_float_column(mean), f"{name}_se": to_float_column(error)}
    return pa.table(columns)


def count_group_members(
    user_sums: pa.Table, users: pa.Table, configs: Sequence[ModelConfig], keys: Sequence[str]
) -> pa.Table:
    """Count the users and posts of each group of `keys`.

    `user_sums` comes from `sum_by_user`, and `users` from `build_user_rows`.
    `thin:<model>` counts thin users, and `exclusive:<model>` the users scored in no other group.
    """
    user_indices = get_user_indices(user_sums, users)
    columns = {key: user_sums[key] for key in keys}
    columns |= {"all:users": np.ones(len(user_sums), np.int64), "all:posts": user_sums["all:posts"]}
    for config in configs:
        is_scored = user_sums[f"count:{config.name}"].to_numpy() > 0
        is_thin = pc.equal(users[f"{config.name}_status"], THIN).to_numpy()[user_indices]
        is_exclusive = np.bincount(user_indices[is_scored], minlength=len(users))[user_indices] == 1
        columns[f"thin:{config.name}"] = (is_scored & is_thin).astype(np.int64)
        columns[f"exclusive:{config.name}"] = (is_scored & is_exclusive).astype(np.int64)
    return sum_by_keys(pa.table(columns), keys)


def find_row_indices(table: pa.Table, reference: pa.Table, keys: Sequence[str]) -> np.ndarray:
    """Return the index of the row of `reference` that has the same `keys` as each row of `table`, or -1."""
    if not len(reference):
        return np.full(len(table), -1)
    row_count = len(reference)
    codes = np.zeros(row_count + len(table), np.int64)  # of the rows of `reference`, then of `table`
    for key in keys:
        values = np.concatenate([_find_indices(rows[key], reference[key]) for rows in (reference, table)])
        pairs = pa.array(np.where((codes < 0) | (values < 0), -1, codes * row_count + values))
        codes = _find_indices(pairs, pairs[:row_count])
    return codes[row_count:]


def _find_indices(values: pa.Array | pa.ChunkedArray, value_set: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the index of each value's first occurrence in `value_set`, or -1."""
    return pc.fill_null(pc.index_in(values, value_set), -1).to_numpy().astype(np.int64)


def build_observations(
    user_sums: pa.Table,
    config: ModelConfig,
    keys: Sequence[str],
    user_fingerprints: pa.ChunkedArray,
    row_fingerprints: pa.ChunkedArray,
) -> pa.Table:
    """Return the mean scores of each row of `user_sums` that the model scored, for `merge_duplicates`.

    For a per-user model, `user_sums` must also have its score columns.
    """
    if config.per_user:
        means = to_matrix(user_sums, config.score_columns)
    else:
        means, _ = compute_means_and_errors(user_sums, config)
    columns = {key: user_sums[key] for key in keys}
    columns |= {FINGERPRINT: user_fingerprints, ROW_FINGERPRINT: row_fingerprints}
    columns[f"users:{config.name}"] = np.ones(len(user_sums), np.int64)
    columns |= {f"total:{name}": mean for name, mean in zip(config.score_columns, means, strict=True)}
    return pa.table(columns).filter(pc.greater(user_sums[f"count:{config.name}"], 0))


def sum_observations(observations: pa.Table, config: ModelConfig, keys: Sequence[str]) -> pa.Table:
    """Sum merged observations by `keys`. `count:`, `sum:` and `squares:` take each observation once."""
    user_counts = observations[f"users:{config.name}"].to_numpy()
    means = to_matrix(observations, [f"total:{name}" for name in config.score_columns]) / user_counts
    columns = {name: observations[name] for name in observations.column_names if name != FINGERPRINT}
    columns |= compute_sum_terms(pa.table(list(means), config.score_columns), config)
    columns[f"squared users:{config.name}"] = user_counts**2
    return sum_by_keys(pa.table(columns), keys)


def fill_missing_sums(sums: pa.Table, configs: Sequence[ModelConfig]) -> pa.Table:
    """Fill the columns of `sum_observations` with 0 wherever a model has no observation."""
    columns = dict(zip(sums.column_names, sums.columns, strict=True))
    for config in configs:
        names = [f"{term}:{config.name}" for term in ("users", "count", "squared users")]
        names += [f"{term}:{name}" for term in ("total", "sum", "squares") for name in config.score_columns]
        for name in names:
            columns[name] = pc.fill_null(columns.get(name, pa.nulls(len(sums), pa.int64())), 0)
    return pa.table(columns)


def build_group_rows(sums: pa.Table, configs: Sequence[ModelConfig], names: dict[str, str]) -> pa.Table:
    """Return the rows of `groups/` or `trends/`. `names` maps each key to its output column."""
    columns: dict[str, Any] = {name: sums[key] for key, name in names.items()}
    columns |= {"n_users": sums["all:users"], "n_posts": sums["all:posts"]}
    for config in configs:
        columns |= compute_model_columns(sums, config)
    return pa.table(columns)


def compute_model_columns(sums: pa.Table, config: ModelConfig) -> dict[str, Any]:
    """Return one model's columns of `groups/` or `trends/`.

    The mean over users weights each independent observation by its number of users. Its standard error is
    therefore the standard deviation between observations over the root of Kish's effective sample size.
    """
    user_counts, observation_counts, squared_counts = (
        sums[f"{term}:{config.name}"].to_numpy() for term in ("users", "count", "squared users")
    )
    divisors = np.where(user_counts > 0, user_counts, np.nan)
    effective_counts = divisors**2 / squared_counts
    means = to_matrix(sums, [f"total:{name}" for name in config.score_columns]) / divisors
    errors = compute_means_and_errors(sums, config)[1] * np.sqrt(observation_counts / effective_counts)
    half_widths = compute_half_widths(errors, observation_counts)
    lows, highs = np.clip([means - half_widths, means + half_widths], *get_score_bounds(config.task))
    columns = {
        f"{config.name}_n_users": pa.array(user_counts),
        f"{config.name}_n_thin_users": sums[f"thin:{config.name}"],
        f"{config.name}_n_independent": pa.array(observation_counts),
        f"{config.name}_n_effective": to_float_column(np.nan_to_num(effective_counts)),
    }
    for index, name in enumerate(config.score_columns):
        statistics = {"": means, "_se": errors, "_low": lows, "_high": highs}
        columns |= {name + suffix: to_float_column(values[index]) for suffix, values in statistics.items()}
    return columns


def get_score_bounds(task: str) -> tuple[float, float]:
    """Return the range of a task's scores. A trait is a regression output, which no scale bounds."""
    return (-np.inf, np.inf) if task == "traits" else (0, 1)
