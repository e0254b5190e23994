"""Extracts the error that a user can act on from Ray's exception wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray_persona.errors import InputError, RunError
from ray_persona.storage.retry import is_disk_full


def find_user_error(error: BaseException) -> InputError | RunError | None:
    """Return the InputError or RunError that caused `error`, if any.

    A full disk and exhausted memory become a RunError.
    """
    from ray.exceptions import OutOfDiskError, OutOfMemoryError, RayError

    causes = list(_iter_causes(error, set()))
    for cause in causes:
        # A RayTaskError is also an instance of its cause's class, but its message is a whole traceback.
        if isinstance(cause, InputError | RunError) and not isinstance(cause, RayError):
            return cause
    for cause in causes:
        if isinstance(cause, OutOfDiskError) or is_disk_full(cause):
            return RunError("The disk is full. Free some space, then run the same command again.")
        if isinstance(cause, OutOfMemoryError):
            return RunError("A machine ran out of memory. Run the same command again with fewer --workers.")
    return None


@contextmanager
def unwrap_ray_errors() -> Iterator[None]:
    """Re-raise an exception from the block as the user error that caused it, if there is one."""
    try:
        yield
    except Exception as error:
        user_error = find_user_error(error)
        if user_error is None or user_error is error:
            raise
        raise user_error from None


def _iter_causes(error: object, visited_ids: set[int]) -> Iterator[BaseException]:
    if not isinstance(error, BaseException) or id(error) in visited_ids:
        return
    visited_ids.add(id(error))
    yield error
    candidates = [
        error.__cause__,
        getattr(error, "cause", None),  # from a task or an actor
        getattr(error, "controller_failure", None),  # from Ray Train
        *getattr(error, "worker_failures", {}).values(),
        *error.args,  # from an actor's constructor
    ]
    for candidate in candidates:
        yield from _iter_causes(candidate, visited_ids)
