"""A trainable linear layer that stays fast on a CPU when the row count changes with every batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.models.layers.dense import round_row_count, supports_onednn


class Linear(nn.Linear):
    """`nn.Linear`, computed by `apply_linear`."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute `inputs @ weight.T + bias`."""
        return apply_linear(inputs, self.weight, self.bias)


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear`, on a CPU with row counts padded to bucket sizes in both passes."""
    if not inputs.is_cpu or not inputs.numel():
        return functional.linear(inputs, weight, bias)
    return _LinearFunction.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


def get_matmul_dtype(weight: Tensor) -> torch.dtype:
    """Return the CPU autocast dtype if autocast is enabled, otherwise the dtype of `weight`."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype


def pad_to_bucket(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `rows` and zero-pad them to a bucket size, so that oneDNN's cache holds a kernel per shape."""
    padded_count = round_row_count(-(-len(rows) // 16)) * 16
    if padded_count == len(rows):
        return rows.to(dtype).contiguous()
    padded = rows.new_empty(padded_count, rows.shape[1], dtype=dtype)
    padded[: len(rows)] = rows
    padded[len(rows) :] = 0
    return padded


def multiply_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `left @ right.T + bias`, in fp32 with oneDNN: MKL is half as fast on AMD processors."""
    if left.dtype == torch.float32 and supports_onednn(left.dtype):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return functional.linear(left, right, bias)


def compute_weight_gradient(grad_outputs: Tensor, inputs: Tensor) -> Tensor:
    """Compute `grad_outputs.T @ inputs`."""
    # In fp32 a transposed left operand is copied, so the smaller matrix goes on the left.
    if inputs.dtype == torch.float32 and inputs.shape[1] < grad_outputs.shape[1]:
        return multiply_transposed(inputs.T, grad_outputs.T).T
    return multiply_transposed(grad_outputs.T, inputs.T)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = get_matmul_dtype(weight)
        padded, weight = pad_to_bucket(inputs, dtype), weight.to(dtype)
        context.save_for_backward(padded, weight)
        return multiply_transposed(padded, weight, None if bias is None else bias.to(dtype))[: len(inputs)]

    @staticmethod
    def backward(context: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs_grad_inputs, _, needs_grad_bias = context.needs_input_grad
        padded = pad_to_bucket(grad_outputs, weight.dtype)
        return (
            multiply_transposed(padded, weight.T)[: len(grad_outputs)] if needs_grad_inputs else None,
            compute_weight_gradient(padded, inputs),
            grad_outputs.sum(0) if needs_grad_bias else None,
        )
