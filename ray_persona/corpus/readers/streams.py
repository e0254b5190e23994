"""Streaming of a file's decompressed UTF-8 bytes, in blocks of whole lines and in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa

from ray_persona.corpus.files import InputFile, build_read_error
from ray_persona.corpus.readers.workbook import convert_workbook
from ray_persona.errors import InputError, SensitiveInputError

FIRST_BLOCK_BYTES = 1 << 18  # small, because format detection reads the first block of every file
BLOCK_BYTES = 1 << 21
# This also limits a CSV row, an item of a JSON array and an XML file. docs/formats.md states it.
MAX_LINE_BYTES = 32 << 20
WORKBOOK = "xlsx"  # as a `compression`: the stream is the workbook's table as CSV

_MAX_REQUEST_BYTES = 8 << 20
_MAGIC_NUMBERS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
}
_OPENERS: dict[str, Callable[..., Any]] = {
    "gzip": gzip.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),  # Reddit dumps
    "bzip2": bz2.open,
    "xz": lzma.open,
}


class Span(NamedTuple):
    """A range of a file: bytes of a text file, or rows of a Parquet file."""

    start: int = 0
    end: int | None = None
    rows_before: int = 0


class Block(NamedTuple):
    """Consecutive whole lines."""

    lines: bytes | None  # None represents one line that exceeds MAX_LINE_BYTES
    end: int  # the offset in the decompressed text
    fraction_read: float  # of the file


class _GrowingReader(io.RawIOBase):
    """Reads a file in requests that grow with the position: few in total, and small for its head alone."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), max(4 * self.tell(), FIRST_BLOCK_BYTES)))
        buffer[: len(data)] = data
        return len(data)


