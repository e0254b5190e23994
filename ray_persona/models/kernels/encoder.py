"""The operations between the matmuls of an int8 transformer layer, on arrays [tokens, channels]."""

import numpy as np
from numpy import float32, ndarray

from ray_persona.models.kernels import kernel
from ray_persona.models.kernels.activations import ZERO, sigmoid

_GELU_LINEAR, _GELU_CUBIC = float32(2 * (2 / np.pi) ** 0.5), float32(2 * (2 / np.pi) ** 0.5 * 0.044715)


@kernel
def apply_gelu(rows: ndarray, means: ndarray, inverse_scales: ndarray) -> None:
    """Apply GELU and then `apply_smoothing`, in place. The tanh approximation's error is far below int8's."""
    for row in range(len(rows)):
        values = rows[row]
        for i in range(len(values)):
            x = values[i]
            values[i] = (x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)) - means[i]) * inverse_scales[i]


@kernel
def add_and_normalize(
    rows: ndarray, residuals: ndarray, weight: ndarray, bias: ndarray, epsilon: float
) -> None:
    """Add `residuals` to `rows` and apply layer normalization, in place."""
    width = float32(rows.shape[1])
    for row in range(len(rows)):
        values, residual, total, sum_of_squares = rows[row], residuals[row], ZERO, ZERO
        for i in range(len(values)):
            values[i] += residual[i]
            total += values[i]
        mean = total / width
        for i in range(len(values)):
            sum_of_squares += (values[i] - mean) * (values[i] - mean)
        inverse_std = float32(1 / np.sqrt(sum_of_squares / width + epsilon))
        for i in range(len(values)):
            values[i] = (values[i] - mean) * inverse_std * weight[i] + bias[i]


@kernel
def apply_smoothing(rows: ndarray, means: ndarray, inverse_scales: ndarray, out: ndarray) -> None:
    """Write SmoothQuant's input transform, `(rows - means) * inverse_scales`, to `out`."""
    for row in range(len(rows)):
        values, results = rows[row], out[row]
        for i in range(len(values)):
            results[i] = (values[i] - means[i]) * inverse_scales[i]
