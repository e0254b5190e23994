"""Batching of variable-length sequences by length. A batch is an array of sequence indices."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.devices import select_rows
from ray_persona.models.layers.dense import round_row_count


def make_padded_batches(
    lengths: np.ndarray, max_tokens: int, *, max_sequences: int | None = None, bucketed: bool = False
) -> list[np.ndarray]:
    """Split sequences, longest first, into batches of at most `max_tokens` tokens including padding.

    A longer sequence forms its own batch. With `bucketed`, batch sizes are rounded down to values that
    `round_row_count` leaves unchanged, so that linear layers add no padding rows.
    """
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max_tokens // int(lengths[order[start]])
        size = max(size if max_sequences is None else min(size, max_sequences), 1)
        while bucketed and round_row_count(size) > size:
            size -= 1
        batches.append(order[start : start + size])
        start += size
    return batches


def make_packed_batches(lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Split sequences, shortest first, into batches of at most `max_tokens` tokens without padding.

    A longer sequence forms its own batch.
    """
    order = np.argsort(lengths, kind="stable")
    ends = np.cumsum(lengths[order])
    batches, start = [], 0
    while start < len(order):
        token_limit = ends[start] - lengths[order[start]] + max_tokens
        stop = max(int(np.searchsorted(ends, token_limit, "right")), start + 1)
        batches.append(order[start:stop])
        start = stop
    return batches


def iterate_token_batches(
    token_ids: np.ndarray, lengths: np.ndarray, max_sequences: int, max_tokens: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each bucketed, padded batch of the concatenated `token_ids`, with its concatenated token ids."""
    if len(lengths) == 1:
        yield np.zeros(1, np.int64), token_ids
        return
    starts = compute_start_offsets(lengths)
    for batch in make_padded_batches(lengths, max_tokens, max_sequences=max_sequences, bucketed=True):
        batch_lengths = lengths[batch]
        shifts = np.repeat(starts[batch] - compute_start_offsets(batch_lengths), batch_lengths)
        yield batch, token_ids[shifts + np.arange(batch_lengths.sum())]


def restore_input_order(results: Sequence[Tensor], batches: Sequence[np.ndarray]) -> Tensor:
    """Concatenate the `results` of `batches`, one row per sequence, in the original sequence order."""
    if len(batches) == len(batches[0]) == 1:
        return results[0]
    return select_rows(torch.cat(list(results)), np.argsort(np.concatenate(batches)))
