"""The readers of nested records, from JSON or from a table, whose fields are columns named by path."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from ray_persona.corpus.columns import find_column, find_role_columns
from ray_persona.corpus.platforms.base import NOT_A_POST
from ray_persona.corpus.readers.base import UNPARSEABLE, Reader, RowBatch, WrappingReader, build_spans
from ray_persona.corpus.readers.envelopes import (
    Record,
    extract_records,
    find_record_lists,
    has_envelope_paths,
)
from ray_persona.corpus.readers.json_values import (
    JsonBatch,
    iter_json_document,
    iter_json_lines,
    iter_matching_json_lines,
)
from ray_persona.corpus.readers.streams import FileStream, Span
from ray_persona.corpus.values import parse_nested_cell, to_string_array

_MIN_SAMPLE_RECORDS = 200
_MAX_SAMPLE_RECORDS_PER_BATCH = 1000
_MAX_SAMPLE_BATCHES = 16  # bounds the search for the first post, or for a rare field
_MAX_PATH_DEPTH = 4
_SHAPE_ERRORS = (AttributeError, TypeError, RecursionError)  # of a value with an unexpected structure
# The keys of the long arrays that are streamed, each with a pattern for what must precede it.
_STREAMED_ARRAYS = {"orderedItems": r'"@context"', "messages": r'"(?:type|channel|participants)"'}


class RecordReader(Reader):
    """Reads JSON values as rows. `column_names` are the paths in the first records, but any can be read."""

    has_open_schema = True
    _extra_keys: tuple[str, ...] = ()
    _text_key: str | None = None
    _has_flattened_envelopes = False

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the records of `span`, with the paths `names` as string columns."""
        return self._convert_batches(self._iter_batches(span), names)

    def _iter_batches(self, span: Span) -> Iterator[JsonBatch]:
        raise NotImplementedError

    def _extract_records(self, value: Any) -> list[Record]:
        records = extract_records(value, self._extra_keys, self._text_key)
        if self._has_flattened_envelopes:
            return extract_records([_unflatten_record(record.items()) for record in records])
        return records

    def _sample_paths(self, expected_columns: Sequence[str]) -> None:
        """Set `column_names`. Records without a text may turn out to be wrappers with an unknown key."""
        paths: dict[str, None] = {}
        record_count = 0
        for batch in islice(self._iter_batches(Span()), _MAX_SAMPLE_BATCHES):
            records = self._unpack_batch(batch)[0]
            record_count += len(records)
            for record in records[:_MAX_SAMPLE_RECORDS_PER_BATCH]:
                paths.update(dict.fromkeys(_iter_paths(record)))
            self.column_names = list(paths)
            has_expected_columns = all(find_column(name, self.column_names) for name in expected_columns)
            has_text = find_role_columns("text", [path.rpartition(".")[2] for path in paths])
            is_wrapper = not (self._extra_keys or has_text or (expected_columns and has_expected_columns))
            if records and not self._has_flattened_envelopes and _is_flattened_envelope(records[0]):
                self._has_flattened_envelopes = True
                return self._sample_paths(expected_columns)
            if is_wrapper and records and len(keys := find_record_lists(records[0])) == 1:
                self._extra_keys = tuple(keys)
                return self._sample_paths(expected_columns)
            if (
                record_count >= _MIN_SAMPLE_RECORDS
                and has_expected_columns
                and (has_text or expected_columns)
            ):
                break
        self.column_names = list(paths)
        return None

    def _convert_batches(self, batches: Iterator[JsonBatch], names: Sequence[str]) -> Iterator[RowBatch]:
        for batch in batches:
            records, row_numbers, invalid_rows = self._unpack_batch(batch)
            if records or invalid_rows:
                cells = _build_columns(records, names)
                yield RowBatch(
                    cells, np.array(row_numbers, np.int64), invalid_rows, fraction_read=batch.fraction_read
                )

    def _unpack_batch(self, batch: JsonBatch) -> tuple[list[Record], list[int], list[tuple[int, str]]]:
        """Return the records, their row numbers and the invalid rows."""
        records: list[Record] = []
        row_numbers: list[int] = []
        invalid_rows = list(batch.invalid_rows)
        for row_number, value in batch.numbered_values:
            try:
                value_records = self._extract_records(value)
            except _SHAPE_ERRORS:
                invalid_rows.append((row_number, UNPARSEABLE))
                continue
            records += value_records
            row_numbers += [row_number] * len(value_records)
            if not value_records:
                invalid_rows.append((row_number, NOT_A_POST))
        return records, row_numbers, invalid_rows


class JsonReader(RecordReader):
    """Reads JSON Lines if `document_start` is None, and otherwise the document at that character offset.

    `envelope` holds the fields that precede a streamed array, and its key with an empty list as the last.
    """

    def __init__(
        self,
        stream: FileStream,
        document_start: int | None,
        expected_columns: Sequence[str],
        envelope: Record | None = None,
        text_column: str | None = None,
    ) -> None:
        self.stream, self.file, self._document_start = stream, stream.file, document_start
        self.format = "jsonl" if document_start is None else "json"
        self._envelope, self._text_key = envelope, text_column
        self._sample_paths(expected_columns)

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Divide a seekable JSON Lines file at line ends, which takes one scan."""
        return build_spans(self._iter_line_ends(), target_bytes) if self._is_splittable else [Span()]

    def sample_spans(self, span_count: int) -> list[Span]:
        """Sample spans of whole lines from a seekable JSON Lines file."""
        return self.stream.sample_spans(span_count) if self._is_splittable else [Span()]

    def search_rows(self, line_pattern: bytes, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the records of only those JSON Lines that match `line_pattern`."""
        if self._document_start is not None:
            return super().search_rows(line_pattern, names)
        return self._convert_batches(iter_matching_json_lines(self.stream, line_pattern), names)

    @property
    def _is_splittable(self) -> bool:
        return self._document_start is None and self.stream.is_seekable

    def _extract_records(self, value: Any) -> list[Record]:
        if self._envelope:
            value = self._envelope | {next(reversed(self._envelope)): [value]}
        return super()._extract_records(value)

    def _iter_line_ends(self) -> Iterator[tuple[int, int]]:
        line_count = 0
        for lines, end, _ in self.stream.iter_blocks(Span()):
            line_count += 1 if lines is None else lines.count(b"\n")
            if lines is not None:
                yield end, line_count

    def _iter_batches(self, span: Span) -> Iterator[JsonBatch]:
        if self._document_start is None:
            return iter_json_lines(self.stream, span)
        return iter_json_document(self.stream, self._document_start)


