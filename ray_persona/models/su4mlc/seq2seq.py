"""The encoder-decoder of SU4MLC: its parameters, and the computation that training and inference build on."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.models.devices import select_rows, to_device
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.layers.linear import Linear
from ray_persona.models.network import Network
from ray_persona.models.recurrent.layers import LSTM
from ray_persona.models.recurrent.packing import Packing, pad_empty_posts
from ray_persona.models.su4mlc.beam_search import search_label_sets
from ray_persona.models.su4mlc.config import SU4MLCSettings
from ray_persona.models.su4mlc.layers import (
    DecoderAttention,
    DilatedConvolutions,
    apply_attention,
    compute_word_logits,
)
from ray_persona.models.su4mlc.word_pieces import (
    WordPieceSplitter,
    load_pretrained_embeddings,
    load_pretrained_splitter,
)
from ray_persona.models.vocabulary import Vocabulary
from ray_persona.tasks import Task
from ray_persona.text.tokenization import Tokens, split_words, tokenize


class PaddedMemory(NamedTuple):
    """The encoder's outputs for a batch of posts."""

    words: Tensor  # [posts, tokens, hidden]; h in the paper
    units: Tensor | None  # [posts, tokens, hidden]; g in the paper
    padding_mask: Tensor  # [posts, 1, tokens]
    initial_state: Tensor  # [posts, layers, 2 * hidden]: the decoder's hidden state, then its cell

    def select_posts(self, indices: Tensor) -> PaddedMemory:
        """Return the memory of the posts at `indices`."""
        return PaddedMemory._make(None if tensor is None else tensor[indices] for tensor in self)


