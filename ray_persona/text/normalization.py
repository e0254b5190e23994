"""Text normalization for both training and scoring: `clean_texts`, then `mask_texts`."""

import html
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ray_persona.arrays import to_bool_mask
from ray_persona.text.regex import match_pattern, replace_patterns

UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"  # kana and Han: a character counts as a word

_MIN_VECTORIZED_TEXTS = 256
# Any character but Latin letters, common punctuation and emoji.
_MAY_CHANGE_UNDER_NFC = "[^\\x00-\u02ff\u2010-\u2027\ufe0f\U0001f300-\U0001faff]"
_ENTITY = r"&(?:[a-zA-Z][a-zA-Z0-9]{1,30}|#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6});"
_NON_SPACE_BLANKS = "\\x00-\\x1f\\x7f-\xa0\u1680\u2000-\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
_IRREGULAR_WHITESPACE = f"[ {_NON_SPACE_BLANKS}]{{2,}}|[{_NON_SPACE_BLANKS}]"
LINK_PATTERN = r"(?i)(?:https?://|\bwww\.|\bpic\.twitter\.com/)[!-~]+"
MENTION_PATTERN = r"\B@[A-Za-z0-9_]+(?:[.@-][A-Za-z0-9_]+)*|\B/u/[A-Za-z0-9_-]+|\bu/[A-Za-z0-9_-]{3,}"
_MBTI_TYPE_NAME = r"(?i)(?:\b|_)(?:[ie][ns][tf][jp])+(?:['’]s\b|-[at]\b|[a-z0-9_]*)"


def clean_texts(texts: pa.Array) -> pa.Array:
    """Decode HTML entities, collapse whitespace and apply NFC. Text hashes and repeats use the result."""
    texts = transform_matching_texts(fill_nulls(texts), _ENTITY, _decode_entities)
    texts = replace_patterns(texts, (_IRREGULAR_WHITESPACE, " "))
    return pc.utf8_trim(_normalize_unicode(texts), " ")


def mask_texts(texts: pa.Array) -> pa.Array:
    """Convert cleaned texts to model inputs: replace links by `^` and mentions by `@`; drop MBTI types."""
    texts = replace_patterns(
        texts, (LINK_PATTERN, " ^ "), (MENTION_PATTERN, " @ "), (_MBTI_TYPE_NAME, ""), ("  +", " ")
    )
    return pc.utf8_trim(texts, " ")


def fill_nulls(texts: pa.Array) -> pa.Array:
    """Replace each null with the empty string."""
    return pc.fill_null(texts, "") if texts.null_count else texts


def count_words(texts: pa.Array) -> pa.Array:
    """Count the words of cleaned texts. Each character of UNSPACED_SCRIPTS counts as one word."""
    spaced_counts = pc.add(_count_spaces(texts), pc.sign(pc.binary_length(texts)))
    if not (is_non_ascii := pc.invert(pc.string_is_ascii(texts))).true_count:
        return spaced_counts.cast(pa.int32())
    unspaced_counts = pc.count_substring_regex(pc.if_else(is_non_ascii, texts, ""), f"[{UNSPACED_SCRIPTS}]")
    # `spaced_counts` already includes one of the unspaced characters.
    return pc.add(spaced_counts, pc.subtract(unspaced_counts, pc.sign(unspaced_counts))).cast(pa.int32())


def hash_texts(texts: pa.Array) -> pa.Array:
    """Return the `text_hash` of each text: its XXH3 digest as 16 hexadecimal digits."""
    return pa.array(map(xxhash.xxh3_64_hexdigest, texts.cast(pa.binary()).to_pylist()), pa.string())


def transform_matching_texts(texts: pa.Array, pattern: str, rewrite: Callable[[str], str]) -> pa.Array:
    """Apply the Python function `rewrite` to only those texts that match `pattern`."""
    if not (is_match := match_pattern(texts, pattern)).any():
        return texts
    rewritten = [rewrite(text) for text in texts.filter(is_match).to_pylist()]
    return pc.replace_with_mask(texts, is_match, pa.array(rewritten, texts.type))


def _normalize_unicode(texts: pa.Array) -> pa.Array:
    """Apply NFC, which is slow, to only those texts that it may change."""
    may_change = ~to_bool_mask(pc.string_is_ascii(texts))
    if may_change.any():
        may_change[may_change] = match_pattern(texts.filter(may_change), _MAY_CHANGE_UNDER_NFC)
    if not may_change.any():
        return texts
    return pc.replace_with_mask(texts, may_change, pc.utf8_normalize(texts.filter(may_change), "NFC"))


def _count_spaces(texts: pa.Array) -> pa.Array:
    """Count each text's spaces. On a large array, NumPy is several times faster than Arrow's kernel."""
    if not isinstance(texts, pa.StringArray) or texts.null_count or len(texts) < _MIN_VECTORIZED_TEXTS:
        return pc.count_substring(texts, " ")
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset)
    is_space = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]] == ord(" ")
    return pa.array(np.diff(np.searchsorted(np.flatnonzero(is_space), offsets - offsets[0])), pa.int32())


def _decode_entities(text: str) -> str:
    # Only entities with a semicolon: `html.unescape` alone would turn "&copy=1" in a link into "©=1".
    return re.sub(_ENTITY, lambda entity: html.unescape(entity[0]), text)
