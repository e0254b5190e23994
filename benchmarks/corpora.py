"""Benchmark inputs: posts from the corpora in RAY_PERSONA_DATA, and corpus files of any size."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ray_persona.errors import InputError
from ray_persona.text.normalization import clean_texts, mask_texts
from ray_persona.text.tokenization import split_into_windows

MILLION = 1_000_000
TIMELINES_FILE = "timelines/tweets.parquet"

PostLoader = Callable[[int, int], pa.Array]  # (count, start) -> posts
UserAssigner = Callable[[np.ndarray], np.ndarray]  # row indices -> user ids


def get_data_path(relative_path: str) -> Path:
    """Resolve `relative_path` under RAY_PERSONA_DATA, or raise InputError if it does not exist."""
    path = Path(os.environ.get("RAY_PERSONA_DATA", ".")) / relative_path
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Set RAY_PERSONA_DATA to the directory that contains {relative_path}."
        )
    return path


def count_timeline_rows() -> int:
    """Count the tweets in the timelines corpus."""
    return pq.ParquetFile(get_data_path(TIMELINES_FILE)).metadata.num_rows


def load_raw_tweets(count: int, start: int = 0) -> pa.Array:
    """Load a range of tweets in a fixed random order, wrapping around at the end of the corpus."""
    return _take_cyclic(_load_shuffled_tweets(), count, start)


def load_masked_tweets(count: int, start: int = 0) -> pa.Array:
    """Load the same range as `load_raw_tweets`, cleaned and masked as a model's input."""
    return mask_texts(clean_texts(load_raw_tweets(count, start)))


def load_essays(count: int, start: int) -> pa.Array:
    """Load a range of long posts: windows of the Essays corpus."""
    return _take_cyclic(_load_windows("essays/train.csv", "TEXT"), count, start)


def load_chinese_posts(count: int, start: int) -> pa.Array:
    """Load a range of posts from BRIGHTER Chinese."""
    return _take_cyclic(_load_windows("brighter/chn-train.csv", "text"), count, start)


def generate_random_posts(count: int, start: int) -> pa.Array:
    """Generate posts of 30 words of 6 random letters, seeded by `start`."""
    letters = np.random.default_rng(start).integers(ord("a"), ord("z") + 1, (count, 30, 7), np.uint8)
    letters[..., -1] = ord(" ")
    return pa.array([post.tobytes().decode().strip() for post in letters])


def build_post_sampler(count: int, load_posts: PostLoader = load_masked_tweets) -> Callable[[], pa.Array]:
    """Build a `Trial.setup` that returns the next `count` posts on each call, so that caches stay cold."""
    starts = iter(range(0, 1 << 60, count))
    return lambda: load_posts(count, next(starts))


def write_corpus(directory: Path, post_count: int, assign_users: UserAssigner | None = None) -> Path:
    """Write `post_count` posts by repeating the timelines. Each copy has its own users and text suffix."""
    tweets = pq.read_table(get_data_path(TIMELINES_FILE))
    tweets = tweets.take(pc.sort_indices(tweets["user_id"])) if post_count < len(tweets) else tweets
    directory.mkdir()
    for copy_index, start in enumerate(range(0, post_count, len(tweets))):
        table = tweets.slice(0, post_count - start)
        row_indices = np.arange(start, start + len(table))
        user_codes = table["user_id"].combine_chunks().dictionary_encode().indices.to_numpy()
        user_ids = assign_users(row_indices) if assign_users else user_codes + copy_index * len(tweets)
        texts = table["text"].cast(pa.string())
        columns = {
            "user_id": user_ids,
            "post_id": row_indices,
            "created_at": table["created_at"],
            "community": user_ids % 7,
            "text": pc.binary_join_element_wise(texts, str(copy_index), " ") if copy_index else texts,
        }
        pq.write_table(pa.table(columns), directory / f"{copy_index:03d}.parquet", row_group_size=50_000)
    return directory


@cache
def _load_shuffled_tweets() -> pa.Array:
    texts = pq.read_table(get_data_path(TIMELINES_FILE), columns=["text"])["text"]
    return texts.combine_chunks().cast(pa.string()).take(np.random.default_rng(0).permutation(len(texts)))


@cache
def _load_windows(relative_path: str, column: str) -> pa.Array:
    """Load a CSV column, split into the predictor's windows."""
    options = pyarrow.csv.ParseOptions(newlines_in_values=True)
    values = pyarrow.csv.read_csv(get_data_path(relative_path), parse_options=options)[
        column
    ].combine_chunks()
    texts = pa.array([value.decode(errors="replace") for value in values.cast(pa.binary()).to_pylist()])
    return split_into_windows(mask_texts(clean_texts(texts)), 600, 64)[0]


def _take_cyclic(texts: pa.Array, count: int, start: int) -> pa.Array:
    return texts.take(np.arange(start, start + count) % len(texts))
