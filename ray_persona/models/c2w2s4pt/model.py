"""The C2W2S4PT network."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from ray_persona.models.c2w2s4pt.config import C2W2S4PTSettings
from ray_persona.models.c2w2s4pt.inference import C2W2S4PTInference, InferenceTower
from ray_persona.models.c2w2s4pt.layers import Tower
from ray_persona.models.network import FastPath, Network
from ray_persona.models.recurrent.packing import pad_empty_posts
from ray_persona.models.vocabulary import Alphabet, Vocabulary
from ray_persona.tasks import Task
from ray_persona.text.tokenization import Tokens, split_words, tokenize


class C2W2S4PT(Network):
    """One `Tower` for all traits or, with `model_per_trait`, one for each."""

    settings_class = C2W2S4PTSettings
    tasks = ("traits", "classes")

    def __init__(
        self, settings: C2W2S4PTSettings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        super().__init__(settings, task, vocabulary, directory)
        self.settings = settings
        self.term_index = Vocabulary(vocabulary)
        self.alphabet = Alphabet(vocabulary) if settings.reads == "both" else None
        trait_counts = [1] * len(task.targets) if settings.model_per_trait else [len(task.targets)]
        towers = nn.ModuleList(Tower(settings, self.term_index.size, count) for count in trait_counts)
        self.towers = cast(Sequence[Tower], towers)

    @classmethod
    def extract_terms(cls, settings: C2W2S4PTSettings, posts: pa.Array) -> pa.ListArray:
        """Return each post's characters, or its words if `reads` is "words"."""
        return _tokenize_posts(settings, posts, by_character=settings.reads != "words").to_lists()

    def tokenize_posts(self, posts: pa.Array) -> Tokens:
        """Split `posts` into the tokens that the post GRU reads."""
        by_character = self.settings.reads == "characters"
        return pad_empty_posts(_tokenize_posts(self.settings, posts, by_character))

    def prepare(self, examples: pa.Array) -> Sequence[str]:
        """Keep the text: it is the most compact form, and words are deduplicated per batch."""
        return examples.to_pylist()

    def forward(self, items: Sequence[str]) -> Tensor:
        """Compute scores [posts, traits], encoding each distinct word of the batch once."""
        tokens = self.tokenize_posts(pa.array(items, pa.string()))
        words = tokens.vocabulary.to_pylist()
        scores = [
            tower(self._encode_words(tower, words), tokens.ids, tokens.lengths) for tower in self.towers
        ]
        return torch.cat(scores, 1)

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build a `C2W2S4PTInference` from a copy of the weights."""
        towers = [
            InferenceTower(
                tower,
                dtype,
                vocabulary=self.term_index,
                alphabet=self.alphabet,
                max_word_length=self.settings.max_word_length,
                tower_count=len(self.towers),
            )
            for tower in self.towers
        ]
        return C2W2S4PTInference(towers, self.tokenize_posts, self.device)

    def _encode_words(self, tower: Tower, words: list[str]) -> Tensor:
        if self.alphabet is None:
            return tower.embed(self.term_index.get_row_indices(words))
        return tower.compose_words(*self.alphabet.encode_words(words, self.settings.max_word_length))


def _tokenize_posts(settings: C2W2S4PTSettings, posts: pa.Array, by_character: bool) -> Tokens:
    posts = pc.utf8_lower(posts) if settings.lowercase else posts
    return tokenize(posts, _split_characters if by_character else split_words)


def _split_characters(chunks: list[str]) -> list[list[str]]:
    return [[*chunk, " "] for chunk in chunks]
