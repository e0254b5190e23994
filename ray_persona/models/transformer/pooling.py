"""The reference path, used in training: padded batches through an encoder, pooled per post and layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ray_persona.models.batching import make_padded_batches, restore_input_order
from ray_persona.models.devices import to_device

TokenizedPosts = Sequence[np.ndarray]  # the token ids of each post

_MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
_MAX_BATCHES_WITHOUT_CHECKPOINTING = 4  # above this, activation checkpointing bounds the memory of a step


@dataclass(frozen=True)
class Pooling:
    """How token states become a post vector, for each of the encoder's last `layer_count` layers."""

    method: Literal["cls", "mean"]
    layer_count: int

    def apply(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        """Pool `states` [posts, tokens, width] to fp32 [posts, width]."""
        if self.method == "cls":
            return states[:, 0].float()
        return (states.float() * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def encode_padded(encoder: nn.Module, posts: TokenizedPosts, pooling: Pooling) -> Tensor:
    """Encode `posts` to [posts, layers, width], in batches of similar length to minimize padding."""
    device = next(encoder.parameters()).device
    lengths = np.array([len(post) for post in posts])
    batches = make_padded_batches(lengths, _MAX_BATCH_TOKENS[device.type])

    def encode_batch(batch: np.ndarray) -> Tensor:
        is_token = np.arange(lengths[batch[0]]) < lengths[batch, None]
        token_ids = np.zeros(is_token.shape, np.int64)
        token_ids[is_token] = np.concatenate([posts[index] for index in batch])
        attention_mask = to_device(is_token, device)
        hidden_states = encoder(to_device(token_ids, device), attention_mask)[-pooling.layer_count :]
        return torch.stack([pooling.apply(states, attention_mask) for states in hidden_states], 1)

    if torch.is_grad_enabled() and len(batches) > _MAX_BATCHES_WITHOUT_CHECKPOINTING:
        # To replay dropout, `checkpoint` restores the RNG state only of its tensor arguments' devices.
        device_marker = torch.empty(0, device=device)
        pooled = [
            checkpoint(lambda batch, _: encode_batch(batch), batch, device_marker, use_reentrant=False)
            for batch in batches
        ]
    else:
        pooled = [encode_batch(batch) for batch in batches]
    return restore_input_order(pooled, batches)
