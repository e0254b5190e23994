"""The request and response schemas, for validation and for the OpenAPI document."""

from collections.abc import Sequence
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BaseModel, Field, StrictInt, create_model, field_validator

from ray_persona.corpus.values import to_string_array
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.users import build_user_schema
from ray_persona.runtime.serve.messages import InferenceRequest

MAX_POSTS = 20_000
MAX_POST_CHARACTERS = 100_000
MAX_ID_CHARACTERS = 1_000
MAX_MODEL_NAMES = 100

_ID_DESCRIPTION = "only if the post has an `id` in the request"
_FINGERPRINTS_FIELD = (dict[str, str], Field(description="the fingerprint of each model that ran, by name"))
_EXAMPLE_POSTS: list[Any] = [
    {"text": "The tomatoes finally ripened and I could not be happier!"},
    {"text": "Slugs got the lettuce again. Why do I even bother."},
]


class Post(BaseModel):
    """One post. Other keys are ignored."""

    text: str | None = Field(None, json_schema_extra={"maxLength": MAX_POST_CHARACTERS})
    id: Any = Field(None, description="a string or an integer, which the response echoes as a string")


class ScoreRequest(BaseModel):
    """The body of /v1/score."""

    model_config = {"json_schema_extra": {"examples": [{"posts": _EXAMPLE_POSTS}]}}

    posts: list[Post] = Field(max_length=MAX_POSTS, fail_fast=True)
    models: list[str] | None = Field(
        None,
        min_length=1,
        max_length=MAX_MODEL_NAMES,
        fail_fast=True,
        description="names from /v1/models; by default, all. The response has only these models' columns",
    )

    def to_inference_request(self, user_id: str | int | None = None) -> InferenceRequest:
        """Convert to the message that a replica receives."""
        post_ids = [str(post.id) if type(post.id) in (str, int) else None for post in self.posts]
        has_ids = any(post_id is not None for post_id in post_ids)
        return InferenceRequest(
            [post.text for post in self.posts],
            None if user_id is None else str(user_id),
            to_string_array(post_ids).to_pylist() if has_ids else None,  # replaces lone surrogates
            tuple(self.models) if self.models else None,
        )

    @field_validator("posts")
    @classmethod
    def _check_text_lengths(cls, posts: list[Post]) -> list[Post]:
        # pydantic's `max_length` also rejects a lone surrogate, which a truncated post often ends in.
        for index, post in enumerate(posts):
            if post.text and len(post.text) > MAX_POST_CHARACTERS:
                raise ValueError(
                    f"post {index} has {len(post.text):,} characters. "
                    f"Truncate it to at most {MAX_POST_CHARACTERS:,}."
                )
        return posts


class ProfileRequest(ScoreRequest):
    """The body of /v1/profile: the posts of one user."""

    model_config = {"json_schema_extra": {"examples": [{"user_id": "gardener", "posts": _EXAMPLE_POSTS}]}}

    user_id: Annotated[str, Field(max_length=MAX_ID_CHARACTERS)] | StrictInt | None = None


class Problem(BaseModel):
    """The body of every error response."""

    detail: str


class Rejected(BaseModel):
    """A post that was not scored."""

    index: int = Field(description="the post's zero-based index in the request")
    reason: str
    id: str | None = Field(None, description=_ID_DESCRIPTION)


class ModelSummary(BaseModel):
    """A served model."""

    name: str
    fingerprint: str
    architecture: str
    task: str
    per_user: bool
    languages: list[str]
    columns: list[str]

    @classmethod
    def from_config(cls, config: ModelConfig) -> ModelSummary:
        """Summarize the model that `config` describes."""
        copied_fields = {name: getattr(config, name) for name in cls.model_fields if name != "columns"}
        return cls(columns=config.output_schema.names, **copied_fields)


class Models(BaseModel):
    """The response of /v1/models."""

    models: list[ModelSummary]
    replicas: dict[str, int] = Field(description="the number of running replicas in each pool")


class Health(BaseModel):
    """The response of /healthz."""

    status: str


def build_scores_schema(per_post_configs: Sequence[ModelConfig]) -> type[BaseModel]:
    """Build the response schema of /v1/score, whose fields depend on the served models."""
    fields = _build_fields([column for config in per_post_configs for column in config.output_schema])
    reason = Field(
        None,
        description="only for a post that no model scored: no_text, repost, other_script or other_language",
    )
    post_scores: Any = create_model(
        "PostScores", id=(str, Field(None, description=_ID_DESCRIPTION)), reason=(str, reason), **fields
    )
    return create_model("Scores", posts=list[post_scores], models=_FINGERPRINTS_FIELD)


def build_profile_schema(configs: Sequence[ModelConfig]) -> type[BaseModel]:
    """Build the response schema of /v1/profile, whose fields depend on the served models."""
    rejected = Field(None, description="only if some posts were rejected: no_text, repost or repeat")
    excluded = Field(None, description="only if no model reads some posts: other_script or other_language")
    return create_model(
        "Profile",
        rejected=(list[Rejected], rejected),
        excluded=(list[Rejected], excluded),
        **_build_fields(build_user_schema(configs)),
        models=_FINGERPRINTS_FIELD,
    )


def _build_fields(columns: Sequence[pa.Field]) -> dict[str, Any]:
    """Convert Arrow fields to pydantic fields. A column name is an alias: it need not be an identifier."""
    python_types: dict[Any, Any] = {pa.float32(): float, pa.int64(): int, pa.string(): str}
    return {
        f"column_{index}": (python_types.get(column.type, list[str]) | None, Field(alias=column.name))
        for index, column in enumerate(columns)
    }
