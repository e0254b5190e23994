"""Linear layers for inference that use int8 on a CPU below fp32."""

import numpy as np
import torch
from torch import Tensor, nn

from ray_persona.models.kernels import matmul
from ray_persona.models.layers.dense import PackedLinear, round_row_count

MAX_KERNEL_ROWS = 4  # up to this row count, the overhead of a library call exceeds the arithmetic
EMPTY_MATRIX = np.zeros((0, 0), np.float32)  # numba kernels take an empty array for an absent argument
_EMPTY_INT8_MATRIX = np.zeros((0, 0), np.int8)


class ArrayProjection:
    """Computes `inputs @ weight.T + bias` on float32 NumPy arrays, from a copy of the weights.

    For any `dtype` but fp32 it multiplies in int8, which is twice as fast as bf16 on every CPU with bf16.
    Each input row and each output feature has its own scale, so a result does not depend on other rows.

    `kernel_arguments` holds the weights as the numba kernels take them: the fp32 matrix and the int8 matrix
    [in_features, out_features], one of them empty, and the scales, scaled column sums and biases
    [3, out_features].
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.out_features = len(weight)
        matrix = np.array(weight.detach().numpy().T, order="C")
        coefficients = np.zeros((3, self.out_features), np.float32)
        scales, column_sums, biases = coefficients
        scales[:], biases[:] = 1, 0 if bias is None else bias.detach().numpy()
        self._fp32_linear = PackedLinear(weight, bias, dtype) if dtype == torch.float32 else None
        if self._fp32_linear:
            self.kernel_arguments = (matrix, _EMPTY_INT8_MATRIX, coefficients)
        else:
            scales[:] = np.maximum(np.abs(matrix).max(0), 1e-20) / matmul.INT8_MAX
            self._quantized_weight = torch.from_numpy(np.rint(matrix / scales).astype(np.int8))
            column_sums[:] = self._quantized_weight.numpy().sum(0) * scales
            self.kernel_arguments = (EMPTY_MATRIX, self._quantized_weight.numpy(), coefficients)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        row_count, in_features = inputs.shape
        if row_count <= MAX_KERNEL_ROWS:
            outputs = np.empty((row_count, self.out_features), np.float32)
            matmul.multiply_rows(inputs, *self.kernel_arguments, outputs)
        elif self._fp32_linear:
            padded = inputs.take(np.arange(round_row_count(row_count)), 0, mode="clip")
            outputs = self._fp32_linear(torch.from_numpy(padded)).numpy()[:row_count]
        else:
            quantized = np.empty((round_row_count(row_count), in_features), np.int8)
            row_scales = np.empty((row_count, 2), np.float32)
            matmul.quantize_rows(inputs, quantized, row_scales)  # the padding rows stay uninitialized
            accumulators = torch._int_mm(torch.from_numpy(quantized), self._quantized_weight)
            outputs = accumulators.numpy()[:row_count].view(np.float32)  # rescaled in place from int32
            matmul.dequantize_rows(outputs, row_scales, self.kernel_arguments[2])
        return outputs


class InferenceLinear(nn.Module):
    """A frozen replacement for `Linear` on any device. On a CPU, inputs and outputs are float32."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer = (
            ArrayProjection(weight, bias, dtype) if weight.is_cpu else PackedLinear(weight, bias, dtype)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute `inputs @ weight.T + bias`."""
        if isinstance(self.layer, PackedLinear):
            return self.layer(inputs.to(self.layer.weight.dtype))
        rows = np.ascontiguousarray(inputs.numpy()).reshape(-1, inputs.shape[-1])
        return torch.from_numpy(self.layer(rows).reshape(*inputs.shape[:-1], -1))
