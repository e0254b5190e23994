"""Removal of a user's repeated posts, shared by scoring and training."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ray_persona.arrays import compute_sort_indices, mark_run_starts

REPEAT = "repeat"  # the rejection reason of a repeated post


def mark_repeats(keys: pa.Table, order: np.ndarray | None = None) -> np.ndarray:
    """Mark every row of a group of equal `keys` except the first.

    `keys` has the columns that identify the user and the text. A row with a null key, such as a post without
    a user, is never a repeat. `order` holds the row indices sorted by `keys`; omit it if they are sorted.
    """
    if order is None:
        return ~mark_run_starts(keys)
    is_repeat = np.empty(len(keys), bool)
    is_repeat[order] = ~mark_run_starts(keys.take(order))
    return is_repeat


def deduplicate_posts(posts: pa.Table, ties: Sequence[str] = ()) -> tuple[pa.Table, pa.Table]:
    """Split `posts` into the earliest of each user's equal posts and the repeats, both in input order.

    `ties` names further columns that order the posts with equal `created_at` and `post_id`.
    """
    keys = ["user_id", "text_hash"]
    order = compute_sort_indices(posts, [*keys, "created_at", "post_id", *ties, "source", "row"])
    is_repeat = mark_repeats(posts.select(keys), order)
    return (posts.filter(~is_repeat), posts.filter(is_repeat)) if is_repeat.any() else (posts, posts[:0])
