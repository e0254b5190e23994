"""Detection of input files that change between their listing and the end of their read."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ray_persona.corpus.files import InputFile, build_read_error, get_status_change
from ray_persona.errors import InputError

# An object store's listing may give milliseconds where its response for one object gives seconds.
_REMOTE_MTIME_RESOLUTION_NS = 10**9
_REMOTE_THREAD_COUNT = 16


def verify_unchanged(files: Iterable[InputFile]) -> None:
    """Raise InputError for the first of `files` whose metadata differs from that of its listing."""
    unique_files = list(dict.fromkeys(files))
    if len(unique_files) == 1 or all(file.location.is_local for file in unique_files):
        for file in unique_files:
            _verify_file(file)
        return
    with ThreadPoolExecutor(_REMOTE_THREAD_COUNT) as pool:
        list(pool.map(_verify_file, unique_files))


@contextmanager
def report_changes_on_error(files: Sequence[InputFile]) -> Iterator[None]:
    """Replace any exception with the error of `verify_unchanged`, if one of `files` has changed."""
    try:
        yield
    except Exception:
        verify_unchanged(files)
        raise


def _verify_file(file: InputFile) -> None:
    try:
        change = _describe_change(file)
    except OSError as error:
        raise build_read_error(file.location, error) from None
    if change:
        raise InputError(
            f"{file} changed while it was read: {change}. "
            "Run the command again once nothing writes to the input, or run it on a copy."
        ) from None


def _describe_change(file: InputFile) -> str | None:
    info = file.location.get_info()
    if not info.is_file:
        return "it was deleted or moved"
    if info.size != file.size:
        return f"its size went from {file.size:,} to {info.size:,} bytes"
    mtime_difference = abs((info.mtime_ns or 0) - file.mtime_ns)
    if not file.location.is_local:
        return "it was overwritten" if mtime_difference >= _REMOTE_MTIME_RESOLUTION_NS else None
    listed, current = file.status_change, get_status_change(file.location)
    if listed and current and listed.hostname != current.hostname:
        return None  # each node of a cluster may hold its own copy, with other timestamps
    if mtime_difference:
        return "its modification time differs"
    return "it was replaced, or its metadata was set" if listed != current else None
