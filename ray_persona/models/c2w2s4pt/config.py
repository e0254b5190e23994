"""The settings of C2W2S4PT."""

from typing import Literal

from pydantic import Field, PositiveInt

from ray_persona.models.settings import Settings


class C2W2S4PTSettings(Settings):
    """The input granularity and layer sizes."""

    reads: Literal["both", "characters", "words"] = Field(
        "both", description="words composed from characters, or one GRU over characters or word embeddings"
    )
    model_per_trait: bool = Field(False, description="train separate embeddings and GRUs for each trait")
    lowercase: bool = Field(False, description="ignore letter case")
    character_size: PositiveInt = Field(50, description="character embedding size")
    word_size: PositiveInt = Field(128, description="word embedding size, when reads is words")
    word_hidden: PositiveInt = Field(96, description="hidden size per direction of the word encoder's GRU")
    post_hidden: PositiveInt = Field(96, description="hidden size per direction of the post encoder's GRU")
    mlp_hidden: PositiveInt = Field(64, description="hidden size of each trait's MLP")
    dropout: float = Field(0.2, ge=0, lt=1, description="dropout probability on the embeddings")
    max_word_length: PositiveInt = Field(24, description="characters to which a word is truncated")

    batch_size: PositiveInt = Field(32, description=Settings.model_fields["batch_size"].description)
