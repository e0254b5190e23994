"""`ray-persona submit`: runs a command or a job file through a cluster's Jobs API."""

import argparse
import sys
import tempfile
from pathlib import Path

from ray_persona.cli import cluster_entrypoint
from ray_persona.cli.flags import get_explicit_options
from ray_persona.cli.job import add_address_flag, follow_job
from ray_persona.cli.parser import COMMANDS, parse_arguments
from ray_persona.cli.run import add_variable_flag, parse_steps
from ray_persona.errors import InputError
from ray_persona.jobs.bundle import write_bundle
from ray_persona.jobs.job_file import JobFile
from ray_persona.runtime.session import RayOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `submit`."""
    parser.usage = "%(prog)s --address URL [options] (JOB_FILE | -- COMMAND ...)"
    parser.add_argument(
        "job_argv",
        nargs="+",
        metavar="JOB_FILE | COMMAND",
        help="a job file, or after --: score, train or crossval",
    )
    add_address_flag(parser)
    add_variable_flag(parser)
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME",
        help="pass this environment variable to the job and its workers, such as AWS_SECRET_ACCESS_KEY",
    )
    parser.add_argument("--install", action="store_true", help="install the dependencies on the cluster")
    parser.add_argument("--no-wait", action="store_true", help="print the job's id and leave it running")


def run_command(arguments: argparse.Namespace) -> int:
    """Submit the job, follow its log unless --no-wait is given, and return the exit status."""
    commands, overrides = _parse_job(arguments.job_argv, arguments.var)
    steps = [vars(step) for step in parse_steps(commands, overrides)]
    description = ", ".join(dict.fromkeys(step["command"] for step in steps))
    entrypoint = Path(cluster_entrypoint.__file__)

    from ray_persona.jobs.client import JobClient
    from ray_persona.runtime.ray_logging import suppress_ray_logs

    with suppress_ray_logs():
        with tempfile.TemporaryDirectory() as temporary_directory:
            bundle_directory = Path(temporary_directory, "ray_persona_job")
            write_bundle(bundle_directory, entrypoint, commands, steps, overrides, arguments.env)
            client = JobClient(arguments.address)
            job_id = client.submit_job(
                bundle_directory / entrypoint.name, description, install=arguments.install
            )
        if arguments.no_wait:
            print(job_id)
            return 0
        print(f"Submitted {job_id} to {client.address}", file=sys.stderr)
        return follow_job(client, job_id)


def _parse_job(argv: list[str], assignments: list[str]) -> tuple[list[list[str]], dict[str, object]]:
    """Return the commands and the Ray overrides of `COMMAND ...`, `JOB_FILE ...` or `run JOB_FILE ...`."""
    if argv[0] in COMMANDS and argv[0] != "run":
        if assignments:
            raise InputError(
                f"--var requires a job file, not the command `{argv[0]}`. Remove it, or submit a job file."
            )
        return [argv], {}
    if argv[0] != "run" and not argv[0].endswith((".yaml", ".yml")):
        raise InputError(
            "The first argument of `submit` is neither a job file nor a command. "
            "Pass a .yaml file, or -- followed by score, train or crossval."
        )
    run_arguments = parse_arguments(argv if argv[0] == "run" else ["run", *argv])
    commands = JobFile.from_path(run_arguments.file).build_commands([*assignments, *run_arguments.var])
    return commands, get_explicit_options(run_arguments, RayOptions)
