"""Replacement of the values that identify a person or a post by keyed hashes."""

import hashlib
import os
import re
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.columns import find_role_columns
from ray_persona.errors import InputError

KEY_VARIABLE = "RAY_PERSONA_KEY"

_MIN_KEY_LENGTH = 16
_IDENTIFYING_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:ids?|uid|uuid|uri|url|user|author|handle|created|utc|time|timestamp|date)(?:$|[\W_]))"
    r"|[a-z]I[Dd]s?$|(?i:(?:user|post|tweet)id|user_?name|screen_?name|permalink)"
)
_PERSONAL_NUMBER_NAME = re.compile(
    r"(?i)(?:^|[\W_])(?:ssn|dob|tel|zip|lat|lon|lng|respondent|subject)(?:$|[\W_])"
    r"|phone|passport|zipcode|post_?code|postal|latitude|longitude|[\W_](?:no|nr|number)$"
)
_MIN_IDENTIFYING_NUMBER = 1_000_000  # a column with this median holds codes, not quantities


class Pseudonymizer:
    """A keyed hash function. It is not a dataclass, whose `repr` would expose the key in task logs."""

    def __init__(self, key: str) -> None:
        self._key = hashlib.blake2b(os.fsencode(key)).digest()

    @classmethod
    def from_environment(cls) -> Self:
        """Read the key from the environment variable KEY_VARIABLE."""
        key = os.environ.get(KEY_VARIABLE, "")
        if len(key) < _MIN_KEY_LENGTH:
            raise InputError(
                f"--pseudonymise needs a secret of at least {_MIN_KEY_LENGTH} characters in {KEY_VARIABLE}. "
                "Generate one with `openssl rand -hex 32`, and keep it if later runs must match this one."
            )
        return cls(key)

    @classmethod
    def from_key_check(cls, key_check: str) -> Self:
        """Read from KEY_VARIABLE the key of the run whose record has `key_check`."""
        pseudonymizer = cls(os.environ.get(KEY_VARIABLE, ""))
        if pseudonymizer.key_check != key_check:
            problem = "holds another key" if os.environ.get(KEY_VARIABLE) else "is not set"
            raise InputError(
                f"The run was scored with --pseudonymise, and {KEY_VARIABLE} {problem}. "
                "Set it to that run's key, so that user ids can be matched with their pseudonyms."
            )
        return pseudonymizer

    @property
    def key_check(self) -> str:
        """Return a digest that shows only whether two runs had the same key."""
        return self.hash_text("\0key check")[:8]

    def hash_text(self, text: str) -> str:
        """Return the pseudonym of `text`."""
        return hashlib.blake2b(text.encode(), key=self._key, digest_size=16).hexdigest()

    def hash_values(self, values: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return each value's pseudonym. It is the same in every column, so references between posts hold."""
        if not (pa.types.is_string(values.type) or pa.types.is_integer(values.type)):
            values = pa.array(
                [None if value is None else str(value) for value in values.to_pylist()], pa.string()
            )
        distinct_values = pc.drop_null(pc.unique(values))
        hashes = pa.array(map(self.hash_text, distinct_values.cast(pa.string()).to_pylist()), pa.string())
        return hashes.take(pc.index_in(values, distinct_values))

    def mask_values(self, values: pa.ChunkedArray, *, is_hashed: bool) -> pa.Array | pa.ChunkedArray:
        """Return the pseudonyms of `values` if `is_hashed`. Otherwise truncate times to the day."""
        if is_hashed:
            return self.hash_values(values)
        return pc.floor_temporal(values, unit="day") if pa.types.is_timestamp(values.type) else values


def is_identifying_column(name: str, data_type: pa.DataType, *, is_group: bool) -> bool:
    """Return whether a kept column must be hashed. Any text may identify a person, except a group's name."""
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_boolean(data_type):
        return False
    has_identifying_name = _IDENTIFYING_NAME.search(name) or any(
        find_role_columns(role, [name]) for role in ("user", "id", "text")
    )
    return bool(has_identifying_name) or not (is_group or _is_number(data_type))


def is_identifying_attribute(
    name: str, values: pa.ChunkedArray, user_ids: pa.Array, *, is_group: bool
) -> bool:
    """Return whether a column of metadata, with a row for each of `user_ids`, must be hashed.

    This is stricter than `is_identifying_column`, because a person's date or number may be their date of
    birth or their telephone number.
    """
    if is_identifying_column(name, values.type, is_group=is_group) or _equals_ids(values, user_ids):
        return True
    if is_group or pa.types.is_boolean(values.type):
        return False
    if not _is_number(values.type) or _PERSONAL_NUMBER_NAME.search(name):
        return True
    # Over distinct values, so that a frequent missing-value marker such as 0 or -99 counts once.
    (median,) = pc.quantile(pc.unique(values), interpolation="higher").to_pylist()
    return (median or 0) >= _MIN_IDENTIFYING_NUMBER


def _equals_ids(values: pa.ChunkedArray, user_ids: pa.Array) -> bool:
    """Return whether `values` has a non-null value, and each equals the user id of its row."""
    if not (_is_number(values.type) or pa.types.is_string(values.type)):
        return False
    return bool(pc.all(pc.equal(values.cast(pa.string()), user_ids)).as_py())


def _is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
