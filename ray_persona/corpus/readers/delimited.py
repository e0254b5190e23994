"""The reader of CSV, TSV and other delimited files.

Arrow parses the fields, but this module finds the row boundaries. Arrow alone merges the rows after an
unbalanced quote, accepts a file that is truncated inside a quoted field, and cannot start in mid-file.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ray_persona.corpus.readers.base import (
    LINE_TOO_LONG,
    NOT_UTF8,
    UNPARSEABLE,
    Reader,
    RowBatch,
    build_spans,
    is_utf8,
)
from ray_persona.corpus.readers.header import UNNAMED, DelimitedLayout
from ray_persona.corpus.readers.streams import MAX_LINE_BYTES, WORKBOOK, FileStream, Span
from ray_persona.errors import InputError

MAX_COLUMNS = 20_000  # docs/formats.md states it
_INSIDE_QUOTES = rb'[^"]*+(?:""[^"]*+)*+'


@dataclass(frozen=True)
class _Grammar:
    """The patterns that find row boundaries in one dialect."""

    row: re.Pattern[bytes]  # of the header's width, and not blank
    blank: re.Pattern[bytes]
    lenient: re.Pattern[bytes]  # of about any width, with spaces around quoted fields
    field: re.Pattern[bytes]
    incomplete: re.Pattern[bytes]  # a quoted field that continues in the next block


@cache
def _compile_grammar(separator: str, width: int, quoting: bool) -> _Grammar:
    delimiter = re.escape(separator.encode())
    bare, quoted = rb"[^%s\n]*+" % delimiter, rb'"%s"' % _INSIDE_QUOTES
    field = rb'(?>%s|(?! *")%s)' % (quoted, bare) if quoting else bare
    lenient = rb'(?> *%s *|(?! *")%s)' % (quoted, bare) if quoting else bare
    blank = rb'(?:[%s \t\r]|"")*+\n' % delimiter
    leading_fields = rb"(?:%s%s){0,%d}+" % (lenient, delimiter, width + 64)
    return _Grammar(
        row=re.compile(rb"(?!%s)%s(?:%s%s){%d}\r?\n" % (blank, field, delimiter, field, width - 1)),
        blank=re.compile(blank),
        lenient=re.compile(rb"%s%s\r*\n" % (leading_fields, lenient)),
        field=re.compile(rb"(%s)(?:%s|\r*\n)" % (lenient, delimiter)),
        incomplete=re.compile(rb'%s *"%s\Z' % (leading_fields, _INSIDE_QUOTES) if quoting else rb"(?!)"),
    )


class DelimitedReader(Reader):
    """Reads a delimited file with a known layout."""

    def __init__(self, stream: FileStream, layout: DelimitedLayout) -> None:
        if len(layout.names) > MAX_COLUMNS:
            raise InputError(
                f"{stream.file} has more than {MAX_COLUMNS:,} columns. Check that it is a table of posts."
            )
        self.stream, self.file, self.layout, self.column_names = stream, stream.file, layout, layout.names
        self.format = (
            WORKBOOK if stream.compression == WORKBOOK else "tsv" if layout.separator == "\t" else "csv"
        )
        # A spreadsheet may add empty columns at the right, to the header or to the rows.
        self._named_column_count = max(
            index for index, name in enumerate(("", *self.column_names)) if not name.startswith(UNNAMED)
        )

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Divide a seekable file at row boundaries, which takes one scan."""
        if not self.stream.is_seekable:
            return [Span()]
        return build_spans(
            ((end, row_count) for _, row_count, end, _ in self._iter_raw_rows(Span())), target_bytes
        )

    def sample_spans(self, span_count: int) -> list[Span]:
        """Sample spans of whole lines from a seekable file."""
        return self.stream.sample_spans(span_count) if self.stream.is_seekable else [Span()]

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span` as string columns."""
        for raw_rows, last_row, _, fraction_read in self._iter_raw_rows(span):
            first_row = last_row - len(raw_rows) + 1
            data = b"".join([row for row in raw_rows if isinstance(row, bytes)])
            if not is_utf8(data):
                raw_rows = [row if isinstance(row, str) or is_utf8(row) else NOT_UTF8 for row in raw_rows]
                data = b"".join([row for row in raw_rows if isinstance(row, bytes)])
            invalid_rows = [
                (row_number, row)
                for row_number, row in enumerate(raw_rows, first_row)
                if isinstance(row, str)
            ]
            row_numbers = np.delete(
                np.arange(first_row, last_row + 1), [row_number - first_row for row_number, _ in invalid_rows]
            )
            if raw_rows:
                yield RowBatch(
                    self._parse_columns(data, names), row_numbers, invalid_rows, fraction_read=fraction_read
                )

    def _iter_raw_rows(self, span: Span) -> Iterator[tuple[list[bytes | str], int, int, float]]:
        """Yield (rows, last row number, end offset, fraction read) for each block.

        A row is its bytes, or its rejection reason as a str. An end offset of 0 is not a split point.
        """
        header_bytes = 0 if span.start else self.layout.start
        row_count, remainder = span.rows_before, b""
        for lines, end, fraction_read in self.stream.iter_blocks(span, self.layout.line_end):
            if lines is None:
                raw_rows, remainder = [*self._split_rows(remainder, is_final=True)[0], LINE_TOO_LONG], b""
                row_count += len(raw_rows)
                yield raw_rows, row_count, 0, fraction_read  # not a split point: the line may continue
                continue
            lines, header_bytes = lines[header_bytes:], max(header_bytes - len(lines), 0)
            raw_rows, remainder = self._split_rows(remainder + lines, is_final=False)
            row_count += len(raw_rows)
            yield raw_rows, row_count, end - len(remainder) if lines else 0, fraction_read
        raw_rows, _ = self._split_rows(remainder, is_final=True)
        yield raw_rows, row_count + len(raw_rows), 0, 1.0

    def _split_rows(self, data: bytes, *, is_final: bool) -> tuple[list[bytes | str], bytes]:
        """Return the complete rows of `data`, and the remaining bytes."""
        grammar = _compile_grammar(self.layout.separator, len(self.column_names), self.layout.quoting)
        size, lacks_newline = len(data), not data.endswith(b"\n")
        data += b"\n" * lacks_newline
        raw_rows: list[bytes | str] = []
        offset, match_row = 0, grammar.row.match
        while offset < size:
            if match := match_row(data, offset):
                raw_rows.append(match[0])
                offset = match.end()
            elif match := grammar.blank.match(data, offset):
                offset = match.end()
            elif match := grammar.lenient.match(data, offset):
                cells = [cell.rstrip(b" \r").lstrip(b" ") for cell in grammar.field.findall(match[0])]
                raw_rows.append(self._normalize_row(cells))
                offset = match.end()
            elif not is_final and size - offset <= MAX_LINE_BYTES and grammar.incomplete.match(data, offset):
                break
            else:
                end = data.index(b"\n", offset) + 1
                is_truncated = lacks_newline and end > size
                raw_rows.append(UNPARSEABLE if is_truncated else self._parse_literal_quotes(data[offset:end]))
                offset = end
        return raw_rows, data[offset:size]

    def _normalize_row(self, cells: list[bytes]) -> bytes | str:
        """Join `cells` as a row of the header's width, or return UNPARSEABLE."""
        width = len(self.column_names)
        if len(cells) < self._named_column_count or any(cells[width:]):
            return UNPARSEABLE
        return self.layout.separator.encode().join((cells + [b""] * width)[:width]) + b"\n"

    def _parse_literal_quotes(self, line: bytes) -> bytes | str:
        """Treat the quotes in `line` as text, unless one may open a truncated field."""
        if self.layout.separator in ",;" and line.count(b'"') % 2:
            return UNPARSEABLE
        cells = line.rstrip(b"\r\n").split(self.layout.separator.encode())
        return self._normalize_row(
            [b'"%s"' % cell.replace(b'"', b'""') if b'"' in cell else cell for cell in cells]
        )

    def _parse_columns(self, data: bytes, names: Sequence[str]) -> dict[str, pa.Array]:
        if not data:
            return {name: pa.array([], pa.string()) for name in names}
        if b"\r" in data:  # a bare CR is whitespace inside a field, but Arrow would end the row there
            data = re.sub(rb"\r(?!\n)", b" ", data)
        table = csv.read_csv(
            pa.BufferReader(b"\n" + data),  # so that a row's leading BOM is not removed as the file's
            csv.ReadOptions(column_names=self.column_names, use_threads=False, block_size=len(data) + 2),
            csv.ParseOptions(
                delimiter=self.layout.separator,
                quote_char=self.layout.quoting and '"',
                newlines_in_values=True,
            ),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string()), include_columns=names
            ),
        )
        return {name: table[name].combine_chunks() for name in names}
