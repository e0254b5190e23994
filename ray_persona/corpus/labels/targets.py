"""Detection of the columns that are targets, and conversion of their values to a label matrix."""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import to_bool_mask
from ray_persona.corpus.columns import find_column, find_role_columns, normalize_column_name
from ray_persona.corpus.readers.research import TRAITS
from ray_persona.corpus.values import to_numbers, to_strings, uses_decimal_comma
from ray_persona.errors import InputError

MBTI_LETTERS = {  # (negative class, positive class)
    "introversion": ("E", "I"),
    "intuition": ("S", "N"),
    "thinking": ("F", "T"),
    "perceiving": ("J", "P"),
}

_MBTI_TYPE = r"(?i)^\s*[IE][NS][TF][PJ](?:-[AT])?\s*$"
_PERSONALITY_NAMES = {*TRAITS, "neuroticism", *MBTI_LETTERS}
_MIN_BINARY_FRACTION = 0.75  # of a column's values, for its one other value to count as a data error
_DEMOGRAPHIC_NAMES = {"gender", "sex", "age", "agegroup"}
_BOOKKEEPING_NAME = (
    r"(?i)^(?:unnamed.*|index|row|__.*|.*[_. ](?:id|ids|id_str|at|utc)|.*(?-i:[a-z]I[dD])|year|fold|split)$"
)


@dataclass(frozen=True)
class Target:
    """The column that holds one target, and how its values are interpreted."""

    column: str
    label: str | None = None  # the column holds lists of labels, and this is one
    letter: str | None = None  # the column holds MBTI types, and this is the positive letter
    is_binary: bool = True
    is_per_user: bool = False
    is_default: bool = True  # a target even if --target does not name it
    is_reversed: bool = False  # the column measures the opposite, as neuroticism does
    is_nearly_binary: bool = False  # 0 and 1, and one infrequent other value such as a missing-value code
    is_valid: bool = True  # every sampled value is a number, yes, no or missing
    has_decimal_comma: bool = False  # the table has one somewhere, so "4,125" is a decimal number
    conflict: str | None = None  # describes a user whose rows have different values


def find_targets(
    cells: dict[str, pa.Array], users: pa.Array | None, expected_names: Sequence[str] = ()
) -> dict[str, Target]:
    """Find the numeric and yes-or-no columns, and the four dimensions of a column of MBTI types.

    A column named in `expected_names`, or after a personality trait, is a target whatever it holds, so that
    its invalid values are refused.
    """
    expected_columns = {find_column(name, list(cells)) for name in expected_names}
    has_decimal_comma = any(map(uses_decimal_comma, cells.values()))
    targets: dict[str, Target] = {}
    for name, values in cells.items():
        if pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
            continue
        texts = to_strings(values)
        numbers = to_numbers(texts, has_decimal_comma=has_decimal_comma)
        is_present = ~np.isnan(numbers)
        if to_bool_mask(pc.match_substring_regex(texts, _MBTI_TYPE)).sum() > is_present.sum() / 2:
            targets |= {
                dimension: Target(name, letter=letter, is_per_user=users is not None)
                for dimension, (_, letter) in MBTI_LETTERS.items()
            }
            continue
        is_numeric, is_personality = np.isfinite(numbers), normalize_column_name(name) in _PERSONALITY_NAMES
        is_expected = is_personality or name in expected_columns
        if is_numeric.sum() <= is_present.sum() / 4 and not (is_expected and is_present.any()):
            continue
        is_per_user, conflict = False, None
        if users is not None:
            ranges = compute_user_ranges(numbers[is_numeric], users.filter(is_numeric))
            conflict = describe_conflict(ranges)
            is_per_user = conflict is None or is_personality or _is_mostly_constant(ranges)
        targets[name] = Target(
            name,
            is_binary=bool(np.isin(numbers[is_numeric], (0, 1)).all()),
            is_per_user=is_per_user,
            is_default=normalize_column_name(name) not in _DEMOGRAPHIC_NAMES
            and not re.match(_BOOKKEEPING_NAME, name),
            is_nearly_binary=_is_nearly_binary(numbers[is_numeric]),
            is_valid=bool((is_numeric == is_present).all()),
            has_decimal_comma=has_decimal_comma,
            conflict=conflict,
        )
    return targets


def find_label_columns(names: Sequence[str], role_columns: Iterable[str | None]) -> list[str]:
    """Return the `names` that may hold labels: all but `role_columns`, users, ids and times."""
    role_names = (
        name for role in ("user", "id", "time") for tier in find_role_columns(role, names) for name in tier
    )
    excluded = {*role_columns, *role_names}
    return [name for name in names if name not in excluded]


def find_list_column(names: Sequence[str]) -> str | None:
    """Return the column that holds each post's list of labels, if any."""
    return next((name for name in names if normalize_column_name(name) == "labels"), None)


