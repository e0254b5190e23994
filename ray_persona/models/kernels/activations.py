"""Activation functions on float32 that LLVM can vectorize, unlike calls to the C library."""

from numpy import float32, int32, ndarray, rint

from ray_persona.models.kernels import device_function, kernel

ZERO, HALF, ONE, TWO = map(float32, (0, 0.5, 1, 2))
_LOG2_E, _LOG_2, _MAX_EXPONENT = map(float32, (1.4426950408889634, 0.6931471805599453, 60))
_TAYLOR_COEFFICIENTS = tuple(float32(1 / factorial) for factorial in (2, 6, 24, 120, 720))
_SELU_SCALE, _SELU_ALPHA = float32(1.0507009873554805), float32(1.6732632423543772)


@device_function
def exp(x: float32) -> float32:
    """Compute e^x as 2^n e^r with a small r. The relative error is about 1e-6. Clamp `x` to [-60, 60]."""
    x = -_MAX_EXPONENT if x < -_MAX_EXPONENT else x
    x = _MAX_EXPONENT if x > _MAX_EXPONENT else x
    n = rint(x * _LOG2_E)
    r = x - n * _LOG_2
    c2, c3, c4, c5, c6 = _TAYLOR_COEFFICIENTS
    series = ONE + r * (ONE + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * c6)))))
    return series * int32((int32(n) + 127) << 23).view(float32)  # 2^n, from its IEEE 754 exponent bits


@device_function
def sigmoid(x: float32) -> float32:
    """Compute the logistic function."""
    return ONE / (ONE + exp(-x))


@device_function
def tanh(x: float32) -> float32:
    """Compute the hyperbolic tangent."""
    return TWO * sigmoid(TWO * x) - ONE


@kernel
def apply_selu(rows: ndarray, out: ndarray) -> None:
    """Write the SELU of `rows` to `out`."""
    for row in range(len(rows)):
        values, results = rows[row], out[row]
        for i in range(len(values)):
            negative_branch = _SELU_ALPHA * (exp(values[i]) - ONE)
            results[i] = _SELU_SCALE * (values[i] if values[i] > ZERO else negative_branch)
