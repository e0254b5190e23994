"""Connects to a running cluster, or fails quickly with the cause."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from ray_persona.errors import InputError
from ray_persona.runtime.ray_patches import override_import_time_settings

PACKAGE_DIRECTORY = Path(__file__).parents[1]
INVALID_TOKEN_MESSAGE = (
    "The cluster's token is missing or wrong. "
    "Put it in RAY_AUTH_TOKEN, or in the file that RAY_AUTH_TOKEN_PATH names."
)
_SUBMIT_HINT = "From a machine outside the cluster, use `ray-persona submit --address http://HOST:8265`."
_CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def connect_to_cluster(address: str, *, in_job: bool, verbose: bool) -> Iterator[None]:
    """Connect the driver to `address` (HOST:PORT or `auto`) for the duration of the block."""
    if address != "auto":
        _require_reachable(*_parse_address(address))
    try:
        _connect_driver(address, in_job, verbose)
        yield
    finally:
        ray.shutdown()


def _parse_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if "://" not in address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    # The value is not echoed, because a URL may contain a password.
    raise InputError(
        f"--address must be the head's HOST:PORT, such as 10.0.0.5:6379, or auto. {_SUBMIT_HINT}"
    )


def _require_reachable(host: str, port: int) -> None:
    """Raise InputError unless the port accepts a connection. `ray.init` would retry for minutes."""
    try:
        socket.create_connection((host, port), timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"Cannot reach a Ray cluster at {host}:{port}: {error.strerror or 'timed out'}. "
            "Check --address, and that the cluster is running."
        ) from None


def _connect_driver(address: str, in_job: bool, verbose: bool) -> None:
    # The workers must run the same code as the driver. A job has uploaded the package already.
    runtime_env = None if in_job else {"py_modules": [str(PACKAGE_DIRECTORY)], "excludes": ["__pycache__"]}
    try:
        with override_import_time_settings(embedded=False):
            ray.init(address=address, runtime_env=runtime_env, log_to_driver=verbose)
    except AuthenticationError:
        raise InputError(INVALID_TOKEN_MESSAGE) from None
    except (ConnectionError, RuntimeError) as error:
        cause = str(error.__cause__ or error)
        if cause.startswith("Version mismatch"):
            raise InputError(f"{' '.join(cause.split())}. Install the cluster's versions here.") from None
        raise InputError(
            f"Cannot join a Ray cluster at {address}. It must be running, with a node on this machine, "
            f"and the port must be the head's (6379), not the dashboard's. {_SUBMIT_HINT}"
        ) from None
