"""Standard output and standard error whose write errors interrupt no work, as under `| head`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class ClosedPipeError(BrokenPipeError):
    """The reader of stdout or stderr has exited, as opposed to the peer of a socket."""


class _GuardedStream:
    """Records the first write error of a stream, and discards all output from then on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._record_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._record_error():
            self._stream.flush()

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # The interpreter flushes the buffer again at exit, which would print the error and exit with 120.
            with suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def guard_stdout() -> Iterator[None]:
    """Ignore a closed pipe on stdout, and raise any other write error when the block ends."""
    if sys.stdout is None:  # the process was started without this file descriptor
        yield
        return
    with redirect_stdout(_GuardedStream(sys.stdout)) as stream:
        try:
            yield
        finally:
            stream.flush()
            if stream.error and not isinstance(stream.error, BrokenPipeError):
                raise stream.error


@contextmanager
def guard_stderr() -> Iterator[None]:
    """Ignore every write error on stderr, where none could be reported."""
    with redirect_stderr(sys.stderr and _GuardedStream(sys.stderr)):
        yield


def require_open_pipe(stream: TextIO) -> None:
    """Raise ClosedPipeError if the reader of `stream` has exited. Call it in loops that only print."""
    if isinstance(stream, _GuardedStream) and isinstance(stream.error, BrokenPipeError):
        raise ClosedPipeError
