"""Job files: YAML lists of ray-persona commands, with variables."""

import re
import shlex
from collections.abc import Iterable

import yaml
from pydantic import Field

from ray_persona.errors import InputError
from ray_persona.options.base import Options
from ray_persona.options.parsing import load_yaml, parse_assignments
from ray_persona.storage.location import Location, split_query

_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")
_YAML_NULLS = ("", "~", "null")


class JobFile(Options):
    """A job: `steps` are command lines, in which `${NAME}` refers to one of the `variables`."""

    description: str = ""
    variables: dict[str, str] = Field(default_factory=dict)
    steps: tuple[str, ...] = Field(min_length=1)

    @classmethod
    def from_path(cls, path: str) -> JobFile:
        """Read and validate the job file at a local path or URI."""
        file = Location.from_path(path)
        if not file.get_info().is_file:
            raise InputError(f"The job file {file} does not exist. Check the path.")
        try:
            # BaseLoader keeps every scalar a string: 007 does not become 7, nor `no` False.
            values = load_yaml(file.read_bytes(), str(file), yaml.BaseLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            position = f" at line {mark.line + 1}" if mark else ""
            raise InputError(f"{file} is not valid YAML{position}. Correct its syntax.") from None
        if not isinstance(values, dict) or "steps" not in values:
            raise InputError(
                f"{file} is not a job file: it has no `steps`. If it is a settings file, pass it to --config."
            )
        return cls.parse(values | {"variables": values.get("variables") or {}})

    def build_commands(self, assignments: Iterable[str] = ()) -> list[list[str]]:
        """Return each step's arguments, with the variables substituted and overridden by `assignments`.

        Substitution follows splitting, so a value never becomes several arguments.
        """
        values = dict(self.variables)
        for name, value in parse_assignments("--var", assignments, "NAME=VALUE").items():
            if name not in values:
                known_names = ", ".join(values) or "none"
                raise InputError(f"--var {name}: the job has no such variable. Its variables: {known_names}.")
            values[name] = value
        return [
            [_substitute_variables(argument, values) for argument in _split_step(step, step_number)]
            for step_number, step in enumerate(self.steps, 1)
        ]


def _split_step(step: str, step_number: int) -> list[str]:
    try:
        arguments = shlex.split(step.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(
            f"Step {step_number} cannot be split into arguments: {error}. Correct its quoting."
        ) from None
    return arguments[1:] if arguments[:1] == ["ray-persona"] else arguments


def _substitute_variables(argument: str, values: dict[str, str]) -> str:
    if not (match := _VARIABLE_REFERENCE.search(argument)):
        return argument
    name = match[1]
    if name not in values:
        raise InputError(f"The job uses {match[0]}, which is not defined. Add {name} to its `variables`.")
    if values[name] in _YAML_NULLS:
        raise InputError(f"The job needs a value for {name}. Add --var {name}=VALUE.")
    # In ${OUT}/model the suffix extends the object key, so it goes before the query string of a bucket URI.
    path, query = split_query(values[name])
    return argument[: match.start()] + path + _substitute_variables(argument[match.end() :], values) + query
