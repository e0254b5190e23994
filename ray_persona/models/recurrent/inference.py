"""One direction of one GRU or LSTM layer, for inference on a CPU."""

import numpy as np
import torch
from torch import Tensor

from ray_persona.models.kernels.rnn_cells import advance_states
from ray_persona.models.layers.projection import EMPTY_MATRIX, MAX_KERNEL_ROWS, ArrayProjection

_EMPTY_INDICES = np.zeros(0, np.int64)


class Recurrence:
    """The state-to-state part of an RNN, from a copy of `weight_hh` and `bias_hh`."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._projection = ArrayProjection(weight, bias, dtype)

    def run(
        self,
        step_sizes: np.ndarray,
        inputs: np.ndarray,
        input_indices: np.ndarray,
        states: np.ndarray,
        cells: np.ndarray = EMPTY_MATRIX,
        outputs: np.ndarray = EMPTY_MATRIX,
        output_indices: np.ndarray = _EMPTY_INDICES,
    ) -> None:
        """Update `states`, and an LSTM's `cells`, in place over packed tokens.

        Token `n` reads the projected input `inputs[input_indices[n]]` and, if `outputs` is given, writes its
        state to `outputs[output_indices[n]]`. A finished sequence keeps its final state.
        """
        projection, offset = self._projection, 0
        for step, size in enumerate(step_sizes.tolist()):
            is_batched = size > MAX_KERNEL_ROWS
            if is_batched:
                sizes, gates = step_sizes[step : step + 1], projection(states[:size])
            else:  # one kernel call runs all remaining steps, including their matrix products
                sizes, gates = step_sizes[step:], np.empty((1, projection.out_features), np.float32)
            arrays = (gates, inputs, input_indices[offset:], states, cells, outputs, output_indices[offset:])
            advance_states(sizes, *arrays, *projection.kernel_arguments, is_batched)
            if not is_batched:
                return
            offset += size
