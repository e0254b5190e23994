"""Trainable GRU and LSTM modules over packed sequences."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ray_persona.models.devices import select_rows
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.layers.linear import apply_linear
from ray_persona.models.recurrent.backprop import RecurrenceFunction
from ray_persona.models.recurrent.packing import Packing


class RNNOutput(NamedTuple):
    """The states of an RNN. In `final_state`, an LSTM's last dimension is the hidden state, then the cell."""

    states: Tensor  # [rows, directions * hidden], of the top layer
    final_state: Tensor  # [sequences, layers * directions, hidden]


class _PackedSequenceRNN(nn.RNNBase):
    def run_packed(
        self, table: Tensor, ids: np.ndarray, packing: Packing, initial_state: Tensor | None = None
    ) -> RNNOutput:
        """Run over the packed rows `table[ids]`. An LSTM takes an `initial_state` like its `final_state`."""
        if initial_state is not None:
            initial_state = select_rows(initial_state, packing.sorted_indices)
        return (run_cpu_rnn if table.is_cpu else run_torch_rnn)(self, table, ids, packing, initial_state)


class GRU(_PackedSequenceRNN, nn.GRU):
    """`nn.GRU` with `run_packed`."""


class LSTM(_PackedSequenceRNN, nn.LSTM):
    """`nn.LSTM` with `run_packed`."""


def run_torch_rnn(
    rnn: nn.RNNBase, table: Tensor, ids: np.ndarray, packing: Packing, initial_state: Tensor | None
) -> RNNOutput:
    """Run torch's implementation. On a GPU it is cuDNN, which is faster than any Python loop."""
    inputs = PackedSequence(select_rows(table, ids).float(), torch.tensor(packing.step_sizes))
    state_and_cell = None
    if initial_state is not None:
        halves = initial_state.float().transpose(0, 1).chunk(2, 2)
        state_and_cell = tuple(half.contiguous() for half in halves)
    # Autocast may run cuDNN in fp16 even when bf16 is requested, and unscaled gradients underflow in fp16.
    with torch.autocast("cuda", enabled=False) if rnn.training else nullcontext():
        states, final_state = rnn(inputs, state_and_cell)
    final_state = torch.cat(final_state, 2) if isinstance(rnn, nn.LSTM) else final_state
    return RNNOutput(states.data, select_rows(final_state.transpose(0, 1), packing.ranks))


def run_cpu_rnn(
    rnn: nn.RNNBase, table: Tensor, ids: np.ndarray, packing: Packing, initial_state: Tensor | None
) -> RNNOutput:
    """Run `RecurrenceFunction` per layer and direction, projecting each row of `table` only once."""
    reversed_rows = packing.get_reversed_rows()
    final_states: list[Tensor] = []
    for layer in range(rnn.num_layers):
        if layer:
            table, ids = Dropout(rnn.dropout).train(rnn.training)(table), np.arange(len(ids))
        outputs = []
        for reverse in (False, True) if rnn.bidirectional else (False,):
            weight_ih, weight_hh, bias_ih, bias_hh = get_rnn_weights(rnn, layer, reverse)
            projected = apply_linear(table, weight_ih, bias_ih)
            inputs = select_rows(projected, ids[reversed_rows] if reverse else ids)
            state = None if initial_state is None else initial_state[:, len(final_states)]
            states, final_state = RecurrenceFunction.apply(inputs, weight_hh, bias_hh, state, packing)
            final_states.append(final_state)
            outputs.append(select_rows(states, reversed_rows) if reverse else states)
        table = torch.cat(outputs, 1)
    return RNNOutput(table, torch.stack(final_states, 1))


def get_rnn_weights(rnn: nn.RNNBase, layer: int, reverse: bool) -> list[Tensor]:
    """Return `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh` of one layer and direction."""
    suffix = f"l{layer}_reverse" if reverse else f"l{layer}"
    return [getattr(rnn, f"{name}_{suffix}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
