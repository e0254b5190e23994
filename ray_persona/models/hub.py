"""Downloads from the Hugging Face Hub, with bounded timeouts and one error message per cause."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Literal

from ray_persona.errors import InputError

MAX_HUB_TIMEOUT_SECONDS = 600

RepositoryRole = Literal["model", "encoder"]  # what an error message calls the repository

_HUB_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_HUB_TELEMETRY_VARIABLE = "HF_HUB_DISABLE_TELEMETRY"
_hub_configuration_lock = threading.Lock()


class MissingRevisionError(InputError):
    """The Hub has the repository, but not the requested revision."""


def import_hub_constants() -> ModuleType:
    """Import the client's settings. Raise InputError if it cannot parse its environment variables."""
    try:
        from huggingface_hub import constants
    except ValueError as error:
        raise InputError(
            f"The Hugging Face client cannot parse an environment variable ({error}). "
            f"Set {' and '.join(_HUB_TIMEOUT_VARIABLES)} to whole seconds, or unset them."
        ) from error
    return constants


@contextmanager
def configure_hub_client() -> Iterator[None]:
    """Bound the Hub client's timeouts and disable its telemetry, and restore both on exit.

    The client copies its environment variables to `constants` on import, where they override any argument.
    A timeout above 2**31 milliseconds raises OverflowError in `poll`.
    """
    constants = import_hub_constants()
    with _hub_configuration_lock:
        timeouts = {name: getattr(constants, name) for name in _HUB_TIMEOUT_VARIABLES}
        previous_constants = timeouts | {_HUB_TELEMETRY_VARIABLE: constants.HF_HUB_DISABLE_TELEMETRY}
        previous_variable = os.environ.get(_HUB_TELEMETRY_VARIABLE)
        try:
            for name, seconds in timeouts.items():
                if not 0 < seconds <= MAX_HUB_TIMEOUT_SECONDS:
                    setattr(constants, name, MAX_HUB_TIMEOUT_SECONDS)
            setattr(constants, _HUB_TELEMETRY_VARIABLE, True)
            os.environ[_HUB_TELEMETRY_VARIABLE] = "1"  # the native transfer library reads the environment
            yield
        finally:
            vars(constants).update(previous_constants)
            if previous_variable is None:
                os.environ.pop(_HUB_TELEMETRY_VARIABLE, None)
            else:
                os.environ[_HUB_TELEMETRY_VARIABLE] = previous_variable


def download_snapshot(
    name: str, revision: str, patterns: Sequence[str], role: RepositoryRole, *, show_progress: bool = True
) -> Path:
    """Download the uncached files that match `patterns`, and return their directory, named by the commit.

    If the Hub is unreachable, the client resolves `revision` in its cache.
    """
    cache_directory = import_hub_constants().HF_HUB_CACHE
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with configure_hub_client(), nullcontext() if show_progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except errors.RevisionNotFoundError as error:
        raise MissingRevisionError(
            f"The Hugging Face Hub has no revision {revision} of the {role} {name} "
            f"({_describe_error(error)}). Check the revision, or copy the {role} from another machine's "
            f"Hugging Face cache to {cache_directory}."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"The {role} {name} is gated. Request access at https://huggingface.co/{name}, "
            "and set HF_TOKEN to a token of that account."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"There is no directory {name}, and the Hugging Face Hub has no {role} {name} that you can "
            f"access ({_describe_error(error)}). Check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the client propagates the exceptions of its HTTP library
        raise InputError(
            f"The {role} {name} is not on this machine, and downloading revision {revision} failed "
            f"({_describe_error(error)}). Check the name. Connect once, or copy it from another machine's "
            f"Hugging Face cache to {cache_directory}."
        ) from error


def _describe_error(error: BaseException) -> str:
    """Format `error` on one line, or its cause where the client reports a failed request as a cache miss."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
