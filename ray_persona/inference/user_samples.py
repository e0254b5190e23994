"""Per-user attributes from a sample of posts: language, lexical variety, and the per-user models' inputs."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import build_list_array, get_column, mark_run_starts
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.users import is_language_allowed
from ray_persona.text.language_filter import get_readable_mask
from ray_persona.text.languages import Languages, detect_confident_languages
from ray_persona.text.normalization import UNSPACED_SCRIPTS
from ray_persona.text.sampling import limit_rows_per_user

MIN_DISTINCT_WORDS = 10
_SAMPLE_POSTS = 25  # distinct posts per user, for language and variety
_SAMPLE_CHARACTERS = 1500
_FIRST_PASS_POSTS = 5
_FIRST_PASS_CHARACTERS = 200
_VARIETY_PREFIX_CHARACTERS = 120


def get_sample_sizes(configs: Sequence[ModelConfig]) -> dict[Languages, int]:
    """Return how many posts per user `sample_users` needs, for each tuple of languages (empty for any)."""
    sizes: dict[Languages, int] = {(): _SAMPLE_POSTS}
    for config in configs:
        if config.per_user:
            languages = tuple(config.languages)
            sizes[languages] = max(sizes.get(languages, 0), config.settings["posts_per_user"])
    return sizes


def sample_users(candidates: pa.Table, configs: Sequence[ModelConfig]) -> pa.Table:
    """Return `language`, `varied` and each per-user model's `sample:<model>`, sorted by `user_id`.

    `candidates` comes from `select_sample_candidates`.
    """
    is_new_user = mark_run_starts(candidates.select(["user_id"]))
    user_indices, user_count = np.cumsum(is_new_user) - 1, int(is_new_user.sum())
    masked = get_column(candidates, "_masked")

    def take_samples(is_eligible: np.ndarray, sample_size: int) -> pa.ListArray:
        rows = limit_rows_per_user(np.flatnonzero(is_eligible), user_indices, sample_size)
        return build_list_array(masked.take(rows), np.bincount(user_indices[rows], minlength=user_count))

    is_distinct = is_new_user | mark_run_starts(candidates.select(["_sample_key"]))
    samples = take_samples(is_distinct, _SAMPLE_POSTS)
    languages = _detect_user_languages(samples, configs)
    columns = {
        "user_id": candidates["user_id"].filter(is_new_user),
        "language": languages,
        "varied": _has_varied_words(samples),
    }
    for config in configs:
        if config.per_user:
            is_allowed = is_language_allowed(languages, config)[user_indices]
            readable = get_readable_mask(candidates, config.languages) & is_allowed
            columns[f"sample:{config.name}"] = take_samples(readable, config.settings["posts_per_user"])
    return pa.table(columns)


def _detect_user_languages(samples: pa.ListArray, configs: Sequence[ModelConfig]) -> pa.Array:
    """Detect the language from 5 posts, and recheck with 25 if it is unknown or would exclude the user."""
    if not any(config.languages for config in configs):
        return pa.nulls(len(samples), pa.string())
    languages = _detect_from_prefixes(samples, _FIRST_PASS_POSTS, _FIRST_PASS_CHARACTERS)
    needs_recheck = languages.is_null().to_numpy(zero_copy_only=False)
    for config in configs:
        needs_recheck = needs_recheck | ~is_language_allowed(languages, config)
    rechecked = _detect_from_prefixes(samples.filter(needs_recheck), _SAMPLE_POSTS, _SAMPLE_CHARACTERS)
    return pc.replace_with_mask(languages, needs_recheck, rechecked)


def _detect_from_prefixes(samples: pa.ListArray, max_posts: int, max_characters: int) -> pa.Array:
    """Detect each sample's language from prefixes of equal length, so that no long post dominates."""
    samples = pc.list_slice(samples, 0, max_posts)
    post_counts = pc.list_value_length(samples).to_numpy()
    prefix_lengths = np.repeat(max_characters // post_counts, post_counts).tolist()
    posts = pc.utf8_slice_codeunits(samples.flatten(), 0, max_characters).to_pylist()
    prefixes = [post[:length] for post, length in zip(posts, prefix_lengths, strict=True)]
    texts = pc.binary_join(build_list_array(pa.array(prefixes, pa.string()), post_counts), " ")
    return pa.array(detect_confident_languages(texts), pa.string())


def _has_varied_words(samples: pa.ListArray) -> np.ndarray:
    """Return whether each sample has at least MIN_DISTINCT_WORDS distinct words."""
    texts = pc.binary_join(samples, " ")
    # A prefix decides nearly every user. The comparison is strict because its last word may be truncated.
    prefixes = pc.utf8_slice_codeunits(texts, 0, _VARIETY_PREFIX_CHARACTERS)
    is_varied = _count_distinct_words(prefixes) > MIN_DISTINCT_WORDS
    if len(undecided := np.flatnonzero(~is_varied)):
        is_varied[undecided] = _count_distinct_words(texts.take(undecided)) >= MIN_DISTINCT_WORDS
    return is_varied


def _count_distinct_words(texts: pa.Array) -> np.ndarray:
    spaced = pc.replace_substring_regex(pc.utf8_lower(texts), f"([{UNSPACED_SCRIPTS}])", r" \1 ")
    words = pc.split_pattern_regex(spaced, r"[^\p{L}\p{M}]+")
    is_word = pc.not_equal(words.flatten(), "")
    word_ids = words.flatten().filter(is_word).dictionary_encode().indices.to_numpy()
    text_indices = pc.list_parent_indices(words).filter(is_word).to_numpy()
    distinct_pairs = np.unique(text_indices << 32 | word_ids)
    return np.bincount(distinct_pairs >> 32, minlength=len(texts))
