"""`ray-persona job`: shows a submitted job's status or log, or stops it."""

import argparse
import os
import shlex
import sys
from typing import TYPE_CHECKING

from ray_persona.cli.cluster_entrypoint import STDOUT_PREFIX
from ray_persona.cli.streams import require_open_pipe
from ray_persona.errors import InputError
from ray_persona.text.escaping import escape_control_characters, escape_lines

if TYPE_CHECKING:
    from ray_persona.jobs.client import JobClient, JobInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `job`."""
    parser.add_argument("action", choices=["status", "log", "stop"])
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="printed by `submit`; `status` without it lists all jobs"
    )
    add_address_flag(parser)
    parser.add_argument(
        "--follow", action="store_true", help="with `log`: wait for the job, and exit with its status"
    )


def add_address_flag(parser: argparse.ArgumentParser) -> None:
    """Add --address, which is required unless RAY_API_SERVER_ADDRESS is set."""
    default = os.environ.get("RAY_API_SERVER_ADDRESS")
    parser.add_argument(
        "--address",
        metavar="URL",
        default=default,
        required=not default,
        help="the cluster's dashboard, such as http://127.0.0.1:8265 (default: $RAY_API_SERVER_ADDRESS)",
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Perform the action, and return the exit status."""
    from ray_persona.jobs.client import JobClient
    from ray_persona.runtime.ray_logging import suppress_ray_logs

    if not arguments.id and arguments.action != "status":
        raise InputError(
            f"`job {arguments.action}` requires a job ID. List the jobs with `ray-persona job status`."
        )
    with suppress_ray_logs():
        client = JobClient(arguments.address)
        if arguments.action == "status":
            for job in [client.get_job(arguments.id)] if arguments.id else client.list_jobs():
                print(_format_job(job))
        elif arguments.action == "stop":
            print(_format_job(client.stop_job(arguments.id)))
        elif arguments.follow:
            return follow_job(client, arguments.id)
        else:
            sys.stdout.write(escape_lines(client.get_log(arguments.id)))
    return 0


def follow_job(client: JobClient, job_id: str) -> int:
    """Print a job's log until the job ends, and return its exit status."""
    try:
        job = client.follow_log(job_id, _print_log_line)
    except KeyboardInterrupt:
        stop_command = shlex.join(["ray-persona", "job", "stop", job_id, "--address", client.address])
        print(f"The job is still running. To stop it: {stop_command}", file=sys.stderr)
        raise
    if job.status == "stopped" or job.failure_reason:
        message = f"ray-persona: the job {job.id} has {job.status}. {job.failure_reason}".rstrip()
        print(escape_lines(message), file=sys.stderr)
    return job.exit_status or 0


def _print_log_line(line: str) -> None:
    stream = sys.stdout if line.startswith(STDOUT_PREFIX) else sys.stderr
    print(escape_control_characters(line.removeprefix(STDOUT_PREFIX)), file=stream, flush=True)
    require_open_pipe(stream)


def _format_job(job: JobInfo) -> str:
    return escape_lines(f"{job.id}  {job.status:9}  {job.description}  {job.failure_reason}".rstrip())
