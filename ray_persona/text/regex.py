"""RE2 regular expressions over arrays of texts.

Arrow compiles the pattern on every call, which takes far longer than matching a few posts. Small batches
therefore use the `re2` module with cached patterns.
"""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import re2

from ray_persona.arrays import to_bool_mask

_MAX_SMALL_BATCH_TEXTS = 8
_MAX_SMALL_BATCH_BYTES = 4096
_compile_pattern = cache(re2.compile)


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each text contains a match of `pattern`. A null text does not."""
    if _is_small_batch(texts):
        return np.array([bool(_compile_pattern(pattern).search(text)) for text in texts.to_pylist()], bool)
    return to_bool_mask(pc.match_substring_regex(texts, pattern))


def may_contain(texts: pa.Array, *substrings: str) -> bool:
    """Return false only if none of `texts` contains one of `substrings`. It is far faster than a pattern."""
    data = bytes(texts.buffers()[2] or b"")
    return any(substring.encode() in data for substring in substrings)


def replace_patterns(texts: pa.Array, *rules: tuple[str, str]) -> pa.Array:
    """Apply each (pattern, replacement) rule in order. No pattern may match the empty string."""
    if not _is_small_batch(texts):
        for pattern, replacement in rules:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        return texts
    values = texts.to_pylist()
    for pattern, replacement in rules:
        values = [_compile_pattern(pattern).sub(replacement, text) for text in values]
    return pa.array(values, texts.type)


def _is_small_batch(texts: pa.Array) -> bool:
    return (
        len(texts) <= _MAX_SMALL_BATCH_TEXTS
        and not texts.null_count
        and texts.get_total_buffer_size() <= _MAX_SMALL_BATCH_BYTES
    )
