"""Self-attention within each post of a packed batch: the tokens of many posts, concatenated."""

from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.devices import to_device
from ray_persona.models.kernels.self_attention import compute_self_attention
from ray_persona.models.kernels.tiles import LANES

_PADDING_MULTIPLE = 8


class PackedAttention(Protocol):
    """Self-attention that is prepared for the post lengths of one batch."""

    def __call__(self, qkv: Tensor, *, cls_only: bool) -> Tensor:
        """Map `qkv` [rows, 3 * width], whose queries are already scaled, to [rows, width].

        With `cls_only`, only each post's first token is a query, and the result is [posts, width].
        """


def create_attention(lengths: np.ndarray, states: Tensor, head_count: int) -> PackedAttention:
    """Create the fastest implementation for the device and the head size of `states` [rows, width]."""
    row_count, width = states.shape
    head_size = width // head_count
    if states.is_cpu and head_size % LANES == 0:
        return KernelAttention(lengths, head_count, head_size)
    return PaddedAttention(lengths, row_count, head_count, states.dtype, states.device)


class KernelAttention:
    """The compiled CPU kernel. `head_size` must be a multiple of `LANES`."""

    def __init__(self, lengths: np.ndarray, head_count: int, head_size: int) -> None:
        self.lengths = lengths
        self.query_buffer = np.zeros((head_size, head_count * LANES), np.float32)
        self.score_buffer = np.zeros((lengths.max() + 2, head_count * LANES), np.float32)

    def __call__(self, qkv: Tensor, *, cls_only: bool) -> Tensor:
        query_counts = np.ones_like(self.lengths) if cls_only else self.lengths
        context = np.empty((len(query_counts) if cls_only else len(qkv), qkv.shape[1] // 3), np.float32)
        context[query_counts.sum() :] = 0
        compute_self_attention(
            qkv.float().numpy(), self.lengths, query_counts, self.query_buffer, self.score_buffer, context
        )
        return torch.from_numpy(context).to(qkv.dtype)


class PaddedAttention:
    """Torch's attention on buckets of posts. `lengths` must be sorted.

    Each post is padded to a multiple of `_PADDING_MULTIPLE` tokens. That limits the number of distinct
    shapes, and makes a post's arithmetic independent of its batch.
    """

    def __init__(
        self, lengths: np.ndarray, row_count: int, head_count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.head_count = head_count
        padded_lengths = -(-lengths // _PADDING_MULTIPLE) * _PADDING_MULTIPLE
        offsets = compute_start_offsets(lengths)
        # Per padded length: the gather indices [3, posts, heads, tokens] and the additive mask.
        self.buckets: list[tuple[Tensor, Tensor]] = []
        start = 0
        for padded_length, bucket in groupby(padded_lengths.tolist()):
            posts = slice(start, start + len(list(bucket)))
            start = posts.stop
            is_token = np.arange(padded_length) < lengths[posts, None]
            token_rows = to_device(offsets[posts, None] + np.arange(padded_length) * is_token, device)
            qkv_heads = torch.arange(3 * head_count, device=device).view(3, 1, head_count, 1)
            mask = to_device(np.where(is_token, 0, -np.inf)[:, None, None], device).to(dtype)
            self.buckets.append((token_rows[:, None] * 3 * head_count + qkv_heads, mask))

        # From the buckets' [post, head, token] back to [row, head]. Padding rows get any finite value.
        post_indices = np.repeat(np.arange(len(lengths)), lengths)
        token_count = len(post_indices)
        shifts = compute_start_offsets(padded_lengths) * head_count - offsets
        first_head_indices = shifts[post_indices] + np.arange(token_count)
        head_offsets = padded_lengths[post_indices, None] * np.arange(head_count)
        unpad_indices = np.zeros((row_count, head_count), np.int64)
        unpad_indices[:token_count] = first_head_indices[:, None] + head_offsets
        self.unpad_indices = to_device(unpad_indices.ravel(), device)

    def __call__(self, qkv: Tensor, *, cls_only: bool) -> Tensor:
        width = qkv.shape[1] // 3
        head_vectors = qkv.view(-1, width // self.head_count)
        contexts = []
        for indices, mask in self.buckets:
            queries, keys, values = head_vectors.index_select(0, indices.flatten()).unflatten(
                0, indices.shape
            )
            queries = queries[:, :, :1] if cls_only else queries
            context = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
            contexts.append(context.flatten(0, 2))
        context = torch.cat(contexts) if len(contexts) > 1 else contexts[0]
        return (context if cls_only else context.index_select(0, self.unpad_indices)).reshape(-1, width)
