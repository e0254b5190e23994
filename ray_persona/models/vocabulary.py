"""Mappings from terms and characters to the rows of an embedding table."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

UNKNOWN = 0  # the row index of every out-of-vocabulary term


class Vocabulary:
    """Maps terms to row indices, starting at 1."""

    def __init__(self, terms: Sequence[str]) -> None:
        self.row_indices = {term: index for index, term in enumerate(terms, start=UNKNOWN + 1)}
        self.size = len(terms) + 1

    def get_row_indices(self, terms: Sequence[str]) -> np.ndarray:
        """Return the row index of each term, or `UNKNOWN`."""
        return np.fromiter(map(self.row_indices.get, terms, repeat(UNKNOWN)), np.int32, len(terms))


class Alphabet:
    """A vocabulary of characters, looked up by code point."""

    def __init__(self, characters: Sequence[str]) -> None:
        code_points = np.array([ord(character) for character in characters], np.int64)
        # Larger code points are clipped to the last entry, which stays UNKNOWN.
        self._row_indices = np.full(code_points.max(initial=0) + 2, UNKNOWN, np.int32)
        self._row_indices[code_points] = np.arange(len(code_points)) + UNKNOWN + 1

    def encode_words(self, words: Sequence[str], max_length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated character row indices of `words`, cut to `max_length`, and the lengths."""
        words = [word[:max_length] for word in words]
        code_points = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        return self._row_indices.take(code_points, mode="clip"), lengths


def compute_idf(user_counts: Sequence[int], total_users: int) -> Tensor:
    """Compute each term's smoothed inverse document frequency from the number of users who wrote it."""
    return 1 + torch.log((1 + total_users) / (1 + torch.tensor(user_counts)))
