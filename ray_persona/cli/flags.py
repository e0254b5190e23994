"""Flags generated from option classes, so that the CLI and the Python API share defaults and validation."""

import argparse
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

from ray_persona.options.base import Options
from ray_persona.options.parsing import parse_assignments

_ASSIGNMENT_METAVAR = "KEY=VALUE"


def add_flags(parser: argparse.ArgumentParser, title: str, options_class: type[Options]) -> None:
    """Add a group with one flag per field of `options_class`.

    A field's description is the help text and its title the metavar. A tuple or list field is repeatable.
    """
    group = parser.add_argument_group(title)
    for name, field in options_class.model_fields.items():
        keywords: dict[str, Any] = {"metavar": field.title or name.rpartition("_")[2].upper()}
        help_text = field.description or ""
        types = _get_types(field.annotation)
        if types == {bool}:
            keywords = {"action": "store_true"}
        elif types & {tuple, list}:
            keywords["action"] = _AppendAssignment if field.title == _ASSIGNMENT_METAVAR else "append"
        elif field.default is not None:
            help_text += f" (default: {field.default})"
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=help_text.replace("%", "%%"), **keywords)


def get_explicit_options(arguments: argparse.Namespace, *options_classes: type[Options]) -> dict[str, Any]:
    """Return the flags of `options_classes` that were given on the command line, as keyword arguments."""
    names = {name for options_class in options_classes for name in options_class.model_fields}
    return {name: value for name, value in vars(arguments).items() if name in names}


def _get_types(annotation: Any) -> set[Any]:
    """Return the unparameterized types that `annotation` allows, except NoneType."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _get_types(get_args(annotation)[0])
    if origin is Union:
        return set().union(*map(_get_types, get_args(annotation)))
    return {origin or annotation} - {NoneType}


class _AppendAssignment(argparse.Action):
    """Appends a KEY=VALUE argument, and raises InputError if its key already has another value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        assignments = [*getattr(namespace, self.dest, []), values]
        parse_assignments(flag, assignments, _ASSIGNMENT_METAVAR)
        setattr(namespace, self.dest, assignments)
