"""`ray-persona run`: runs the steps of a job file in order."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.cli.parser import import_command, parse_arguments
from ray_persona.errors import InputError
from ray_persona.jobs.bundle import JobBundle
from ray_persona.jobs.job_file import JobFile
from ray_persona.runtime.session import RayOptions

_JOB_COMMANDS = ("run", "submit", "job")  # these cannot be steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `run`. The cluster entrypoint passes a bundle's manifest with --submitted."""
    parser.add_argument("file", metavar="FILE", help="a job file, such as those in jobs/")
    parser.add_argument("--submitted", action="store_true", help=argparse.SUPPRESS)
    add_variable_flag(parser)
    add_flags(parser, "for every step that runs on Ray", RayOptions)


def add_variable_flag(parser: argparse.ArgumentParser) -> None:
    """Add --var."""
    parser.add_argument(
        "--var", action="append", default=[], metavar="NAME=VALUE", help="set a variable of the job file"
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Run the steps until one fails, and return the exit status."""
    if arguments.submitted:
        bundle = JobBundle(Path(arguments.file))
        steps = parse_steps(bundle.commands, bundle.overrides)
        bundle.localize_steps([vars(step) for step in steps])
    else:
        commands = JobFile.from_path(arguments.file).build_commands(arguments.var)
        steps = parse_steps(commands, get_explicit_options(arguments, RayOptions))
    for step_number, step in enumerate(steps, 1):
        if len(steps) > 1:
            print(f"Step {step_number} of {len(steps)}: {step.command}", file=sys.stderr)
        if exit_status := import_command(step.command).run_command(step):
            return exit_status
    return 0


def parse_steps(commands: Sequence[Sequence[str]], overrides: dict[str, object]) -> list[argparse.Namespace]:
    """Parse all `commands` before any runs, and apply the RayOptions in `overrides` to each."""
    RayOptions.parse(overrides)
    steps = []
    for step_number, command in enumerate(commands, 1):
        if command and command[0] in _JOB_COMMANDS:
            raise InputError(
                f"`{command[0]}` cannot be a step of a job. Use a command such as score, train or crossval."
            )
        try:
            steps.append(argparse.Namespace(**vars(parse_arguments(command)) | overrides))
        except (SystemExit, InputError) as error:
            if len(commands) == 1:
                raise
            cause = f"{error} " if isinstance(error, InputError) else ""  # argparse has printed its own
            raise InputError(
                f"{cause}The error is in step {step_number} of the job. Nothing was run."
            ) from None
    return steps
