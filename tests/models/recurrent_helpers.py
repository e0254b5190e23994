"""Float64 reference implementations of the GRU and LSTM equations, and small test networks."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from ray_persona.tasks import TASKS
from tests.factories import make_posts_table

EDGE_CASE_POSTS = [
    "",
    "a",
    "\ufe0f",
    "我今天很高兴 good",
    "x" * 300 + " y",
    "GOOD Morning!! :) @ ^ #home",
    "so " * 70 + "sad",
]
POSTS = pa.array(EDGE_CASE_POSTS + make_posts_table(3, 11)["text"].to_pylist())


@contextmanager
def forbid_cuda_sync():
    """Make every host-device synchronization raise an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make_network(network_class, targets, **settings):
    """Create a network with some unknown terms, and weights large enough that each affects the output."""
    settings = network_class.settings_class.parse(settings)
    terms = network_class.extract_terms(settings, POSTS).flatten().unique().to_pylist()
    task = TASKS[network_class.tasks[0]](targets)
    torch.manual_seed(0)
    network = network_class(settings, task, terms[: len(terms) * 3 // 4], None)
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight) * 0.25)
    return network.eval()


def run_forward(network, posts):
    """Return the outputs of `network.forward` as an array."""
    with torch.no_grad():
        return network(network.prepare(posts)).cpu().numpy()


def get_weights(module):
    """Return the state dict as float64 arrays."""
    return {name: weight.double().numpy() for name, weight in module.state_dict().items()}


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def project(weights, name, suffix, vector):
    """Apply the RNN's weight and bias with `suffix`, such as "ih_l0"."""
    return weights[f"{name}.weight_{suffix}"] @ vector + weights[f"{name}.bias_{suffix}"]


def compute_gru_final_state(weights, name, suffix, inputs):
    """Run one direction of the GRU `name` over `inputs`."""
    state = np.zeros(weights[f"{name}.weight_hh_{suffix}"].shape[1])
    for x in inputs:
        x_r, x_z, x_n = np.split(project(weights, name, f"ih_{suffix}", x), 3)
        h_r, h_z, h_n = np.split(project(weights, name, f"hh_{suffix}", state), 3)
        update = sigmoid(x_z + h_z)
        state = (1 - update) * np.tanh(x_n + sigmoid(x_r + h_r) * h_n) + update * state
    return state


def compute_lstm_step(weights, name, suffix, x, state, cell):
    """Return the next state and cell of the LSTM `name`."""
    gates = project(weights, name, f"ih_{suffix}", x) + project(weights, name, f"hh_{suffix}", state)
    input_gate, forget_gate, candidate, output_gate = np.split(gates, 4)
    cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * np.tanh(candidate)
    return sigmoid(output_gate) * np.tanh(cell), cell
