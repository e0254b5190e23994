"""Detection of a delimited file's separator, line ends, quoting and header."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ray_persona.corpus.columns import find_role_columns, normalize_column_name

NO_SEPARATOR = "\x1f"  # for a single-column file, whose commas are text
UNNAMED = "unnamed"
_MAX_TITLE_LINES = 30


@dataclass(frozen=True)
class DelimitedLayout:
    """The dialect and column names of a delimited file."""

    names: tuple[str, ...]
    separator: str
    start: int  # the byte offset of the first data row
    line_end: bytes = b"\n"
    quoting: bool = True


def detect_layout(
    head: bytes, expected_columns: Collection[str] = (), separators: str = ",\t;|"
) -> DelimitedLayout:
    """Detect the layout of the file that starts with `head`.

    The header is the first line with conventional names or `expected_columns`. Title lines may precede it.
    """
    line_end = b"\r" if re.match(rb"[^\r\n]*\r+[^\r\n]", head) else b"\n"
    head = head.replace(line_end, b"\n")
    expected_names = set(map(normalize_column_name, expected_columns))
    candidates = [
        header
        for separator in separators
        for header in _iter_header_candidates(head, separator, expected_names)
    ]
    _, cells, separator, start = max(candidates, key=lambda header: header[0], default=((), [], "", 0))
    separator = separator if len(cells) > 1 else NO_SEPARATOR
    return DelimitedLayout(
        _deduplicate_names(cells), separator, start, line_end, _is_quoted(head[start:], separator, len(cells))
    )


def name_columns(
    head: bytes, layout: DelimitedLayout, names: Sequence[str], separators: str
) -> DelimitedLayout | None:
    """Return the layout of a file whose columns are `names`, or None if its first row has another width.

    A file that has a header keeps `layout`, the result of `detect_layout`.
    """
    if layout.names == tuple(names) or count_roles(layout.names) > 1:
        return layout
    head = head.replace(layout.line_end, b"\n")
    text = head[: csv.field_size_limit()].decode("utf-8-sig", errors="replace").replace("\r", " ")
    widths = {
        separator: len(
            next(filter(None, csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)), ())
        )
        for separator in (separators if len(names) > 1 else NO_SEPARATOR)
    }
    separator = max(widths, key=widths.__getitem__)
    if widths[separator] != len(names):
        return None
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    is_quoted = _is_quoted(head[start:], separator, len(names))
    return DelimitedLayout(_deduplicate_names(list(names)), separator, start, layout.line_end, is_quoted)


def count_roles(names: Sequence[str]) -> int:
    """Count the roles for which one of `names` is a conventional name."""
    return sum(bool(find_role_columns(role, names)) for role in ("user", "text", "id", "time"))


def _iter_header_candidates(
    head: bytes, separator: str, expected_names: set[str]
) -> Iterator[tuple[tuple[int, ...], list[str], str, int]]:
    """Yield (rank, cells, separator, end offset) for each line that may be the header.

    A data row may also contain the word "text", but it follows a row of the same width.
    """
    max_width, is_last_candidate = 0, False
    for cells, end in _iter_first_rows(head, separator):
        if not (filled_count := sum(map(bool, cells))):
            continue
        known_count = count_roles(cells)
        known_count += len(expected_names.intersection(map(normalize_column_name, cells)))
        if known_count > 1 or (
            filled_count > max_width and not is_last_candidate and (known_count or not max_width)
        ):
            yield (min(known_count, 2), filled_count > 1, -end, filled_count), cells, separator, end
        if is_last_candidate or (known_count and filled_count > 1):
            return
        max_width, is_last_candidate = (
            max(max_width, filled_count),
            bool(known_count),
        )  # "Posts" alone may be a title or a header


def _iter_first_rows(head: bytes, separator: str) -> Iterator[tuple[list[str], int]]:
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    for line in head[start:].split(b"\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]:
        start += len(line) + 1
        text = line[: csv.field_size_limit()].decode(errors="replace").replace("\r", " ").rstrip(" ")
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        yield [cell.strip() for cell in cells], start


def _deduplicate_names(cells: list[str]) -> tuple[str, ...]:
    name_counts: Counter[str] = Counter()
    names = []
    for cell in cells:
        name = cell or UNNAMED
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return tuple(names)


def _is_quoted(body: bytes, separator: str, width: int) -> bool:
    """Return whether fields are quoted. Tab and pipe files often are not, which malformed quotes reveal."""
    if separator not in "\t|":
        return True
    lines = [line.split(separator.encode()) for line in body.split(b"\n")[:-1] if line.strip()]
    if sum(len(cells) != width for cells in lines) > len(lines) // 100:
        return True
    cells_with_quotes = (
        cell.strip() for cells in lines if len(cells) == width for cell in cells if b'"' in cell
    )
    well_quoted_counts = Counter(bool(re.fullmatch(rb'"(?:[^"]|"")*+"', cell)) for cell in cells_with_quotes)
    if any(len(cells) != width for cells in lines):  # these may be the lines of a quoted field
        return well_quoted_counts[False] <= sum(len(cells) != width for cells in lines)
    return well_quoted_counts[False] <= well_quoted_counts[True] // 10
