"""The options of `compare`."""

import os
from datetime import date, datetime
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ray_persona.corpus.options import ReadOptions
from ray_persona.options.base import Options, StringTuple


class CompareOptions(Options):
    """The variable to test, its covariates, and the files to write."""

    by: str | None = Field(
        None, title="COLUMN", description="compare this column's levels, or fit a slope if it is numeric"
    )
    reference: str | None = Field(
        None, title="LEVEL", description="the level that the others are compared with (default: the largest)"
    )
    split_at: str | None = Field(
        None, title="DATE", description="compare each user's posts before this UTC date with those from it on"
    )
    control: StringTuple = Field((), title="COLUMN", description="add this column as a covariate; repeatable")
    metadata: Any = Field(None, title="TABLE", description="a table with a row per user")
    metadata_id_column: str | None = Field(
        None, title="COLUMN", description="the column of user ids in --metadata (default: detected)"
    )
    exclude_thin: bool = Field(False, description="exclude the users whose status is thin")
    name: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9][\w-]{0,79}$",
        description="save as OUT/compare-NAME.* (default: derived from the options)",
    )
    no_save: bool = Field(False, description="write nothing in OUT")
    output: str | None = Field(
        None, title="FILE", description="also write the table to this .csv or .parquet file"
    )

    @property
    def split_time(self) -> datetime | None:
        """Return `split_at` in UTC. It has the syntax of `--since`."""
        try:
            return ReadOptions(since=self.split_at).period[0]
        except ValueError:
            raise ValueError(
                f"Invalid --split-at {self.split_at!r}. Write 2020-03-04 or 2020-03-04T12:30Z."
            ) from None

    @field_validator("reference", "split_at", "output", mode="before")
    @classmethod
    def _convert_to_string(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int | float | date | os.PathLike) else value

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if not (self.split_time or self.by):
            raise ValueError("There is nothing to compare. Add --by COLUMN, --split-at DATE, or both.")
        if self.reference is not None and not self.by:
            raise ValueError(f"--reference {self.reference!r} is a level of a column. Add --by COLUMN.")
        if self.metadata_id_column and self.metadata is None:
            raise ValueError(f"--metadata-id-column {self.metadata_id_column!r} needs --metadata TABLE.")
        if self.name and self.no_save:
            raise ValueError(f"--name {self.name} is incompatible with --no-save. Remove one of them.")
        if self.output is not None and not self.output.partition("?")[0].lower().endswith(
            (".csv", ".parquet")
        ):
            raise ValueError("-o must end in .csv or .parquet. The figure and the methods are saved in OUT.")
        return self
