"""The table of commands and the top-level argument parser."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from ray_persona.options.parsing import require_same_value
from ray_persona.text.escaping import escape_control_characters

COMMANDS = {
    "score": "score a corpus: a row per post and a profile per user",
    "inspect": "show what would be read, mapped and rejected, and estimate the scoring time",
    "compare": "test the scores of OUT between groups, along a number, or before and after a date",
    "report": "write OUT/report.html",
    "export": "write the users and groups of OUT as CSV",
    "train": "train a model on labelled data",
    "evaluate": "evaluate a model on labelled data, against a trivial baseline",
    "crossval": "cross-validate an architecture",
    "serve": "serve the models over HTTP, with autoscaling",
    "run": "run a job file on this machine",
    "submit": "run a command or a job file on a Ray cluster",
    "job": "show a submitted job's status or log, or stop it",
}


def import_command(name: str) -> ModuleType:
    """Import a command's module, which defines `add_arguments(parser)` and `run_command(arguments)`."""
    return import_module(f"ray_persona.cli.{name}")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, importing only the module of the command that it names."""
    parser = StrictParser(
        prog="ray-persona", description="Per-post scores and per-user profiles from social-media corpora."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            import_command(name).add_arguments(subparser)
    return parser.parse_args(argv)


class StrictParser(argparse.ArgumentParser):
    """Raises InputError when a single-value flag is repeated with another value. Parses one command line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Argument groups share this registry, and subparsers are instances of this class.
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        """Exit with a usage error, escaping `message` because it may quote an argument."""
        super().error(escape_control_characters(message))


class _StoreOnce(argparse.Action):
    _is_stored = False  # the namespace cannot distinguish an explicit value from the default

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        if self._is_stored:
            require_same_value("/".join(self.option_strings), getattr(namespace, self.dest), values)
        self._is_stored = True
        setattr(namespace, self.dest, values)
