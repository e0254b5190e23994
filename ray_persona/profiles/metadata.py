"""The table of `--metadata`: a row of attributes per user, and its join to the users of a run."""

from collections import Counter
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column, to_bool_mask
from ray_persona.corpus.columns import find_column, find_role_columns, format_names, require_column
from ray_persona.corpus.frames import is_frame
from ray_persona.corpus.tables import read_whole_table
from ray_persona.corpus.values import to_ids, to_numbers, to_strings
from ray_persona.errors import InputError, SensitiveInputError
from ray_persona.profiles.pseudonyms import Pseudonymizer
from ray_persona.storage.location import Location

_SOURCE = "The --metadata table"
_ID_OPTION = "--metadata-id-column"
_INTEGER = r"^-?\d+$"
_DECIMAL = r"^-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
_CODE = r"^\+?0\d|^[+-]?\d{19}"  # a number would lose a postcode's leading zero or an id's last digits
_PROBE_ROWS = 100


@dataclass(frozen=True, repr=False)
class MetadataJoin:
    """The metadata `columns` with a row per requested user, null for a user without a match."""

    columns: pa.Table
    is_matched: np.ndarray
    unmatched_user_count: int  # distinct users without a row in the table
    unmatched_row_count: int  # rows of the table without a user


@dataclass(frozen=True, repr=False)
class UserMetadata:
    """Distinct, non-null `user_ids`, and their other `columns`."""

    user_ids: pa.Array
    columns: pa.Table
    id_column: str
    row_count: int  # including the rows without an id, which match no user

    @classmethod
    def read(
        cls,
        source: Any,
        id_column: str | None = None,
        *,
        user_column: str | None = None,
        encoding: str = "utf-8",
    ) -> Self:
        """Read and validate `source`, a path, a DataFrame or an Arrow table.

        Without `id_column`, the ids are in the corpus's `user_column` if the table has it, or else in the
        column with a conventional name.
        """
        _check_source(source)
        table = read_whole_table(source, encoding=encoding)
        if repeated_names := [name for name, count in Counter(table.column_names).items() if count > 1]:
            raise InputError(f"{_SOURCE} has two columns named {repeated_names[0]!r}. Rename one of them.")
        id_column = _find_id_column(table.column_names, id_column, user_column)
        user_ids = to_ids(get_column(table, id_column), id_column, _SOURCE)
        _check_ids(user_ids.drop_null(), id_column)
        rows = table.drop_columns(id_column).filter(user_ids.is_valid())
        if not rows.num_columns:
            raise InputError(f"{_SOURCE} has only the column {id_column!r}. Add a column per attribute.")
        columns = {name: infer_column_type(get_column(rows, name)) for name in rows.column_names}
        return cls(user_ids.drop_null(), pa.table(columns), id_column, len(table))

    def join(self, user_ids: pa.Array | pa.ChunkedArray, key_check: str | None = None) -> MetadataJoin:
        """Look up each of a run's `user_ids`, which may repeat. Raise InputError if none has a row.

        `key_check` comes from the run's record. A pseudonymised run needs its key, unless the table's ids
        are that run's pseudonyms.
        """
        indices = pc.index_in(user_ids, self.user_ids)
        if indices.null_count == len(indices):
            if key_check:
                pseudonyms = Pseudonymizer.from_key_check(key_check).hash_values(self.user_ids)
                return replace(self, user_ids=pseudonyms).join(user_ids)
            raise build_no_match_error(self.id_column)
        is_matched = indices.is_valid().to_numpy(zero_copy_only=False)
        return MetadataJoin(
            columns=self.columns.take(indices),
            is_matched=is_matched,
            unmatched_user_count=pc.count_distinct(user_ids.filter(pa.array(~is_matched))).as_py(),
            unmatched_row_count=self.row_count - pc.count_distinct(indices).as_py(),
        )


def build_no_match_error(id_column: str) -> InputError:
    """Return the error for a table whose `id_column` matches no user."""
    return InputError(
        f"No id in column {id_column!r} of the --metadata table is a user of the corpus. Ids must be equal "
        f"as text, including case and leading zeros. Correct them, or name another column with {_ID_OPTION}."
    )


def infer_column_type(values: pa.Array) -> pa.Array:
    """Convert a text column to int64 or float64 if all its values are numbers, or else trim its values.

    Blank text and NaN become null, and so do markers such as NA among numbers.
    """
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if values.type not in (pa.null(), pa.string(), pa.large_string(), pa.string_view()):
        return values
    texts = pc.utf8_trim_whitespace(to_strings(values))
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    numbers = _parse_numbers(texts)
    return texts if numbers is None or numbers.null_count == len(numbers) else numbers


def _parse_numbers(texts: pa.Array) -> pa.Array | None:
    """Return `texts` as numbers, or None if one is neither a number nor a missing value."""
    if len(texts) > _PROBE_ROWS and _parse_numbers(texts[:_PROBE_ROWS]) is None:
        return None
    if pc.match_substring_regex(texts, _CODE).true_count:
        return None
    is_plain = to_bool_mask(pc.match_substring_regex(texts, _DECIMAL))
    plain_texts, other_texts = pc.if_else(is_plain, texts, None), texts.filter(~is_plain)
    other_numbers = to_numbers(other_texts)  # slower, but it knows decimal commas and missing-value markers
    is_missing = np.isnan(other_numbers)
    is_number = np.isfinite(other_numbers) & to_bool_mask(pc.match_substring_regex(other_texts, r"\d"))
    if not (is_missing | is_number).all():
        return None
    if is_missing.all() and not pc.match_substring_regex(plain_texts, _INTEGER).false_count:
        return plain_texts.cast(pa.int64())
    numbers = pc.replace_with_mask(
        plain_texts.cast(pa.float64()), ~is_plain, pa.array(other_numbers, mask=is_missing)
    )
    return None if pc.is_inf(numbers).true_count else numbers


def _check_source(source: Any) -> None:
    if isinstance(source, str | PathLike | Location):
        if source == "":
            raise InputError("--metadata is an empty string. Pass the path of a table with a row per user.")
    elif not is_frame(source) or getattr(source, "ndim", 2) != 2:
        raise InputError(
            f"--metadata must be a path, a DataFrame or an Arrow table, got {type(source).__name__}."
        )


def _find_id_column(names: list[str], id_column: str | None, user_column: str | None) -> str:
    if id_column:
        return require_column(id_column, names, _SOURCE, _ID_OPTION)
    if user_column and (column := find_column(user_column, names)):
        return column
    tiers = find_role_columns("user", names) or [[name for name in names if name.casefold() == "id"]]
    if len(tiers[0]) == 1:
        return tiers[0][0]
    quoted_names = format_names(tiers[0] or names)
    problem = "several columns of user ids" if tiers[0] else "no column named user_id"
    raise SensitiveInputError(
        f"{_SOURCE} has {problem}. Name one of {quoted_names} with {_ID_OPTION}.", quoted_names
    )


def _check_ids(user_ids: pa.Array, id_column: str) -> None:
    if not len(user_ids):
        raise InputError(f"{_SOURCE} has no ids in column {id_column!r}. Pass a table with a row per user.")
    distinct_ids, counts = pc.value_counts(user_ids).flatten()
    if duplicate_ids := distinct_ids.filter(pc.greater(counts, 1)).to_pylist():
        quoted_ids = format_names(duplicate_ids, 3)
        raise SensitiveInputError(
            f"{_SOURCE} has duplicate ids in column {id_column!r}: {quoted_ids}. Keep one row per user.",
            quoted_ids,
        )
