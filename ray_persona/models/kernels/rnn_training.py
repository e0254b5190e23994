"""The forward and backward pass of one GRU or LSTM time step in training.

The step's tokens are `first_token` to `first_token + batch_size`. A row of `history` is a hidden state,
followed in an LSTM by its cell state. `history` holds the initial states, and then a row per token. The
step's first token continues from `history[previous_row]`.
"""

from numpy import ndarray

from ray_persona.models.kernels import device_function, kernel
from ray_persona.models.kernels.activations import ONE, tanh
from ray_persona.models.kernels.rnn_cells import apply_gru_cell, apply_lstm_cell


@kernel
def compute_forward_step(
    first_token: int,
    batch_size: int,
    previous_row: int,
    gates: ndarray,
    inputs: ndarray,
    history: ndarray,
    hidden_size: int,
) -> None:
    """Write the step's rows of `history`, and leave in `gates` what the backward pass needs."""
    initial_count = len(history) - len(gates)
    for row in range(batch_size):
        token = first_token + row
        previous, current = history[previous_row + row], history[initial_count + token]
        for i in range(len(current)):
            current[i] = previous[i]
        if len(current) > hidden_size:
            apply_lstm_cell(gates[token], inputs[token], current[:hidden_size], current[hidden_size:])
        else:
            apply_gru_cell(gates[token], inputs[token], current)


@kernel
def compute_backward_step(
    first_token: int,
    batch_size: int,
    previous_row: int,
    gates: ndarray,
    inputs: ndarray,
    history: ndarray,
    grad_outputs: ndarray,
    grad_history: ndarray,
    grad_projections: ndarray,
    grad_inputs: ndarray,
) -> None:
    """Write the step's rows of `grad_projections` and, for a GRU, of `grad_inputs`.

    On entry, `grad_history` is the gradient of the step's rows of `history`. On exit, it is the gradient of
    the previous step's rows, without the term that flows through the hidden projection.
    """
    initial_count, size = len(history) - len(gates), grad_outputs.shape[1]
    for row in range(batch_size):
        token, grad = first_token + row, grad_history[row]
        grad_output, previous = grad_outputs[token], history[previous_row + row]
        for i in range(size):
            grad[i] += grad_output[i]
        if len(grad) > size:
            cell = history[initial_count + token, size:]
            _compute_lstm_gradients(
                gates[token], previous[size:], cell, grad[:size], grad[size:], grad_projections[token]
            )
        else:
            input_candidate = inputs[token, 2 * size :]
            _compute_gru_gradients(
                gates[token], input_candidate, previous, grad, grad_projections[token], grad_inputs[token]
            )


@device_function
def _compute_lstm_gradients(
    gates: ndarray,
    previous_cell: ndarray,
    cell: ndarray,
    grad_state: ndarray,
    grad_cell: ndarray,
    grad_gates: ndarray,
) -> None:
    size = len(cell)
    input_gate, forget_gate = gates[:size], gates[size:]
    candidate, output_gate = gates[2 * size :], gates[3 * size :]
    grad_input_gate, grad_forget_gate = grad_gates[:size], grad_gates[size:]
    grad_candidate, grad_output_gate = grad_gates[2 * size :], grad_gates[3 * size :]
    for i in range(size):
        tanh_cell = tanh(cell[i])
        grad_output_gate[i] = grad_state[i] * tanh_cell * output_gate[i] * (ONE - output_gate[i])
        grad_cell[i] += grad_state[i] * output_gate[i] * (ONE - tanh_cell * tanh_cell)
    for i in range(size):
        grad_input_gate[i] = grad_cell[i] * candidate[i] * input_gate[i] * (ONE - input_gate[i])
    for i in range(size):
        grad_forget_gate[i] = grad_cell[i] * previous_cell[i] * forget_gate[i] * (ONE - forget_gate[i])
    for i in range(size):
        grad_candidate[i] = grad_cell[i] * input_gate[i] * (ONE - candidate[i] * candidate[i])
    for i in range(size):
        grad_cell[i] *= forget_gate[i]
        grad_state[i] = 0


@device_function
def _compute_gru_gradients(
    gates: ndarray,
    input_candidate: ndarray,
    previous_state: ndarray,
    grad_state: ndarray,
    grad_gates: ndarray,
    grad_inputs: ndarray,
) -> None:
    size = len(previous_state)
    reset_gate, update_gate, hidden_candidate = gates[:size], gates[size:], gates[2 * size :]
    grad_reset, grad_update = grad_gates[:size], grad_gates[size:]
    grad_hidden_candidate, grad_candidate = grad_gates[2 * size :], grad_inputs[2 * size :]
    for i in range(size):  # `grad_candidate` holds the candidate itself until the third loop
        grad_candidate[i] = tanh(input_candidate[i] + reset_gate[i] * hidden_candidate[i])
    for i in range(size):
        grad_update[i] = (
            grad_state[i] * (previous_state[i] - grad_candidate[i]) * update_gate[i] * (ONE - update_gate[i])
        )
    for i in range(size):
        grad_candidate[i] = (
            grad_state[i] * (ONE - update_gate[i]) * (ONE - grad_candidate[i] * grad_candidate[i])
        )
        grad_state[i] *= update_gate[i]
    for i in range(size):
        grad_hidden_candidate[i] = grad_candidate[i] * reset_gate[i]
        grad_reset[i] = grad_hidden_candidate[i] * hidden_candidate[i] * (ONE - reset_gate[i])
    for i in range(2 * size):
        grad_inputs[i] = grad_gates[i]
