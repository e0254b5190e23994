"""The script that a submitted job starts with. `submit` copies this file into the job's bundle.

The cluster may lack the dependencies or have an old Python, so this file must parse on Python 3.10, and
imports only the standard library until both are checked.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
from importlib import metadata
from pathlib import Path

# A job has a single log. This prefix marks the lines that belong on the submitter's stdout.
STDOUT_PREFIX = "result| "
MIN_PYTHON_VERSION = (3, 14)

_MANIFEST_PATH = Path(__file__).resolve().with_name("job.json")


def apply_environment() -> None:
    """Set the manifest's environment variables. Ray also calls this in every worker of the job."""
    os.environ.update(json.loads(_MANIFEST_PATH.read_text())["environment"])


def find_environment_error(libraries: list[str]) -> str | None:
    """Return an error message if this Python is too old or lacks any of `libraries`."""
    if sys.version_info < MIN_PYTHON_VERSION:
        min_version = ".".join(map(str, MIN_PYTHON_VERSION))
        return (
            f"The cluster has Python {sys.version.split()[0]}. Start it with Python {min_version} or newer."
        )
    missing = [name for name in libraries if not any(metadata.distributions(name=name))]
    if missing:
        return f"The cluster lacks {', '.join(missing)}. Install ray-persona on its nodes, or add --install."
    return None


def main() -> int:
    """Run the manifest's commands, and return the exit status."""
    if message := find_environment_error(json.loads(_MANIFEST_PATH.read_text())["libraries"]):
        print(f"ray-persona: {message}", file=sys.stderr)
        return 2
    apply_environment()
    from ray_persona import cli

    stdout = io.StringIO()
    try:
        with contextlib.redirect_stdout(stdout):
            return cli.main(["run", "--submitted", str(_MANIFEST_PATH)])
    finally:
        for line in io.StringIO(stdout.getvalue()):
            print(STDOUT_PREFIX + line.removesuffix("\n"))


if __name__ == "__main__":
    sys.exit(main())
