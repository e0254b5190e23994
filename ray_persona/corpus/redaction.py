"""Removal of the input's values and file names from errors and warnings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ray_persona.errors import REDACTED, InputError, RunError, SensitiveInputError

_NOTE = "To see what is redacted, use `ray-persona inspect`, or omit --pseudonymise and --groups-only."
_file_names: ContextVar[set[str] | None] = ContextVar("redacted_file_names", default=None)


@contextmanager
def redact_input_values(enabled: bool) -> Iterator[None]:
    """Redact each InputError and RunError that leaves the block, if `enabled`, and drop its context."""
    if not enabled:
        yield
        return
    token = _file_names.set(set())
    try:
        yield
    except (InputError, RunError) as error:
        message = error.redacted_message if isinstance(error, SensitiveInputError) else str(error)
        message = redact_file_names(message)
        if message != str(error):
            message = f"{message} {_NOTE}"
        redacted_error = InputError(message) if isinstance(error, InputError) else RunError(message)
        try:
            raise redacted_error from None
        finally:
            redacted_error.__context__ = None  # `from None` only hides the original from a traceback
    finally:
        _file_names.reset(token)


def is_redacting() -> bool:
    """Return whether the caller runs inside an enabled `redact_input_values`."""
    return _file_names.get() is not None


def register_file_names(*names: str) -> None:
    """Add paths for the enclosing `redact_input_values` to redact: a file may be named after its author."""
    if (registered_names := _file_names.get()) is not None:
        registered_names.update(names)


def redact_file_names(message: str) -> str:
    """Replace each registered path in `message`. Outside `redact_input_values`, change nothing."""
    present_names = [name for name in _file_names.get() or () if name and name in message]
    if not present_names:
        return message
    alternatives = "|".join(map(re.escape, sorted(present_names, key=len, reverse=True)))
    return re.sub(rf"(?<![\w.-])(?:{alternatives})(?![\w-])", REDACTED, message)
