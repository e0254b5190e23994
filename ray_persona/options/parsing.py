"""Parsers that raise InputError on a duplicate key, where a plain dict would keep only the last value."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from ray_persona.errors import InputError

_URI_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")


def require_same_value(parameter: str, first: object, second: object) -> None:
    """Raise InputError if the two values given for `parameter` differ. The message omits URI credentials."""
    if first != second:
        values = " and ".join(_URI_CREDENTIALS.sub("", repr(value)) for value in (first, second))
        raise InputError(f"{parameter} takes one value, but was given {values}. Remove one of them.")


def parse_assignments(flag: str, assignments: Iterable[str], metavar: str) -> dict[str, str]:
    """Split each `key=value` argument of `flag`. `metavar` is the expected form, for the error message."""
    values: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        key = key.strip()
        if not equals:
            raise InputError(f"{flag} {_URI_CREDENTIALS.sub('', key)} has no value. Write {flag} {metavar}.")
        require_same_value(f"{flag} {key}", values.setdefault(key, value), value)
    return values


def load_yaml(text: str | bytes, source: str, loader_class: type[yaml.BaseLoader | yaml.SafeLoader]) -> Any:
    """Parse one YAML document whose mappings have unique keys. `source` names it in the error message."""
    root = yaml.compose(text, loader_class)
    pending, visited = [root], set()
    while pending:
        node = pending.pop()
        if node in visited:  # an alias can refer to its own ancestor
            continue
        visited.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            _require_unique_keys(node, source)
            pending += [value for _, value in node.value]
    return yaml.load(text, loader_class)


def _require_unique_keys(mapping: yaml.MappingNode, source: str) -> None:
    line_numbers: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        line_number = key.start_mark.line + 1
        if key.value in line_numbers:
            raise InputError(
                f"{source} has the key {key.value!r} twice, on lines {line_numbers[key.value]} and "
                f"{line_number}. Remove one of them."
            )
        line_numbers[key.value] = line_number
