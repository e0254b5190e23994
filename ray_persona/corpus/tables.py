"""Reading of a whole table that holds no posts, such as one with a row per user."""

from typing import Any

import pyarrow as pa

from ray_persona.corpus.files import find_single_file
from ray_persona.corpus.frames import convert_frame, is_frame
from ray_persona.corpus.platforms.base import NOT_A_POST
from ray_persona.corpus.platforms.qualtrics import QUALTRICS
from ray_persona.corpus.platforms.registry import detect_platform
from ray_persona.corpus.readers.detection import open_reader
from ray_persona.corpus.readers.parquet import flatten_structs
from ray_persona.corpus.readers.platform import PlatformReader
from ray_persona.corpus.readers.streams import Span
from ray_persona.errors import InputError


def read_whole_table(source: Any, *, encoding: str = "utf-8") -> pa.Table:
    """Read `source`, a frame or the path or URI of a table, with structs flattened.

    The cells of a text file or a workbook are strings. Raise InputError if a row cannot be parsed.
    """
    if is_frame(source):
        return flatten_structs(convert_frame(source))
    file = find_single_file(source)
    reader = open_reader(file, None, encoding)
    if reader and detect_platform(reader.column_names) is QUALTRICS:  # it has further header rows
        reader = PlatformReader(reader, QUALTRICS, keep_deleted=True)
    row_batches = list(reader.iter_rows(Span(), reader.column_names)) if reader else []
    if not reader or not row_batches:
        raise InputError(f"{file} is empty. Pass a table with a header and at least one row.")
    if invalid_rows := [
        row for batch in row_batches for row, reason in batch.invalid_rows if reason != NOT_A_POST
    ]:
        raise InputError(f"{file}: row {invalid_rows[0]:,} cannot be parsed. Repair or remove it.")
    return pa.concat_tables(
        pa.table(row_batch.cells).select(reader.column_names) for row_batch in row_batches
    )
