"""TrigNet's settings."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ray_persona.models.transformer.files import DEFAULT_ENCODER
from ray_persona.models.transformer.network import EncoderSettings

_INHERITED = {name: field.description for name, field in EncoderSettings.model_fields.items()}


class TrigNetSettings(EncoderSettings):
    """The settings of `TrigNet`, including the paper's ablations."""

    fine_tune: bool = Field(False, description="also train the encoder")
    encoder_learning_rate: PositiveFloat = Field(2e-5, description=_INHERITED["encoder_learning_rate"])
    max_tokens: int = Field(70, ge=3, description=_INHERITED["max_tokens"])
    pooling: Literal["cls", "mean"] = Field("mean", description="a post's first token, or the mean of all")
    lexicon: str | None = Field(None, description="a LIWC .dic or .dicx file; by default the bundled lexicon")
    max_nodes: PositiveInt = Field(800, description="maximum nodes per user; drops the least frequent words")
    layers: PositiveInt = Field(1, description="layers of the flow graph attention network")
    heads: PositiveInt = Field(12, description="attention heads; must divide the encoder's width")
    dropout: float = Field(0.2, ge=0, lt=1, description="dropout on the initial node vectors and user vector")
    word_scores: bool = Field(True, description="add the training vocabulary as nodes, with learned scores")
    probe_start: bool = Field(True, description="standardize the nodes, and initialize as a linear probe")
    int8: bool | None = Field(
        None, description="let precision `auto` use int8; by default only for the default encoder"
    )

    post_flow: bool = Field(True, description="ablation: pass messages post-word-post")
    category_flow: bool = Field(True, description="ablation: pass messages post-word-category-word-post")
    layer_attention: bool = Field(True, description="ablation: mix the encoder's last three layers")
    without_categories: tuple[str, ...] = Field((), description="ablation: lexicon categories to exclude")
    shuffle_categories: bool = Field(False, description="ablation: permute the categories among the terms")

    epochs: PositiveInt = Field(2, description=_INHERITED["epochs"])
    batch_size: PositiveInt = Field(32, description=_INHERITED["batch_size"])
    learning_rate: PositiveFloat = Field(2e-4, description=_INHERITED["learning_rate"])

    @property
    def allows_int8(self) -> bool:
        """`int8`, or its default: some encoders lose accuracy, so only the measured configuration uses it."""
        is_measured = self.encoder == DEFAULT_ENCODER and not self.fine_tune and self.pooling == "mean"
        return is_measured if self.int8 is None else self.int8

    @model_validator(mode="after")
    def _require_flow(self) -> Self:
        if not (self.post_flow or self.category_flow):
            raise ValueError(
                "post_flow=false with category_flow=false leaves no graph. "
                "Enable one of them, or train the `encoder` architecture."
            )
        return self
