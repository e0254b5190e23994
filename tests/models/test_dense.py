"""`PackedLinear` and row count buckets."""

import pytest
import torch

from ray_persona.models.layers.dense import PackedLinear, round_row_count


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_packed_linear_matches_matrix_product(activation, dtype, tolerance):
    torch.manual_seed(0)
    weight, bias = torch.randn(9, 20) / 4, torch.randn(9)
    inputs, residual = torch.randn(5, 20), torch.randn(5, 9)
    activate = torch.clone if activation == "none" else getattr(torch.nn.functional, activation)
    expected = activate(inputs @ weight.T + bias)
    linear = PackedLinear(weight, bias, dtype, activation)
    weight.zero_()  # the layer must hold its own copy
    assert (linear(inputs.to(dtype)) - expected).abs().max() < tolerance
    outputs = linear.apply_with_residual(inputs.to(dtype), residual.to(dtype))
    assert (outputs - expected - residual).abs().max() < tolerance


def test_round_row_count_bounds_padding_and_bucket_count():
    assert all(count <= round_row_count(count) <= count * 1.125 for count in range(5000))
    assert len({round_row_count(count) for count in range(1025, 2049)}) == 8
