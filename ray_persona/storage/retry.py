"""Retries with exponential backoff, and the policy that applies them to storage errors."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray_persona.errors import RunError

STORAGE_TIMEOUT_SECONDS = 120
RESUME_HINT = "run the same command again. Finished work is kept."
_INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 4.0
# pyarrow raises a plain OSError for every failure of object storage, so only the message identifies it.
_TEMPORARY_ERROR = re.compile(
    r"NETWORK_CONNECTION|curlCode|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|InternalError|TIMEOUT"
    r"|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|TooManyRequests|HTTP status (?:408|429|5\d\d)"
)
_DISK_FULL_ERROR = re.compile(
    r"No space left|Disk quota exceeded|StorageFull|QuotaExceeded|HTTP status 507", re.IGNORECASE
)


class StorageError(RunError, OSError):
    """A request to object storage failed."""


class StorageTimeoutError(StorageError):
    """A temporary failure outlasted its retries. An enclosing retry loop does not repeat them."""


def retry[Result](
    action: Callable[[], Result], *, is_temporary: Callable[[Exception], bool], timeout_seconds: float
) -> Result:
    """Call `action` until it returns, with exponential backoff.

    Re-raise an error that `is_temporary` rejects, or that occurs `timeout_seconds` or more after the first.
    """
    deadline, delay = None, _INITIAL_DELAY_SECONDS
    while True:
        try:
            return action()
        except Exception as error:
            now = time.monotonic()
            if deadline is None:
                deadline = now + timeout_seconds
            if not is_temporary(error) or now >= deadline:
                raise
        time.sleep(min(delay, deadline - now))
        delay = min(2 * delay, _MAX_DELAY_SECONDS)


def retry_storage_errors[Result](action: Callable[[], Result]) -> Result:
    """Call `action`, and repeat it after a temporary storage error for up to STORAGE_TIMEOUT_SECONDS.

    The methods of `Location` do this themselves. Call it only around work that reads an open stream.
    """
    try:
        return retry(action, is_temporary=_is_temporary, timeout_seconds=STORAGE_TIMEOUT_SECONDS)
    except OSError as error:
        if _is_temporary(error):
            raise StorageTimeoutError(str(error)) from None
        raise


@contextmanager
def convert_storage_errors() -> Iterator[None]:
    """Convert an OSError from resumable work to a RunError that explains how to resume."""
    try:
        yield
    except ConnectionError:  # a pipe or a socket, not storage
        raise
    except OSError as error:
        if is_disk_full(error):
            raise RunError(f"The disk is full. Free some space, then {RESUME_HINT}") from None
        raise RunError(f"{str(error).rstrip('.')}. Correct the cause, then {RESUME_HINT}") from error


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or quota. Object stores and Rust libraries set no errno."""
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return bool(_DISK_FULL_ERROR.search(str(error)))


def _is_temporary(error: Exception) -> bool:
    return (
        isinstance(error, OSError)
        and not isinstance(error, StorageTimeoutError | FileNotFoundError)
        and not is_disk_full(error)
        and bool(_TEMPORARY_ERROR.search(str(error)))
    )
