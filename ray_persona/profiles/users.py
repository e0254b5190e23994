"""The rows of `users/`, from each user's sums and the per-user models' scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column
from ray_persona.errors import InputError
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.norms import Distribution, Norms
from ray_persona.profiles.sums import compute_means_and_errors, to_float_column, to_matrix

MIN_PROFILE_WORDS = 100  # a user with fewer readable words has the status THIN
STATUSES = OK, THIN, OTHER_LANGUAGE = "ok", "thin", "other_language"


def build_user_schema(configs: Sequence[ModelConfig]) -> pa.Schema:
    """Return the schema of `users/`. Raise InputError if two of its columns would have the same name."""
    fields = [
        ("user_id", pa.string()),
        ("n_posts", pa.int64()),
        ("n_words", pa.int64()),
        ("language", pa.string()),
    ]
    for config in configs:
        fields += _iter_model_fields(config)
    duplicate_names = [name for name, count in Counter(name for name, _ in fields).items() if count > 1]
    if duplicate_names:
        raise InputError(
            f"The models would write two columns named {duplicate_names[0]}. "
            "Pass each model once, and give different models different names."
        )
    return pa.schema(fields)


def _iter_model_fields(config: ModelConfig) -> Iterator[tuple[str, pa.DataType]]:
    yield f"{config.name}_status", pa.string()
    yield f"{config.name}_n_posts", pa.int64()
    suffixes = [""] if config.per_user else ["", "_se"]
    if config.task == "traits" and not config.is_external:
        suffixes.append("_estimate")
    suffixes.append("_percentile")
    yield from ((name + suffix, pa.float32()) for name in config.score_columns for suffix in suffixes)
    yield from ((name, config.output_schema.field(name).type) for name in _list_label_columns(config))


def _list_label_columns(config: ModelConfig) -> list[str]:
    """List a per-user model's predicted-label columns. The labels of posts are not aggregated."""
    return config.output_schema.names[len(config.targets) :] if config.per_user else []


def build_user_rows(configs: Sequence[ModelConfig], sums: pa.Table, scores: pa.Table) -> pa.Table:
    """Return the rows of `users/`, with null percentiles for `add_percentiles` to fill.

    `sums` and the per-user `scores` must hold the same users in the same order.
    """
    columns = {
        "user_id": sums["user_id"],
        "n_posts": sums["all:posts"],
        "n_words": sums["all:words"],
        "language": scores["language"],
    }
    for config in configs:
        statuses = _compute_statuses(config, sums, scores)
        columns[f"{config.name}_status"] = pa.array(statuses, pa.string())
        if config.per_user:
            columns |= _build_per_user_columns(config, sums, scores, statuses == OK)
        else:
            columns |= _build_per_post_columns(config, sums, statuses == OK)
    schema, nulls = build_user_schema(configs), pa.nulls(len(sums), pa.float32())
    return pa.table([columns.get(name, nulls) for name in schema.names], schema=schema)


def _compute_statuses(config: ModelConfig, sums: pa.Table, scores: pa.Table) -> np.ndarray:
    word_counts = sums[f"words:{config.name}"].to_numpy()
    is_unreadable = (word_counts == 0) & (sums["all:words"].to_numpy() >= MIN_PROFILE_WORDS)
    is_other_language = is_unreadable | ~is_language_allowed(get_column(scores, "language"), config)
    has_enough_text = (word_counts >= MIN_PROFILE_WORDS) & scores["varied"].to_numpy()
    return np.select([is_other_language, has_enough_text], [OTHER_LANGUAGE, OK], THIN)


def _build_per_post_columns(config: ModelConfig, sums: pa.Table, is_ok: np.ndarray) -> dict[str, Any]:
    post_counts = sums[f"count:{config.name}"].to_numpy()
    columns: dict[str, Any] = {f"{config.name}_n_posts": post_counts}
    means, errors = compute_means_and_errors(sums, config)
    for index, name in enumerate(config.score_columns):
        columns |= {name: to_float_column(means[index]), f"{name}_se": to_float_column(errors[index])}
        if config.calibration.estimates:
            estimates = config.calibration.estimates[index].estimate(means[index], np.maximum(post_counts, 1))
            columns[f"{name}_estimate"] = to_float_column(np.where(is_ok, estimates, np.nan))
    return columns


def _build_per_user_columns(
    config: ModelConfig, sums: pa.Table, scores: pa.Table, is_ok: np.ndarray
) -> dict[str, Any]:
    post_counts = np.minimum(sums[f"count:{config.name}"].to_numpy(), config.settings["posts_per_user"])
    columns = {f"{config.name}_n_posts": post_counts} | {name: scores[name] for name in config.score_columns}
    return columns | {name: pc.if_else(is_ok, scores[name], None) for name in _list_label_columns(config)}


def get_ok_scores(users: pa.Table, config: ModelConfig) -> np.ndarray:
    """Return one model's scores as [columns, users], with NaN for a user whose status is not ok."""
    is_ok = pc.equal(users[f"{config.name}_status"], OK).to_numpy()
    return np.where(is_ok, to_matrix(users, config.score_columns), np.nan)


def compute_norms(users: pa.Table, configs: Sequence[ModelConfig]) -> Norms:
    """Return the distribution of each score column over the `users` whose status is ok."""
    return Norms(
        {
            name: Distribution.from_values(values[~np.isnan(values)])
            for config in configs
            for name, values in zip(config.score_columns, get_ok_scores(users, config), strict=True)
        }
    )


def add_percentiles(users: pa.Table, configs: Sequence[ModelConfig], norms: Norms) -> pa.Table:
    """Fill the `_percentile` columns of the `users` whose status is ok, relative to `norms`."""
    columns = dict(zip(users.column_names, users.columns, strict=True))
    for config in configs:
        for name, values in zip(config.score_columns, get_ok_scores(users, config), strict=True):
            columns[f"{name}_percentile"] = to_float_column(norms.columns[name].compute_percentiles(values))
    return pa.table(columns)


def get_user_indices(table: pa.Table, users: pa.Table) -> np.ndarray:
    """Return the index in `users` of each row's `user_id`."""
    return pc.index_in(table["user_id"], get_column(users, "user_id")).to_numpy()


def is_language_allowed(languages: pa.Array, config: ModelConfig) -> np.ndarray:
    """Return whether the model reads each of the users' `languages`. An unknown (null) one is allowed."""
    if not config.languages:
        return np.ones(len(languages), bool)
    allowed_languages = pa.array([*config.languages, None], pa.string())
    return pc.is_in(languages, allowed_languages).to_numpy(zero_copy_only=False)
