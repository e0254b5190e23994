"""Beam search over label sequences. Greedy decoding is a beam of width 1."""

import math
from collections.abc import Callable
from typing import Protocol, Self

import torch
from torch import Tensor

from ray_persona.models.su4mlc.config import SU4MLCSettings


class DecoderMemory(Protocol):
    """The encoder's outputs for a batch of posts."""

    def select_posts(self, indices: Tensor) -> Self:
        """Return the memory of the posts at `indices`."""
        ...


def search_label_sets[Memory: DecoderMemory](
    memory: Memory,
    outputs: Tensor,
    states: Tensor,
    *,
    decode_step: Callable[[Memory, Tensor, Tensor], tuple[Tensor, Tensor]],
    next_label: Callable[[Tensor], Tensor],
    end_token: int,
    settings: SU4MLCSettings,
) -> Tensor:
    """Return bool [posts, labels]: the labels in each post's most probable sequence without repeats.

    `outputs` and `states` [posts, 1, ...] come from the decoder's first step. `end_token` follows the label
    indices, so it equals their count.
    """
    token_count = end_token + 1
    post_indices = torch.arange(len(outputs), device=outputs.device)
    label_sets = outputs.new_zeros(len(outputs), end_token, dtype=torch.bool)
    emitted = outputs.new_zeros(len(outputs), 1, token_count, dtype=torch.bool)  # [posts, beams, tokens]
    beam_log_probs = outputs.new_zeros(len(outputs), 1, dtype=torch.float32)
    is_end_token = torch.arange(token_count, device=outputs.device) == end_token
    for _ in range(settings.max_labels):
        log_probs = next_label(outputs).float().log_softmax(2).masked_fill(emitted, -math.inf)
        # A finished sequence can only repeat the end token, with probability 1.
        log_probs = torch.where(emitted[..., end_token:], is_end_token.float().log(), log_probs)
        candidates = (beam_log_probs[..., None] + log_probs).flatten(1)
        beam_log_probs, top_indices = candidates.topk(min(settings.beam_count, candidates.shape[1]))
        beams, tokens = top_indices // token_count, top_indices % token_count
        emitted = emitted.take_along_dim(beams[..., None], 1).scatter(2, tokens[..., None], True)
        states = states.take_along_dim(beams[..., None, None], 1)
        label_sets[post_indices] = emitted[:, 0, :end_token]

        # Log-probabilities only decrease, so a post is complete once its best sequence has finished.
        active = (tokens[:, 0] != end_token).nonzero()[:, 0]
        if not len(active):
            break
        post_indices, beam_log_probs, emitted = post_indices[active], beam_log_probs[active], emitted[active]
        memory = memory.select_posts(active)
        outputs, states = decode_step(memory, tokens[active], states[active])
    return label_sets
