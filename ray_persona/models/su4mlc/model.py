"""The SU4MLC network: the `Network` hooks and the training loss, on top of `Seq2Seq`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from ray_persona.models.network import FastPath
from ray_persona.models.su4mlc.config import SU4MLCSettings
from ray_persona.models.su4mlc.inference import SU4MLCInference
from ray_persona.models.su4mlc.seq2seq import Seq2Seq, tokenize_posts
from ray_persona.models.su4mlc.word_pieces import load_pretrained_splitter


class SU4MLC(Seq2Seq):
    """Predicts independent label logits and, optionally, a label sequence. An item is a post's token ids."""

    settings_class = SU4MLCSettings
    tasks = ("labels", "classes")

    @classmethod
    def extract_terms(cls, settings: SU4MLCSettings, posts: pa.Array) -> pa.ListArray:
        """Return each post's words, or its word pieces with `pretrained_embeddings`."""
        encoder = settings.pretrained_embeddings
        splitter = None if encoder is None else load_pretrained_splitter(encoder)
        return tokenize_posts(settings, posts, splitter).to_lists()

    def set_label_counts(self, counts: Tensor) -> None:
        """Order the labels for generation, most frequent first."""
        self.label_order.copy_(counts.argsort(descending=True, stable=True))

    def save_files(self, directory: Path) -> None:
        """Write the pretrained tokenizer, so that scoring does not need the encoder."""
        if self.word_piece_splitter is not None:
            self.word_piece_splitter.save(directory)

    def get_card_notes(self) -> list[str]:
        """Name the source of the pretrained embeddings."""
        if self.word_piece_splitter is None:
            return []
        return [f"Its word pieces and initial embeddings come from {self.settings.pretrained_embeddings}."]

    def prepare(self, examples: pa.Array) -> Sequence[np.ndarray]:
        """Tokenize each post into embedding row indices."""
        token_ids, lengths = self.get_row_indices(examples)
        return np.split(token_ids, np.cumsum(lengths))[:-1]

    def forward(self, items: Sequence[np.ndarray]) -> Tensor:
        """Compute the label logits [posts, labels]."""
        token_ids, lengths = _concat_items(items)
        memory = self.encode(token_ids, lengths)
        outputs, _ = self.decode_first_step(memory)
        vectors = self.dropout(self.build_post_vectors(outputs[:, 0], memory))
        return self.compute_logits(vectors, token_ids, lengths)

    def compute_loss(self, items: Sequence[np.ndarray], labels: Tensor) -> Tensor:
        """Add the label sequence's cross-entropy, times `sequence_weight`, to the task's loss.

        One class is no sequence, so the task `classes` has only its own loss.
        """
        if not self.settings.sequence_weight or self.task.name == "classes":
            return super().compute_loss(items, labels)
        token_ids, lengths = _concat_items(items)
        memory, sequences = self.encode(token_ids, lengths), self._build_label_sequences(labels)
        previous_labels = functional.pad(sequences[:, :-1], (1, 0), value=self.end_token)
        outputs = self.decode_with_teacher_forcing(memory, previous_labels)
        vectors = self.dropout(self.build_post_vectors(outputs[:, 0], memory))
        logits = self.compute_logits(vectors, token_ids, lengths)

        is_missing = functional.pad(labels.isnan(), (0, 1))[:, None]  # excluded from the softmax
        step_logits = self.next_label(self.dropout(outputs)).float().masked_fill(is_missing, -math.inf)
        step_losses = -step_logits.log_softmax(2).gather(2, sequences[..., None])[..., 0]
        step_mask = functional.pad(sequences[:, :-1] != self.end_token, (1, 0), value=True)
        task_loss = self.task.compute_loss(logits, labels)
        return task_loss + self.settings.sequence_weight * (step_losses * step_mask).sum(1)

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build an `SU4MLCInference` from a copy of the weights."""
        return SU4MLCInference(self, dtype)

    def _build_label_sequences(self, labels: Tensor) -> Tensor:
        """Return [posts, steps]: each post's positive labels, most frequent first, then end tokens."""
        is_positive = (labels[:, self.label_order] > 0.5).int()
        is_positive, indices = is_positive.sort(dim=1, descending=True, stable=True)
        # On a GPU, reading the maximum would synchronize with the host, so the upper bound is used.
        max_length = int(is_positive.sum(1).max()) if labels.is_cpu else self.end_token
        sequences = self.label_order[indices].masked_fill(is_positive == 0, self.end_token)
        sequences = sequences[:, : min(max_length, self.settings.max_labels)]
        return functional.pad(sequences, (0, 1), value=self.end_token)


def _concat_items(items: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(items), np.array([len(item) for item in items])
