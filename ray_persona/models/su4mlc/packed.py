"""SU4MLC for inference on a CPU: prepacked weights, NumPy arrays, and packed sequences without padding."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_persona.models.kernels.activations import apply_selu
from ray_persona.models.kernels.attention import attend_to_tokens, max_pool_tokens
from ray_persona.models.layers.projection import EMPTY_MATRIX, ArrayProjection, InferenceLinear
from ray_persona.models.recurrent.inference import Recurrence
from ray_persona.models.recurrent.layers import get_rnn_weights
from ray_persona.models.recurrent.packing import Packing
from ray_persona.models.su4mlc.beam_search import search_label_sets
from ray_persona.models.su4mlc.layers import DecoderAttention, apply_attention, compute_word_logits
from ray_persona.models.su4mlc.seq2seq import Seq2Seq

_TOKENS_PER_BLOCK = 256  # so that a block's projections are consumed while still in the CPU cache


class PackedMemory(NamedTuple):
    """The encoder's outputs. Token `t` of post `p` is in row `step_offsets[t] + ranks[p]`."""

    words: np.ndarray
    units: np.ndarray
    step_offsets: np.ndarray
    ranks: np.ndarray
    lengths: np.ndarray

    def select_posts(self, indices: Tensor) -> PackedMemory:
        """Return the memory of the posts at `indices`, without copying any states."""
        return self._replace(ranks=self.ranks[indices.numpy()], lengths=self.lengths[indices.numpy()])


