"""Quantization and dequantization around an int8 matmul, and matmuls of too few rows for a library call.

A row is approximated by `midpoint + scale * quantized`. Each row has its own midpoint and scale, so its
rounding does not depend on the batch. A layer's `epilogue` [3, outputs] holds each output's weight scale,
weight sum and bias.
"""

import numpy as np
from numpy import float32, int32, ndarray

from ray_persona.models.kernels import device_function, kernel
from ray_persona.models.kernels.activations import HALF, ONE, ZERO

INT8_MAX = 127
_INT8_SPAN, _MIN_RELATIVE_RANGE = float32(2 * INT8_MAX), float32(1e-6)


@device_function
def _compute_midpoint_and_scale(row: ndarray) -> tuple[float32, float32]:
    # LLVM vectorizes the minimum and maximum of integers, but not of floats.
    min_bits, max_bits = int32(2**31 - 1), int32(-(2**31))
    for i in range(len(row)):
        bits = _to_sortable_bits(float32(row[i]).view(int32))
        min_bits, max_bits = min(min_bits, bits), max(max_bits, bits)
    low = int32(_to_sortable_bits(min_bits)).view(float32)
    high = int32(_to_sortable_bits(max_bits)).view(float32)
    return (low + high) * HALF, (high - low + _MIN_RELATIVE_RANGE * (ONE + abs(low))) / _INT8_SPAN


@device_function
def _to_sortable_bits(bits: int32) -> int32:
    """Map a float's bits to an integer with the same order. The mapping is its own inverse."""
    return int32(bits ^ int32(int32(bits >> 31) & 0x7FFFFFFF))


@device_function
def _quantize_value(value: float32, midpoint: float32, inverse_scale: float32) -> float32:
    return np.rint((value - midpoint) * inverse_scale)


@device_function
def _apply_epilogue(total: float32, midpoint: float32, scale: float32, epilogue: ndarray, i: int) -> float32:
    return total * scale * epilogue[0, i] + (midpoint * epilogue[1, i] + epilogue[2, i])


@kernel
def quantize_rows(rows: ndarray, quantized: ndarray, row_parameters: ndarray) -> None:
    """Write `rows` as int8 to `quantized`, and each row's midpoint and scale to `row_parameters`."""
    for row in range(len(rows)):
        values, out = rows[row], quantized[row]
        midpoint, scale = _compute_midpoint_and_scale(values)
        row_parameters[row, 0], row_parameters[row, 1], inverse_scale = midpoint, scale, ONE / scale
        for i in range(len(values)):
            out[i] = int32(_quantize_value(values[i], midpoint, inverse_scale))


@kernel
def dequantize_rows(accumulators: ndarray, row_parameters: ndarray, epilogue: ndarray) -> None:
    """Dequantize in place. On entry, `accumulators` is a float32 view of an int8 matmul's int32 result."""
    for row in range(len(accumulators)):
        out, midpoint, scale = accumulators[row], row_parameters[row, 0], row_parameters[row, 1]
        for i in range(len(out)):
            out[i] = _apply_epilogue(float32(float32(out[i]).view(int32)), midpoint, scale, epilogue, i)


@kernel
def multiply_rows(
    rows: ndarray, weight: ndarray, quantized_weight: ndarray, epilogue: ndarray, out: ndarray
) -> None:
    """Apply `multiply_row` to each of `rows`."""
    for row in range(len(rows)):
        multiply_row(rows[row], weight, quantized_weight, epilogue, out[row])


@device_function
def multiply_row(
    row: ndarray, weight: ndarray, quantized_weight: ndarray, epilogue: ndarray, out: ndarray
) -> None:
    """Apply a linear layer with `weight` [inputs, outputs] or, if that is empty, with `quantized_weight`.

    Floats add these integers exactly, so the quantized result equals that of the library's int8 matmul.
    """
    midpoint, scale = (ZERO, ONE) if len(weight) else _compute_midpoint_and_scale(row)
    if len(weight):
        _multiply_vector_matrix(row, ZERO, ZERO, weight, out)
    else:
        _multiply_vector_matrix(row, midpoint, ONE / scale, quantized_weight, out)
    for i in range(len(out)):
        out[i] = _apply_epilogue(out[i], midpoint, scale, epilogue, i)


@device_function
def _multiply_vector_matrix(
    row: ndarray, midpoint: float32, inverse_scale: float32, matrix: ndarray, out: ndarray
) -> None:
    """Write `row @ matrix`, unrolled by four inputs. A nonzero `inverse_scale` quantizes `row` first."""
    for i in range(len(out)):
        out[i] = ZERO
    last = len(row) - 1
    for start in range(0, len(row), 4):
        x0 = _load_input(row, start, midpoint, inverse_scale)
        x1 = _load_input(row, start + 1, midpoint, inverse_scale)
        x2 = _load_input(row, start + 2, midpoint, inverse_scale)
        x3 = _load_input(row, start + 3, midpoint, inverse_scale)
        w0, w1 = matrix[start], matrix[min(start + 1, last)]
        w2, w3 = matrix[min(start + 2, last)], matrix[min(start + 3, last)]
        for i in range(len(out)):
            out[i] += x0 * float32(w0[i]) + x1 * float32(w1[i]) + x2 * float32(w2[i]) + x3 * float32(w3[i])


@device_function
def _load_input(row: ndarray, i: int, midpoint: float32, inverse_scale: float32) -> float32:
    if i >= len(row):
        return ZERO
    return _quantize_value(row[i], midpoint, inverse_scale) if inverse_scale else row[i]
