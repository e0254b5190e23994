"""The mapping from one source's columns to post fields, inferred from its first rows and the options."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.columns import (
    ColumnRoles,
    detect_role_column,
    find_column,
    find_role_columns,
    format_names,
    normalize_column_name,
    require_column,
)
from ray_persona.corpus.files import NoPostsError
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.readers.base import RowBatch
from ray_persona.corpus.readers.header import count_roles
from ray_persona.corpus.redaction import redact_file_names
from ray_persona.corpus.times import drop_missing_times, drop_sentinel_times, find_date_orders, to_timestamps
from ray_persona.corpus.values import to_strings
from ray_persona.errors import InputError, SensitiveInputError

_MAX_DATE_ORDER_BATCHES = 32
_TIME_SAMPLE_SIZE = 100
_MAX_STATUS_CODE_BYTES = 20  # a `status` column with only shorter values holds codes, not posts
_DATA_CELL = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*|\S+(?: \S+){3,}")  # a number, a date or a sentence

ReadRows = Callable[[Sequence[str]], Iterator[RowBatch]]


@dataclass(frozen=True)
class ColumnMapping:
    """How the columns of the file or table `source` become posts."""

    source: str
    columns: ColumnRoles
    date_order: str | None
    fields: dict[str, str]  # the source's column for each name in `keep` and `where`
    text_is_cleaned: bool  # the field `text` is the cleaned text, not a source column of that name
    unreadable_time_column: str | None = None  # mostly not times, so its cells are only counted
    repairs_text: bool = False  # false for a research corpus, which is read as published
    may_have_backslash_escapes: bool = False
    may_be_html: bool = False

    @property
    def required_columns(self) -> list[str]:
        """The distinct columns to read."""
        columns = self.columns
        time = columns.time or self.unreadable_time_column
        required = (columns.user, *columns.text, columns.id, time, *self.fields.values())
        return [name for name in dict.fromkeys(required) if name]


def get_requested_fields(options: ReadOptions) -> list[str]:
    """Return the distinct column names in `options.keep` and `options.where`."""
    return list(dict.fromkeys([*options.keep, *(name for name, _, _ in options.conditions)]))


def map_columns(
    source: str,
    names: Sequence[str],
    format_roles: ColumnRoles | None,
    options: ReadOptions,
    read_rows: ReadRows,
) -> ColumnMapping:
    """Infer the mapping of `source`, whose columns are `names`.

    `format_roles` are the roles that its format defines, if any. A column in `options` takes precedence.
    """
    columns = format_roles or ColumnRoles(is_partial=True)

    def sample_columns(column_names: list[str]) -> list[pa.Array]:
        row_batch = next(filter(len, islice(read_rows(column_names), _MAX_DATE_ORDER_BATCHES)), None)
        return [
            to_strings(row_batch.cells[name]) if row_batch else pa.array([], pa.string())
            for name in column_names
        ]

    def are_equal(candidates: list[str]) -> bool:
        first, *others = sample_columns(candidates)
        return all(map(first.equals, others))

    def resolve_role(role: str, default: str | None) -> str | None:
        requested_name = getattr(options, f"{role}_column")
        if requested_name is not None:
            return (
                require_column(requested_name, names, source, f"--{role}-column") if requested_name else None
            )
        if default or not columns.is_partial:
            return default
        if role == "time":
            return _detect_time_column(source, names, read_rows, are_equal)
        return detect_role_column(role, names, source, are_equal)

    if columns.text and not options.text_column:
        text = columns.text
    else:
        if not columns.text:
            _require_header(source, names, options)
        text_column = resolve_role("text", None)
        if not text_column or (not options.text_column and _is_status_code(text_column, sample_columns)):
            quoted_names = format_names(names)
            raise NoPostsError(
                f"{source} has no text column. Name one of {quoted_names} with --text-column.", quoted_names
            )
        text = (text_column,)
    user = None if options.no_users else resolve_role("user", columns.user)
    time = resolve_role("time", columns.time)
    date_order: str | None = options.date_order
    unreadable_time_column = None
    if time and (time != columns.time or (columns.is_partial and not columns.is_verbatim)):
        if example := _find_unreadable_time(time, read_rows):
            if options.time_column or any(options.period):
                raise SensitiveInputError(
                    f"{source}: column {time!r} holds {example!r}, which is not a date. "
                    "Name another column with --time-column.",
                    repr(example),
                )
            # A worker may log this, outside `redact_input_values`, so it quotes no cell.
            warning = f"{source}: most values in column {time!r} are not dates. Its posts get no time."
            _warn_once(redact_file_names(warning))
            time, unreadable_time_column = None, time
        else:
            date_order = _detect_date_order(source, time, options, read_rows)
    if not time and any(options.period):
        raise InputError(f"{source} has no time column for --since or --until. Name one with --time-column.")
    fields = {name: column for name in get_requested_fields(options) if (column := find_column(name, names))}
    if text_is_cleaned := "text" in get_requested_fields(options) and (
        not columns.is_partial or columns.is_verbatim or "text" not in fields
    ):
        fields["text"] = text[-1]
    roles = replace(columns, user=user, text=text, id=resolve_role("id", columns.id), time=time)
    mapping = ColumnMapping(source, roles, date_order, fields, text_is_cleaned, unreadable_time_column)
    if not columns.is_partial:
        return mapping
    text_sample, *user_sample = sample_columns([text[-1], user] if user else [text[-1]])
    if user:
        _require_distinct_users(source, user, user_sample[0])
    # A writer that escapes line breaks leaves none.
    has_line_breaks = columns.is_verbatim or pc.match_substring(text_sample, "\n").true_count
    return replace(
        mapping,
        repairs_text=True,
        may_have_backslash_escapes=not has_line_breaks,
        may_be_html=not columns.markup and not columns.is_verbatim,
    )


def require_users(mapping: ColumnMapping, names: Sequence[str], options: ReadOptions) -> None:
    """Raise InputError if `mapping` has no user column and `options.no_users` is not set."""
    if not mapping.columns.user and not options.no_users:
        quoted_names = format_names(names)
        raise SensitiveInputError(
            f"{mapping.source} has no user column. Name one of {quoted_names} with --user-column, "
            "or score the posts without users with --no-users.",
            quoted_names,
        )


def _require_header(source: str, names: Sequence[str], options: ReadOptions) -> None:
    """Raise NoPostsError if no text column exists and `names` look like a row of data."""
    has_text = (
        find_column(options.text_column, names) if options.text_column else find_role_columns("text", names)
    )
    if (
        not has_text
        and not options.column_names
        and not count_roles(names)
        and any(map(_DATA_CELL.fullmatch, names))
    ):
        quoted_names = format_names(names)
        raise NoPostsError(
            f"{source} seems to have no header row: it starts with {quoted_names}. Name its columns with "
            "--column-names, such as id,user,text. If that is its header, set --text-column.",
            quoted_names,
        )


def _is_status_code(name: str, sample_columns: Callable[[list[str]], list[pa.Array]]) -> bool:
    if normalize_column_name(name) != "status":
        return False
    return (pc.max(pc.binary_length(sample_columns([name])[0])).as_py() or 0) <= _MAX_STATUS_CODE_BYTES


def _require_distinct_users(source: str, name: str, sample: pa.Array) -> None:
    """Raise InputError if an anonymiser has replaced all sampled users with one placeholder."""
    is_placeholder = pc.match_substring_regex(sample, r"(?i)^\W*redacted\W*$")
    if is_placeholder.true_count and not pc.and_not(pc.not_equal(sample, ""), is_placeholder).true_count:
        raise InputError(
            f"{source}: column {name!r} holds the placeholder REDACTED instead of users. Export the data "
            "with pseudonyms, name another column with --user-column, or set --no-users."
        )


def _iter_time_cells(name: str, read_rows: ReadRows, max_batch_count: int) -> Iterator[pa.Array]:
    """Yield the non-missing cells of column `name`, one array per batch."""
    for row_batch in islice(read_rows([name]), max_batch_count):
        yield drop_missing_times(row_batch.cells[name])


def _find_unreadable_time(name: str, read_rows: ReadRows) -> str | None:
    """Return an example value if most of the column's first values are neither times nor sentinels."""
    values = next(_iter_time_cells(name, read_rows, 1), pa.nulls(0))
    values = drop_sentinel_times(values.take(np.arange(0, len(values), len(values) // _TIME_SAMPLE_SIZE + 1)))
    unreadable = values.filter(
        pc.and_(to_timestamps(values, "dmy").is_null(), to_timestamps(values, "mdy").is_null())
    )
    return str(unreadable[0])[:40] if len(unreadable) > len(values) / 2 else None


def _detect_time_column(
    source: str, names: Sequence[str], read_rows: ReadRows, are_equal: Callable[[list[str]], bool]
) -> str | None:
    """Return the best readable time column. A column of dates does not replace one with times of day."""
    candidates = [name for tier in find_role_columns("time", names) for name in tier]
    examples = {name: len(candidates) > 1 and _find_unreadable_time(name, read_rows) for name in candidates}
    readable = [name for name in candidates if not examples[name]]
    column = detect_role_column("time", readable or candidates[:1], source, are_equal)
    example = examples[candidates[0]] if column and readable else None
    if column and example and re.search(r"\d{4}.*\d:\d\d|\d:\d\d.*\d{4}", example):
        values = to_strings(next(_iter_time_cells(column, read_rows, 1), pa.nulls(0)))
        if not pc.match_substring_regex(values, r":|\d{9}").true_count:
            raise SensitiveInputError(
                f"{source}: column {candidates[0]!r} holds times such as {example!r}, which are unreadable, "
                f"and {column!r} has no time of day. Write the times in ISO 8601, or set --time-column.",
                repr(example),
            )
    return column


@lru_cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _detect_date_order(source: str, name: str, options: ReadOptions, read_rows: ReadRows) -> str | None:
    """Return the order of day and month. Raise InputError if it is ambiguous or inconsistent."""
    example = None
    possible_orders = {options.date_order} if options.date_order else {"dmy", "mdy"}
    for values in _iter_time_cells(name, read_rows, _MAX_DATE_ORDER_BATCHES):
        if (fitting_orders := find_date_orders(values)) is None:
            if example or not len(values):
                continue
            return options.date_order
        example = example or str(values[0])[:40]
        if len(possible_orders := possible_orders & fitting_orders) == 1:
            return possible_orders.pop()
        if not possible_orders and options.date_order:
            raise InputError(
                f"{source}: the dates in column {name!r} do not fit --date-order {options.date_order}. "
                "Correct the option or the dates."
            )
        if not possible_orders:
            raise InputError(
                f"{source}: column {name!r} mixes day-first and month-first dates. Use one order."
            )
    if example:
        raise SensitiveInputError(
            f"{source}: column {name!r} has dates such as {example!r}, whose order of day and month is "
            "ambiguous. Set --date-order dmy or --date-order mdy.",
            repr(example),
        )
    return options.date_order