class PackedSeq2Seq:
    """A frozen copy of `Seq2Seq`. LSTM states are [layers, 2 (hidden state, cell), sequences, hidden]."""

    def __init__(self, network: Seq2Seq, dtype: torch.dtype) -> None:
        self.settings, self.end_token = network.settings, network.end_token
        self.embedding = torch.cat([network.embedding, network.fixed_embedding]).detach().numpy()
        self.label_embedding = network.label_embedding.detach().numpy().copy()
        self.encoder, self.decoder = _pack_lstm(network.encoder, dtype), _pack_lstm(network.decoder, dtype)
        if self.settings.attends_to_units:
            self.convolutions = [_pack_linear(layer, dtype) for layer in network.convolutions]
            self.unit_attention = _PackedDecoderAttention(network.unit_attention)
        if self.settings.attends_to_words:
            self.word_attention = _PackedDecoderAttention(network.word_attention)
        self.next_label = InferenceLinear(network.next_label.weight, network.next_label.bias, torch.float32)
        self.head = _pack_linear(network.head)
        self.word_scores = network.word_scores.detach().clone() if self.settings.word_scores else None

    def score(self, token_ids: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
        """Compute `Seq2Seq.score` for posts that are sorted by descending length."""
        packing = Packing(lengths)
        words, states = self._encode(packing.pack(token_ids), packing)
        units = self._convolve(words, packing) if self.settings.attends_to_units else EMPTY_MATRIX
        memory = PackedMemory(words, units, packing.step_offsets, packing.ranks, lengths)
        vectors = first_outputs = self._run_decoder(memory, np.full(len(lengths), self.end_token), states)
        if self.settings.pooled_head:
            pooled = np.empty_like(first_outputs)
            max_pool_tokens(words, memory.step_offsets, memory.ranks, lengths, pooled)
            vectors = np.concatenate([first_outputs, pooled], 1)
        logits = torch.from_numpy(self.head(vectors))
        if self.word_scores is not None:
            logits += compute_word_logits(self.word_scores, token_ids, lengths)
        results = [logits, torch.from_numpy(vectors)]
        if self.settings.beam_count:
            label_sets = search_label_sets(
                memory,
                *_to_beam_layout(first_outputs, states, len(lengths)),
                decode_step=self.decode_step,
                next_label=self.next_label,
                end_token=self.end_token,
                settings=self.settings,
            )
            results.append(label_sets)
        return results

    def decode_step(
        self, memory: PackedMemory, previous_labels: Tensor, previous_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute `Seq2Seq.decode_step`."""
        states = previous_state.flatten(0, 1).unflatten(2, (2, -1)).permute(1, 2, 0, 3).numpy().copy()
        outputs = self._run_decoder(memory, previous_labels.numpy().ravel(), states)
        return _to_beam_layout(outputs, states, len(previous_labels))

    def _encode(self, ids: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
        """Return the word states and the final LSTM states, each summed over both directions."""
        hidden_size, rows = self.settings.hidden_size, np.arange(len(ids))
        distinct_ids, ids = np.unique(ids, return_inverse=True)
        inputs = self.embedding.take(distinct_ids, 0)
        # [layers, directions, hidden state and cell, sequences, hidden]
        states = np.zeros((len(self.encoder), 2, 2, len(packing.lengths), hidden_size), np.float32)
        row_orders, blocks = (rows, packing.get_reversed_rows()), _split_into_blocks(packing)
        for layer, layer_states in zip(self.encoder, states, strict=True):
            outputs = np.empty((2 * len(ids), hidden_size), np.float32)  # the directions' rows alternate
            for direction, (project, recurrence) in enumerate(layer):
                input_indices = ids[row_orders[direction]]
                output_indices = 2 * row_orders[direction] + direction
                state, cell = layer_states[direction]
                if layer is self.encoder[0]:  # each distinct token is projected only once
                    sizes = np.array(packing.step_sizes)
                    recurrence.run(
                        sizes, project(inputs), input_indices, state, cell, outputs, output_indices
                    )
                    continue
                for step_sizes, block in blocks:
                    projected = project(inputs.take(input_indices[block], 0))
                    recurrence.run(step_sizes, projected, rows, state, cell, outputs, output_indices[block])
            inputs, ids = outputs.reshape(len(ids), -1), rows
        return outputs[::2] + outputs[1::2], states[:, 0] + states[:, 1]

    def _convolve(self, words: np.ndarray, packing: Packing) -> np.ndarray:
        """Compute the semantic units, in two alternating buffers whose last row is the zero padding."""
        row_count, hidden_size = words.shape
        inputs, outputs = np.empty((2, row_count + 1, hidden_size), np.float32)
        inputs[:row_count], inputs[row_count], outputs[row_count] = words, 0, 0
        layers = zip(self.convolutions, packing.get_window_rows(self.settings.dilations), strict=True)
        for project, window_rows in layers:
            for start in range(0, row_count, _TOKENS_PER_BLOCK):
                windows = inputs.take(window_rows[start : start + _TOKENS_PER_BLOCK], 0)
                apply_selu(project(windows.reshape(len(windows), -1)), outputs[start:])
            inputs, outputs = outputs, inputs
        return inputs

    def _run_decoder(
        self, memory: PackedMemory, previous_labels: np.ndarray, states: np.ndarray
    ) -> np.ndarray:
        """Advance `states` in place by one step, and return the outputs [sequences, hidden]."""
        inputs = self.label_embedding[previous_labels]
        step_sizes, rows = np.array([len(previous_labels)]), np.arange(len(previous_labels))
        for ((project, recurrence),), (state, cell) in zip(self.decoder, states, strict=True):
            recurrence.run(step_sizes, project(inputs), rows, state, cell)
            inputs = state
        return apply_attention(
            self.settings.attention,
            inputs,
            lambda queries: self.word_attention(queries, memory.words, memory),
            lambda queries: self.unit_attention(queries, memory.units, memory),
        )


class _PackedDecoderAttention:
    """`DecoderAttention` over packed rows. It runs once per post and step, so fp32 is fast enough."""

    def __init__(self, attention: DecoderAttention) -> None:
        self.query, self.output = _pack_linear(attention.query), _pack_linear(attention.output)

    def __call__(self, states: np.ndarray, rows: np.ndarray, memory: PackedMemory) -> np.ndarray:
        context = np.empty_like(states)
        attend_to_tokens(self.query(states), rows, memory.step_offsets, memory.ranks, memory.lengths, context)
        outputs = context  # the buffer is reused
        apply_selu(self.output(np.concatenate([states, context], 1)), outputs)
        return outputs


def _pack_linear(linear: Any, dtype: torch.dtype = torch.float32) -> ArrayProjection:
    return ArrayProjection(linear.weight, linear.bias, dtype)


def _pack_lstm(lstm: nn.LSTM, dtype: torch.dtype) -> list[list[tuple[ArrayProjection, Recurrence]]]:
    """Return the input projection and the recurrence of each layer and direction."""

    def pack_direction(layer: int, reverse: bool) -> tuple[ArrayProjection, Recurrence]:
        weight_ih, weight_hh, bias_ih, bias_hh = get_rnn_weights(lstm, layer, reverse)
        return ArrayProjection(weight_ih, bias_ih, dtype), Recurrence(weight_hh, bias_hh, dtype)

    directions = (False, True) if lstm.bidirectional else (False,)
    return [[pack_direction(layer, reverse) for reverse in directions] for layer in range(lstm.num_layers)]


def _to_beam_layout(outputs: np.ndarray, states: np.ndarray, post_count: int) -> tuple[Tensor, Tensor]:
    """Convert the decoder's outputs and states to the [posts, beams, ...] tensors of beam search."""
    beam_states = torch.from_numpy(states).permute(2, 0, 1, 3).flatten(2)
    shape = (post_count, -1)
    return torch.from_numpy(outputs).unflatten(0, shape), beam_states.unflatten(0, shape)


def _split_into_blocks(packing: Packing) -> list[tuple[np.ndarray, slice]]:
    """Group consecutive steps into blocks of about `_TOKENS_PER_BLOCK` rows: their step sizes and rows."""
    step_sizes, offsets = packing.step_sizes, [*packing.step_offsets.tolist(), len(packing.row_steps)]
    block_starts = [0]
    for step in range(1, len(step_sizes)):
        if offsets[step + 1] - offsets[block_starts[-1]] > _TOKENS_PER_BLOCK:
            block_starts.append(step)
    return [
        (np.array(step_sizes[start:stop]), slice(offsets[start], offsets[stop]))
        for start, stop in pairwise([*block_starts, len(step_sizes)])
    ]
