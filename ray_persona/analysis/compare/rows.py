"""The users' means that a comparison analyses: a row per user, level and period."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.compare.variables import Specification, Variable, VariableSource
from ray_persona.arrays import get_column, hash_strings, to_bool_mask
from ray_persona.errors import InputError
from ray_persona.profiles.observations import format_text_set_column
from ray_persona.profiles.sums import sum_by_keys, to_matrix
from ray_persona.profiles.users import THIN


@dataclass(frozen=True)
class ModelUsers:
    """One model's view of every user of the run."""

    observation_ids: np.ndarray  # equal for users from whom the model read the same set of texts
    is_thin: np.ndarray


@dataclass
class UserRows:
    """Rows sorted by user, level and period. A user has several only if a variable varies between posts."""

    user_indices: np.ndarray  # into users/
    level_indices: np.ndarray  # 0 unless `by` is categorical
    is_after: np.ndarray
    words_per_post: np.ndarray
    terms: dict[str, np.ndarray] = field(
        default_factory=dict
    )  # [terms, rows], for all but a categorical `by`
    post_means: dict[str, np.ndarray] = field(default_factory=dict)  # by score, if the rows come from posts/
    exclusions: dict[str, int] = field(default_factory=dict)  # user counts, by reason

    def read_scores(self, source: VariableSource, scores: list[ScoreColumn]) -> np.ndarray:
        """Return one model's `scores` as [scores, rows], with NaN for a row that it did not score."""
        names = [score.name for score in scores]
        if names[0] in self.post_means:
            return np.array([self.post_means[name] for name in names])
        values, start = np.empty((len(names), len(source.user_ids)), np.float32), 0
        for users in source.run.read("users", names):
            values[:, start : start + len(users)] = to_matrix(users, names)
            start += len(users)
        return values.take(self.user_indices, axis=1)

    def take_rows(self, indices: np.ndarray) -> UserRows:
        """Return the rows at the ascending `indices`."""
        return UserRows(
            self.user_indices[indices],
            self.level_indices[indices],
            self.is_after[indices],
            self.words_per_post[indices],
            {name: values[:, indices] for name, values in self.terms.items()},
            {name: values[indices] for name, values in self.post_means.items()},
            dict(self.exclusions),
        )

    def filter_rows(self, is_kept: np.ndarray, reason: str) -> UserRows:
        """Return the rows where `is_kept` holds, and count the users who have none left under `reason`."""
        if is_kept.all():
            return self
        rows = self.take_rows(np.flatnonzero(is_kept))
        rows.exclusions[reason] = count_distinct(self.user_indices) - count_distinct(rows.user_indices)
        return rows


def read_user_rows(
    source: VariableSource, specification: Specification, scores: list[ScoreColumn]
) -> UserRows:
    """Read the rows that have a value of every variable. `scores` are those of the per-post models."""
    variables = specification.variables
    if specification.split_time or any(variable.source == "posts" for variable in variables):
        rows = _aggregate_posts(source, specification, scores)
    else:
        word_counts, post_counts = to_matrix(
            source.read_user_columns(["n_words", "n_posts"]), ["n_words", "n_posts"]
        )
        zeros = np.zeros(len(post_counts), np.int64)
        rows = UserRows(np.arange(len(zeros)), zeros, zeros > 0, word_counts / post_counts)
    if source.metadata and any(variable.source == "metadata" for variable in variables):
        rows = rows.filter_rows(
            source.metadata.is_matched[rows.user_indices], "without a row in the metadata"
        )
    for variable in variables:
        if variable.source == "derived":
            rows.terms[variable.name] = rows.words_per_post[None]
        elif variable.source != "posts":
            codes = source.encode_users(variable)[rows.user_indices]
            if _is_grouping(variable, specification):
                rows.level_indices = np.nan_to_num(codes).astype(np.int64)
            else:
                rows.terms[variable.name] = variable.expand_codes(codes)
            rows = rows.filter_rows(~np.isnan(codes), f"without a value of {variable.name}")
    return rows


def encode_posts(posts: pa.Table, specification: Specification) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """Return the posts that have every needed value, and their `level`, `is_after` and variables' terms."""
    variables = [variable for variable in specification.variables if variable.source == "posts"]
    codes = [variable.encode(posts) for variable in variables]
    is_complete = ~np.isnan(np.reshape(codes, (len(codes), len(posts)))).any(axis=0)
    arrays = {"level": np.zeros(len(posts), np.int64), "is_after": np.zeros(len(posts), bool)}
    if specification.split_time:
        times = get_column(posts, "created_at")
        is_complete &= to_bool_mask(times.is_valid())
        arrays["is_after"] = to_bool_mask(pc.greater_equal(times, specification.split_time))
    for variable, values in zip(variables, codes, strict=True):
        if _is_grouping(variable, specification):
            arrays["level"] = np.nan_to_num(values).astype(np.int64)
        else:
            terms = variable.expand_codes(values)
            arrays |= {_format_term(variable, index): term for index, term in enumerate(terms)}
    return posts.filter(is_complete), {name: values[is_complete] for name, values in arrays.items()}


