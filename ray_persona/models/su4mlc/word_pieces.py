"""The tokenizer and the initial embeddings that SU4MLC takes from a pretrained encoder."""

from functools import cache
from pathlib import Path
from typing import Self

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ray_persona.errors import InputError
from ray_persona.models.transformer.files import locate_encoder
from ray_persona.models.transformer.network import load_config_and_tokenizer
from ray_persona.models.transformer.weights import read_pretrained_weights

_TOKENIZER_FILE = "tokenizer.json"
_INITIAL_EMBEDDING_STD = 0.5  # large enough that training adjusts the pretrained table without erasing it
_MAX_CACHED_CHUNKS = 100_000
_MAX_CACHED_CHUNK_LENGTH = 32  # longer chunks rarely recur


class WordPieceSplitter:
    """Splits whitespace-delimited chunks into word pieces, and caches the results."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # a literal "[SEP]" in a post is ordinary text
        self.tokenizer = tokenizer
        self.piece_ids: dict[str, int] = tokenizer.get_vocab()
        self._pieces_by_id = {piece_id: piece for piece, piece_id in self.piece_ids.items()}
        self._cache: dict[str, list[str]] = {}

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the tokenizer from a model directory."""
        return cls(Tokenizer.from_file(str(directory / _TOKENIZER_FILE)))

    def save(self, directory: Path) -> None:
        """Write the tokenizer to a model directory."""
        self.tokenizer.save(str(directory / _TOKENIZER_FILE), pretty=False)

    def split(self, chunks: list[str]) -> list[list[str]]:
        """Return the word pieces of each chunk."""
        return [self._cache.get(chunk) or self._split_uncached(chunk) for chunk in chunks]

    def _split_uncached(self, chunk: str) -> list[str]:
        # Some tokenizers mark the start of a word by the preceding space.
        ids = self.tokenizer.encode(f" {chunk}", add_special_tokens=False).ids
        pieces = [self._pieces_by_id[piece_id] for piece_id in ids]
        if len(self._cache) >= _MAX_CACHED_CHUNKS:
            self._cache.clear()
        if len(chunk) <= _MAX_CACHED_CHUNK_LENGTH:
            self._cache[chunk] = pieces
        return pieces


@cache
def load_pretrained_splitter(encoder: str) -> WordPieceSplitter:
    """Load the tokenizer of `encoder`, once per process."""
    _, tokenizer = load_config_and_tokenizer(locate_encoder(encoder))
    return WordPieceSplitter(tokenizer)


def load_pretrained_embeddings(encoder: str, embedding_size: int) -> Tensor:
    """Return the encoder's word embeddings, projected onto `embedding_size` principal components."""
    table = _read_word_embeddings(encoder)
    if embedding_size > table.shape[1]:
        raise InputError(
            f"embedding_size is {embedding_size}, but pretrained_embeddings={encoder} has only "
            f"{table.shape[1]} dimensions. Set embedding_size to at most {table.shape[1]}."
        )
    table = table - table.mean(0)
    reduced = table @ torch.linalg.eigh(table.T @ table).eigenvectors[:, -embedding_size:]
    return reduced * (_INITIAL_EMBEDDING_STD / reduced.std())


def _read_word_embeddings(encoder: str) -> Tensor:
    for name, weight in read_pretrained_weights(locate_encoder(encoder)).items():
        if name.endswith(("word_embeddings.weight", "tok_embeddings.weight")):
            return weight
    raise InputError(f"pretrained_embeddings={encoder} has no word embedding table. Use a BERT-like encoder.")
