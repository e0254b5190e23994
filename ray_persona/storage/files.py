"""Reading and atomic writing of Parquet, Arrow IPC and JSON files."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from ray_persona.storage.location import Location

_THREAD_COUNT = 16


def write_parquet(file: Location, table: pa.Table) -> None:
    """Write `table` as zstd-compressed Parquet."""
    # Scores rarely repeat, so dictionary encoding and statistics for float columns would only cost time.
    columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    with file.open_atomic() as stream:
        pq.write_table(table, stream, compression="zstd", use_dictionary=columns, write_statistics=columns)


def read_parquet(file: Location, columns: list[str] | None = None) -> pa.Table:
    """Read `columns` of a Parquet file, or all of them."""
    return file.read_with(lambda stream: pq.ParquetFile(stream).read(columns, use_threads=False))


def write_arrow(file: Location, table: pa.Table) -> None:
    """Write `table` as an Arrow IPC stream, the format of intermediate results."""
    with (
        file.open_atomic() as stream,
        pa.ipc.new_stream(stream, table.schema, options=get_ipc_write_options()) as writer,
    ):
        writer.write_table(table)


def read_arrow(file: Location) -> pa.Table:
    """Read a file that `write_arrow` wrote."""
    return pa.ipc.open_stream(file.read_bytes()).read_all()


def get_ipc_write_options() -> pa.ipc.IpcWriteOptions:
    """Return the options for single-threaded LZ4 compression."""
    return pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def write_json(file: Location, value: Any) -> None:
    """Write `value`, which may contain NumPy arrays, as JSON."""
    file.write_bytes(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))


def read_json(file: Location) -> Any:
    """Read a JSON file."""
    return orjson.loads(file.read_bytes())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order. Concurrent requests hide the latency of object storage."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for start in range(0, len(items), _THREAD_COUNT):
            yield from pool.map(function, items[start : start + _THREAD_COUNT])