def list_post_columns(specification: Specification) -> list[str]:
    """List the columns of posts/ that `encode_posts` needs."""
    variables = (variable for variable in specification.variables if variable.source == "posts")
    return ["user_id", "created_at", *(name for variable in variables for name in variable.columns)]


def compute_row_keys(
    user_indices: np.ndarray, level_indices: np.ndarray, is_after: np.ndarray, specification: Specification
) -> np.ndarray:
    """Return integers that identify rows, and that ascend in the order of `UserRows`."""
    return (user_indices.astype(np.int64) * max(len(specification.levels), 1) + level_indices) * 2 + is_after


def read_model_users(source: VariableSource, model: str) -> ModelUsers:
    """Read which users are duplicates and which are thin, for `model`."""
    status_column, hash_column = f"{model}_status", format_text_set_column(model)
    if hash_column in source.user_column_names:
        users = source.read_user_columns([status_column, hash_column])
        hashes = get_column(users, hash_column)
    else:
        users, hashes = source.read_user_columns([status_column]), _hash_text_sets(source)
    observation_ids = hashes.dictionary_encode(null_encoding="encode").indices.to_numpy()
    return ModelUsers(observation_ids, to_bool_mask(pc.equal(get_column(users, status_column), THIN)))


def count_distinct(indices: np.ndarray) -> int:
    """Count the distinct values of the non-negative `indices`."""
    return int(np.count_nonzero(np.bincount(indices)))


def _hash_text_sets(source: VariableSource) -> pa.Array:
    """Hash each user's set of `text_hash` values, for format version 1. These cover links and mentions."""
    partial_sums = []
    for posts in source.run.read("posts", ["user_id", "text_hash"]):
        posts = posts.group_by(posts.column_names, use_threads=False).aggregate([])
        hashes = pa.table(
            {"user_id": posts["user_id"], "sum:hash": hash_strings(get_column(posts, "text_hash"))}
        )
        partial_sums.append(sum_by_keys(hashes, ["user_id"]))
    sums = sum_by_keys(pa.concat_tables(partial_sums), ["user_id"])
    return sums["sum:hash"].take(pc.index_in(source.user_ids, get_column(sums, "user_id"))).combine_chunks()


def _aggregate_posts(
    source: VariableSource, specification: Specification, scores: list[ScoreColumn]
) -> UserRows:
    """Average posts/ by user, level and period. A prolific user's posts can span several files."""
    score_names = [score.name for score in scores]
    partial_sums = []
    for file_posts in source.run.read("posts", [*list_post_columns(specification), "n_words", *score_names]):
        posts, arrays = encode_posts(file_posts, specification)
        arrays |= {"all:posts": np.ones(len(posts), np.int64), "all:words": posts["n_words"].to_numpy()}
        for score in scores:
            values = posts[score.name].to_numpy()
            arrays |= {f"count:{score.model}": ~np.isnan(values), f"sum:{score.name}": np.nan_to_num(values)}
        keys = ["user_id", "level", "is_after"]
        partial_sums.append(sum_by_keys(pa.table({"user_id": posts["user_id"], **arrays}), keys))
    sums = pa.concat_tables(partial_sums)
    variables = [variable for variable in specification.variables if variable.source == "posts"]
    required = [variable.name for variable in variables] + ["a time"] * bool(specification.split_time)
    if not len(sums):
        raise InputError(
            f"No post of the run has {' and '.join(required)}. Check the columns with `inspect`."
        )
    user_indices = pc.index_in(sums["user_id"], source.user_ids).to_numpy().astype(np.int64)
    key_arrays = user_indices, sums["level"].to_numpy(), sums["is_after"].to_numpy()
    _, first_indices, row_indices = np.unique(
        compute_row_keys(*key_arrays, specification), return_index=True, return_inverse=True
    )

    def compute_means(sum_column: str, count_column: str = "all:posts") -> np.ndarray:
        totals, counts = (
            np.bincount(row_indices, sums[name].to_numpy()) for name in (sum_column, count_column)
        )
        return totals / np.where(counts > 0, counts, np.nan)

    user_indices, level_indices, is_after = (array[first_indices] for array in key_arrays)
    rows = UserRows(user_indices, level_indices, is_after, compute_means("all:words"))
    for score in scores:
        rows.post_means[score.name] = compute_means(f"sum:{score.name}", f"count:{score.model}").astype(
            np.float32
        )
    for variable in variables:
        if not _is_grouping(variable, specification):
            term_names = (_format_term(variable, index) for index in range(len(variable.levels) or 1))
            rows.terms[variable.name] = np.array([compute_means(name) for name in term_names])
    excluded_count = len(source.user_ids) - count_distinct(user_indices)
    rows.exclusions[f"without a post that has {' and '.join(required)}"] = excluded_count
    return rows


def _is_grouping(variable: Variable, specification: Specification) -> bool:
    return variable is specification.by and bool(variable.levels)


def _format_term(variable: Variable, index: int) -> str:
    return f"term {index}:{variable.name}"
