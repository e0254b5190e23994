"""`ray-persona train`, and the arguments that `crossval` shares with it."""

import argparse

import ray_persona
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.cli.progress import show_progress
from ray_persona.cli.results import print_result
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.models.architectures import ARCHITECTURES
from ray_persona.options.base import Options
from ray_persona.runtime.session import RayOptions
from ray_persona.storage.location import Location
from ray_persona.text.escaping import escape_control_characters
from ray_persona.training.options import SettingsOptions, TrainOptions

COMMON_OPTION_GROUPS: dict[str, type[Options]] = {
    "settings": SettingsOptions,
    "labels": LabelOptions,
    "reading": ReadOptions,
    "Ray": RayOptions,
}


def add_training_arguments(
    parser: argparse.ArgumentParser, command_options: type[Options], *, needs_data: bool = True
) -> None:
    """Add the arguments common to `train` and `crossval`, and the flags of `command_options`."""
    parser.add_argument("architecture", metavar="ARCH", choices=ARCHITECTURES, help=", ".join(ARCHITECTURES))
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="+" if needs_data else "*",
        help="labelled files, directories, globs or URIs",
    )
    for title, options_class in {"this run": command_options, **COMMON_OPTION_GROUPS}.items():
        add_flags(parser, title, options_class)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `train`."""
    parser.add_argument(
        "-o", "--out", metavar="MODEL_DIR", required=True, help="the model directory to write"
    )
    add_training_arguments(parser, TrainOptions, needs_data=False)


def run_command(arguments: argparse.Namespace) -> None:
    """Train a model, and print its dev metrics."""
    options = get_explicit_options(arguments, TrainOptions, *COMMON_OPTION_GROUPS.values())
    with show_progress() as display:
        record = ray_persona.train(
            arguments.architecture, arguments.data, arguments.out, progress=display, **options
        )
    print("On the dev data:" if arguments.data else "Agreement with the teacher on the held-out data:")
    print_result(record["dev"])
    model_directory = escape_control_characters(str(Location.from_path(arguments.out)))
    print(f"The model and its card are in {model_directory}")
