"""C2W2S4PT in stock PyTorch: `nn.GRU` over every word of a batch, with packed sequences."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from ray_persona.models.c2w2s4pt import C2W2S4PT
from ray_persona.text.tokenization import split_words


class StockC2W2S4PT(nn.Module):
    """Computes the same function as `C2W2S4PT`, on padded batches."""

    def __init__(self, network: C2W2S4PT) -> None:
        """Copy the sizes and weights of `network`, whose traits must share their GRUs."""
        super().__init__()
        settings, tower, trait_count = network.settings, network.towers[0], len(network.task.targets)
        self.character_indices = {
            character: index for index, character in enumerate(network.vocabulary, start=1)
        }
        self.max_word_length = settings.max_word_length
        self.embedding = nn.Embedding.from_pretrained(tower.embedding.detach().clone(), freeze=False)
        self.dropout = nn.Dropout(settings.dropout)
        self.word_gru = nn.GRU(settings.character_size, settings.word_hidden, bidirectional=True)
        self.post_gru = nn.GRU(2 * settings.word_hidden, settings.post_hidden, bidirectional=True)
        self.hidden = nn.Linear(2 * settings.post_hidden, trait_count * settings.mlp_hidden)
        self.output_weight = nn.Parameter(torch.empty(trait_count, settings.mlp_hidden))
        self.output_bias = nn.Parameter(torch.empty(trait_count))
        weights = tower.state_dict()
        weights["embedding.weight"] = weights.pop("embedding")
        self.load_state_dict(weights)

    def prepare(self, posts: list[str]) -> tuple[Tensor, Tensor, list[int]]:
        """Return the padded character ids [words, characters], the word lengths and the post lengths."""
        tokenized = [
            [word for chunk in split_words(post.split()) for word in chunk] or ["\0"] for post in posts
        ]
        words = [word[: self.max_word_length] for post in tokenized for word in post]
        max_length = max(map(len, words))
        character_ids = [
            [self.character_indices.get(character, 0) for character in word] + [0] * (max_length - len(word))
            for word in words
        ]
        return (
            torch.tensor(character_ids),
            torch.tensor([len(word) for word in words]),
            [len(post) for post in tokenized],
        )

    def forward(self, characters: Tensor, word_lengths: Tensor, post_lengths: list[int]) -> Tensor:
        """Compute the trait scores [posts, traits]."""
        embedded = self.dropout(self.embedding(characters.to(self.output_bias.device)))
        words = _compute_final_states(self.word_gru, embedded, word_lengths)
        padded = nn.utils.rnn.pad_sequence(words.split(post_lengths), batch_first=True)
        posts = _compute_final_states(self.post_gru, padded, torch.tensor(post_lengths))
        hidden = self.hidden(posts).relu().unflatten(1, self.output_weight.shape)
        return (hidden * self.output_weight).sum(2) + self.output_bias

    def compute_loss(self, batch: tuple[Tensor, Tensor, list[int]], labels: Tensor) -> Tensor:
        """Compute each post's squared error, summed over the traits."""
        return (self(*batch) - labels).square().sum(1)


def _compute_final_states(gru: nn.GRU, padded: Tensor, lengths: Tensor) -> Tensor:
    _, states = gru(pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False))
    return torch.cat([states[0], states[1]], 1)
