"""`ray-persona export`."""

import argparse

from ray_persona.analysis.export import ExportOptions, export
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.text.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `export`."""
    parser.add_argument("out", metavar="OUT", help="the directory or URI that `score` wrote")
    add_flags(parser, "output", ExportOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Export a run's tables, and print the paths of the files."""
    for path in export(arguments.out, **get_explicit_options(arguments, ExportOptions)):
        print(escape_control_characters(path))