class Seq2Seq(Network):
    """A bidirectional LSTM encoder with dilated convolutions, and an LSTM decoder over labels.

    A batch is `token_ids`, the embedding row of every token of its concatenated posts, and `lengths` [posts].
    """

    label_order: Tensor  # target indices, most frequent first
    fixed_embedding: Tensor  # the frozen rows that follow those of `embedding`

    def __init__(
        self, settings: SU4MLCSettings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        super().__init__(settings, task, vocabulary, directory)
        self.settings = settings
        self._create_embeddings(directory)
        label_count = len(task.targets)
        embedding_size, hidden_size = settings.embedding_size, settings.hidden_size
        layer_dropout = settings.dropout if settings.layers > 1 else 0
        self.dropout = Dropout(settings.dropout)
        self.encoder = LSTM(
            embedding_size, hidden_size, settings.layers, dropout=layer_dropout, bidirectional=True
        )
        if settings.attends_to_units:
            self.convolutions = DilatedConvolutions(hidden_size, settings.dilations)
            self.unit_attention = DecoderAttention(hidden_size)
        if settings.attends_to_words:
            self.word_attention = DecoderAttention(hidden_size)
        self.end_token = label_count  # also serves as the start token
        self.label_embedding = nn.Parameter(torch.randn(label_count + 1, embedding_size))
        self.decoder = LSTM(embedding_size, hidden_size, settings.layers, dropout=layer_dropout)
        self.next_label = Linear(hidden_size, label_count + 1)
        self.head = Linear(hidden_size * (1 + settings.pooled_head), label_count)
        nn.init.constant_(self.head.bias, -math.log(label_count))  # a prior of about one label per post
        if settings.word_scores:
            self.word_scores = nn.Parameter(torch.zeros(len(self.embedding), label_count))
        self.register_buffer("label_order", torch.arange(label_count))

    def _create_embeddings(self, directory: Path | None) -> None:
        """Create the embedding table.

        Word pieces outside the vocabulary keep frozen pretrained rows, so the stored table reveals nothing
        about rare words in the training data.
        """
        encoder, embedding_size = self.settings.pretrained_embeddings, self.settings.embedding_size
        self.word_piece_splitter, terms = None, self.vocabulary
        if encoder is not None:
            self.word_piece_splitter = (
                load_pretrained_splitter(encoder) if directory is None else WordPieceSplitter.load(directory)
            )
            terms = terms + sorted(self.word_piece_splitter.piece_ids.keys() - set(terms))
        self.term_index = Vocabulary(terms)
        table = torch.randn(self.term_index.size, embedding_size) * 0.1
        if encoder is not None and self.word_piece_splitter is not None and directory is None:
            piece_ids = [self.word_piece_splitter.piece_ids[term] for term in terms]
            table[1:] = load_pretrained_embeddings(encoder, embedding_size)[piece_ids]
        trainable_count = len(self.vocabulary) + 1
        self.embedding = nn.Parameter(table[:trainable_count].clone())
        self.register_buffer("fixed_embedding", table[trainable_count:].clone())

    def get_row_indices(self, posts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Tokenize `posts`, and return their `token_ids` and `lengths`."""
        tokens = pad_empty_posts(tokenize_posts(self.settings, posts, self.word_piece_splitter))
        return self.term_index.get_row_indices(tokens.vocabulary.to_pylist())[tokens.ids], tokens.lengths

    def encode(self, token_ids: np.ndarray, lengths: np.ndarray) -> PaddedMemory:
        """Run the encoder, and sum its two directions."""
        packing = Packing(lengths)
        unique_ids, inverse = np.unique(packing.pack(token_ids), return_inverse=True)
        states, final_state = self.encoder.run_packed(self.dropout(self._embed(unique_ids)), inverse, packing)
        words = torch.add(*states.chunk(2, 1))
        padded_rows, padding_mask = packing.get_padded_rows()
        padded_words, padded_units = select_rows(words, padded_rows).float(), None
        if self.settings.attends_to_units:
            padded_units = select_rows(self.convolutions(words, packing), padded_rows).float()
        return PaddedMemory(
            padded_words,
            padded_units,
            to_device(padding_mask[:, None], words.device),
            final_state.unflatten(1, (-1, 2)).sum(2),
        )

    def decode_with_teacher_forcing(self, memory: PaddedMemory, previous_labels: Tensor) -> Tensor:
        """Compute the decoder's outputs [posts, steps, hidden] from `previous_labels` [posts, steps]."""
        states, _ = self._run_decoder(previous_labels, memory.initial_state)
        return self._attend(states, memory)

    def decode_first_step(self, memory: PaddedMemory) -> tuple[Tensor, Tensor]:
        """Run `decode_step` from the start token, with one beam per post."""
        start_tokens = self.label_order.new_full((len(memory.initial_state), 1), self.end_token)
        return self.decode_step(memory, start_tokens, memory.initial_state[:, None])

    def decode_step(
        self, memory: PaddedMemory, previous_labels: Tensor, previous_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Advance each beam by one step. Return the outputs and LSTM states, both [posts, beams, ...]."""
        states, next_state = self._run_decoder(previous_labels.reshape(-1, 1), previous_state.flatten(0, 1))
        outputs = self._attend(states.reshape(*previous_labels.shape, -1), memory)
        return outputs, next_state.reshape(previous_state.shape)

    def build_post_vectors(self, first_outputs: Tensor, memory: PaddedMemory) -> Tensor:
        """Build the input of `head` from the decoder's first outputs [posts, hidden]."""
        if not self.settings.pooled_head:
            return first_outputs
        # Padding repeats the last token's state, so max pooling needs no mask.
        return torch.cat([first_outputs, memory.words.amax(1)], 1)

    def compute_logits(self, vectors: Tensor, token_ids: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Compute independent label logits [posts, labels] from the post `vectors` and the word scores."""
        if not self.settings.word_scores:
            return self.head(vectors)
        return self.head(vectors) + compute_word_logits(self.word_scores, token_ids, lengths)

    def score(self, token_ids: np.ndarray, lengths: np.ndarray) -> list[Tensor]:
        """Return the logits, the post vectors and, unless `decode` is "threshold", the decoded label sets."""
        memory = self.encode(token_ids, lengths)
        outputs, states = self.decode_first_step(memory)
        vectors = self.build_post_vectors(outputs[:, 0], memory).float()
        results = [self.compute_logits(vectors, token_ids, lengths).float(), vectors]
        if self.settings.beam_count:
            label_sets = search_label_sets(
                memory,
                outputs,
                states,
                decode_step=self.decode_step,
                next_label=self.next_label,
                end_token=self.end_token,
                settings=self.settings,
            )
            results.append(label_sets)
        return results

    def _embed(self, sorted_ids: np.ndarray) -> Tensor:
        trainable_count = len(self.embedding)
        trainable_ids, fixed_ids = np.split(sorted_ids, [np.searchsorted(sorted_ids, trainable_count)])
        trainable_rows = select_rows(self.embedding, trainable_ids)
        return torch.cat([trainable_rows, select_rows(self.fixed_embedding, fixed_ids - trainable_count)])

    def _run_decoder(self, previous_labels: Tensor, initial_state: Tensor) -> tuple[Tensor, Tensor]:
        sequence_count, step_count = previous_labels.shape
        inputs = functional.embedding(previous_labels.T.flatten(), self.label_embedding)
        packing = Packing(np.full(sequence_count, step_count))
        states, final_state = self.decoder.run_packed(inputs, np.arange(len(inputs)), packing, initial_state)
        return states.unflatten(0, (step_count, sequence_count)).transpose(0, 1), final_state

    def _attend(self, states: Tensor, memory: PaddedMemory) -> Tensor:
        return apply_attention(
            self.settings.attention,
            states,
            lambda queries: self.word_attention(queries, memory.words, memory.padding_mask),
            lambda queries: self.unit_attention(queries, memory.units, memory.padding_mask),
        )


def tokenize_posts(settings: SU4MLCSettings, posts: pa.Array, splitter: WordPieceSplitter | None) -> Tokens:
    """Split `posts` into word pieces or, without a `splitter`, into words."""
    posts = pc.utf8_lower(posts) if settings.lowercase else posts
    return tokenize(posts, split_words if splitter is None else splitter.split)
