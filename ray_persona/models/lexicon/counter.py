"""A dictionary as a model: each category's percentage of a post's words."""

import re

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse

from ray_persona.models.lexicon.lexicon import Lexicon
from ray_persona.models.network import FastPath, Network, Outputs
from ray_persona.models.settings import Settings
from ray_persona.tasks import Task
from ray_persona.text.placeholders import LINK_PLACEHOLDER, MENTION_PLACEHOLDER
from ray_persona.text.tokenization import split_words, tokenize

_MENTION = re.compile(rf"\B{MENTION_PLACEHOLDER}\b", re.ASCII)
_WORD_START = re.compile(r"[#_]*[^\W_]")  # unlike an emoticon such as ":D"


class CategoryCounter(Network):
    """A network without weights. Punctuation, links and mentions are no words; a listed emoticon is one."""

    settings_class = Settings

    def __init__(self, settings: Settings, task: Task, lexicon: Lexicon) -> None:
        super().__init__(settings, task, [], None)
        self.lexicon = lexicon

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Return the counting function, which runs on the CPU and is exact for every `dtype`."""
        return self._compute_percentages

    def _compute_percentages(self, texts: pa.Array) -> Outputs:
        tokens = tokenize(texts, _split_without_placeholders)
        columns_by_token = [self._find_columns(token.lower()) for token in tokens.vocabulary.to_pylist()]
        memberships = _build_count_matrix(
            np.array([column for columns in columns_by_token for column in columns], np.int32),
            np.array([len(columns) for columns in columns_by_token], np.int64),
            len(self.lexicon.categories) + 1,
        )
        counts = (
            _build_count_matrix(tokens.ids, tokens.lengths, len(columns_by_token)) @ memberships
        ).toarray()
        return Outputs(100 * counts[:, :-1] / np.maximum(counts[:, -1:], 1))

    def _find_columns(self, token: str) -> tuple[int, ...]:
        """Return the indices of the token's categories and, if it is a word, that of the word count."""
        categories = self.lexicon.lookup(token)
        if not categories and token.startswith("#"):
            categories = self.lexicon.lookup(token[1:])
        return (*categories, len(self.lexicon.categories)) if categories or _WORD_START.match(token) else ()


def _split_without_placeholders(chunks: list[str]) -> list[list[str]]:
    return split_words(
        [
            _MENTION.sub(" ", chunk) if "@" in chunk else "" if chunk == LINK_PLACEHOLDER else chunk
            for chunk in chunks
        ]
    )


def _build_count_matrix(columns: np.ndarray, row_lengths: np.ndarray, column_count: int) -> sparse.csr_array:
    """Build the matrix whose rows count the consecutive segments of `columns`."""
    offsets = np.concatenate([[0], np.cumsum(row_lengths)])
    return sparse.csr_array(
        (np.ones(len(columns), np.float32), columns, offsets), (len(row_lengths), column_count)
    )
