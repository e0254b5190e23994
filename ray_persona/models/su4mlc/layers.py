"""The layers of SU4MLC, and the functions that its trainable and packed implementations have in common."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.devices import select_rows, to_device
from ray_persona.models.layers.dense import round_row_count
from ray_persona.models.layers.linear import Linear
from ray_persona.models.recurrent.packing import Packing
from ray_persona.models.vocabulary import UNKNOWN

_WORD_SCORE_GAIN = 10  # raises their effective learning rate, because a rare label gets few updates


class DecoderAttention(nn.Module):
    """Attention from decoder states [posts, steps, hidden] to encoder states [posts, tokens, hidden]."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.query = Linear(hidden_size, hidden_size)
        self.output = Linear(2 * hidden_size, hidden_size)

    def forward(self, states: Tensor, memory: Tensor, padding_mask: Tensor) -> Tensor:
        """Combine each decoder state with its context vector."""
        queries = self.query(states).to(memory.dtype)
        with torch.autocast("cpu", enabled=False):  # oneDNN would compile kernels for every batch shape
            context = (queries @ memory.mT).masked_fill(padding_mask, -math.inf).softmax(2) @ memory
        return functional.selu(self.output(torch.cat([states, context], 2)))


class DilatedConvolutions(nn.ModuleList):
    """A stack of dilated convolutions of width 3 over packed rows, each computed as a linear layer."""

    def __init__(self, hidden_size: int, dilations: tuple[int, ...]) -> None:
        layers = [Linear(3 * hidden_size, hidden_size) for _ in dilations]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")  # the initialization for SELU
        super().__init__(layers)
        self.dilations = dilations

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        """Compute the semantic units [rows, hidden]. An appended zero row pads the ends of each post."""
        row_count = len(rows)
        for layer, window_rows in zip(self, packing.get_window_rows(self.dilations), strict=True):
            indices = np.full((round_row_count(row_count), 3), row_count)
            indices[:row_count] = window_rows
            windows = select_rows(torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), indices).flatten(1)
            rows = functional.selu(layer(windows)[:row_count])
        return rows


def apply_attention[States: (Tensor, np.ndarray)](
    variant: str,
    states: States,
    attend_to_words: Callable[[States], States],
    attend_to_units: Callable[[States], States],
) -> States:
    """Combine word and unit attention as `variant`, a value of the `attention` setting, specifies."""
    if variant == "none":
        return states
    if variant == "words":
        return attend_to_words(states)
    unit_outputs = attend_to_units(states)
    if variant == "units":
        return unit_outputs
    return unit_outputs + attend_to_words(unit_outputs if variant == "hybrid" else states)


def compute_word_logits(word_scores: Tensor, token_ids: np.ndarray, lengths: np.ndarray) -> Tensor:
    """Sum `word_scores` over each post's distinct words, and scale by the inverse root of their count."""
    term_count = len(word_scores)
    post_indices = np.repeat(np.arange(len(lengths)), lengths)
    keys = post_indices * term_count + np.where(token_ids < term_count, token_ids, UNKNOWN)
    post_indices, term_ids = np.divmod(np.unique(keys), term_count)
    counts = np.bincount(post_indices)
    gains = (_WORD_SCORE_GAIN / np.sqrt(counts[:, None])).astype(np.float32)
    indices, offsets, scales = (
        to_device(values, word_scores.device) for values in (term_ids, compute_start_offsets(counts), gains)
    )
    return scales * functional.embedding_bag(indices, word_scores, offsets, mode="sum")
