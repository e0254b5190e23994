"""`ray-persona crossval`."""

import argparse

import ray_persona
from ray_persona.cli.flags import get_explicit_options
from ray_persona.cli.progress import show_progress
from ray_persona.cli.results import print_result
from ray_persona.cli.train import COMMON_OPTION_GROUPS, add_training_arguments
from ray_persona.training.options import CrossvalOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `crossval`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_training_arguments(parser, CrossvalOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Cross-validate an architecture, and print the metrics."""
    options = get_explicit_options(arguments, CrossvalOptions, *COMMON_OPTION_GROUPS.values())
    with show_progress() as display:
        result = ray_persona.crossval(arguments.architecture, arguments.data, progress=display, **options)
    print_result(result, arguments.json)
