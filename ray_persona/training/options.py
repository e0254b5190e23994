"""The options of `train` and `crossval`, except those for reading data and for Ray."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, field_validator

from ray_persona.errors import InputError
from ray_persona.options.base import Options, as_tuple
from ray_persona.options.parsing import load_yaml, parse_assignments
from ray_persona.storage.location import Location
from ray_persona.tasks import TaskName

_AnyTuple = Annotated[tuple[Any, ...], BeforeValidator(as_tuple)]  # the consumers validate the elements


class SettingsOptions(Options):
    """The options that determine the task, the architecture's settings and the initial weights."""

    task: TaskName | None = Field(
        None, description="traits, types, labels or classes (default: inferred from DATA)"
    )
    config: str | Path | None = Field(None, title="FILE.yaml", description="the architecture's settings")
    set: tuple[str, ...] | dict[str, Any] = Field(
        (), title="KEY=VALUE", description="one setting; it overrides --config"
    )
    init: str | Path | None = Field(None, title="MODEL", description="start from this model's weights")

    @field_validator("set", mode="before")
    @classmethod
    def _validate_set(cls, value: Any) -> Any:
        entries = dict(value) if isinstance(value, Mapping) else as_tuple(value)
        if not all(isinstance(entry, str) for entry in entries):
            raise ValueError("expected a dict of settings by name, or a list of KEY=VALUE strings")
        return entries

    def load_overrides(self) -> dict[str, Any]:
        """Load the settings of `config`, and override them with those of `set`."""
        overrides = _load_config_file(Location.from_path(self.config)) if self.config else {}
        if isinstance(self.set, dict):
            return overrides | self.set
        assignments = parse_assignments("--set", self.set, "KEY=VALUE")
        return overrides | {key: _parse_yaml(value, f"--set {key}") for key, value in assignments.items()}


class TrainOptions(Options):
    """The options of `train` alone."""

    name: str | None = Field(None, description="the prefix of the model's columns (default: the name of -o)")
    dev: _AnyTuple = Field((), title="DATA", description="labelled data for early stopping and calibration")
    teacher: _AnyTuple = Field((), title="MODEL", description="train on this model's scores")
    unlabelled: _AnyTuple = Field((), title="DATA", description="posts for the teachers to score")
    about: str | None = Field(None, title="TEXT", description="for the model card: the data and its licence")
    overwrite: bool = Field(False, description="replace a finished model, or a different unfinished run")


class CrossvalOptions(Options):
    """The options of `crossval` alone."""

    folds: int = Field(5, ge=2, title="K", description="the number of folds")
    work_dir: str | Path | None = Field(
        None, description="a directory for checkpoints and result.json; on a cluster, in shared storage"
    )
    overwrite: bool = Field(False, description="replace the folds of a different run in --work-dir")


def _load_config_file(file: Location) -> dict[str, Any]:
    if not file.get_info().is_file:
        raise InputError(f"--config {file} is not a file. Pass the path of a YAML file of settings.")
    settings = _parse_yaml(file.read_bytes(), f"--config {file}") or {}
    if not isinstance(settings, dict):
        raise InputError(f"--config {file} is not a YAML mapping. Write one `setting: value` per line.")
    return settings


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return load_yaml(text, source, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None
