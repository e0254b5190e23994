"""A client for the Ray Jobs API, with a timeout on every request and actionable error messages."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import ray
from ray.exceptions import AuthenticationError

from ray_persona.errors import InputError, RunError
from ray_persona.jobs.bundle import list_requirements
from ray_persona.runtime.cluster import INVALID_TOKEN_MESSAGE, PACKAGE_DIRECTORY
from ray_persona.runtime.overrides import override_environment
from ray_persona.runtime.ray_patches import connect_job_client

_CONNECT_TIMEOUT_SECONDS = 5
_HANDSHAKE_TIMEOUT_SECONDS = 10  # the read timeout of the first request, which asks for the cluster's version
_REQUEST_TIMEOUT_SECONDS = 300  # long enough for an upload or a large log
_STOP_TIMEOUT_SECONDS = 300
_INSTALL_TIMEOUT_SECONDS = 900  # Ray fails a job that is pending for longer
_MAX_RECONNECT_ATTEMPTS = 10
_METADATA_KEY = "ray-persona"  # marks the jobs that `submit` created, and holds their description


@dataclass(frozen=True)
class JobInfo:
    """The state of a submitted job."""

    id: str
    status: str  # pending, running, succeeded, failed or stopped
    description: str
    exit_status: int | None  # None until the job has ended
    failure_reason: str  # empty unless the job failed without a message in its log

    @classmethod
    def from_details(cls, details: Any) -> Self:
        """Convert Ray's JobDetails."""
        status, exit_code = details.status.value.lower(), details.driver_exit_code
        exit_status = {"succeeded": 0, "stopped": 1, "failed": 2 if exit_code == 2 else 1}.get(status)
        failure_reason = ""
        if status == "failed" and exit_code not in (1, 2):
            failure_reason = (
                f"Its command exited with status {exit_code}." if exit_code else details.message or ""
            )
        description = (details.metadata or {}).get(_METADATA_KEY, "")
        return cls(details.submission_id, status, description, exit_status, failure_reason)


