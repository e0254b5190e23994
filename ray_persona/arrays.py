"""NumPy and Arrow primitives. A run is a maximal sequence of consecutive equal rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash


def get_column(table: pa.Table, name: str) -> pa.Array:
    """Return the column `name` as one contiguous array, without a copy if it has one chunk."""
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def concat_columns(*tables: pa.Table) -> pa.Table:
    """Concatenate tables of equal length horizontally."""
    if len(tables) == 1:
        return tables[0]
    return pa.table({name: table[name] for table in tables for name in table.column_names})


def scatter_rows(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """Expand `table` to `len(mask)` rows: its own rows where `mask` is true, and nulls elsewhere."""
    return table if mask.all() else table.take(pa.array(np.cumsum(mask) - 1, mask=~mask))


def to_bool_mask(condition: pa.Array) -> np.ndarray:
    """Convert an Arrow boolean array to NumPy, with false for null."""
    return pc.fill_null(condition, False).to_numpy(zero_copy_only=False)


def build_list_array(values: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    """Split `values` into consecutive lists of the given `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(pa.array(offsets), values)


def compute_start_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the start index of each of the consecutive segments of `lengths`: [2, 1, 3] -> [0, 2, 3]."""
    return lengths.cumsum() - lengths


def compute_sort_indices(table: pa.Table, keys: Sequence[str]) -> np.ndarray:
    """Return the row indices of a stable ascending sort by the columns `keys`, with nulls last."""
    return pc.sort_indices(table, [(key, "ascending") for key in keys]).to_numpy()


def mark_run_starts(rows: pa.Table | np.ndarray) -> np.ndarray:
    """Mark the first row of each run: [a, a, b] -> [true, false, true]. A null differs from every value."""
    is_start = np.zeros(len(rows), bool)
    is_start[:1] = True
    if isinstance(rows, np.ndarray):
        is_start[1:] = rows[1:] != rows[:-1]
    elif len(rows) > 1:
        for column in rows.columns:
            is_start[1:] |= pc.fill_null(pc.not_equal(column[1:], column[:-1]), True).to_numpy()
    return is_start


def find_run_offsets(values: np.ndarray) -> np.ndarray:
    """Return the index of the first row of each run: [a, a, b] -> [0, 2]."""
    return np.flatnonzero(mark_run_starts(values))


def compute_run_ids(table: pa.Table, *names: str) -> np.ndarray:
    """Number the runs of the columns `names` from 0: [a, a, b] -> [0, 0, 1]. Nulls equal each other."""
    is_start = np.arange(len(table)) == 0
    for name in names:
        codes = get_column(table, name).dictionary_encode(null_encoding="encode").indices
        is_start |= mark_run_starts(codes.to_numpy())
    return np.cumsum(is_start) - 1


def compute_ranks_in_runs(is_start: np.ndarray) -> np.ndarray:
    """Return each row's index within its run, given `mark_run_starts`: [true, false, true] -> [0, 1, 0]."""
    indices = np.arange(len(is_start))
    return indices - np.maximum.accumulate(indices * is_start)


def hash_strings(values: pa.Array, seed: int = 0) -> np.ndarray:
    """Hash each string to a uint64 that is the same on every machine, for shards, samples and splits."""
    digest = xxhash.xxh3_64_intdigest
    encoded = values.cast(pa.binary()).to_pylist()
    return np.fromiter((digest(value, seed) for value in encoded), np.uint64, len(encoded))
