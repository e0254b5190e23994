"""A bounded sample of a run's posts, with a cap per user so that no user dominates it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.analysis.terms import join_text_columns
from ray_persona.arrays import compute_ranks_in_runs, get_column, hash_strings, mark_run_starts
from ray_persona.profiles.observations import FINGERPRINT, drop_duplicates
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import sum_by_keys
from ray_persona.storage.files import read_parquet
from ray_persona.text.normalization import clean_texts, mask_texts
from ray_persona.text.sampling import compute_sample_keys

TARGET_POST_COUNT = 40_000
_HASH_COLUMN = "masked:hash"  # `sum_by_keys` sums the columns whose names contain a colon
_MIN_USER_CAP = 25  # posts; the cap is higher in a run with few users
_MAX_TOTAL_TEXT_BYTES = 12_000_000


def sample_posts(
    run: FinishedRun, columns: Sequence[str], text_columns: Sequence[str] = ()
) -> pa.Table | None:
    """Sample about TARGET_POST_COUNT posts, or return None if no post is selected.

    The result has `writer` (the user id, or the post id in a run without users), `columns`, and `text`: the
    joined and truncated `text_columns`. With `text_columns`, a writer's posts are selected by the hash of
    their masked text. Writers with the same set of texts get the same sample, and only one of them is kept.
    """
    post_count, user_count = run.record["posts_scored"], run.record["users"]
    max_per_writer = max(_MIN_USER_CAP, TARGET_POST_COUNT // user_count) if user_count else 1
    capped_post_count = min(post_count, max_per_writer * user_count) if user_count else post_count
    writer_fraction = TARGET_POST_COUNT / capped_post_count
    writer_column = "user_id" if user_count else "post_id"
    rng = np.random.default_rng(0)
    file_samples = []
    for file in run.list_files("posts"):
        writers = get_column(read_parquet(file, [writer_column]), writer_column).dictionary_encode()
        # Shards are ranges of the same user hash, so most files have no selected row and are skipped.
        is_selected = (hash_strings(writers.dictionary) < writer_fraction * 2.0**64)[writers.indices]
        if not is_selected.any():
            continue
        rows = read_parquet(file, [writer_column, *columns, *text_columns]).filter(is_selected)
        arrays = {"writer": rows[writer_column]} | {name: rows[name] for name in columns}
        if text_columns:
            arrays["text"] = texts = join_text_columns(rows, text_columns)
            arrays[_HASH_COLUMN] = compute_sample_keys(mask_texts(clean_texts(texts.combine_chunks())))
        file_samples.append(_cap_posts_per_writer(pa.table(arrays), max_per_writer, rng))
    if not file_samples:
        return None
    sample = _cap_posts_per_writer(pa.concat_tables(file_samples), max_per_writer, rng)
    if not text_columns:
        return sample
    sample = _drop_duplicate_writers(sample).drop_columns(_HASH_COLUMN)
    return sample.filter(np.cumsum(pc.binary_length(sample["text"])) <= _MAX_TOTAL_TEXT_BYTES)


def _drop_duplicate_writers(posts: pa.Table) -> pa.Table:
    hash_sums = sum_by_keys(posts.select(["writer", _HASH_COLUMN]), ["writer"])
    distinct_writers = drop_duplicates(hash_sums.rename_columns({_HASH_COLUMN: FINGERPRINT}), ["writer"])
    return posts.filter(pc.is_in(posts["writer"], get_column(distinct_writers, "writer")))


def _cap_posts_per_writer(posts: pa.Table, max_count: int, rng: np.random.Generator) -> pa.Table:
    """Keep at most `max_count` distinct posts of each writer, and shuffle the rows."""
    writers = get_column(posts, "writer").dictionary_encode().indices.to_numpy()
    has_hashes = _HASH_COLUMN in posts.column_names
    priorities = posts[_HASH_COLUMN].to_numpy() if has_hashes else rng.random(len(posts))
    order = np.lexsort((priorities, writers))
    order = order[mark_run_starts(pa.table({"writer": writers[order], "priority": priorities[order]}))]
    kept_indices = order[compute_ranks_in_runs(np.diff(writers[order], prepend=-1) > 0) < max_count]
    return posts.take(rng.permutation(kept_indices)).combine_chunks()
