"""The deterministic sample of each user's posts, shared by scoring, training and evaluation.

A user's sample is their first posts in sample order: by sample key, then by masked text.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import (
    compute_ranks_in_runs,
    compute_sort_indices,
    hash_strings,
    mark_run_starts,
)
from ray_persona.text.language_filter import format_readable_column, get_readable_mask, mark_readable
from ray_persona.text.languages import Languages


def compute_sample_keys(masked: pa.Array) -> np.ndarray:
    """Hash the `masked` texts in lower case, so that a sample is independent of row order, case and links."""
    return hash_strings(pc.utf8_lower(masked))


def select_sample_rows(user_indices: np.ndarray, masked: pa.Array, sample_size: int) -> np.ndarray:
    """Return the row indices of up to `sample_size` posts per user, by user and then in sample order."""
    keys = pa.table({"user": user_indices, "key": compute_sample_keys(masked), "text": masked})
    order = compute_sort_indices(keys, keys.column_names)
    return limit_rows_per_user(order, user_indices, sample_size)


def limit_rows_per_user(rows: np.ndarray, user_indices: np.ndarray, sample_size: int) -> np.ndarray:
    """Keep each user's first `sample_size` of `rows`, which index `user_indices` and are sorted by user."""
    return rows[compute_ranks_in_runs(mark_run_starts(user_indices[rows])) < sample_size]


def select_sample_candidates(posts: pa.Table, sample_sizes: Mapping[Languages, int]) -> pa.Table:
    """Select the posts that can be among a user's first N readable posts, or first N distinct ones.

    `sample_sizes` gives N for each tuple of languages. The result is sorted by user and in sample order. The
    selection is associative: selecting from the candidates of each shard gives the candidates of the corpus.
    """
    keys = ["user_id", "_sample_key", "_masked"]
    posts = mark_readable(posts, sample_sizes).select([*keys, *map(format_readable_column, sample_sizes)])
    order = compute_sort_indices(posts, keys)
    is_selected = np.zeros(len(posts), bool)
    for languages, sample_size in sample_sizes.items():
        rows = order[get_readable_mask(posts, languages)[order]]
        is_new_user = mark_run_starts(posts.select(["user_id"]).take(rows))
        is_new_key = is_new_user | mark_run_starts(posts.select(["_sample_key"]).take(rows))
        key_counts = np.cumsum(is_new_key)
        key_ranks = key_counts - np.maximum.accumulate(key_counts * is_new_user)
        is_selected[rows] |= (key_ranks < sample_size) & (compute_ranks_in_runs(is_new_key) < sample_size)
    return posts.take(order[is_selected[order]])
