"""The options that control how posts and labels are read and selected."""

import codecs
import operator
import os
from datetime import UTC, date, datetime
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from ray_persona.options.base import Options, as_tuple

POST_COLUMNS = ("user_id", "post_id", "created_at", "text", "text_hash", "n_words", "source", "row")
FORMATS = (
    *("parquet", "arrow", "xlsx", "csv", "tsv", "jsonl", "json"),
    *("reddit", "x-v1", "x-v2", "x-archive", "bluesky", "mastodon", "convokit"),
    *("telegram", "discord", "messenger", "youtube", "tiktok", "instagram", "x-web", "twint", "qualtrics"),
    *("pan15", "kaggle-mbti", "essays", "goemotions", "semeval", "parallel"),
)


class ReadOptions(Options):
    """How posts are read and selected. The field names and values are part of stored run identities."""

    format: str | None = Field(None, description=f"{', '.join(FORMATS)}; detected by default")
    encoding: str = Field("utf-8", description="of text files, such as cp1252 or utf-16")
    column_names: tuple[str, ...] = Field(
        (),
        title="NAME,NAME,...",
        description="the columns of a table that has no header row",
        exclude_if=operator.not_,
    )
    user_column: str | None = Field(None, description="a post's author")
    text_column: str | None = Field(None, description="a post's text")
    id_column: str | None = Field(None, description="a post's id; '' makes ids from file name and row")
    time_column: str | None = Field(None, description="when a post was written; '' reads no times")
    date_order: Literal["dmy", "mdy"] | None = Field(
        None, description="dmy or mdy, for dates like 03/04/2020"
    )
    keep: tuple[str, ...] = Field((), title="COLUMN", description="copy this column to the scored posts")
    no_users: bool = Field(False, description="score posts without their users")
    keep_repeats: bool = Field(False, description="score a user's exact repeats of their own post too")
    keep_deleted: bool = Field(
        False, description="score posts that the input marks as deleted later", exclude_if=operator.not_
    )
    where: tuple[str, ...] = Field((), title="COLUMN=VALUE", description="only such rows; != excludes them")
    since: str | None = Field(None, title="DATE", description="only posts from this UTC date or time on")
    until: str | None = Field(None, title="DATE", description="only posts before this UTC date or time")
    only_users: str | None = Field(
        None, title="FILE", description="only the users in this file, one per line"
    )
    sample: float | None = Field(
        None, gt=0, le=1, title="SHARE", description="only this fraction of the users"
    )
    min_posts: PositiveInt = Field(1, title="N", description="only users with at least this many posts")
    max_unparseable: float = Field(
        0.05, ge=0, le=1, title="SHARE", description="stop if a larger fraction of the rows cannot be parsed"
    )

    @property
    def kept_columns(self) -> dict[str, str]:
        """The output name of each `keep` column, by its input name."""
        return {name: f"kept_{name}" if name in POST_COLUMNS else name for name in self.keep}

    @property
    def conditions(self) -> list[tuple[str, bool, str]]:
        """Each `where` condition as (column, is_equality, value)."""
        parts = (condition.partition("=") for condition in self.where)
        return [(name.rstrip("! "), not name.endswith("!"), value.strip()) for name, _, value in parts]

    @property
    def period(self) -> tuple[datetime | None, datetime | None]:
        """`since` and `until` as UTC datetimes."""
        return _parse_datetime(self.since), _parse_datetime(self.until)

    @field_validator("keep", "where", mode="before")
    @classmethod
    def _convert_to_tuple(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [f"{name}={expected}" for name, expected in value.items()]
        return as_tuple(value)

    @field_validator("column_names", mode="before")
    @classmethod
    def _split_column_names(cls, value: Any) -> Any:
        return [name.strip() for names in as_tuple(value) for name in str(names).split(",")]

    @field_validator("since", "until", "only_users", mode="before")
    @classmethod
    def _convert_to_string(cls, value: Any) -> Any:
        return str(value) if isinstance(value, date | os.PathLike) else value

    @field_validator("format")
    @classmethod
    def _validate_format(cls, name: str | None) -> str | None:
        if name is not None and name.lower() not in FORMATS:
            raise ValueError(f"unknown format; choose one of {', '.join(FORMATS)}")
        return name and name.lower()

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("unknown encoding; common ones are utf-8, cp1252 and utf-16") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @model_validator(mode="after")
    def _validate_combination(self) -> ReadOptions:
        for condition in self.where:
            if "=" not in condition[1:]:
                raise ValueError(f"--where {condition!r} must be COLUMN=VALUE or COLUMN!=VALUE.")
        since, until = self.period
        if since and until and since >= until:
            raise ValueError(f"--since {self.since} must be before --until {self.until}, which is exclusive.")
        if self.no_users and (self.only_users or self.min_posts > 1):
            option = "--only-users" if self.only_users else f"--min-posts {self.min_posts}"
            raise ValueError(f"{option} is incompatible with --no-users. Remove one of them.")
        return self


class LabelOptions(Options):
    """How labels are found. The field names and values are part of stored run identities."""

    labels: str | None = Field(None, title="USERS_TABLE", description="a table of users and their labels")
    target: tuple[str, ...] = Field((), title="COLUMN", description="learn only this column or label")
    person_column: str | None = Field(None, description="the person, where one may have several user ids")
    split_by: Literal["person", "id"] = Field(
        "person", title="person|id", description="what splits keep apart"
    )

    @field_validator("labels", mode="before")
    @classmethod
    def _convert_to_string(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("target", mode="before")
    @classmethod
    def _convert_to_tuple(cls, value: Any) -> Any:
        return as_tuple(value)


def _parse_datetime(text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        parsed = datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), ""))
    except ValueError:
        raise ValueError(
            f"Invalid --since or --until {text!r}. Write 2020-03-04 or 2020-03-04T12:30Z."
        ) from None
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
