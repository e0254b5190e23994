"""The options of `evaluate`, which the command line imports without loading torch."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ray_persona.options.base import Options, as_tuple


class EvaluateOptions(Options):
    """The options of `evaluate`, except those for reading data."""

    trained_on: Annotated[tuple[Any, ...], BeforeValidator(as_tuple)] = Field(
        (), title="DATA", description="count the people and texts that are also in this training data"
    )
    posts_per_user: int | None = Field(None, ge=1, title="N", description="use at most N posts per user")
    record: str | None = Field(
        None, title="NAME", description="add the result to the model's card under this name"
    )
    precision: Literal["auto", "fp32"] = Field("auto", description="auto or fp32")
    gpu: bool = Field(False, description="run the model on a GPU")
