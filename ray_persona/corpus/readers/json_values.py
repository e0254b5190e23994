"""Streaming of JSON values in batches, from JSON Lines or from an array of any size."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
import re2

from ray_persona.corpus.readers.base import LINE_TOO_LONG, NOT_UTF8, UNPARSEABLE
from ray_persona.corpus.readers.streams import MAX_LINE_BYTES, FileStream, Span
from ray_persona.errors import InputError

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,;\ufeff]*")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class JsonBatch(NamedTuple):
    """Consecutive JSON values with their row numbers, and the rows that could not be parsed."""

    numbered_values: list[tuple[int, Any]]
    invalid_rows: list[tuple[int, str]]
    fraction_read: float


def iter_json_lines(stream: FileStream, span: Span) -> Iterator[JsonBatch]:
    """Yield the values of a JSON Lines file, numbered by line."""
    value_count = span.rows_before
    for block in stream.iter_blocks(span):
        batch = JsonBatch([], [], block.fraction_read)
        if block.lines is None:
            batch.invalid_rows.append((value_count := value_count + 1, LINE_TOO_LONG))
        else:
            lines = block.lines.removesuffix(b"\n").split(b"\n")
            # orjson reads an integer of over 64 bits as a float.
            load = _load_leniently if _has_huge_integer(block.lines) else orjson.loads
            for row_number, line in enumerate(lines, value_count + 1):
                try:
                    batch.numbered_values.append((row_number, load(line)))
                except ValueError, RecursionError:
                    _load_or_reject(row_number, line, batch)
            value_count += len(lines)
        yield batch


def iter_matching_json_lines(stream: FileStream, pattern: bytes) -> Iterator[JsonBatch]:
    """Yield the values of the lines that contain a match of `pattern`, without their row numbers."""
    search = re2.compile(pattern).search
    for block in stream.iter_blocks(Span()):
        batch, lines, end = JsonBatch([], [], block.fraction_read), block.lines or b"", 0
        while end < len(lines) and (match := search(lines, end)):
            start, end = (
                lines.rfind(b"\n", 0, match.start()) + 1,
                lines.find(b"\n", match.start()) + 1 or len(lines),
            )
            _load_or_reject(0, lines[start:end].rstrip(), batch)
        yield batch


def iter_json_document(stream: FileStream, start: int) -> Iterator[JsonBatch]:
    """Yield array items or concatenated values, numbered by position.

    A nonzero `start` is the character offset of the one array to read.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    text, offset, value_count, in_array, min_buffer_length = "", start, 0, False, 0
    chunks = stream.iter_chunks()
    while True:
        chunk, fraction_read = next(chunks, (b"", 1.0))
        try:
            text += decoder.decode(chunk)
        except UnicodeDecodeError:
            raise stream.build_encoding_error() from None
        if chunk and len(text) < min_buffer_length:
            continue
        batch = JsonBatch([], [], fraction_read)
        while (offset := _BETWEEN_VALUES.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
            if text[offset] == "[]"[in_array]:
                in_array, offset = not in_array, offset + 1
                if start and not in_array:
                    yield batch._replace(fraction_read=1.0)
                    for _ in chunks:  # truncation of a compressed file is detected only at its end
                        pass
                    return
                continue
            try:
                value, end = _DECODER.raw_decode(text, offset)
            except RecursionError:
                raise InputError(
                    f"{stream.file}: item {value_count + 1:,} is nested too deeply. Remove it."
                ) from None
            except ValueError:
                break  # the value may continue in the next chunk
            if chunk and len(text) - end < 32:
                break  # a number may continue in the next chunk
            batch.numbered_values.append((value_count := value_count + 1, value))
            offset = end
        text, offset = text[offset:], 0
        if len(text) > MAX_LINE_BYTES or (not chunk and (text or in_array)):
            raise InputError(
                f"{stream.file}: item {value_count + 1:,} is truncated, is not valid JSON, or is longer than "
                f"{MAX_LINE_BYTES >> 20} MB. Repair the file or download it again."
            )
        min_buffer_length = min(2 * len(text), MAX_LINE_BYTES + 1)  # bounds the reparsing of a long item
        yield batch
        if not chunk:
            return


def _has_huge_integer(data: bytes) -> bool:
    digits = data.translate(_DIGITS_AS_ZERO)
    return b"0" * 20 in digits and bool(re.search(rb'": ?0{20}', digits))


def _load_leniently(line: bytes) -> Any:
    """Parse `line`, accepting lone surrogates, NaN, control characters, a BOM and a trailing comma."""
    return _DECODER.decode(line.decode("utf-8-sig").rstrip(", \r"))


def _load_or_reject(row_number: int, line: bytes, batch: JsonBatch) -> None:
    """Add `line`, parsed leniently, to the values or the invalid rows of `batch`. Skip a blank line."""
    if not line.removeprefix(codecs.BOM_UTF8).strip():
        return
    try:
        batch.numbered_values.append((row_number, _load_leniently(line)))
    except UnicodeDecodeError as error:
        batch.invalid_rows.append((row_number, UNPARSEABLE if error.end == len(line) else NOT_UTF8))
    except ValueError, RecursionError:
        batch.invalid_rows.append((row_number, UNPARSEABLE))
