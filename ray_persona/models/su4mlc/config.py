"""The settings of SU4MLC."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from ray_persona.models.settings import Settings


class SU4MLCSettings(Settings):
    """The attention variant, layer sizes and decoding method."""

    attention: Literal["none", "words", "units", "additive", "hybrid"] = Field(
        "hybrid", description="attend to nothing, words, semantic units, both in parallel, or both in series"
    )
    embedding_size: PositiveInt = Field(128, description="word and label embedding size")
    hidden_size: PositiveInt = Field(128, description="hidden size of the LSTMs, convolutions and attention")
    layers: PositiveInt = Field(2, description="LSTM layers in the encoder, and in the decoder")
    dilations: tuple[PositiveInt, ...] = Field((1, 2, 3), min_length=1, description="one per convolution")
    dropout: float = Field(0.3, ge=0, lt=1, description="dropout on embeddings, between layers, and outputs")
    lowercase: bool = Field(True, description="ignore letter case")
    pretrained_embeddings: str | None = Field(
        None, description="a Hugging Face encoder that supplies the tokenizer and the initial embeddings"
    )
    pooled_head: bool = Field(True, description="also pass the max-pooled encoder states to the label head")
    word_scores: bool = Field(True, description="add a learned score per word to the label logits")
    sequence_weight: NonNegativeFloat = Field(0.5, description="weight of the label sequence's cross-entropy")
    decode: Literal["threshold", "greedy", "beam"] = Field("threshold", description="label decoding method")
    beam_size: PositiveInt = Field(5, description="label sequences that beam search keeps")
    max_labels: PositiveInt = Field(24, description="maximum label sequence length, in training and decoding")

    @model_validator(mode="after")
    def _require_sequence_loss(self) -> Self:
        if self.decode != "threshold" and not self.sequence_weight:
            raise ValueError(
                f"decode={self.decode} is incompatible with sequence_weight=0, which leaves label generation "
                "untrained. Set sequence_weight above 0, or use decode=threshold."
            )
        return self

    @property
    def attends_to_units(self) -> bool:
        """Whether the decoder attends to semantic units, the outputs of the dilated convolutions."""
        return self.attention not in ("none", "words")

    @property
    def attends_to_words(self) -> bool:
        """Whether the decoder attends to the encoder's word states."""
        return self.attention not in ("none", "units")

    @property
    def beam_count(self) -> int:
        """The beam width: 1 for greedy decoding, and 0 if labels are thresholded."""
        return {"threshold": 0, "greedy": 1, "beam": self.beam_size}[self.decode]
