"""A classifier's own tokenizer, and the splitting of posts at its token limit."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.text.tokenization import split_into_windows

Encodings = dict[str, list[list[int]]]  # "input_ids", and any other input of the model, for each text

_MAX_TOKENS = 8192  # bounds the memory of attention, for models with longer contexts
_DEFAULT_MAX_TOKENS = 512  # if neither the model nor its tokenizer states a limit
_MIN_WINDOW_CHARACTERS = 4
_WINDOW_MARGIN = 1.1  # windows end early, at a word or a sentence; this avoids a short last one


class ClassifierTokenizer:
    """Wraps `AutoTokenizer`, which also applies the settings that `tokenizer.json` does not hold."""

    def __init__(self, config: Any, directory: Path, max_positions: int | None) -> None:
        from transformers import AutoTokenizer

        # With `split_special_tokens`, a literal "[SEP]" or "</s>" in a post is ordinary text.
        self._tokenizer = AutoTokenizer.from_pretrained(
            directory, config=config, trust_remote_code=False, split_special_tokens=True
        )
        stated_limit = int(self._tokenizer.model_max_length)
        if not max_positions:
            max_positions = stated_limit if stated_limit <= _MAX_TOKENS else _DEFAULT_MAX_TOKENS
        self.max_tokens = min(stated_limit, max_positions, _MAX_TOKENS)
        self._max_text_tokens = max(self.max_tokens - self._tokenizer.num_special_tokens_to_add(), 1)

    def encode_texts(self, texts: list[str], *, with_token_types: bool) -> Encodings:
        """Tokenize `texts`, with the special tokens and without padding. Each gets at least one token."""
        encodings = self._tokenizer(
            texts,
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=False,
            return_token_type_ids=None if with_token_types else False,
        )
        return {name: [ids or [0] for ids in rows] for name, rows in encodings.items()}

    def split_into_windows(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Split the texts that exceed the token limit. Return the windows, and each one's text index."""
        # A token covers at least one byte, except for a tokenizer's prefix for the first word.
        may_exceed = pc.binary_length(texts).to_numpy() >= self._max_text_tokens
        if not may_exceed.any():
            return texts, np.arange(len(texts))
        windows = [
            self._split_text(text) if is_long else [text]
            for text, is_long in zip(texts.to_pylist(), may_exceed, strict=True)
        ]
        lists = pa.array(windows, pa.list_(pa.string()))
        return lists.flatten(), pc.list_parent_indices(lists).to_numpy()

    def _split_text(self, text: str) -> list[str]:
        """Split `text` into windows of similar length, and again those whose tokens are denser."""
        token_count = len(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if token_count <= self._max_text_tokens or len(text) <= _MIN_WINDOW_CHARACTERS:
            return [text]
        window_count = np.ceil(token_count * _WINDOW_MARGIN**2 / self._max_text_tokens)
        window = max(int(len(text) * _WINDOW_MARGIN / window_count), _MIN_WINDOW_CHARACTERS)
        windows, _ = split_into_windows(pa.array([text]), window, len(text))
        return [part for window_text in windows.to_pylist() for part in self._split_text(window_text)]
