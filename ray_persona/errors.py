"""The errors that a user can act on, and the check for a supported operating system."""

import sys

REDACTED = "<redacted>"


class InputError(ValueError):
    """The user's input or options are invalid. The message names the cause and the remedy."""


class SensitiveInputError(InputError):
    """An InputError whose `message` quotes the input, with a `redacted_message` that does not.

    `quoted_values` are the substrings of `message` to redact. Include their quotes or parentheses, so that
    a short value does not also match other parts of the message.
    """

    def __init__(self, message: str, *quoted_values: str) -> None:
        super().__init__(message)
        for value in sorted(filter(None, quoted_values), key=len, reverse=True):
            message = message.replace(value, REDACTED)
        self.redacted_message = message  # pickled with `__dict__`


class RunError(RuntimeError):
    """The work failed for a known reason outside the input, such as a full disk."""


def require_supported_platform() -> None:
    """Raise InputError on Windows: process management and file locking need a POSIX system."""
    if sys.platform == "win32":
        raise InputError(
            "ray-persona does not support Windows. Run it in WSL (Windows Subsystem for Linux): "
            "https://learn.microsoft.com/windows/wsl/install"
        )
