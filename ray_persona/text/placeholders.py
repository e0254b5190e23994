"""The text that external models read: links and mentions are replaced as in most published training data."""

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.text.normalization import LINK_PATTERN, MENTION_PATTERN
from ray_persona.text.regex import replace_patterns

LINK_PLACEHOLDER = "http"
MENTION_PLACEHOLDER = "@user"

_PLACEHOLDERS_BY_MASK = {"^": LINK_PLACEHOLDER, "@": MENTION_PLACEHOLDER}


def insert_placeholders(cleaned: pa.Array) -> pa.Array:
    """Replace the links in cleaned texts by `http`, and the mentions by `@user`."""
    rules = (LINK_PATTERN, f" {LINK_PLACEHOLDER} "), (MENTION_PATTERN, MENTION_PLACEHOLDER), ("  +", " ")
    return pc.utf8_trim(replace_patterns(cleaned, *rules), " ")


def replace_masks(masked: pa.Array) -> pa.Array:
    """Replace the masks of `mask_texts` by placeholders. The MBTI types that it dropped are not restored."""
    word_lists = (text.split(" ") for text in masked.to_pylist())
    texts = [" ".join(_PLACEHOLDERS_BY_MASK.get(word, word) for word in words) for words in word_lists]
    return pa.array(texts, pa.string())