class JobClient:
    """Submits and manages jobs through the dashboard at `address`. Raises only InputError and RunError."""

    def __init__(self, address: str) -> None:
        url = address if "://" in address else f"http://{address}"
        self.address = _remove_credentials(url)
        # Ray would let these variables override the address.
        with override_environment(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None):
            try:
                self._client, self._cluster_ray_version = connect_job_client(
                    url,
                    connect_timeout=_CONNECT_TIMEOUT_SECONDS,
                    handshake_timeout=_HANDSHAKE_TIMEOUT_SECONDS,
                    request_timeout=_REQUEST_TIMEOUT_SECONDS,
                )
            except AuthenticationError:
                raise InputError(INVALID_TOKEN_MESSAGE) from None
            except OSError, RuntimeError, ValueError, KeyError, TypeError:
                raise InputError(
                    f"No Ray cluster answers at {self.address}. Check that it is running, that the port is "
                    "the dashboard's (8265), and that your tunnel or port forward is open."
                ) from None

    def submit_job(self, entrypoint: Path, description: str, *, install: bool) -> str:
        """Upload this package and the directory of `entrypoint`, start that script, and return the job id."""
        cluster_version = self._cluster_ray_version
        if cluster_version.split(".")[:2] != ray.__version__.split(".")[:2]:
            raise InputError(
                f"The cluster runs Ray {cluster_version}, and ray-persona needs Ray {ray.__version__}. "
                "Start the cluster with that version."
            )
        module_name = f"{entrypoint.parent.name}.{entrypoint.stem}"
        runtime_env: dict[str, Any] = {
            # Not `working_dir`: every node unpacks it again, which breaks nodes that share a file system.
            "py_modules": [str(PACKAGE_DIRECTORY), str(entrypoint.parent)],
            "excludes": ["__pycache__"],
            "worker_process_setup_hook": f"{module_name}.apply_environment",
        }
        if install:
            # Ray's extras may be missing too, but Ray itself must keep the cluster's version.
            runtime_env["pip"] = [
                re.sub(r"^(ray\[.*\]).*", rf"\1=={cluster_version}", requirement)
                for requirement in list_requirements()
            ]
            runtime_env["config"] = {"setup_timeout_seconds": _INSTALL_TIMEOUT_SECONDS}
        with self._translate_errors():
            return self._client.submit_job(
                entrypoint=f"PYTHONSAFEPATH=1 exec python -m {module_name}",
                runtime_env=runtime_env,
                metadata={_METADATA_KEY: description},
            )

    def list_jobs(self) -> list[JobInfo]:
        """Return the jobs that `submit_job` created, oldest first."""
        with self._translate_errors():
            jobs = [job for job in self._client.list_jobs() if _METADATA_KEY in (job.metadata or {})]
        return [JobInfo.from_details(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def get_job(self, job_id: str) -> JobInfo:
        """Return the job's current state."""
        with self._translate_errors(job_id):
            return JobInfo.from_details(self._client.get_job_info(job_id))

    def get_log(self, job_id: str) -> str:
        """Return the job's log so far."""
        with self._translate_errors(job_id):
            return self._client.get_job_logs(job_id)

    def stop_job(self, job_id: str) -> JobInfo:
        """Stop the job, and wait until it has ended or the timeout has passed."""
        with self._translate_errors(job_id):
            self._client.stop_job(job_id)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while (job := self.get_job(job_id)).exit_status is None and time.monotonic() < deadline:
            time.sleep(0.2)
        return job

    def follow_log(self, job_id: str, on_line: Callable[[str], None]) -> JobInfo:
        """Call `on_line` once for each line of the log until the job ends, reconnecting when necessary."""
        self.get_job(job_id)  # raises InputError for an unknown id
        delivered_count = 0

        async def stream_lines() -> None:
            nonlocal delivered_count
            line_count, partial_line = 0, ""
            async for chunk in self._client.tail_job_logs(job_id):  # each connection starts at the first line
                *lines, partial_line = (partial_line + chunk).split("\n")
                for line in lines:
                    line_count += 1
                    if line_count > delivered_count:
                        delivered_count = line_count
                        on_line(line)

        failure_count = 0  # since the last new line
        while failure_count < _MAX_RECONNECT_ATTEMPTS:
            previous_count = delivered_count
            try:
                asyncio.run(stream_lines())
                # The stream also ends when the connection is cut, so only the job's status is conclusive.
                if (job := self.get_job(job_id)).exit_status is not None:
                    return job
            except BrokenPipeError:
                raise
            except aiohttp.ClientError, OSError, RuntimeError:
                failure_count = 1 if delivered_count > previous_count else failure_count + 1
            time.sleep(1 + failure_count)
        raise RunError(
            f"Lost the connection to {self.address}. The job {job_id} may still be running: "
            "check it with `ray-persona job status`."
        )

    @contextmanager
    def _translate_errors(self, job_id: str | None = None) -> Iterator[None]:
        """Convert the exceptions of Ray's client to InputError and RunError."""
        unknown_job_error = InputError(
            f"{self.address} has no job {job_id}. List its jobs with `ray-persona job status`."
        )
        if job_id is not None and not re.fullmatch(r"\w[\w.-]*", job_id):  # the id becomes part of a URL
            raise unknown_job_error
        try:
            yield
        except AuthenticationError:
            raise InputError(INVALID_TOKEN_MESSAGE) from None
        except OSError:
            raise RunError(
                f"Lost the connection to {self.address}. Check that the cluster is running, and try again."
            ) from None
        except RuntimeError as error:
            if job_id and "status code 404" in str(error):
                raise unknown_job_error from None
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"The cluster rejected the request: {cause}") from None


def _remove_credentials(url: str) -> str:
    """Return `url` without its credentials and query. Raise InputError unless it is an HTTP URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise InputError("--address must be the URL of the cluster's dashboard, such as http://127.0.0.1:8265.")
