"""The padding-free layout of variable-length sequences, as in torch's `PackedSequence`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ray_persona.arrays import compute_start_offsets
from ray_persona.text.tokenization import Tokens

EMPTY_POST_TOKEN = "\0"  # cleaned text never contains it, so it is always out of vocabulary


class Packing:
    """A time-major layout with one row per token: the first tokens of all sequences, then the second ones.

    Within a step, sequences are sorted by descending length, so the unfinished ones are its first rows.
    Every length must be positive.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        # [sequences]
        self.lengths = lengths
        self.sorted_indices = np.argsort(-lengths, kind="stable")
        self.ranks = np.argsort(self.sorted_indices)
        # [steps]
        step_sizes = np.bincount(lengths)[:0:-1].cumsum()[::-1]
        self.step_sizes: list[int] = step_sizes.tolist()
        self.step_offsets = compute_start_offsets(step_sizes)
        # [rows]
        self.row_steps = np.repeat(np.arange(len(step_sizes)), step_sizes)
        self.row_ranks = np.arange(len(self.row_steps)) - self.step_offsets[self.row_steps]
        self.row_sequences = self.sorted_indices[self.row_ranks]

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Reorder per-token `values` from concatenated sequences into this layout."""
        return values[compute_start_offsets(self.lengths)[self.row_sequences] + self.row_steps]

    def get_reversed_rows(self) -> np.ndarray:
        """Return the permutation of rows that reverses every sequence."""
        return self.step_offsets[self.lengths[self.row_sequences] - 1 - self.row_steps] + self.row_ranks

    def get_last_rows(self) -> np.ndarray:
        """Return the row index of each sequence's last token."""
        return self.step_offsets[self.lengths - 1] + self.ranks

    def get_window_rows(self, dilations: Sequence[int]) -> np.ndarray:
        """Return the row indices [dilations, rows, 3] at offsets -dilation, 0 and +dilation from each row.

        A position outside the sequence gets the row count as its index.
        """
        steps = self.row_steps[:, None] + np.array([[(-dilation, 0, dilation)] for dilation in dilations])
        is_valid = (steps >= 0) & (steps < self.lengths[self.row_sequences, None])
        rows = self.step_offsets.take(steps, mode="clip") + self.row_ranks[:, None]
        return np.where(is_valid, rows, len(self.row_steps))

    def get_padded_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return row indices [sequences, steps], padded with each sequence's last, and the padding mask."""
        steps, last_steps = np.arange(len(self.step_sizes)), self.lengths[:, None] - 1
        return self.step_offsets[np.minimum(steps, last_steps)] + self.ranks[:, None], steps > last_steps


def pad_empty_posts(tokens: Tokens) -> Tokens:
    """Insert one unknown token into each post that has none, because `Packing` needs positive lengths."""
    is_empty = tokens.lengths == 0
    if not is_empty.any():
        return tokens
    return Tokens(
        pa.concat_arrays([tokens.vocabulary, pa.array([EMPTY_POST_TOKEN], tokens.vocabulary.type)]),
        np.insert(tokens.ids, compute_start_offsets(tokens.lengths)[is_empty], len(tokens.vocabulary)),
        np.maximum(tokens.lengths, 1),
    )
