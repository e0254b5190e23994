"""A linear layer for inference, with prepacked weights and a fused activation or residual."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["none", "gelu"]

_TYPICAL_ROW_COUNT = 1024  # oneDNN optimizes the weight layout for this batch size


class PackedLinear:
    """Computes `activation(inputs @ weight.T + bias)` in `dtype`, from a copy of the weights.

    On a CPU it uses oneDNN even in fp32, because MKL, torch's default, does not use AVX-512 on AMD
    processors. oneDNN compiles a kernel for each new row count, so pad inputs with `round_row_count`.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: Activation = "none"
    ) -> None:
        self.activation = activation
        self.uses_onednn = weight.is_cpu and supports_onednn(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype, copy=True)
        self.weight = weight.detach().to(dtype, copy=True).contiguous()
        if self.uses_onednn:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.uses_onednn:
            outputs = functional.linear(inputs, self.weight, self.bias)
            return functional.gelu(outputs) if self.activation == "gelu" else outputs
        variant = "none" if self.activation == "gelu" else ""  # the exact GELU, not its tanh approximation
        return torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, self.activation, [], variant
        )

    def apply_with_residual(self, inputs: Tensor, residual: Tensor) -> Tensor:
        """Compute `self(inputs) + residual`. `residual` must have the shape and dtype of the result."""
        if self.uses_onednn and self.activation == "none":
            return torch.ops.mkldnn._linear_pointwise.binary(inputs, residual, self.weight, self.bias, "add")
        return self(inputs).add_(residual)


def round_row_count(count: int) -> int:
    """Round `count` up, by at most an eighth, to one of eight bucket sizes per power of two."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def supports_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's linear operators should be used for `dtype` on this CPU."""
    if not torch.backends.mkldnn.is_available() or torch.backends.mkldnn.is_acl_available():
        return False  # on ARM, only torch's default backend is tested
    # oneDNN also accepts bf16 on CPUs where it must emulate it, so this is wider than `supports_bf16`.
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
