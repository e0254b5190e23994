"""The `ray-persona` command line: parses the arguments, calls the library, and prints the results."""

import errno
import logging
import signal
import sys
from collections.abc import Sequence

from ray_persona.cli.parser import import_command, parse_arguments
from ray_persona.cli.streams import ClosedPipeError, guard_stderr, guard_stdout
from ray_persona.errors import InputError, RunError, require_supported_platform
from ray_persona.storage.retry import is_disk_full
from ray_persona.text.escaping import escape_lines


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for every record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_lines(record.getMessage()), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    logging.getLogger("ray_persona").handlers = [_StderrHandler()]
    with guard_stderr():
        try:
            require_supported_platform()
            with guard_stdout():
                arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
                return import_command(arguments.command).run_command(arguments) or 0
        except KeyboardInterrupt:
            print("ray-persona: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT
        except ClosedPipeError:
            return 128 + signal.SIGPIPE
        except Exception as error:
            if (message := _describe_error(error)) is None:
                raise
            print(f"ray-persona: {escape_lines(message)}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1


def _describe_error(error: Exception) -> str | None:
    """Return the message for an error that the user can act on, or None for a bug."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if is_disk_full(error):
        return "The disk is full. Free some space, then run the same command again."
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.EFBIG, errno.EIO):
        return str(error)
    return None
