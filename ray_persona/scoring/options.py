"""The options of `score`, apart from those for reading and for Ray."""

import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ray_persona.models.config import MODEL_SOURCE_HELP
from ray_persona.options.base import Options, as_tuple
from ray_persona.profiles.pseudonyms import KEY_VARIABLE
from ray_persona.text.languages import ANY_LANGUAGE, parse_languages


class ScoreOptions(Options):
    """The models to run and the tables to write."""

    model: tuple[str, ...] = Field(
        (),
        title="[NAME=]SOURCE",
        description=f"{MODEL_SOURCE_HELP}; repeatable (default: all starters)",
    )
    precision: Literal["auto", "fp32"] = Field(
        "auto", title="auto|fp32", description="auto uses 16 or 8 bits where that is faster"
    )
    languages: tuple[str, ...] | None = Field(
        None, title="CODE,...|any", description="score posts in these languages (default: each model's own)"
    )
    overwrite: bool = Field(False, description="replace a different run in OUT, once the new one is complete")
    reuse: str | None = Field(
        None, title="OLD_OUT", description="take scores from an earlier run, and compute only what is new"
    )
    norms: str | None = Field(
        None, title="OUT", description="rank users within this earlier run (default: within the corpus)"
    )
    period: Literal["day", "week", "month", "year"] | None = Field(
        None, title="day|week|month|year", description="also write a row per user and period"
    )
    group_by: tuple[str, ...] = Field(
        (), title="COLUMN", description="also compare the groups in this column; repeat it to cross columns"
    )
    metadata: str | None = Field(
        None,
        title="TABLE",
        description="a row per user; its columns reach users/, and --group-by may name them",
    )
    metadata_id_column: str | None = Field(
        None, title="COLUMN", description="the user ids in --metadata; detected by default"
    )
    embeddings: bool = Field(False, description="also write each post's vectors")
    pseudonymise: bool = Field(
        False, description=f"replace ids by hashes keyed with ${KEY_VARIABLE}, and truncate times to the day"
    )
    groups_only: bool = Field(False, description="write no row about a person, and no group of under ten")
    shard_size: int | None = Field(
        None, ge=1, title="POSTS", description="approximate maximum size of a unit of work and of resuming"
    )
    gpu_share: float = Field(1, gt=0, le=1, description="with --gpu, the fraction of a GPU per worker")

    @property
    def is_private(self) -> bool:
        """Return whether the output and the messages must not identify users."""
        return self.pseudonymise or self.groups_only

    @field_validator("model", mode="before")
    @classmethod
    def _normalize_models(cls, value: Any) -> Any:
        return [cls._convert_path(source) for source in as_tuple(value)]

    @field_validator("languages", mode="before")
    @classmethod
    def _normalize_languages(cls, value: Any) -> Any:
        codes = parse_languages(value)
        return (ANY_LANGUAGE,) if codes == () else codes

    @field_validator("group_by", mode="before")
    @classmethod
    def _deduplicate_columns(cls, value: Any) -> Any:
        columns = as_tuple(value)
        return [column for index, column in enumerate(columns) if column not in columns[:index]]

    @field_validator("reuse", "norms", "metadata", mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        # Absolute, so that Path("big5") stays a directory and does not become the starter.
        return os.path.abspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _check_groups_only(self) -> Self:
        if self.groups_only and not (self.group_by or self.period):
            raise ValueError("--groups-only would write nothing. Add --group-by COLUMN or --period.")
        if self.groups_only and (self.embeddings or self.norms):
            flag = "--embeddings" if self.embeddings else "--norms"
            raise ValueError(
                f"--groups-only writes no posts or users and is incompatible with {flag}. Remove one of them."
            )
        return self
