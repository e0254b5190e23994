"""Conversion of in-memory tables that are passed to the Python API."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather

from ray_persona.corpus.values import to_string_array


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas or polars frame, an Arrow table or a `datasets.Dataset`."""
    return hasattr(data, "__arrow_c_stream__") or _is_hugging_face_dataset(data) or _is_lazy_frame(data)


def convert_frame(frame: Any) -> pa.Table:
    """Convert anything that satisfies `is_frame` to an Arrow table."""
    if _is_hugging_face_dataset(frame):
        return frame.with_format("arrow")[:]  # `frame.data` would ignore `select`, `filter` and `shuffle`
    if hasattr(frame, "iloc"):
        return _convert_pandas_frame(frame)
    return pa.table(frame.collect() if _is_lazy_frame(frame) else frame)


@contextmanager
def materialize_input(data: Any) -> Iterator[Any]:
    """Yield paths unchanged, and a frame as the path of a private temporary file."""
    if not is_frame(data):
        yield data
        return
    with tempfile.TemporaryDirectory() as directory:
        table = convert_frame(data)
        try:
            pq.write_table(table, path := f"{directory}/table.parquet")
        except pa.ArrowNotImplementedError:  # such as a struct without fields
            feather.write_feather(table, path := f"{directory}/table.arrow")
        yield path


def _is_hugging_face_dataset(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "features") and hasattr(data, "__len__")


def _is_lazy_frame(data: Any) -> bool:
    return hasattr(data, "collect_schema") and hasattr(data, "collect")


def _convert_pandas_frame(frame: Any) -> pa.Table:
    """Convert `frame`. A named index becomes a column, and mixed types become strings."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame
    columns = []
    for _, values in frame.items():
        try:
            columns.append(pa.array(values, from_pandas=True))
        except pa.ArrowException, OverflowError, UnicodeError:
            columns.append(to_string_array(values.astype(object).where(values.notna(), None).tolist()))
    return pa.table(columns, [str(name) for name in frame.columns])
