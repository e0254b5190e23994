"""The trainable layers of C2W2S4PT."""

import numpy as np
import torch
from torch import Tensor, nn

from ray_persona.models.c2w2s4pt.config import C2W2S4PTSettings
from ray_persona.models.devices import select_rows
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.layers.linear import Linear
from ray_persona.models.recurrent.layers import GRU
from ray_persona.models.recurrent.packing import Packing


class Tower(nn.Module):
    """An embedding table, the word and post GRUs, and one MLP for each trait that uses them."""

    def __init__(self, settings: C2W2S4PTSettings, vocabulary_size: int, trait_count: int) -> None:
        super().__init__()
        embeds_words = settings.reads == "words"
        input_size = settings.word_size if embeds_words else settings.character_size
        self.embedding = nn.Parameter(torch.randn(vocabulary_size, input_size) * (0.1 if embeds_words else 1))
        self.dropout = Dropout(settings.dropout)
        if settings.reads == "both":
            self.word_gru = GRU(input_size, settings.word_hidden, bidirectional=True)
            input_size = 2 * settings.word_hidden
        self.post_gru = GRU(input_size, settings.post_hidden, bidirectional=True)
        self.hidden = Linear(2 * settings.post_hidden, trait_count * settings.mlp_hidden)
        self.output_weight = nn.Parameter(torch.randn(trait_count, settings.mlp_hidden) * 0.01)
        self.output_bias = nn.Parameter(torch.zeros(trait_count))

    def embed(self, row_indices: np.ndarray) -> Tensor:
        """Look up embeddings, and apply dropout."""
        return self.dropout(select_rows(self.embedding, row_indices))

    def compose_words(self, character_ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Compute word vectors [words, 2 * word_hidden] from the words' concatenated `character_ids`."""
        packing = Packing(lengths)
        inputs = self.embed(packing.pack(character_ids))
        return self.word_gru.run_packed(inputs, np.arange(len(inputs)), packing).final_state.flatten(1)

    def forward(self, word_vectors: Tensor, ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Compute scores [posts, traits] for posts whose concatenated tokens are `word_vectors[ids]`."""
        packing = Packing(lengths)
        post_vectors = self.post_gru.run_packed(word_vectors, packing.pack(ids), packing).final_state
        hidden = self.hidden(post_vectors.flatten(1))
        return compute_trait_scores(hidden, self.output_weight, self.output_bias)


def compute_trait_scores(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply ReLU and each trait's output layer to the concatenated `hidden` [posts, traits * mlp_hidden]."""
    return (hidden.relu().unflatten(1, weight.shape) * weight).sum(2) + bias
