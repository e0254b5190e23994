"""Recognition of the directories that ray-persona writes, whose files are not input."""

import re
from collections.abc import Collection

import orjson

from ray_persona.storage.location import Location

# These names belong to the stored formats, which the layers above this one write.
_WORK_DIRECTORIES = {".ray-persona", ".training"}  # of an unfinished `score` and `train`
_RUN_FORMAT = "ray-persona run"
_TABLES = {"posts", "users", "rejected", "periods", "groups", "trends", "norms", "samples"}
_PART_FILE = re.compile(r"[0-9a-f]{16}(?:-[0-9]{5,}){1,2}\.parquet")
_MODEL_KEYS = {"format_version", "architecture", "calibration"}
_MAX_RECORD_BYTES = 32 << 20


def is_output_directory(directory: Location, child_names: Collection[str]) -> bool:
    """Return whether `directory` is an OUT, a model directory or the work directory of `crossval`.

    Storage is accessed only if `child_names`, the directory's entries, suggest one of those.
    """
    return (
        not _WORK_DIRECTORIES.isdisjoint(child_names)
        or ("run.json" in child_names and _read_record(directory / "run.json").get("format") == _RUN_FORMAT)
        or ("config.json" in child_names and _read_record(directory / "config.json").keys() >= _MODEL_KEYS)
        or _is_run_without_record(directory, child_names)
        or _is_crossval_directory(directory, child_names)
    )


def _is_run_without_record(directory: Location, child_names: Collection[str]) -> bool:
    """`posts` alone is no evidence: it may be a copy that is meant as input."""
    visible_names = {name for name in child_names if not name.startswith(".")}
    return visible_names <= _TABLES and any(
        _PART_FILE.fullmatch(file.name)
        for table in visible_names - {"posts"}
        if (directory / table).is_directory()
        for file in (directory / table).list_files()
    )


def _is_crossval_directory(directory: Location, child_names: Collection[str]) -> bool:
    return (
        "fold-1" in child_names
        and all(re.fullmatch(r"fold-\d+|result\.json|\..*", name) for name in child_names)
        and (directory / "fold-1" / "run.json").exists()
    )


def _read_record(file: Location) -> dict[str, object]:
    """Return the JSON object in `file`, or an empty one if the file holds anything else."""
    info = file.get_info()
    if not info.is_file or info.size > _MAX_RECORD_BYTES:
        return {}
    try:
        record = orjson.loads(file.read_bytes())
    except orjson.JSONDecodeError:
        return {}
    return record if isinstance(record, dict) else {}
