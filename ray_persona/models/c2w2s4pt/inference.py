"""The fast path of C2W2S4PT: word vectors are cached, and posts are batched by length."""

import threading
from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ray_persona.models.batching import restore_input_order
from ray_persona.models.c2w2s4pt.gru import InferenceGRU
from ray_persona.models.c2w2s4pt.layers import Tower, compute_trait_scores
from ray_persona.models.devices import score_in_chunks, select_rows
from ray_persona.models.layers.projection import InferenceLinear
from ray_persona.models.network import Outputs
from ray_persona.models.vocabulary import Alphabet, Vocabulary
from ray_persona.text.tokenization import Tokens

CACHE_BYTES = 128 << 20  # for all towers together
_WORDS_PER_BATCH = 2048


class WordCache:
    """A table with one row per word. It is cleared when full, because frequent words soon return."""

    def __init__(self, compute_rows: Callable[[list[str]], Tensor], table: Tensor) -> None:
        self.compute_rows, self.table = compute_rows, table
        self.row_indices: dict[str, int] = {}

    def get_row_indices(self, words: list[str]) -> np.ndarray:
        """Return each word's index in `table`, computing missing rows. The next call invalidates them."""
        missing = {word for word in words if word not in self.row_indices}
        if len(self.row_indices) + len(missing) > len(self.table):
            self.row_indices, missing = {}, set(words)
        if len(missing) > len(self.table):
            self.table = self.table.new_empty(len(missing), self.table.shape[1])
        ordered = sorted(sorted(missing), key=len)  # set order differs between processes
        for start in range(0, len(ordered), _WORDS_PER_BATCH):
            batch, offset = ordered[start : start + _WORDS_PER_BATCH], len(self.row_indices)
            self.table[offset : offset + len(batch)] = self.compute_rows(batch)
            self.row_indices.update(zip(batch, range(offset, offset + len(batch)), strict=True))
        return np.fromiter(map(self.row_indices.__getitem__, words), np.int64, len(words))


class InferenceTower:
    """A frozen copy of a `Tower`, with a cache of each word's projected input to the post GRU."""

    @torch.no_grad()
    def __init__(
        self,
        tower: Tower,
        dtype: torch.dtype,
        *,
        vocabulary: Vocabulary,
        alphabet: Alphabet | None,
        max_word_length: int,
        tower_count: int,
    ) -> None:
        self.vocabulary, self.alphabet, self.max_word_length = vocabulary, alphabet, max_word_length
        storage_dtype = torch.float32 if tower.embedding.is_cpu else dtype
        self.embedding = tower.embedding.detach().to(storage_dtype, copy=True)
        self.post_gru = InferenceGRU(tower.post_gru, dtype)
        if alphabet is not None:
            self.word_gru = InferenceGRU(tower.word_gru, dtype)
            self.projected_characters = self.word_gru.input_projection(self.embedding)
        self.hidden = InferenceLinear(tower.hidden.weight, tower.hidden.bias, torch.float32)
        self.output_parameters = deepcopy((tower.output_weight, tower.output_bias))
        row_size = 6 * self.post_gru.hidden_size
        capacity = CACHE_BYTES // (tower_count * max(row_size * storage_dtype.itemsize, 1024))
        self.cache = WordCache(self._project_words, self.embedding.new_empty(capacity, row_size))

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the scores and the post vectors."""
        words = tokens.vocabulary
        if self.alphabet is not None:
            words = pc.utf8_slice_codeunits(words, 0, self.max_word_length)
        fits_in_cache = len(words) <= len(self.cache.table)
        word_rows = self.cache.get_row_indices(words.to_pylist()) if fits_in_cache else None
        batches, scores, vectors = [], [], []
        for batch, ids in self.post_gru.iterate_batches(tokens.ids, tokens.lengths):
            if word_rows is None:
                unique_ids, inverse = np.unique(ids, return_inverse=True)
                rows = self.cache.get_row_indices(words.take(unique_ids).to_pylist())[inverse]
            else:
                rows = word_rows[ids]
            batches.append(batch)
            vectors.append(self.post_gru.compute_final_states(self.cache.table, rows, tokens.lengths[batch]))
            scores.append(compute_trait_scores(self.hidden(vectors[-1]), *self.output_parameters))
        return restore_input_order(scores, batches), restore_input_order(vectors, batches)

    def _project_words(self, words: list[str]) -> Tensor:
        """Compute each word's vector, and apply the post GRU's input projection."""
        if self.alphabet is None:
            embeddings = select_rows(self.embedding, self.vocabulary.get_row_indices(words))
            return self.post_gru.input_projection(embeddings)
        character_ids, lengths = self.alphabet.encode_words(words, self.max_word_length)
        batches, vectors = [], []
        for batch, ids in self.word_gru.iterate_batches(character_ids, lengths):
            batches.append(batch)
            vectors.append(self.word_gru.compute_final_states(self.projected_characters, ids, lengths[batch]))
        return self.post_gru.input_projection(restore_input_order(vectors, batches))


class C2W2S4PTInference:
    """Scores posts with every tower, and concatenates the towers' outputs. Thread-safe."""

    def __init__(
        self, towers: Sequence[InferenceTower], tokenize: Callable[[pa.Array], Tokens], device: torch.device
    ) -> None:
        self.towers, self.tokenize, self.device = towers, tokenize, device
        self.lock = threading.Lock()  # a concurrent call could clear a word cache that is in use

    @torch.inference_mode()
    def __call__(self, posts: pa.Array) -> Outputs:
        return Outputs(*score_in_chunks(self._score_chunk, posts, self.device))

    def _score_chunk(self, posts: pa.Array) -> list[Tensor]:
        tokens = self.tokenize(posts)
        with self.lock:
            scores, vectors = zip(*(tower(tokens) for tower in self.towers), strict=True)
        return [torch.cat(scores, 1), torch.cat(vectors, 1)]
