"""Spill files: rows sorted by a 64-bit key, so that a key range can be read from all files at once.

A post's key has 32 bits from the user, 24 from the text and 8 that separate equal posts. A range therefore
holds complete users unless it ends inside a split user, and always holds all repeats of a post by its user.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column, hash_strings
from ray_persona.storage.files import get_ipc_write_options, map_in_threads
from ray_persona.storage.location import Location

USER_SPAN, TEXT_SPAN, KEY_LIMIT = 2**32, 2**8, 2**64
_PAGE_ROWS = 1024


def sort_by_key(posts: pa.Table, *, by_user: bool, separate_repeats: bool) -> pa.Table:
    """Add the column `_key` to `posts`, and sort by it."""
    keys = hash_strings(get_column(posts, "text_hash")) // TEXT_SPAN * TEXT_SPAN
    if by_user:
        users = get_column(posts, "user_id").dictionary_encode()
        keys = (hash_strings(users.dictionary) // USER_SPAN * USER_SPAN)[users.indices] + keys % USER_SPAN
    if separate_repeats:
        keys += np.arange(len(posts), dtype=np.uint64) % TEXT_SPAN
    return posts.append_column("_key", pa.array(keys)).take(np.argsort(keys, kind="stable"))


def write_spill(file: Location, rows: pa.Table) -> None:
    """Write `rows`, which are sorted by `_key`, in pages with an index of their first keys."""
    pages = rows.combine_chunks().to_batches(_PAGE_ROWS)
    first_keys = np.array([page["_key"][0].as_py() for page in pages], "<u8")
    metadata = {"first_keys": first_keys.tobytes().hex()}
    with (
        file.open_atomic() as stream,
        pa.ipc.new_file(stream, rows.schema, options=get_ipc_write_options(), metadata=metadata) as writer,
    ):
        for page in pages:
            writer.write_batch(page)


def read_key_range(files: Sequence[Location], low: int, high: int) -> pa.Table:
    """Read the rows of `files` with `low <= _key < high`."""
    min_key, max_key = np.uint64(low), np.uint64(high - 1)

    def read_rows(stream: pa.NativeFile) -> pa.Table:
        reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        first_keys = np.frombuffer(bytes.fromhex(reader.metadata[b"first_keys"].decode()), "<u8")
        start_page = max(int(first_keys.searchsorted(min_key)) - 1, 0)
        pages = map(reader.get_batch, range(start_page, first_keys.searchsorted(max_key, "right")))
        rows = pa.Table.from_batches(pages, reader.schema)
        keys = rows["_key"]
        return rows.filter(pc.and_(pc.greater_equal(keys, min_key), pc.less_equal(keys, max_key)))

    return pa.concat_tables(map_in_threads(lambda file: file.read_with(read_rows), files)).combine_chunks()
