"""A bidirectional GRU for inference that returns only the final states."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.batching import iterate_token_batches
from ray_persona.models.devices import select_rows, to_device
from ray_persona.models.layers.projection import InferenceLinear
from ray_persona.models.recurrent.inference import Recurrence
from ray_persona.models.recurrent.layers import get_rnn_weights


class InferenceGRU:
    """Takes inputs that `input_projection` has already transformed, so that callers can cache them.

    A projected input is [2 * 3 * hidden]: the three gates of the forward, then of the backward direction.
    """

    def __init__(self, gru: nn.GRU, dtype: torch.dtype) -> None:
        self.hidden_size = gru.hidden_size
        pairs = zip(*(get_rnn_weights(gru, 0, reverse) for reverse in (False, True)), strict=True)
        weight_ih, weight_hh, bias_ih, bias_hh = (torch.stack(pair).detach() for pair in pairs)
        self.input_projection = InferenceLinear(weight_ih.flatten(0, 1), bias_ih.flatten(), dtype)
        if weight_hh.is_cpu:  # a step must fit in the CPU cache
            self.max_sequences, self.max_tokens = (1 << 15) // self.hidden_size, 1 << 17
            self.recurrences = [Recurrence(*pair, dtype) for pair in zip(weight_hh, bias_hh, strict=True)]
        else:  # a step must take longer than launching its kernels
            self.max_sequences, self.max_tokens = 1 << 14, (1 << 26) // self.hidden_size
        self.weight, self.bias = weight_hh.mT.to(dtype).contiguous(), bias_hh[:, None].to(dtype)

    def iterate_batches(
        self, ids: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sequence indices and token ids of batches that suit the device."""
        return iterate_token_batches(ids, lengths, self.max_sequences, self.max_tokens)

    def compute_final_states(self, projected: Tensor, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Compute [sequences, 2 * hidden] for a batch of `iterate_batches`, with inputs `projected[ids]`."""
        table = projected.view(-1, 3 * self.hidden_size)  # even rows are forward, odd rows are backward
        steps, offsets = np.arange(lengths[0])[:, None], compute_start_offsets(lengths)
        rows = 2 * ids.astype(np.int64)
        forward_rows = rows.take(offsets + steps, mode="clip")  # [steps, sequences]
        backward_rows = rows.take(offsets + lengths - 1 - steps, mode="clip") + 1
        run = self._run_packed if table.is_cpu else self._run_padded
        return run(table, (forward_rows, backward_rows), steps < lengths)

    def _run_packed(self, table: Tensor, rows: tuple[np.ndarray, ...], token_mask: np.ndarray) -> Tensor:
        """Minimize arithmetic, for a CPU: the batch shrinks as its sequences finish."""
        states = np.zeros((2, token_mask.shape[1], self.hidden_size), np.float32)
        step_sizes = token_mask.sum(1)
        for recurrence, direction_rows, state in zip(self.recurrences, rows, states, strict=True):
            recurrence.run(step_sizes, table.numpy(), direction_rows[token_mask], state)
        return torch.from_numpy(np.concatenate(states, 1))

    def _run_padded(self, table: Tensor, rows: tuple[np.ndarray, ...], token_mask: np.ndarray) -> Tensor:
        """Minimize kernel launches, for a GPU: five per step for both directions, including the padding."""
        gates = select_rows(table, np.stack(rows, 1)).to(self.weight.dtype)  # [steps, 2, sequences, 3 * h]
        resets, updates, recurrent_terms = gates.chunk(3, 3)
        states = recurrent_terms.clone()  # until its step runs, the input term of the candidate state
        recurrent_terms.zero_()
        gates += self.bias
        state = torch.zeros_like(states[0])
        views = (gates, gates[..., : 2 * self.hidden_size], resets, updates, recurrent_terms, states)
        for step_gates, sigmoid_gates, reset, update, recurrent_term, candidate in zip(*views, strict=True):
            step_gates.baddbmm_(state, self.weight)
            sigmoid_gates.sigmoid_()
            state = candidate.addcmul_(reset, recurrent_term).tanh_().lerp_(state, update)
        final_indices = np.stack([token_mask.sum(0) - 1, np.arange(token_mask.shape[1])])
        last_steps, sequences = to_device(final_indices, table.device)
        return states[last_steps, :, sequences].flatten(1).float()
