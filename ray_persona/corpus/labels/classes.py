"""Detection of the column that holds one class per post, and conversion of its values to one-hot labels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.columns import find_column, format_names, normalize_column_name
from ray_persona.corpus.labels.targets import find_list_column, parse_label_list
from ray_persona.corpus.values import to_strings
from ray_persona.errors import InputError

LABEL_COLUMN = "label"  # the suffix of the predicted class's output column
RESERVED_CLASS_NAMES = (LABEL_COLUMN, "status", "n_posts", "vector")  # suffixes of a model's other columns
MAX_CLASS_COUNT = 1000  # a column with more distinct values holds free text or ids

_STATISTIC_SUFFIXES = ("_se", "_percentile")  # of each class's columns in a profile
_CLASS_COLUMN_NAME_TIERS = ("label class", "category sentiment emotion topic stance polarity intent")
_MISSING_MARKERS = {"", "na", "n/a", "#n/a", "nan", "null", "#null!"}  # "none" is a common class name
_INTEGER = re.compile(r"-?\d+")
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d(?:e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class ClassColumn:
    """The column that the task `classes` would read."""

    name: str
    is_default: bool  # whether its values justify inferring the task from it


def normalize_class_name(name: str) -> str:
    """Convert a class name to its target name: in lower case, with an underscore between words."""
    name = re.sub(r"^(-?\d+)\.0$", r"\1", name.strip().lower())
    return "_".join(re.sub(r"(?<=\w)[\s./-]+(?=\w)", "_", name).split())


def find_class_column(
    cells: dict[str, pa.Array], requested_names: Sequence[str], expected_classes: Sequence[str]
) -> ClassColumn | None:
    """Find the class column among `cells`, which excludes the text, user, id and time columns.

    In order of precedence: the column that --target names, one that holds `expected_classes`, one with a
    conventional name, and the only column.
    """
    if requested_names:
        name = find_column(requested_names[0], list(cells)) if len(requested_names) == 1 else None
        return ClassColumn(name, _has_class_values(cells[name], is_named=True)) if name else None
    names = [
        name
        for name, values in (cells.items() if expected_classes else ())
        if not set(map(_parse_class, list_distinct_values(values)[:MAX_CLASS_COUNT])).isdisjoint(
            expected_classes
        )
    ] or list(cells)
    for tier in _CLASS_COLUMN_NAME_TIERS:
        if len(matches := [name for name in names if normalize_column_name(name) in tier.split()]) == 1:
            return ClassColumn(matches[0], _has_class_values(cells[matches[0]], is_named=True))
    if len(names) == 1:
        return ClassColumn(names[0], _has_class_values(cells[names[0]], is_named=False))
    return None


def list_distinct_values(values: pa.Array) -> list[str]:
    """Return the distinct values of a column as strings, without the missing ones."""
    texts = pc.unique(to_strings(values)).drop_null().to_pylist()
    return [text for text in texts if text.strip().lower() not in _MISSING_MARKERS]


def extract_classes(values: Collection[str], column: str, source: str) -> set[str]:
    """Return the classes of the distinct `values` of `column`. Raise InputError if one lists several."""
    classes = {name for name in map(_parse_class, values) if name}
    for text in sorted(values):
        items = parse_label_list(text)
        # A name may contain a separator, as in "Arts, culture", unless one of its parts is a class too.
        is_list = find_list_column([column]) or text.lstrip().startswith("[")
        if len(items) > 1 and (is_list or not classes.isdisjoint(map(normalize_class_name, items))):
            raise InputError(
                f"{source}: column {column!r} holds {text[:40]!r}, which is several labels, but the task "
                "'classes' needs one per row. Correct it, or pass --task labels."
            )
    return classes


def validate_classes(classes: Collection[str], column: str) -> list[str]:
    """Return the sorted `classes` of `column`, or raise InputError if they cannot be a model's targets."""
    names = sorted(classes, key=lambda name: (int(name) if _INTEGER.fullmatch(name) else 0, name))
    if not 2 <= len(names) <= MAX_CLASS_COUNT:
        raise InputError(
            f"The task 'classes' needs 2 to {MAX_CLASS_COUNT:,} classes, but column {column!r} has "
            f"{len(names):,}. Add data, or choose another column with --target."
        )
    statistic_names = {name + suffix for name in names for suffix in _STATISTIC_SUFFIXES}
    if reserved_names := statistic_names.union(RESERVED_CLASS_NAMES).intersection(names):
        name = min(reserved_names)
        raise InputError(
            f"Column {column!r} holds the class {name!r}, but the output column <name>_{name} is "
            "reserved. Rename the class, or remove the row if it repeats the header."
        )
    return names


def build_class_matrix(values: pa.Array, classes: Sequence[str], column: str, source: str) -> np.ndarray:
    """Build one-hot float32 labels [rows, classes], with a row of NaN for a missing value."""
    encoded = pc.fill_null(to_strings(values), "").dictionary_encode()
    class_indices = {name: index for index, name in enumerate(classes)}
    distinct_labels = np.zeros((len(encoded.dictionary), len(classes)), np.float32)
    for labels, text in zip(distinct_labels, encoded.dictionary.to_pylist(), strict=True):
        if not (name := _parse_class(text)):
            labels[:] = np.nan
        elif name in class_indices:
            labels[class_indices[name]] = 1
        else:
            raise InputError(
                f"{source}: column {column!r} holds {text[:40]!r}, which is not one of the model's classes "
                f"({format_names(classes)}). Rename it, or exclude its rows with --where 'COLUMN!=VALUE'."
            )
    return distinct_labels[encoded.indices.to_numpy()]


def _parse_class(text: str) -> str:
    """Return the class of a cell, which may be a list of one name, or "" if it is missing."""
    items = parse_label_list(text)
    if not items or text.strip().lower() in _MISSING_MARKERS:
        return ""
    return normalize_class_name(items[0] if len(items) == 1 else text)


def _has_class_values(values: pa.Array, *, is_named: bool) -> bool:
    """Return whether `values` are names or, in a column that `is_named` as the class, integer codes."""
    texts = list_distinct_values(values)
    if not is_named and len(texts) > min(len(values) / 2, MAX_CLASS_COUNT):
        return False
    number_count = sum(bool(_NUMBER.fullmatch(text.strip())) for text in texts)
    if number_count <= len(texts) / 4:
        return bool(texts)
    if not is_named or not all(_INTEGER.fullmatch(normalize_class_name(text)) for text in texts):
        return False
    codes = {int(normalize_class_name(text)) for text in texts}
    # 0, 1 and a distant value such as 99 are a yes-or-no column with a code for missing values.
    return not {0, 1} < codes or max(codes) - min(codes) < 2 * len(codes)
