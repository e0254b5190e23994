"""One direction of a GRU or an LSTM on a CPU, with explicit backpropagation through time.

Autograd would compute a weight gradient and a dozen small derivatives at every step. Here a step is one
matrix product and one kernel call, and the weight gradient is a single product over all steps. Gates are fp32
even when the products are bf16.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_persona.models.devices import select_rows
from ray_persona.models.kernels.rnn_training import compute_backward_step, compute_forward_step
from ray_persona.models.layers.dense import PackedLinear, round_row_count
from ray_persona.models.layers.linear import compute_weight_gradient, get_matmul_dtype, pad_to_bucket
from ray_persona.models.recurrent.packing import Packing


class RecurrenceFunction(torch.autograd.Function):
    """Maps projected inputs [rows, gates * hidden] to states [rows, hidden] and each sequence's final state.

    An LSTM's initial and final states are [sequences, 2 * hidden]: the hidden state, then the cell.
    `history` holds the initial states, then the state after each row.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        initial_state: Tensor | None,
        packing: Packing,
    ) -> tuple[Tensor, Tensor]:
        """Run all steps, and save the gate values for the backward pass."""
        hidden_size, sequence_count = weight.shape[1], packing.step_sizes[0]
        is_lstm = len(weight) == 4 * hidden_size
        context.dtype, context.packing = get_matmul_dtype(weight), packing
        project = _StepLinear(weight, bias, context.dtype, sequence_count)
        inputs = inputs.detach().float().contiguous()
        gates = torch.empty_like(inputs)
        history = gates.new_empty(sequence_count + len(gates), hidden_size * (1 + is_lstm))
        history[:sequence_count] = 0 if initial_state is None else initial_state
        states, arrays = history[:, :hidden_size], (gates.numpy(), inputs.numpy(), history.numpy())
        steps = zip(_list_steps(packing), gates.split(packing.step_sizes), strict=True)
        for (offset, size, previous_offset), step_gates in steps:
            step_gates.copy_(project(states[previous_offset : previous_offset + size]))
            compute_forward_step(offset, size, previous_offset, *arrays, hidden_size)
        context.save_for_backward(weight, gates, inputs, history)
        return states[sequence_count:], select_rows(history, sequence_count + packing.get_last_rows())

    @staticmethod
    def backward(context: Any, grad_states: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        """Run the steps in reverse, and return the gradients of the arguments of `forward`."""
        weight, gates, inputs, history = context.saved_tensors
        packing, dtype, hidden_size = context.packing, context.dtype, weight.shape[1]
        is_lstm = history.shape[1] > hidden_size
        project = _StepLinear(weight.T, None, dtype, packing.step_sizes[0])
        # A sequence's row is unchanged until the reverse pass reaches its last step.
        grad_carry = select_rows(grad_final, packing.sorted_indices)
        grad_gates = torch.empty_like(gates)
        grad_inputs = grad_gates if is_lstm else torch.empty_like(gates)
        tensors = (gates, inputs, history, grad_states.contiguous(), grad_carry, grad_gates, grad_inputs)
        arrays, steps = [tensor.detach().numpy() for tensor in tensors], _list_steps(packing)
        reversed_steps = zip(steps[::-1], grad_gates.split(packing.step_sizes)[::-1], strict=True)
        for (offset, size, previous_offset), grad_step_gates in reversed_steps:
            compute_backward_step(offset, size, previous_offset, *arrays)
            grad_carry[:size, :hidden_size].add_(project(grad_step_gates))

        previous_offsets = np.array([previous_offset for _, _, previous_offset in steps])
        previous_rows = previous_offsets[packing.row_steps] + packing.row_ranks
        previous_states = select_rows(history[:, :hidden_size], previous_rows)
        grad_weight = compute_weight_gradient(
            pad_to_bucket(grad_gates, dtype), pad_to_bucket(previous_states, dtype)
        )
        grad_initial = grad_carry if context.needs_input_grad[3] else None
        return grad_inputs, grad_weight, grad_gates.sum(0), grad_initial, None


class _StepLinear:
    """Computes `rows @ weight.T + bias` for one step, padded to a bucket size in a reused buffer."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, max_rows: int) -> None:
        self.linear = PackedLinear(weight, bias, dtype)
        self.buffer = weight.new_zeros(round_row_count(max_rows), weight.shape[1], dtype=dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        row_count = rows.shape[0]
        self.buffer[:row_count] = rows
        return self.linear(self.buffer[: round_row_count(row_count)])[:row_count]


def _list_steps(packing: Packing) -> list[tuple[int, int, int]]:
    """Return each step's row offset, its size, and the offset of its previous states in `history`."""
    offsets = packing.step_offsets.tolist()
    previous_offsets = [0, *(packing.step_sizes[0] + offset for offset in offsets[:-1])]
    return list(zip(offsets, packing.step_sizes, previous_offsets, strict=True))
