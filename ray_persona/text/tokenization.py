"""Tokenization of masked posts, and the splitting of long posts into windows."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import build_list_array
from ray_persona.text.normalization import UNSPACED_SCRIPTS

_LETTER = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff\u0e31-\u0e4e])"
_TOKEN = re.compile(
    "|".join(
        [
            r"[:;=][-'o^]?(?:[()\[\]/\\|*]+|[DPpOo3]+\b)|</?3+|\^_*\^|-_+-",  # emoticons
            r"\d+(?:[.,:/]\d+)+",  # numbers, times and dates
            rf"\#?{_LETTER}+(?:['’-]{_LETTER}+)*",  # words and hashtags
            r"[.!?]+",
            r"[^\s\ufe0f\u200d]",
        ]
    )
)

WordSplitter = Callable[[list[str]], list[list[str]]]  # maps each space-delimited chunk to its tokens


@dataclass(frozen=True)
class Tokens:
    """The concatenated tokens of a batch of posts, dictionary-encoded so that each is processed once."""

    vocabulary: pa.Array  # the distinct tokens
    ids: np.ndarray  # [tokens], indices into `vocabulary`
    lengths: np.ndarray  # [posts], token counts

    def to_lists(self) -> pa.ListArray:
        """Decode to a list of token strings per post."""
        return build_list_array(self.vocabulary.take(self.ids), self.lengths)


def split_words(chunks: list[str]) -> list[list[str]]:
    """Split each chunk into words and punctuation. Hashtags, emoticons and contractions stay whole."""
    return [[chunk] if chunk.isascii() and chunk.isalpha() else _TOKEN.findall(chunk) for chunk in chunks]


def tokenize(texts: pa.Array, split: WordSplitter = split_words) -> Tokens:
    """Tokenize `texts`, passing each distinct space-delimited chunk to `split` only once."""
    if len(texts) == 1:
        return _tokenize_single_text(texts[0].as_py(), split)
    chunks = pc.split_pattern(texts, " ")
    encoded_chunks = chunks.flatten().dictionary_encode()
    token_lists = pa.array(split(encoded_chunks.dictionary.to_pylist()), pa.list_(pa.string()))
    encoded_tokens = token_lists.flatten().dictionary_encode()
    chunk_ids = pa.ListArray.from_arrays(token_lists.offsets, encoded_tokens.indices)
    chunk_ids = chunk_ids.take(encoded_chunks.indices)  # a list of token ids per occurrence of a chunk
    post_offsets = chunk_ids.offsets.to_numpy()[chunks.offsets.to_numpy()]
    lengths = np.diff(post_offsets).astype(np.int64)
    return Tokens(encoded_tokens.dictionary, chunk_ids.flatten().to_numpy(), lengths)


def _tokenize_single_text(text: str, split: WordSplitter) -> Tokens:
    """Tokenize in Python: for one text, the overhead of a dozen Arrow calls exceeds the work."""
    token_ids: dict[str, int] = {}
    ids = [token_ids.setdefault(token, len(token_ids)) for chunk in split(text.split(" ")) for token in chunk]
    return Tokens(pa.array(list(token_ids), pa.string()), np.array(ids, np.int32), np.array([len(ids)]))


def split_into_windows(texts: pa.Array, window: int, max_windows: int) -> tuple[pa.Array, np.ndarray]:
    """Split each text into at most `max_windows` windows of at most `window` characters.

    Return the windows and the index of each one's text. If no text is too long, the first is `texts` itself.
    """
    long_rows = np.flatnonzero(pc.utf8_length(texts).to_numpy() > window)
    if not len(long_rows):
        return texts, np.arange(len(texts))
    split_texts = [_split_text(text, window, max_windows) for text in texts.take(long_rows).to_pylist()]
    whole_texts = build_list_array(texts, np.ones(len(texts), int))
    rows = np.arange(len(texts))
    rows[long_rows] = len(texts) + np.arange(len(long_rows))
    windows = pa.concat_arrays([whole_texts, pa.array(split_texts, pa.list_(texts.type))]).take(rows)
    return windows.flatten(), pc.list_parent_indices(windows).to_numpy()


def _split_text(text: str, window: int, max_windows: int) -> list[str]:
    windows: list[str] = []
    start = 0
    while start < len(text) and len(windows) < max_windows:
        end = start + window
        if end < len(text):
            # Prefer the end of a sentence, then of a word, in the second half of the window.
            boundaries = (
                text.rfind(separator, start + window // 2, end + 1) + len(separator) - 1
                for separator in (". ", " ")
            )
            end = next((index for index in boundaries if index > start + 1), end)
        windows.append(text[start:end].strip())
        start = end
    return windows
