"""The readers of Arrow data: IPC files and streams, which include Feather, and in-memory tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ray_persona.corpus.readers.base import Reader, RowBatch
from ray_persona.corpus.readers.parquet import flatten_structs, get_columns
from ray_persona.corpus.readers.streams import FileStream, Span

ARROW_MAGIC = rb"ARROW1|\xff\xff\xff\xff"
_MAX_BATCH_ROWS = 16_384


class ArrowReader(Reader):
    """Reads an Arrow IPC file or stream, as Feather and Hugging Face's `save_to_disk` write them."""

    format = "arrow"

    def __init__(self, stream: FileStream) -> None:
        self.stream, self.file = stream, stream.file
        first_batch = next(self._iter_batches(), None)
        self.column_names = first_batch[0].column_names if first_batch else []

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield all rows with their stored types."""
        row_count, previous_fraction = 0, 0.0
        for batch, fraction_read in self._iter_batches():
            for start in range(0, len(batch), _MAX_BATCH_ROWS):
                table = batch.slice(start, _MAX_BATCH_ROWS)
                fraction = np.interp(start + len(table), (0, len(batch)), (previous_fraction, fraction_read))
                row_numbers = np.arange(len(table)) + row_count + start + 1
                yield RowBatch(get_columns(table, names), row_numbers, fraction_read=float(fraction))
            row_count, previous_fraction = row_count + len(batch), fraction_read

    def _iter_batches(self) -> Iterator[tuple[pa.Table, float]]:
        with self.stream.open_seekable("Arrow IPC") as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batch_count = reader.num_record_batches
                batches = (
                    (reader.get_batch(index), (index + 1) / batch_count) for index in range(batch_count)
                )
            else:
                file.seek(0)
                batches = ((batch, file.tell() / file.size()) for batch in pa.ipc.open_stream(file))
            for batch, fraction_read in batches:
                batch.validate(full=True)  # the file's offsets are not trusted
                table = flatten_structs(pa.table(batch))
                yield table.rename_columns(table.column_names), fraction_read  # raises if one is not UTF-8


class TableReader(Reader):
    """Reads an in-memory table as one batch, whose rows are numbered from `first_row`. It has no file."""

    format = "table"

    def __init__(self, table: pa.Table, name: str, first_row: int) -> None:
        self._table, self._name, self._first_row = flatten_structs(table), name, first_row
        self.column_names = self._table.column_names

    @property
    def name(self) -> str:
        """The name in the `source` column."""
        return self._name

    @property
    def files(self) -> tuple[()]:
        """No files."""
        return ()

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield all rows with their stored types."""
        yield RowBatch(get_columns(self._table, names), np.arange(len(self._table)) + self._first_row)
