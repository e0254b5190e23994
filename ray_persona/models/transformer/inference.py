"""`Bert` for inference, on packed sequences: its linear layers process no padding tokens."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.batching import make_packed_batches, restore_input_order
from ray_persona.models.devices import to_device
from ray_persona.models.layers.dense import PackedLinear, round_row_count
from ray_persona.models.threads import map_on_cores
from ray_persona.models.transformer.attention import PackedAttention, create_attention
from ray_persona.models.transformer.bert import Bert, BertLayer
from ray_persona.models.transformer.int8 import ActivationRanges, Int8BertLayer
from ray_persona.models.transformer.pooling import Pooling, TokenizedPosts

_MAX_BATCH_TOKENS = {"int8": 256, "cpu": 1024, "cuda": 65_536}


class _InferenceLayerNorm:
    """A copy of a `LayerNorm` in `dtype`."""

    def __init__(self, norm: nn.LayerNorm, dtype: torch.dtype) -> None:
        self.weight = norm.weight.detach().to(dtype, copy=True)
        self.bias = norm.bias.detach().to(dtype, copy=True)
        self.epsilon = norm.eps

    def __call__(self, states: Tensor) -> Tensor:
        return torch.layer_norm(states, self.weight.shape, self.weight, self.bias, self.epsilon)


class _InferenceBertLayer:
    """A copy of a `BertLayer` in `dtype`, for packed states [tokens, width]."""

    def __init__(self, layer: BertLayer, dtype: torch.dtype) -> None:
        self.qkv = PackedLinear(*layer.compute_scaled_qkv(), dtype)
        self.attention_output = PackedLinear(
            layer.attention_output.weight, layer.attention_output.bias, dtype
        )
        self.attention_norm = _InferenceLayerNorm(layer.attention_norm, dtype)
        self.intermediate = PackedLinear(layer.intermediate.weight, layer.intermediate.bias, dtype, "gelu")
        self.output = PackedLinear(layer.output.weight, layer.output.bias, dtype)
        self.output_norm = _InferenceLayerNorm(layer.output_norm, dtype)

    def __call__(self, states: Tensor, attention: PackedAttention, cls_rows: Tensor | None) -> Tensor:
        """Apply the layer. With `cls_rows`, the row of each post's first token, compute only those rows."""
        context = attention(self.qkv(states), cls_only=cls_rows is not None)
        residual = states if cls_rows is None else states[cls_rows]
        states = self.attention_norm(self.attention_output.apply_with_residual(context, residual))
        return self.output_norm(self.output.apply_with_residual(self.intermediate(states), states))


class InferenceBert:
    """Maps tokenized posts to pooled fp32 vectors [posts, layers, width].

    With activation `ranges`, the linear layers run in int8 and everything else in fp32.
    """

    def __init__(
        self, bert: Bert, pooling: Pooling, dtype: torch.dtype, ranges: ActivationRanges | None = None
    ) -> None:
        self.pooling = pooling
        self.dtype = torch.float32 if ranges else dtype
        self.max_batch_tokens = _MAX_BATCH_TOKENS["int8" if ranges else bert.word_table.device.type]
        self.head_count = bert.config.head_count
        self.word_table = bert.word_table.detach()
        self.position_table = bert.position_table.detach()
        self.norm = _InferenceLayerNorm(bert.norm, torch.float32)
        self.layers = [
            Int8BertLayer(layer, ranges, f"layers.{index}") if ranges else _InferenceBertLayer(layer, dtype)
            for index, layer in enumerate(bert.layers)
        ]

    def __call__(self, posts: TokenizedPosts) -> Tensor:
        lengths = np.array([len(post) for post in posts])
        batches = make_packed_batches(lengths, self.max_batch_tokens)

        def encode_batch(batch: np.ndarray) -> Tensor:
            return self._encode_packed([posts[index] for index in batch], lengths[batch])

        if self.word_table.is_cpu:
            return restore_input_order(map_on_cores(encode_batch, batches), batches)
        return restore_input_order([encode_batch(batch) for batch in batches], batches)

    def _encode_packed(self, posts: TokenizedPosts, lengths: np.ndarray) -> Tensor:
        device = self.word_table.device
        offsets, token_count = compute_start_offsets(lengths), int(lengths.sum())
        inputs = np.zeros((2, round_row_count(token_count)), np.int64)
        inputs[0, :token_count] = np.concatenate(posts)
        inputs[1, :token_count] = np.arange(token_count) - np.repeat(offsets, lengths)
        token_ids, positions = to_device(inputs, device)
        states = self.word_table.index_select(0, token_ids)
        states = self.norm(states.add_(self.position_table.index_select(0, positions))).to(self.dtype)

        attention = create_attention(lengths, states, self.head_count)
        token_rows, cls_rows = torch.arange(token_count, device=device), to_device(offsets, device)
        pools_cls = self.pooling.method == "cls"
        pooled = []
        for index, layer in enumerate(self.layers):
            remaining_layers = len(self.layers) - 1 - index
            if pools_cls and not remaining_layers:
                pooled.append(layer(states, attention, cls_rows).float())
                break
            states = layer(states, attention, None)
            if remaining_layers >= self.pooling.layer_count:
                continue
            if pools_cls:
                pooled.append(states[cls_rows].float())
            else:
                pooled.append(functional.embedding_bag(token_rows, states.float(), cls_rows, mode="mean"))
        return torch.stack(pooled, 1)
