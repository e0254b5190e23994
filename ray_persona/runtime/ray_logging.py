"""Keeps Ray's log messages and warnings off the terminal."""

import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ray_persona.runtime.overrides import override_environment
from ray_persona.runtime.ray_patches import mute_driver_console

_STDERR = 2  # Ray's native code writes to the file descriptor, not to `sys.stderr`
_LOG_LEVEL_NOTICE = b"Set ray log level"
_ABNORMAL_EXIT_MESSAGE = (
    "ray-persona: killed, or disconnected from Ray. Run it again; --verbose shows Ray's messages."
)
# Prints $0 if stdin closes.
_WATCHDOG_SCRIPT = 'trap "" INT; read _ || echo "$0" >&2'


@contextmanager
def suppress_ray_logs() -> Iterator[None]:
    """Hide Ray's log messages and warnings for the duration of the block."""
    with (
        mute_driver_console(),
        override_environment(RAY_BACKEND_LOG_LEVEL="fatal"),
        _report_abnormal_exit(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        yield


@contextmanager
def drop_log_level_notice() -> Iterator[None]:
    """Buffer stderr during `ray.init`, then write it out without the notice about RAY_BACKEND_LOG_LEVEL.

    A native crash discards the buffer. `_report_abnormal_exit` then points to --verbose, which has no buffer.
    """
    with tempfile.TemporaryFile() as buffer, open(os.dup(_STDERR), "wb") as original_stderr:
        os.dup2(buffer.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), _STDERR)
            buffer.seek(0)
            original_stderr.writelines(line for line in buffer if _LOG_LEVEL_NOTICE not in line)


@contextmanager
def _report_abnormal_exit() -> Iterator[None]:
    """Print a remedy if this process dies in the block, as it does when Ray loses its node."""
    command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, _ABNORMAL_EXIT_MESSAGE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=_STDERR) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
