"""The settings common to all architectures. A subclass adds its own, and may override these defaults."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ray_persona.options.base import Options


class Settings(Options):
    """Field names are documented and stored in `config.json`, so they cannot be renamed."""

    window: int = Field(600, ge=16, description="characters per window; a longer post is split into several")
    max_pieces: PositiveInt = Field(64, description="maximum windows per post; their scores are averaged")
    posts_per_user: PositiveInt = Field(50, description="posts that a per-user model samples from each user")
    vocabulary_size: PositiveInt = Field(50_000, description="maximum number of stored terms")
    min_writers: int = Field(3, ge=2, description="minimum number of people per stored term")
    languages: tuple[str, ...] | None = Field(None, description="ISO 639-1 codes; detected by default")

    epochs: PositiveInt = Field(10, description="maximum number of passes over the data")
    patience: PositiveInt = Field(3, description="epochs without a better dev result before stopping")
    keep: Literal["best", "last"] = Field("best", description="the best epoch on dev data, or the last one")
    batch_size: PositiveInt = Field(64, description="examples per step, summed over all workers")
    learning_rate: PositiveFloat = Field(2e-3, description="peak learning rate of Adam")
    schedule: Literal["constant", "linear", "halving"] = Field("linear", description="learning rate decay")
    averaging: float = Field(0.0, ge=0, description="span of the weights' moving average, in epochs")
    weight_decay: NonNegativeFloat = Field(0.0, description="decoupled weight decay, as in AdamW")
    clip_norm: PositiveFloat | None = Field(10.0, description="maximum gradient norm")
    penalty: PositiveFloat | None = Field(
        None, description="regularization strength of a linear baseline; by default tuned on dev data"
    )
    dev_share: float = Field(0.1, gt=0, le=0.5, description="fraction of users held out if no dev data")
    standardise: bool = Field(False, description="traits: standardize the labels within each input")
    type_mix: dict[str, PositiveFloat] | None = Field(None, description="MBTI: population type frequencies")
    teacher_weight: float = Field(0.5, ge=0, le=1, description="weight of the teachers in a labelled target")
    mixed_precision: bool | None = Field(None, description="train in bf16; by default only on a GPU")
    half_weights: bool = Field(False, description="store the weights in fp16, for a smaller model directory")
    seed: NonNegativeInt = Field(0, description="seed of the initial weights, the dev split and the batches")
