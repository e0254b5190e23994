"""Derives the fields of a `ModelConfig` from a `transformers` directory, without importing torch."""

import hashlib
import re
from collections import Counter
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from ray_persona.corpus.labels.classes import RESERVED_CLASS_NAMES, normalize_class_name
from ray_persona.errors import InputError
from ray_persona.models.pretrained import CARD_FILE, find_missing_file, list_weight_files, select_model_files
from ray_persona.storage.location import Location
from ray_persona.tasks import TaskName
from ray_persona.text.languages import list_detectable_languages

# These only bound the characters that are read of a post. The model's token limit determines its windows.
_SETTINGS = {"window": 32_768, "max_pieces": 4}
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_CLASS_SUFFIX = "SequenceClassification"
_HEAD_KEY = re.compile("classif|score|summary|logits_proj")


def is_transformers_config(values: Any) -> bool:
    """Return whether the parsed `config.json` is that of `transformers`, and not of `train`."""
    return isinstance(values, dict) and "model_type" in values and "format_version" not in values


def require_classifier(values: dict[str, Any], source: str) -> None:
    """Raise InputError unless the config `values` describe a classifier that runs without remote code."""
    class_names = [str(name) for name in values.get("architectures") or []]
    if not any(name.endswith(_CLASS_SUFFIX) for name in class_names):
        raise InputError(
            f"The model {source} is not a sequence classifier: its architecture is "
            f"{', '.join(class_names) or 'not stated'}. Specify a text-classification model, "
            "or fine-tune this one with `train encoder --set encoder=...`."
        )
    built_in_class = _read_built_in_classes().get(str(values["model_type"]))
    if built_in_class is None or (values.get("auto_map") and built_in_class not in class_names):
        raise InputError(
            f"The model {source} (model_type {values['model_type']!r}) needs code that the installed "
            "`transformers` lacks, and no code from a model is run. Upgrade `transformers`, "
            "or specify another model."
        )
    if values.get("quantization_config"):
        raise InputError(f"The model {source} has quantized weights. Specify its unquantized version.")


def describe_classifier(values: dict[str, Any], directory: Location, source: str) -> dict[str, Any]:
    """Return the config fields of the classifier in `directory`, whose `config.json` holds `values`."""
    require_classifier(values, source)
    file_infos = {info.base_name: info for info in directory.list_entries() if info.is_file}
    if missing_file := find_missing_file(file_infos):
        raise InputError(
            f"The model {source} has no {missing_file}. "
            "Specify a model for which `save_pretrained` wrote both the weights and the tokenizer."
        )
    if directory.is_local:
        _require_head_weights(Path(directory.path), source)
    targets = _list_targets(values, source)
    return {
        "architecture": "transformers",
        "task": _select_task(values.get("problem_type"), len(targets)),
        "targets": targets,
        "settings": _SETTINGS,
        "languages": _read_languages(directory / CARD_FILE) if CARD_FILE in file_infos else [],
        "files": {
            name: _compute_digest(directory / name, file_infos[name].size, file_infos[name].mtime_ns)
            for name in select_model_files(file_infos)
        },
    }


@cache
def _read_built_in_classes() -> dict[str, str]:
    """Map each `model_type` of `transformers` to its classifier class, without the import of torch."""
    package = find_spec("transformers")
    assert package and package.origin
    source_code = (Path(package.origin).parent / "models" / "auto" / "modeling_auto.py").read_text("utf-8")
    return dict(re.findall(rf'"([\w-]+)",\s*"(\w+{_CLASS_SUFFIX})"', source_code))


def _require_head_weights(directory: Path, source: str) -> None:
    """Check the headers of safetensors files, so that the common faults are found before Ray starts."""
    keys: list[str] = []
    for file in list_weight_files(directory):
        if file.suffix != ".safetensors":
            return
        try:
            with safe_open(file, "numpy") as weights:
                keys += weights.keys()
        except SafetensorError:
            raise InputError(
                f"The weights {file} are not valid safetensors. Download or copy the directory again."
            ) from None
    if not any(map(_HEAD_KEY.search, keys)):
        raise InputError(
            f"The model {source} has no weights for its classification head. "
            "Specify a model that was fine-tuned for sequence classification."
        )


def _select_task(problem_type: str | None, target_count: int) -> TaskName:
    """Select the task whose link function `transformers.pipeline` applies."""
    if problem_type == "regression":
        return "traits"
    return "labels" if problem_type == "multi_label_classification" or target_count == 1 else "classes"


def _list_targets(values: dict[str, Any], source: str) -> list[str]:
    """List the label names in output order. One that would not name a unique column gets its index."""
    try:
        labels = values.get("id2label") or {str(i): f"LABEL_{i}" for i in range(values.get("num_labels", 2))}
        names = [normalize_class_name(str(labels[str(index)])) for index in range(len(labels))]
    except KeyError, TypeError:
        raise InputError(
            f"The model {source} has an invalid id2label in its config.json. Number the labels from 0."
        ) from None
    name_counts = Counter([*names, *RESERVED_CLASS_NAMES, "labels", ""])
    return [name if name_counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _read_languages(card_file: Location) -> list[str]:
    """Read the codes in the card's front matter that the detector knows. None are listed for any language."""
    match = _FRONT_MATTER.match(card_file.read_bytes().decode("utf-8-sig", "replace"))
    try:
        # BaseLoader keeps every scalar a string: `no` is Norwegian, not false.
        front_matter = match and yaml.load(match[1], yaml.BaseLoader)
    except yaml.YAMLError:
        return []
    value = front_matter.get("language", []) if isinstance(front_matter, dict) else []
    tags = [tag for tag in (value if isinstance(value, list) else [value]) if isinstance(tag, str)]
    codes = {re.split("[-_]", tag.lower())[0] for tag in tags}
    return sorted(codes & list_detectable_languages()) if codes and "multilingual" not in codes else []


@lru_cache(256)
def _compute_digest(file: Location, size: int, mtime_ns: int) -> str:
    """Hash `file`. `size` and `mtime_ns` invalidate the cached result."""
    return file.read_with(lambda stream: hashlib.file_digest(stream, "sha256").hexdigest())