def parse_label_lists(values: pa.Array) -> tuple[list[list[str]], np.ndarray]:
    """Return the distinct label lists in `values`, and each row's index into them."""
    encoded = pc.fill_null(to_strings(values), "").dictionary_encode()
    return [parse_label_list(text) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def infer_task(targets: dict[str, Target]) -> str:
    """Infer the task from the value types of the default `targets`."""
    default_targets = [target for target in targets.values() if target.is_default]
    if any(target.is_binary and not target.is_per_user for target in default_targets):
        return "labels"
    return "types" if all(target.is_binary for target in default_targets if target.is_per_user) else "traits"


def is_suitable_for_task(target: Target, task: str) -> bool:
    """Return whether `target` has the type and level of `task`. Its values may still be invalid."""
    has_valid_type = task == "traits" or target.is_binary or target.is_nearly_binary
    return has_valid_type and (task == "labels" or target.is_per_user)


def compute_user_ranges(numbers: np.ndarray, users: pa.Array) -> pa.Table:
    """Compute each user's `value_min`, `value_max` and `value_count`, ignoring NaN and null users."""
    table = pa.table({"user": users, "value": pa.array(numbers, from_pandas=True)}).drop_null()
    aggregates = [("value", function) for function in ("min", "max", "count")]
    return table.group_by("user", use_threads=False).aggregate(aggregates)


def describe_conflict(ranges: pa.Table) -> str | None:
    """Describe the first user in the result of `compute_user_ranges` who has different values, if any."""
    conflicts = ranges.filter(pc.field("value_min") != pc.field("value_max"))
    if not len(conflicts):
        return None
    (first,) = conflicts.slice(0, 1).to_pylist()
    return f"user {first['user']!r} has both {first['value_min']:.7g} and {first['value_max']:.7g}"


def build_label_matrix(
    cells: dict[str, pa.Array], targets: Sequence[Target | None], row_count: int, source: str
) -> np.ndarray:
    """Build a float32 matrix of shape (row_count, len(targets)), with NaN for a missing value."""
    label_matrix = np.full((row_count, len(targets)), np.nan, np.float32)
    label_indices = {
        target.label: index for index, target in enumerate(targets) if target and target.label is not None
    }
    for column in {target.column for target in targets if target and target.label is not None}:
        lists, list_indices = parse_label_lists(cells[column])
        distinct_values = np.zeros((len(lists), len(targets)), np.float32)
        for index, labels in enumerate(lists):
            distinct_values[index, [label_indices[label] for label in labels if label in label_indices]] = 1
        label_matrix = distinct_values[list_indices]
    for index, target in enumerate(targets):
        if target and target.label is None:
            label_matrix[:, index] = _parse_target_values(cells[target.column], target, source)
    return label_matrix


def _parse_target_values(values: pa.Array, target: Target, source: str) -> np.ndarray:
    texts = to_strings(values)
    numbers = to_numbers(texts, has_decimal_comma=target.has_decimal_comma)
    if target.letter:
        has_letter = to_bool_mask(pc.match_substring_regex(texts, rf"(?i)^\s*\w*{target.letter}"))
        is_type = to_bool_mask(pc.match_substring_regex(texts, _MBTI_TYPE))
        numbers = np.where(is_type, has_letter, np.where(np.isnan(numbers), np.nan, np.inf))
    is_valid = np.isin(numbers, (0, 1)) if target.is_binary else np.abs(numbers) < np.finfo(np.float32).max
    if len(invalid_indices := np.flatnonzero(~is_valid & ~np.isnan(numbers))):
        expected_type = (
            "an MBTI type" if target.letter else "yes or no (1 or 0)" if target.is_binary else "a number"
        )
        example = str(texts[int(invalid_indices[0])])[:40]
        raise InputError(
            f"{source}: column {target.column!r} holds {example!r}, which is not "
            f"{expected_type}. Correct it, leave it empty, or choose other columns with --target."
        )
    return (1 - numbers if target.is_binary else -numbers) if target.is_reversed else numbers


def _is_mostly_constant(ranges: pa.Table) -> bool:
    """Distinguish a per-user column with inconsistent rows from a per-post one, such as likes."""
    repeated = ranges.filter(pc.field("value_count") > 1)
    minima, maxima = repeated["value_min"].to_numpy(), repeated["value_max"].to_numpy()
    constants = minima[minima == maxima]
    # A sparse count or label is also constant for many users, but at one value, which is usually 0.
    if np.isin([minima, maxima], (0, 1)).all():
        constant_count = min((constants == 0).sum(), (constants == 1).sum())
    else:
        constant_count = np.count_nonzero(constants)
    return bool(constant_count >= (minima != maxima).sum())


def _is_nearly_binary(numbers: np.ndarray) -> bool:
    distinct_values = set(np.unique(numbers).tolist())
    has_one_other_value = len(distinct_values) == 3 and {0, 1} < distinct_values
    return has_one_other_value and bool(np.isin(numbers, (0, 1)).mean() >= _MIN_BINARY_FRACTION)


def parse_label_list(text: str) -> list[str]:
    """Parse a JSON or Python list, or names separated by commas, semicolons or pipes."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        items = re.findall(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s,]+""", text[1:-1])
        labels = [_unquote(item) for item in items if item not in ("null", "None")]
    else:
        labels = re.split(r"[,;|]", text)
    return [label.strip() for label in labels if label.strip()]


def _unquote(item: str) -> str:
    try:
        return (
            ast.literal_eval(item)
            if "\\" in item and item[0] in "'\""
            else re.sub(r"^(['\"])(.*)\1$", r"\2", item)
        )
    except SyntaxError, ValueError:
        return item
