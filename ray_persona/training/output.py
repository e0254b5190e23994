"""Checks the output directory of `train`, and writes the finished model to it."""

import re
from typing import Any

from ray_persona.errors import InputError
from ray_persona.evaluation.agreement import compute_agreement
from ray_persona.evaluation.metrics import compute_metrics
from ray_persona.evaluation.model_card import (
    CARD_FILE,
    CURVE_FILE,
    METRICS_FILE,
    read_metrics_file,
    write_card,
)
from ray_persona.models.config import read_config
from ray_persona.models.serialization import CONFIG_FILE, save_model
from ray_persona.storage.location import Location
from ray_persona.storage.lock import LockCheck
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.command import find_private_settings
from ray_persona.training.fitting import FitResult
from ray_persona.training.recipe import Recipe

CHECKPOINT_DIRECTORY = ".training"


def resolve_model_name(name: str | None, directory: Location) -> str:
    """Validate `name`, or derive a name from `directory` if it is None."""
    name = name or re.sub(r"\W+", "_", directory.name).strip("_")
    if not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(
            f"The model name {name!r} is not a valid column prefix. "
            "Pass a --name of letters, digits, _ and -, that does not start with -."
        )
    return name


def read_finished_record(directory: Location, request_digest: str) -> dict[str, Any] | None:
    """Read `metrics.json` if `directory` holds a finished model with this `request_digest`."""
    has_model = all((directory / name).exists() for name in (CONFIG_FILE, METRICS_FILE))
    if not has_model or CheckpointStore(directory / CHECKPOINT_DIRECTORY).is_claimed():
        return None
    record = read_metrics_file(directory)
    return record if record.get("request") == request_digest else None


def open_checkpoint_store(directory: Location, overwrite: bool) -> CheckpointStore:
    """Open the store in `directory`, which may hold only an unfinished run or, with `overwrite`, a model."""
    checkpoint_store = CheckpointStore(directory / CHECKPOINT_DIRECTORY)
    if (directory / CONFIG_FILE).exists():
        read_config(directory)  # raises if the file is not a model config, which `overwrite` must not replace
        if not overwrite and not checkpoint_store.is_claimed():
            raise InputError(
                f"{directory} already holds another model. Give -o a new directory, or pass --overwrite."
            )
    elif not checkpoint_store.is_claimed():
        paths = [
            file.path.removeprefix(directory.path + "/") for file in directory.list_files(recursive=True)
        ]
        if visible_paths := [path for path in paths if not path.startswith(".")]:
            raise InputError(
                f"{directory} holds other files, such as {visible_paths[0]}. "
                "Give -o a new or empty directory."
            )
    return checkpoint_store


def publish_model(
    fit_result: FitResult,
    *,
    recipe: Recipe,
    directory: Location,
    record: dict[str, Any],
    check_lock: LockCheck,
) -> dict[str, Any]:
    """Write the model and its card, and return the content of `metrics.json`, which extends `record`."""
    model, same_scale = fit_result.model, not recipe.settings.standardise
    notes = model.network.get_card_notes()
    for key, path in find_private_settings(recipe.settings).items():
        notes = [note.replace(path, key.upper()) for note in notes]
    if recipe.is_labelled_by_teachers:
        dev_result = compute_agreement(fit_result.predictor, fit_result.dev_posts)
    else:
        dev_result = compute_metrics(model.config, fit_result.dev_predictions, same_scale=same_scale)
    record = record | {
        "notes": notes,
        "data": recipe.data_counts,
        "history": fit_result.history,
        "dev": dev_result,
    }
    previous_files = set(read_config(directory).files) if (directory / CONFIG_FILE).exists() else set()
    check_lock()
    write_card(directory, model.config, record)
    save_model(model, directory)
    for name in previous_files - set(model.config.files) - {CARD_FILE, CURVE_FILE, METRICS_FILE}:
        (directory / name).delete()
    return read_metrics_file(directory)
