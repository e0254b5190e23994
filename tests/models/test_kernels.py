"""The compiled CPU kernels against torch and NumPy."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.nn import functional

from ray_persona.models.kernels.activations import apply_selu
from ray_persona.models.kernels.encoder import add_and_normalize, apply_gelu
from ray_persona.models.layers.projection import MAX_KERNEL_ROWS, ArrayProjection
from ray_persona.models.transformer.attention import KernelAttention, PaddedAttention

EXTREME_VALUES = np.array([[-1e30, -200, -61, -1e-30, 0, 1e-30, 61, 200]], np.float32)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("rows", [sample_normal(9, 37) * 6, EXTREME_VALUES])
def test_activations_match_torch(rows):
    results, zeros = np.empty_like(rows), np.zeros(rows.shape[1], np.float32)
    apply_selu(rows, results)
    assert_allclose(results, functional.selu(torch.tensor(rows)), atol=2e-6, rtol=1e-6)
    results = rows.clip(-1e6)
    expected = functional.gelu(torch.tensor(results))
    apply_gelu(results, zeros, zeros + 1)
    assert_allclose(results, expected, atol=5e-4)


def test_nan_propagates():
    """Training detects divergence from a NaN loss."""
    rows = np.full((1, 40), np.nan, np.float32)
    results = np.zeros_like(rows)
    apply_selu(rows, results)
    assert np.isnan(results).all()


def test_layer_norm_matches_torch():
    rows, residuals = sample_normal(5, 37) + 30, sample_normal(5, 37, seed=1)
    weight, bias = sample_normal(2, 37, seed=2)
    expected = torch.layer_norm(
        torch.tensor(rows + residuals), [37], torch.tensor(weight), torch.tensor(bias), 1e-3
    )
    add_and_normalize(rows, residuals, weight, bias, 1e-3)
    assert_allclose(rows, expected, atol=1e-4)


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 70), st.sampled_from([1e-3, 1, 1e3]))
def test_projection_matches_linear_layer_in_any_batch(row_count, input_size, output_size, scale):
    weight, bias = sample_normal(output_size, input_size), sample_normal(output_size, seed=1) * scale
    rows = sample_normal(row_count, input_size, seed=2)
    rows = (rows + np.arange(row_count, dtype=np.float32)[:, None] % 3) * scale
    expected, output_std = rows @ weight.T + bias, scale * input_size**0.5
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.int8, 0.12)):
        project = ArrayProjection(torch.tensor(weight), torch.tensor(bias), dtype)
        results = project(rows)
        assert_allclose(results, expected, atol=tolerance * output_std)
        assert_allclose(project(rows[-1:]), results[-1:], atol=1e-5 * output_std)


@pytest.mark.parametrize("value", [0, 1e-30, -3, 1e6])
@pytest.mark.parametrize("row_count", [1, MAX_KERNEL_ROWS + 1])
def test_constant_row_quantizes_without_division_by_zero(value, row_count):
    project = ArrayProjection(torch.tensor([[1.0] * 6, [0] * 6]), None, torch.int8)
    results = project(np.full((row_count, 6), value, np.float32))
    assert_allclose(results, [[6 * value, 0]] * row_count, rtol=1e-5)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.sampled_from([16, 32, 64]), st.booleans())
def test_packed_attention_matches_per_post_attention(lengths, head_size, cls_only):
    lengths, head_count = np.sort(lengths), 3
    qkv = torch.tensor(sample_normal(lengths.sum() + 2, 3 * head_count * head_size)) * 2  # two padding rows
    expected = []
    for post in qkv[:-2].double().split(lengths.tolist()):
        queries, keys, values = post.view(len(post), 3, head_count, head_size).permute(1, 2, 0, 3)
        context = ((queries @ keys.mT).softmax(2) @ values).transpose(0, 1).flatten(1)
        expected.append(context[:1] if cls_only else context)
    expected = torch.cat(expected)
    padded_attention = PaddedAttention(lengths, len(qkv), head_count, qkv.dtype, qkv.device)
    for attention in (KernelAttention(lengths, head_count, head_size), padded_attention):
        results = attention(qkv, cls_only=cls_only)
        assert results.isfinite().all()
        assert_allclose(results[: len(expected)], expected, atol=5e-4)


def test_kernels_run_without_writable_cache():
    script = """
import numba.core.caching, numpy as np

def raise_permission_error(self):
    raise PermissionError

numba.core.caching._CacheLocator.ensure_cache_path = raise_permission_error
from ray_persona.models.kernels.encoder import apply_smoothing
rows = np.ones((1, 1), np.float32)
apply_smoothing(rows, -rows[0], 3 * rows[0], rows)
print(rows.item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "6.0\n"
