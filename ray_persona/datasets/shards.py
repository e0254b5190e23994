"""Shards of labelled posts. All posts of a person are in one shard, so most operations are per shard."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import build_list_array, compute_run_ids, find_run_offsets, get_column, hash_strings
from ray_persona.corpus.labels.corpus import LABELLED_POSTS_SCHEMA, LABELS_COLUMN
from ray_persona.corpus.options import ReadOptions
from ray_persona.text.deduplication import mark_repeats
from ray_persona.text.normalization import mask_texts


class Shards(Protocol):
    """A sequence of tables that may be stored on other nodes."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> pa.Table: ...

    def map(self, transform: Callable[[pa.Table], pa.Table]) -> Shards:
        """Apply `transform` to each shard, and return the results as new shards."""

    def collect[Result](self, function: Callable[[pa.Table], Result]) -> Iterator[Result]:
        """Apply `function` to each shard, and yield the results in this process, in order."""


class LocalShards(list[pa.Table]):
    """Shards in this process's memory."""

    def map(self, transform: Callable[[pa.Table], pa.Table]) -> LocalShards:
        """Apply `transform` to each shard."""
        return LocalShards(map(transform, self))

    def collect[Result](self, function: Callable[[pa.Table], Result]) -> Iterator[Result]:
        """Yield `function(shard)` for each shard."""
        return map(function, self)


def concat_posts(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate `tables` in `LABELLED_POSTS_SCHEMA`, dropping any other column."""
    schema = LABELLED_POSTS_SCHEMA
    return pa.concat_tables(
        [schema.empty_table(), *(table.select(schema.names).cast(schema) for table in tables)]
    )


def preprocess_labelled_posts(posts: pa.Table, options: ReadOptions, *, should_mask: bool = True) -> pa.Table:
    """Sort `posts` deterministically, then deduplicate, apply `min_posts` and mask them as `score` does."""
    posts = concat_posts([posts])
    keys = [(name, "ascending") for name in ("person", "user_id", "text", "input", "labels")]
    posts = posts.take(pc.sort_indices(posts.append_column("labels", _format_labels(posts)), keys))
    user_indices = compute_run_ids(posts, "person", "user_id")
    has_user = posts["user_id"].is_valid().to_numpy()
    keep = np.ones(len(posts), bool)
    if not options.keep_repeats:
        keep = ~mark_repeats(posts.select(["person", "user_id", "text"]))
    keep &= ~has_user | (np.bincount(user_indices, keep)[user_indices] >= (options.min_posts or 0))
    posts = posts.filter(keep)
    return replace_texts(posts, mask_texts(get_column(posts, "text"))) if should_mask else posts


def replace_texts(posts: pa.Table, texts: pa.Array) -> pa.Table:
    """Return `posts` with `texts` as its `text` column."""
    return posts.set_column(posts.schema.get_field_index("text"), "text", texts)


def replace_labels(posts: pa.Table, labels: np.ndarray) -> pa.Table:
    """Return `posts` with the [posts, targets] matrix `labels` as its labels."""
    column = build_list_array(labels.astype(np.float32).ravel(), np.full(len(posts), labels.shape[1]))
    return posts.set_column(posts.schema.get_field_index(LABELS_COLUMN), LABELS_COLUMN, column)


def compute_digest(posts: pa.Table) -> int:
    """Hash the texts, the labels and the grouping of `posts` into users. Checkpoints store the result."""
    user_indices = pa.array(compute_run_ids(posts, "person", "user_id")).cast(pa.string())
    lines = pc.binary_join_element_wise(user_indices, get_column(posts, "text"), _format_labels(posts), "\t")
    return int(hash_strings(lines).sum())


def _format_labels(posts: pa.Table) -> pa.Array:
    return pc.binary_join(get_column(posts, LABELS_COLUMN).cast(pa.list_(pa.string())), ",")


def get_label_matrix(table: pa.Table, target_count: int) -> np.ndarray:
    """Return the labels of `table` as a [rows, targets] array."""
    values = get_column(table, LABELS_COLUMN).flatten().to_numpy(zero_copy_only=False)
    return values.reshape(len(table), target_count)


def mark_held_out(posts: pa.Table, start_fraction: float, end_fraction: float, seed: int) -> np.ndarray:
    """Mark the posts of the people in [`start_fraction`, `end_fraction`) of a seeded random order."""
    person_indices = compute_run_ids(posts, "person")
    hashes = hash_strings(get_column(posts, "person").take(find_run_offsets(person_indices)), seed)
    ranks = np.argsort(np.argsort(hashes, kind="stable"))
    start, end = (math.ceil(round(fraction * len(ranks), 9)) for fraction in (start_fraction, end_fraction))
    return ((ranks >= start) & (ranks < end))[person_indices]


def count_overlap(shards: Shards, held_out_posts: pa.Table) -> dict[str, int]:
    """Count the `people` and `texts` of `held_out_posts` that are also in `shards`, which is data leakage."""
    people = pc.unique(held_out_posts.filter(held_out_posts["user_id"].is_valid())["person"])
    texts = pc.unique(held_out_posts["text"])

    def mark_overlap(shard: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        return (
            pc.is_in(people, shard["person"]).to_numpy(zero_copy_only=False),
            pc.is_in(texts, shard["text"]).to_numpy(zero_copy_only=False),
        )

    person_mask, text_mask = np.zeros(len(people), bool), np.zeros(len(texts), bool)
    for shard_person_mask, shard_text_mask in shards.collect(mark_overlap):
        person_mask |= shard_person_mask
        text_mask |= shard_text_mask
    return {"people": int(person_mask.sum()), "texts": int(text_mask.sum())}
