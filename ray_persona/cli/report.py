"""`ray-persona report`."""

import argparse

import ray_persona
from ray_persona.text.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    parser.add_argument("out", metavar="OUT", help="the directory or URI that `score` wrote")


def run_command(arguments: argparse.Namespace) -> None:
    """Write a run's report, and print its path."""
    print(escape_control_characters(ray_persona.report(arguments.out)))
