"""Conversion of an xlsx workbook to CSV, so that it has the same rules for headers and cells."""

import csv
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any
from zipfile import ZipFile

from ray_persona.corpus.archives import MAX_EXPANSION_FACTOR, TOLERATED_EXPANSION_BYTES, check_expansion
from ray_persona.corpus.columns import find_role_columns, format_names
from ray_persona.errors import InputError, SensitiveInputError

_MAX_SHEET_ROWS = 1 << 20  # the format's limit
_MAX_HEADER_ROW = 30
_MIN_ROUNDED_NUMBER = 1e15  # a spreadsheet keeps 15 digits


@dataclass
class _SizeLimit:
    """Limits the size of a table. Shared strings and sparse cells can make it far larger than its XML."""

    name: str
    remaining_size: int

    def add_size(self, size: int) -> None:
        """Count `size` cells or characters. Raise InputError if the total exceeds the limit."""
        self.remaining_size -= size
        if self.remaining_size < 0:
            raise InputError(
                f"{self.name} would expand to more than {MAX_EXPANSION_FACTOR} times its size. "
                "If you trust it, open it and save it as CSV."
            )


def convert_workbook(file: IO[bytes], name: str) -> bytes:
    """Return the table of the workbook `file` as CSV.

    That is all visible sheets with a text column, else those with a user column, else the first one.
    """
    file_size = file.seek(0, io.SEEK_END)
    size_limit = _SizeLimit(name, max(TOLERATED_EXPANSION_BYTES, MAX_EXPANSION_FACTOR * file_size))
    try:
        check_expansion(ZipFile(file).infolist(), file_size, name)
        sheets = _read_sheets(file, size_limit)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        cause = f"({error})"
        raise SensitiveInputError(
            f"{name} is truncated, corrupt or not an xlsx workbook {cause}. Open it and save it as CSV.",
            cause,
        ) from None
    tables = _find_tables(sheets, "text") or _find_tables(sheets, "user")
    if len({tuple(rows[0]) for rows in tables.values()}) > 1:
        titles = format_names(list(tables))
        raise SensitiveInputError(
            f"{name} has several tables with different columns: {titles}. Save each sheet as its own file.",
            titles,
        )
    rows = [row for index, table in enumerate(tables.values()) for row in table[bool(index) :]]
    rows = rows or next(iter(sheets.values()), [])
    width = max(map(len, rows), default=0)
    size_limit.add_size(sum(width - len(row) for row in rows))
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(row + [""] * (width - len(row)) for row in rows)
    return buffer.getvalue().encode(errors="replace")


def _read_sheets(file: IO[bytes], size_limit: _SizeLimit) -> dict[str, list[list[str]]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        visible_sheets = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        return {
            sheet.title: rows for sheet in visible_sheets if (rows := list(_iter_rows(sheet, size_limit)))
        }


def _iter_rows(sheet: Any, size_limit: _SizeLimit) -> Iterator[list[str]]:
    """Yield the rows that are not empty, without their trailing empty cells."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers declare wrong ones
    for values in islice(sheet.iter_rows(values_only=True), _MAX_SHEET_ROWS):
        size_limit.add_size(1 + len(values) + sum(len(value) for value in values if isinstance(value, str)))
        cells = [unescape(value) if isinstance(value, str) else _format_value(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield cells


def _format_value(value: Any) -> str:
    if isinstance(value, int | float) and _MIN_ROUNDED_NUMBER <= abs(value) < 1e100:
        return f"{value:.16e}"  # `to_ids` refuses this form
    return "" if value is None else str(value)


def _find_tables(sheets: dict[str, list[list[str]]], role: str) -> dict[str, list[list[str]]]:
    """Return the rows, from the header on, of each sheet that has a column for `role`."""
    tables = {}
    for title, rows in sheets.items():
        max_width = 0  # a header is wider than the titles above it, unlike a row of data
        for index, cells in enumerate(rows[:_MAX_HEADER_ROW]):
            is_title = len(cells) == 1 and any(len(row) > 1 for row in rows[index:_MAX_HEADER_ROW])
            if len(cells) > max_width and not is_title and find_role_columns(role, cells):
                tables[title] = rows[index:]
                break
            max_width = max(max_width, len(cells))
    return tables
