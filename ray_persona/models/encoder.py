"""The `encoder` baseline: a pretrained encoder, mean pooling over tokens and posts, and a linear head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.devices import to_device
from ray_persona.models.network import FastPath, Outputs
from ray_persona.models.transformer.network import EncoderNetwork, EncoderSettings
from ray_persona.models.transformer.pooling import Pooling
from ray_persona.tasks import Task


class EncoderBaselineSettings(EncoderSettings):
    """The settings of the `encoder` baseline."""

    fine_tune: bool | None = Field(
        None, description="also train the encoder; by default for labels and classes"
    )
    window: int = Field(500, ge=16, description=EncoderSettings.model_fields["window"].description)
    epochs: PositiveInt = Field(2, description=EncoderSettings.model_fields["epochs"].description)
    batch_size: PositiveInt = Field(32, description=EncoderSettings.model_fields["batch_size"].description)

    def should_fine_tune(self, task: Task) -> bool:
        """Return `fine_tune`, or its default for `task`."""
        return task.labelled_by == "post" if self.fine_tune is None else self.fine_tune


class Encoder(EncoderNetwork):
    """Post vectors [posts, 1, width] -> features [examples, width] -> outputs [examples, targets]."""

    settings_class = EncoderBaselineSettings
    tasks = ("traits", "types", "labels", "classes")

    def __init__(
        self, settings: EncoderBaselineSettings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        fine_tune = settings.should_fine_tune(task)
        super().__init__(
            settings, task, vocabulary, directory, fine_tune=fine_tune, pooling=Pooling("mean", 1)
        )
        self.head = nn.Linear(self.encoder.width, len(task.targets))
        if task.name == "labels":
            # Labels are sparse. Starting near the prior saves a short run the steps needed to learn it.
            nn.init.constant_(self.head.bias, -float(np.log(len(task.targets))))

    @property
    def is_linear(self) -> bool:
        """Whether `head` has the only trainable parameters."""
        return not self.fine_tune

    def extract_features(self, examples: pa.Array) -> np.ndarray:
        """Compute the input of `head` with a frozen encoder: float32 [examples, width]."""
        posts, post_counts = self._flatten_examples(examples)
        return self._pool_posts(self.encode_frozen(posts), post_counts).numpy()

    def prepare(self, examples: pa.Array) -> Sequence[Any]:
        """Return each example's features or, when fine-tuning, the token ids of its posts."""
        if self.is_linear:
            return list(self.extract_features(examples))
        posts, post_counts = self._flatten_examples(examples)
        token_ids = self.tokenize_posts(posts)
        ends = np.cumsum(post_counts)
        return [token_ids[end - count : end] for count, end in zip(post_counts, ends, strict=True)]

    def forward(self, items: Sequence[Any]) -> Tensor:
        """Compute the outputs of prepared examples."""
        if self.is_linear:
            features = to_device(np.stack(items), self.device)
        else:
            post_vectors = self.encode_tokens([post for posts in items for post in posts])
            features = self._pool_posts(post_vectors, np.array([len(posts) for posts in items]))
        with torch.autocast(self.device.type, enabled=False):
            return self.head(features)

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build a scorer whose encoder runs in `dtype`."""
        encode = self.build_inference_encoder(dtype)

        @torch.no_grad()
        def score_examples(examples: pa.Array) -> Outputs:
            posts, post_counts = self._flatten_examples(examples)
            features = self._pool_posts(encode(posts), post_counts)
            return Outputs(self.head(features).cpu().numpy(), features.cpu().numpy())

        return score_examples

    def _flatten_examples(self, examples: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """Return all the posts, and the post count of each example."""
        if not self.task.per_user:
            return examples, np.ones(len(examples), np.int64)
        return examples.flatten(), pc.list_value_length(examples).to_numpy()

    def _pool_posts(self, post_vectors: Tensor, post_counts: np.ndarray) -> Tensor:
        vectors = post_vectors[:, 0]
        if self.is_linear:  # usual for sentence encoders: very short posts have the largest norms
            vectors = functional.normalize(vectors)
        rows = to_device(np.arange(len(vectors)), vectors.device)
        offsets = to_device(compute_start_offsets(post_counts), vectors.device)
        return functional.embedding_bag(rows, vectors, offsets, mode="mean")
