"""The reader interface: batches of named columns, from spans that can be read in parallel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ray_persona.corpus.changes import report_changes_on_error, verify_unchanged
from ray_persona.corpus.columns import ColumnRoles
from ray_persona.corpus.files import InputFile
from ray_persona.corpus.readers.streams import Span

# The rejection reasons that count as parse failures.
UNPARSEABLE, NOT_UTF8, LINE_TOO_LONG = "unparseable", "not_utf8", "line_too_long"


@dataclass
class RowBatch:
    """Consecutive rows of one file, as columns."""

    cells: dict[str, pa.Array]
    row_numbers: np.ndarray  # 1-based, within the file; the posts of one page share a number
    invalid_rows: list[tuple[int, str]] = field(default_factory=list)  # (row number, reason); not in `cells`
    reasons: pa.Array | None = None  # the platform's rejection reason for each row, or null
    fraction_read: float = 1.0  # of the file

    def __len__(self) -> int:
        return len(self.row_numbers)


class Reader:
    """The reader of one file. It is pickled with each of its splits, so it holds no rows."""

    file: InputFile
    format: str
    column_names: Sequence[str]  # of its columns
    columns: ColumnRoles | None = None  # if the format defines them
    companion_files: tuple[InputFile, ...] = ()  # such as a file of labels
    task: str | None = None  # if the format defines it
    platform_name: str | None = None  # if the format defines it
    has_open_schema = False  # any path can be read, although `column_names` lack it

    @property
    def name(self) -> str:
        """The name in the `source` column."""
        return self.file.name

    @property
    def files(self) -> tuple[InputFile, ...]:
        """The file and its companion files."""
        return self.file, *self.companion_files

    @property
    def is_split_without_scan(self) -> bool:
        """Whether `compute_spans` needs only metadata."""
        return self.format == "parquet"

    def iter_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span`. Raise InputError if one of `files` has changed since its listing."""
        with report_changes_on_error(self.files):
            for row_batch in self.parse_rows(span, names):
                if self.file.location.is_local:  # in object storage this would double the requests
                    verify_unchanged(self.files)
                yield row_batch
        verify_unchanged(self.files)

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span` with the columns `names`. Each format implements this."""
        raise NotImplementedError

    def search_rows(self, line_pattern: bytes, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield all rows, in order. A reader of JSON may omit those that do not match `line_pattern`."""
        return self.parse_rows(Span(), names)

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Divide the file into spans of about `target_bytes`. This may scan the whole file."""
        return [Span()]

    def sample_spans(self, span_count: int) -> list[Span]:
        """Return up to `span_count` spans across the file, without a scan. Row numbers may be wrong."""
        return [Span()]

    def estimate_row_count(self, first_batch: RowBatch) -> int:
        """Estimate the file's number of rows from its first batch."""
        return round((len(first_batch) + len(first_batch.invalid_rows)) / first_batch.fraction_read)


class WrappingReader(Reader):
    """Derives its rows from those of `source`, with the same files and spans."""

    def __init__(self, source: Reader) -> None:
        self.source, self.format, self.column_names = source, source.format, source.column_names
        if source.files:
            self.file, self.companion_files = source.file, source.companion_files

    @property
    def name(self) -> str:
        """The name of `source`."""
        return self.source.name

    @property
    def files(self) -> tuple[InputFile, ...]:
        """The files of `source`."""
        return self.source.files

    @property
    def is_split_without_scan(self) -> bool:
        """Whether that holds for `source`."""
        return self.source.is_split_without_scan

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Return the spans of `source`."""
        return self.source.compute_spans(target_bytes)

    def sample_spans(self, span_count: int) -> list[Span]:
        """Return the sampled spans of `source`."""
        return self.source.sample_spans(span_count)

    def estimate_row_count(self, first_batch: RowBatch) -> int:
        """Return the estimate of `source`."""
        return self.source.estimate_row_count(first_batch)


def build_spans(boundaries: Iterable[tuple[int, int]], target_bytes: int) -> list[Span]:
    """Build spans of at least `target_bytes` from `boundaries`, which are (offset, rows before it)."""
    spans, current = [], Span()
    for end, rows_before in boundaries:
        if end - current.start >= target_bytes:
            spans.append(current._replace(end=end))
            current = Span(end, None, rows_before)
    return [*spans, current]


def is_utf8(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8."""
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
