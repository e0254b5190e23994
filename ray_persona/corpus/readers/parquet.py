"""The reader of Parquet files, and column access for Arrow tables."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_persona.corpus.readers.base import Reader, RowBatch
from ray_persona.corpus.readers.streams import BLOCK_BYTES, FileStream, Span

_SAMPLE_SPAN_ROWS = 1024
_MAX_BATCH_ROWS = 16_384
# Reading a span decodes its row group from the start, so these bound the repeated work.
_MAX_SPANS_PER_ROW_GROUP = 8
_MAX_SKIPPED_ROWS = 200_000


def flatten_structs(table: pa.Table) -> pa.Table:
    """Replace struct columns with their fields, named by path, such as `user.id`."""
    while any(pa.types.is_struct(data_type) for data_type in table.schema.types):
        table = table.flatten()
    return table


def get_columns(table: pa.Table, names: Sequence[str]) -> dict[str, pa.Array]:
    """Return the columns `names` as contiguous arrays without dictionary encoding."""
    cells = {name: table.column(table.column_names.index(name)).combine_chunks() for name in names}
    return {name: _decode_column(column) for name, column in cells.items()}


def _decode_column(column: pa.Array) -> pa.Array:
    """Remove dictionary encoding, and polars' string views, which few kernels accept."""
    if pa.types.is_dictionary(column.type):
        return _decode_column(column.dictionary).take(column.indices)
    return column.cast(pa.string()) if column.type == pa.string_view() else column


class ParquetReader(Reader):
    """Reads a Parquet file, with Hive partition keys as additional columns. Spans are row ranges."""

    format = "parquet"

    def __init__(self, stream: FileStream) -> None:
        self.stream, self.file = FileStream(stream.file, stream.compression), stream.file
        with self._open() as parquet:
            self._stored_names = flatten_structs(parquet.schema_arrow.empty_table()).column_names
            row_groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        self._row_group_offsets = np.cumsum([0, *(group.num_rows for group in row_groups)])
        self._row_count = int(self._row_group_offsets[-1])
        self._bytes_per_row = 1 + sum(group.total_byte_size for group in row_groups) // max(
            self._row_count, 1
        )
        partition_keys = re.findall(r"/([^/=]+)=([^/]*)(?=/)", self.file.location.path)
        self._partition = {
            name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, value in partition_keys
            if name not in self._stored_names
        }
        self.column_names = [*self._stored_names, *self._partition]

    def estimate_row_count(self, first_batch: RowBatch) -> int:
        """Return the exact number of rows, from the metadata."""
        return self._row_count

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Divide the rows at row group boundaries, and inside large row groups."""
        if not self.stream.is_seekable:
            return [Span()]
        target_rows = max(target_bytes // self._bytes_per_row, 1)
        boundaries = [0]
        for start, end in zip(self._row_group_offsets[:-1], self._row_group_offsets[1:], strict=True):
            if end - boundaries[-1] >= target_rows:
                span_count = int(np.clip((end - start) // target_rows, 1, _MAX_SPANS_PER_ROW_GROUP))
                boundaries += [
                    int(start + (end - start) * index // span_count) for index in range(1, span_count + 1)
                ]
        starts = [boundary for boundary in boundaries if boundary < self._row_count] or [0]
        return [Span(start, end, start) for start, end in zip(starts, [*starts[1:], None], strict=True)]

    def sample_spans(self, span_count: int) -> list[Span]:
        """Sample short row ranges, each near the start of its row group."""
        step = max(self._row_count // (span_count if self.stream.is_seekable else 1) + 1, _SAMPLE_SPAN_ROWS)
        sample_rows = np.arange(0, self._row_count, step)
        group_indices = np.searchsorted(self._row_group_offsets, sample_rows, "right") - 1
        group_starts = self._row_group_offsets[group_indices]
        starts = np.unique(np.minimum(sample_rows, group_starts + _MAX_SKIPPED_ROWS)).tolist()
        return [Span(start, start + _SAMPLE_SPAN_ROWS, start) for start in starts]

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span` with their stored types."""
        end = self._row_count if span.end is None else min(span.end, self._row_count)
        overlaps_span = (self._row_group_offsets[1:] > span.start) & (self._row_group_offsets[:-1] < end)
        row_groups = np.flatnonzero(overlaps_span).tolist()
        if not row_groups:
            return
        stored_names = [name for name in names if name not in self._partition]
        offset = int(self._row_group_offsets[row_groups[0]])
        batch_size = int(np.clip(min(BLOCK_BYTES // self._bytes_per_row, end - offset), 16, _MAX_BATCH_ROWS))
        with self._open() as parquet:
            for batch in parquet.iter_batches(batch_size, row_groups, stored_names, use_threads=False):
                start, stop = max(span.start, offset), min(end, offset + len(batch))
                if start < stop:
                    cells = get_columns(
                        flatten_structs(pa.table(batch.slice(start - offset, stop - start))), stored_names
                    )
                    for name in self._partition.keys() & names:
                        cells[name] = pa.repeat(pa.scalar(self._partition[name], pa.string()), stop - start)
                    for values in cells.values():
                        values.validate(full=True)  # Arrow's reader does not validate UTF-8
                    yield RowBatch(cells, np.arange(start, stop) + 1, fraction_read=stop / self._row_count)
                if (offset := offset + len(batch)) >= end:
                    return

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self.stream.open_seekable("Parquet") as file:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
