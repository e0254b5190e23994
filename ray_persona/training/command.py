"""The training command that a model card shows. Cards are published, so it has no path, URI or user id."""

import json
import os
import re
from typing import Any

from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.models.config import ModelSource, format_model_source, get_model_revision, is_starter
from ray_persona.models.settings import Settings
from ray_persona.options.base import as_tuple
from ray_persona.training.options import TrainOptions
from ray_persona.training.plan import TrainingPlan

_PATH_PLACEHOLDERS = {"labels": "USERS_TABLE", "only_users": "USERS_FILE"}
_ENCODER_SETTINGS = ("encoder", "pretrained_embeddings")  # a Hub name or a path
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.-]*)?")


def build_training_command(plan: TrainingPlan, options: TrainOptions) -> list[list[str]]:
    """Build the `train` command of `plan`: a list of its positional arguments, then one for each option.

    Options that do not change the model, such as --address, are omitted. Private values become placeholders.
    """
    recipe, dataset = plan.recipe, plan.dataset
    command = [["ray-persona", "train", recipe.architecture, *(["DATA"] if dataset.labelled else [])]]
    command += [["-o", "MODEL"], ["--name", recipe.name], ["--task", recipe.task.name]]
    command += [
        [f"--{name}", f"{name.upper()}_DATA"] for name in ("dev", "unlabelled") if getattr(options, name)
    ]
    command += [["--teacher", _format_model(teacher, "TEACHER")] for teacher in recipe.teachers]
    if recipe.init:
        command.append(["--init", _format_model(recipe.init, "INITIAL_MODEL")])
    command += _format_options(plan.label_options) + _format_options(dataset.read_options)
    private_settings = find_private_settings(recipe.settings)
    defaults = {} if recipe.init else type(recipe.settings)().model_dump(mode="json")
    for key, value in recipe.settings.model_dump(mode="json", exclude_unset=True).items():
        if key not in defaults or value != defaults[key]:
            command.append(
                ["--set", f"{key}={key.upper() if key in private_settings else _format_yaml(value)}"]
            )
    return command


def find_private_settings(settings: Settings) -> dict[str, str]:
    """Return the settings whose values are paths or URIs."""
    return {
        key: value
        for key, value in settings.model_dump(include={"lexicon", *_ENCODER_SETTINGS}).items()
        if value and (key == "lexicon" or os.path.exists(value) or not _HUB_NAME.fullmatch(value))
    }


def _format_model(source: ModelSource, placeholder: str) -> str:
    return format_model_source(source) if is_starter(source) or get_model_revision(source) else placeholder


def _format_options(options: LabelOptions | ReadOptions) -> list[list[str]]:
    flags = []
    for name, field in type(options).model_fields.items():
        flag, value = "--" + name.replace("_", "-"), getattr(options, name)
        if value == field.default:
            continue
        if name == "where" and isinstance(options, ReadOptions):  # a value may be a user id or a text
            flags += [
                [flag, f"{column}{'=' if is_equal else '!='}VALUE"]
                for column, is_equal, _ in options.conditions
            ]
        elif value is True:
            flags.append([flag])
        else:
            flags += [[flag, _PATH_PLACEHOLDERS.get(name, str(item))] for item in as_tuple(value)]
    return flags


def _format_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
