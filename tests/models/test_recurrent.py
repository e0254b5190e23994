"""The packed layout, and the trainable RNN and linear layers against torch's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ray_persona.models.layers.linear import Linear
from ray_persona.models.recurrent.layers import GRU, LSTM, run_cpu_rnn, run_torch_rnn
from ray_persona.models.recurrent.packing import Packing


def append_gradients(outputs, inputs):
    """Return `outputs`, followed by the gradients of a nonlinear function of them."""
    loss = sum(output.float().sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, inputs)]


@given(st.lists(st.integers(1, 22), min_size=1, max_size=40).map(np.array))
def test_packing_row_indices(lengths):
    packing = Packing(lengths)
    tokens = [(sequence, step) for sequence, length in enumerate(lengths) for step in range(length)]
    rows = [tuple(token) for token in packing.pack(np.array(tokens))]
    assert sorted(rows) == tokens
    assert [rows[row] for row in packing.get_reversed_rows()] == [(s, lengths[s] - 1 - t) for s, t in rows]
    assert [rows[row] for row in packing.get_last_rows()] == list(enumerate(lengths - 1))
    for offset, window_rows in zip((-3, 0, 3), packing.get_window_rows([1, 3])[1].T, strict=True):
        expected = [(s, t + offset) if 0 <= t + offset < lengths[s] else None for s, t in rows]
        assert [[*rows, None][row] for row in window_rows] == expected
    padded_rows, padding_mask = packing.get_padded_rows()
    assert [rows[row] for row in padded_rows[~padding_mask]] == tokens


@pytest.mark.parametrize("rnn_class", [GRU, LSTM])
@pytest.mark.parametrize("lengths", [[1], [1, 1], [4], [3, 1, 7, 7, 2] * 7])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_cpu_rnn_matches_torch_states_and_gradients(rnn_class, lengths, bf16, tolerance):
    torch.manual_seed(0)
    rnn, packing = rnn_class(4, 5, num_layers=2, bidirectional=True), Packing(np.array(lengths))
    table, ids = torch.randn(9, 4, requires_grad=True), np.arange(sum(lengths)) * 4 % 9
    initial_state = torch.randn(len(lengths), 4, 10, requires_grad=True) if rnn_class is LSTM else None
    inputs = [table, *rnn.parameters(), *([] if initial_state is None else [initial_state])]
    with torch.autocast("cpu", enabled=bf16):
        outputs = run_cpu_rnn(rnn, table, ids, packing, initial_state)
    reference = run_torch_rnn(rnn, table, ids, packing, initial_state)
    pairs = zip(append_gradients(outputs, inputs), append_gradients(reference, inputs), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("shape", [(0, 6), (1, 6), (16, 6), (5, 7, 6)])
def test_linear_matches_torch_outputs_and_gradients(shape):
    layer, rows = Linear(6, 3), torch.randn(shape, requires_grad=True)
    actual, expected = layer(rows), torch.nn.Linear.forward(layer, rows)
    inputs = [rows, layer.weight, layer.bias]
    assert_close(append_gradients([actual], inputs), append_gradients([expected], inputs))