class _ReadAheadLimiter(io.BufferedReader):
    """Limits a decompressor's read-ahead, so that the file position approximates its progress."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, max(self.tell() // 32, 256)))


@dataclass(frozen=True)
class FileStream:
    """A file with its compression and text encoding."""

    file: InputFile
    compression: str | None
    encoding: str = "utf-8"

    @classmethod
    def from_file(cls, file: InputFile, encoding: str = "utf-8") -> FileStream:
        """Create a stream, detecting the compression from the file's magic number."""
        start, _ = next(cls(file, None).iter_chunks(Span(0, 16)), (b"", 1))
        compression = next((name for name, magic in _MAGIC_NUMBERS.items() if re.match(magic, start)), None)
        return cls(file, compression, encoding)

    @property
    def is_seekable(self) -> bool:
        """Whether offsets in the text equal offsets in the file."""
        return self.compression is None and self.encoding == "utf-8" and not self.file.member

    def read_head(self) -> bytes:
        """Read the first FIRST_BLOCK_BYTES of the text."""
        head = b""
        for chunk, _ in self.iter_chunks():
            head += chunk
            if len(head) >= FIRST_BLOCK_BYTES:
                break
        return head[:FIRST_BLOCK_BYTES]

    def read_text(self) -> str:
        """Read all of a small file, such as a list of labels."""
        try:
            return b"".join(chunk for chunk, _ in self.iter_chunks()).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self.build_encoding_error() from None

    def iter_chunks(self, span: Span = Span()) -> Iterator[tuple[bytes, float]]:  # noqa: B008
        """Yield the UTF-8 bytes of `span` in chunks, each with the fraction of the file that is read."""
        decoder = None if self.encoding == "utf-8" else codecs.getincrementaldecoder(self.encoding)()
        try:
            with self._open_raw() as (raw, size):
                if span.start:
                    raw.seek(span.start)
                for chunk in self._decompress(raw, span):
                    yield self._transcode(chunk, decoder) if decoder else chunk, raw.tell() / size
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            is_corrupt = isinstance(error, gzip.BadGzipFile) or str(error) == "Invalid data stream"  # bzip2's
            if isinstance(error, OSError) and not is_corrupt:
                raise build_read_error(self.file.location, error) from None
            cause = f"({error})"
            raise SensitiveInputError(
                f"{self.file} is truncated or corrupt {cause}. Download or copy it again.", cause
            ) from None

    @contextmanager
    def open_seekable(self, format_name: str) -> Iterator[pa.NativeFile]:
        """Open the decompressed bytes for random access. Arrow's errors in the block become InputError."""
        try:
            with ExitStack() as stack:
                if self.is_seekable:
                    yield stack.enter_context(self.file.location.open())
                    return
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(chunk for chunk, _ in self.iter_chunks())
                file.seek(0)
                yield pa.PythonFile(file, "r")
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and not self.file.location.is_local:
                raise build_read_error(self.file.location, error) from None
            cause = f"({error})"
            raise SensitiveInputError(
                f"{self.file} is truncated, corrupt or not {format_name} {cause}. Download or copy it again.",
                cause,
            ) from None

    def sample_spans(self, span_count: int) -> list[Span]:
        """Return up to `span_count` short, evenly spaced spans of whole lines of a seekable file."""
        spans = []
        for start in range(0, self.file.size, self.file.size // span_count + 1):
            data, _ = next(self.iter_chunks(Span(start)))
            first_line_end, last_line_end = data.find(b"\n") + 1 if start else 0, data.rfind(b"\n") + 1
            if first_line_end < last_line_end:
                spans.append(Span(start + first_line_end, start + last_line_end))
        return spans or [Span()]

    def iter_blocks(self, span: Span, line_end: bytes = b"\n") -> Iterator[Block]:
        """Yield the lines of `span` in blocks. Only the file's last line may lack its newline."""
        remainder, end, is_skipping_line = bytearray(), span.start, False
        for chunk, fraction_read in self.iter_chunks(span):
            end += len(chunk)
            if line_end != b"\n":
                chunk = chunk.replace(line_end, b"\n")
            first_line_end = chunk.find(b"\n") + 1
            if is_skipping_line or len(remainder) + (first_line_end or len(chunk)) > MAX_LINE_BYTES:
                if not is_skipping_line:
                    yield Block(None, end, fraction_read)
                remainder, is_skipping_line = bytearray(), not first_line_end
                chunk = chunk[first_line_end:] if first_line_end else b""
            if last_line_end := chunk.rfind(b"\n") + 1:
                yield Block(
                    b"".join((remainder, memoryview(chunk)[:last_line_end])),
                    end - len(chunk) + last_line_end,
                    fraction_read,
                )
                remainder = bytearray()
            remainder += chunk[last_line_end:]
        if remainder:
            yield Block(bytes(remainder), end, 1.0)

    def build_encoding_error(self) -> InputError:
        """Build the error for a file that is not valid in `encoding`."""
        return InputError(
            f"{self.file} is not {self.encoding.upper()} text. Set its encoding with --encoding: "
            "Windows programs usually write cp1252, or utf-16 for 'Unicode text'."
        )

    @contextmanager
    def _open_raw(self) -> Iterator[tuple[Any, int]]:
        """Yield the stream that `_decompress` reads, and its size."""
        if self.compression == WORKBOOK:
            content = _read_workbook(self.file)
            yield io.BytesIO(content), len(content)
            return
        with self.file.open() as file:
            raw = _ReadAheadLimiter(_GrowingReader(file), _MAX_REQUEST_BYTES) if self.compression else file
            yield raw, self.file.content_size

    def _transcode(self, chunk: bytes, decoder: codecs.IncrementalDecoder) -> bytes:
        try:
            return decoder.decode(chunk).encode()
        except UnicodeError:
            raise self.build_encoding_error() from None

    def _decompress(self, raw: io.BufferedReader | pa.NativeFile, span: Span) -> Iterator[bytes]:
        stream = _OPENERS[self.compression](raw) if self.compression in _OPENERS else raw
        size = BLOCK_BYTES if self.compression == "bzip2" else FIRST_BLOCK_BYTES
        while chunk := stream.read(size if span.end is None else min(size, span.end - raw.tell())):
            yield chunk
            size = BLOCK_BYTES


@lru_cache(maxsize=1)  # opening a file reads its first rows several times
def _read_workbook(file: InputFile) -> bytes:
    content = b"".join(chunk for chunk, _ in FileStream.from_file(file).iter_chunks())
    return convert_workbook(io.BytesIO(content), str(file))
