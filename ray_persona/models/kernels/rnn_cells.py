"""GRU and LSTM cells, in torch's gate order: reset, update, new; and input, forget, cell, output."""

from numpy import ndarray

from ray_persona.models.kernels import device_function, kernel
from ray_persona.models.kernels.activations import sigmoid, tanh
from ray_persona.models.kernels.matmul import multiply_row


@device_function
def _apply_sigmoid_gates(gates: ndarray, inputs: ndarray) -> None:
    for i in range(len(gates)):
        gates[i] = sigmoid(gates[i] + inputs[i])


@device_function
def apply_gru_cell(gates: ndarray, inputs: ndarray, state: ndarray) -> None:
    """Update `state` in place, from the hidden projection in `gates` and the input projection in `inputs`.

    The reset and update gates overwrite their parts of `gates`. The candidate's part is unchanged.
    """
    size = len(state)
    _apply_sigmoid_gates(gates[: 2 * size], inputs)
    reset_gate, update_gate = gates[:size], gates[size:]
    hidden_candidate, input_candidate = gates[2 * size :], inputs[2 * size :]
    for i in range(size):
        candidate = tanh(input_candidate[i] + reset_gate[i] * hidden_candidate[i])
        state[i] = candidate + update_gate[i] * (state[i] - candidate)


@device_function
def apply_lstm_cell(gates: ndarray, inputs: ndarray, state: ndarray, cell: ndarray) -> None:
    """Update `state` and `cell` in place. The activations overwrite the hidden projection in `gates`."""
    size = len(state)
    input_gate, forget_gate = gates[:size], gates[size:]
    candidate, output_gate = gates[2 * size :], gates[3 * size :]
    input_candidate = inputs[2 * size :]
    _apply_sigmoid_gates(gates[: 2 * size], inputs)
    _apply_sigmoid_gates(output_gate, inputs[3 * size :])
    for i in range(size):
        candidate[i] = tanh(candidate[i] + input_candidate[i])
    for i in range(size):
        cell[i] = forget_gate[i] * cell[i] + input_gate[i] * candidate[i]
    for i in range(size):
        state[i] = output_gate[i] * tanh(cell[i])


@kernel
def advance_states(
    batch_sizes: ndarray,
    hidden_projections: ndarray,
    inputs: ndarray,
    input_rows: ndarray,
    states: ndarray,
    cells: ndarray,
    outputs: ndarray,
    output_rows: ndarray,
    weight: ndarray,
    quantized_weight: ndarray,
    epilogue: ndarray,
    is_projected: bool,
) -> None:
    """Run a time step on the first `batch_size` sequences for each of `batch_sizes`. Empty `cells` means GRU.

    Token n reads `inputs[input_rows[n]]` and, unless `outputs` is empty, writes `outputs[output_rows[n]]`.
    With `is_projected`, `hidden_projections` has each state's projection. Otherwise it is a scratch row for
    `multiply_row`, which takes `weight`, `quantized_weight` and `epilogue`.
    """
    token = 0
    for batch_size in batch_sizes:
        for row in range(batch_size):
            state, gates = states[row], hidden_projections[row if is_projected else 0]
            if not is_projected:
                multiply_row(state, weight, quantized_weight, epilogue, gates)
            if len(cells):
                apply_lstm_cell(gates, inputs[input_rows[token]], state, cells[row])
            else:
                apply_gru_cell(gates, inputs[input_rows[token]], state)
            if len(outputs):
                output = outputs[output_rows[token]]
                for i in range(len(state)):
                    output[i] = state[i]
            token += 1