class NestedTableReader(WrappingReader, RecordReader):
    """Reads a table whose rows are envelopes, or whose `serialized_columns` hold objects as text."""

    def __init__(self, table: Reader, serialized_columns: Sequence[str]) -> None:
        super().__init__(table)
        self._serialized_columns = serialized_columns
        self._sample_paths(())

    def estimate_row_count(self, first_batch: RowBatch) -> int:
        """Extrapolate from `first_batch`, because a row of the table may hold many records."""
        return Reader.estimate_row_count(self, first_batch)

    def _iter_batches(self, span: Span) -> Iterator[JsonBatch]:
        for row_batch in self.source.parse_rows(span, self.source.column_names):
            columns = {
                name: map(_parse_cell, values.to_pylist())
                if name in self._serialized_columns
                else values.to_pylist()
                for name, values in row_batch.cells.items()
            }
            records = (
                _unflatten_record(zip(columns, row, strict=True))
                for row in zip(*columns.values(), strict=True)
            )
            numbered_records = list(zip(row_batch.row_numbers.tolist(), records, strict=True))
            yield JsonBatch(numbered_records, row_batch.invalid_rows, row_batch.fraction_read)


def detect_json_layout(head: bytes) -> tuple[bool, int | None, Record | None]:
    """Return whether `head` is JSON, and the `document_start` and `envelope` of its JsonReader."""
    text = head.decode(errors="replace")
    if re.match(r"\ufeff?\s*\[\s*(?:\{|\]|\[\s*\{)", text):
        return True, 0, None
    starts_with_object = re.match(r'\ufeff?\s*\{\s*["}]', text)
    lines = text.lstrip("\ufeff \r\n").split("\n", 20)[:20]
    object_line_count = sum(bool(re.fullmatch(r' ?\{\s*".*\}[,\s]*', line)) for line in lines)
    is_indented = len(lines) > 1 and not lines[1].startswith("{") and bool(lines[1].strip())
    if starts_with_object and not re.search(r"\}\r?\n\{", text):
        for key, context_pattern in _STREAMED_ARRAYS.items():
            match = re.search(rf'"{key}"\s*:\s*\[', text)
            prefix = text[: match.end()] if match and (is_indented or key != "messages") else ""
            if re.search(context_pattern, prefix) and (envelope := _parse_envelope(prefix)):
                return True, len(prefix) - 1, envelope
    if starts_with_object and not object_line_count and is_indented:
        return True, 0, None
    return bool(starts_with_object) or object_line_count >= max(len(lines) // 2, 1), None, None


def _parse_envelope(prefix: str) -> Record | None:
    """Parse the start of an object up to an opening bracket. Return None if that bracket is nested."""
    try:
        return orjson.loads(prefix.removeprefix("\ufeff") + "]}")
    except orjson.JSONDecodeError:
        return None


def _parse_cell(text: str | None) -> Any:
    if text and text[0] in "{[" and isinstance(value := parse_nested_cell(text), dict | list):
        return value
    return text


def _is_flattened_envelope(record: Record) -> bool:
    return has_envelope_paths(record) and not find_role_columns("text", list(record))


def _unflatten_record(items: Iterable[tuple[str, Any]]) -> Record:
    record: Record = {}
    for path, value in items:
        _set_path(record, path, None if value == "" else value)
    return record


def _set_path(record: Record, path: str, value: Any) -> None:
    """Store `value` in nested objects. A null creates no object, and replaces no value."""
    if "." not in path:
        if record.get(path) is None:
            record[path] = value
    elif value is not None:
        key, _, remainder = path.partition(".")
        if record.get(key) is None:
            record[key] = {}
        if type(record[key]) is dict and path.count(".") <= 2 * _MAX_PATH_DEPTH:
            _set_path(record[key], remainder, value)
        else:
            record[path] = value


def _iter_paths(record: Record, prefix: str = "", depth: int = 1) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and depth < _MAX_PATH_DEPTH:
            yield from _iter_paths(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key


def _build_columns(records: list[Record], names: Sequence[str]) -> dict[str, pa.Array]:
    """Build a column for each of `names`, which is a key or a path of nested keys."""
    columns = {}
    present_keys = set[str]().union(*records) if len(names) > 8 else None  # saves a pass per absent path
    for name in names:
        root, *keys = name.split(".")
        if present_keys is not None and root not in present_keys and name not in present_keys:
            columns[name] = pa.nulls(len(records), pa.string())
            continue
        cells = [record.get(name) for record in records]
        if keys and any(nested := [record.get(root) for record in records]):
            for key in keys:
                nested = [inner.get(key) if type(inner) is dict else None for inner in nested]
            cells = [fallback if cell is None else cell for cell, fallback in zip(cells, nested, strict=True)]
        columns[name] = to_string_array(cells)
    return columns
