"""Lossless conversion of cells of any type to strings, ids and numbers."""

import ast
import re
import reprlib
import warnings
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.errors import SensitiveInputError

_ROUNDED_ID = r"^-?\d(?:[.,]\d+[eE]\+?|[eE]\+)\d\d$|^\d{17,}\.0$"
_INTEGER_AS_DECIMAL = r"^(0|-?[1-9]\d{0,14}|[1-8]\d{15})[.,]0+$"  # below 2^53, so it is exact
_DECIMAL_COMMA = re.compile(r"[+-]?(?:\d*|\d{1,3}(?:\.\d{3})+),\d+(?:e[+-]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOUNDED_REPR = reprlib.Repr()
_BOUNDED_REPR.maxlist = _BOUNDED_REPR.maxdict = _BOUNDED_REPR.maxstring = _BOUNDED_REPR.maxlong = 10_000
_BOOLEAN_VALUES = {"y": 1.0, "yes": 1.0, "true": 1.0, "n": 0.0, "no": 0.0, "false": 0.0}
_MISSING_MARKERS = {"", "na", "n/a", "#n/a", "#null!", "<na>", "nan", "null", "none", "-", ".", "?"}


def to_string_array(values: list[Any]) -> pa.Array:
    """Convert Python values to a string array. Lists and dicts become JSON."""
    try:
        return pa.array(values, pa.string())
    except pa.ArrowException, UnicodeError:
        if set(map(type, values)) == {int}:  # such as Unix times
            return pa.array(list(map(str, values)), pa.string())
        return pa.array([_to_string(value) for value in values], pa.string())


def to_strings(values: pa.Array) -> pa.Array:
    """Convert an array of any type to strings. NaN becomes null."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        return to_string_array(values.to_pylist())


def to_ids(values: pa.Array, name: str, source: str) -> pa.Array:
    """Convert `values` to trimmed id strings, with null for an empty id and `101` for `101.0`.

    Raise an InputError that names the column `name` of `source` if an id was rounded to a float.
    """
    if pa.types.is_floating(values.type):
        exact_integer_limit = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        numbers = values.cast(pa.float64()).to_pylist()
        values = to_string_array(
            [
                number if number is None or not abs(number) >= exact_integer_limit else f"{number:.16e}"
                for number in numbers
            ]
        )
    ids = pc.utf8_trim_whitespace(to_strings(values))
    decimal_ids = ids.filter(pc.match_substring_regex(ids, f"{_ROUNDED_ID}|{_INTEGER_AS_DECIMAL}"))
    if len(decimal_ids):
        ids = pc.replace_substring_regex(ids, _INTEGER_AS_DECIMAL, r"\1")
        decimal_ids = decimal_ids.filter(pc.match_substring_regex(decimal_ids, _ROUNDED_ID))
    if len(decimal_ids):
        example = repr(decimal_ids[0].as_py())
        raise SensitiveInputError(
            f"{source}: the ids in column {name!r} were rounded, as in {example}, so distinct ids may have "
            "merged. Export the file again with ids as text, or choose another column with --user-column "
            "or --id-column.",
            example,
        )
    return pc.if_else(pc.equal(ids, ""), None, ids)


def to_numbers(values: pa.Array, *, has_decimal_comma: bool = False) -> np.ndarray:
    """Parse numbers, with 1 for yes, 0 for no, NaN for a missing value and infinity for an invalid one.

    `4,125` is ambiguous, and so invalid, unless `has_decimal_comma` or `uses_decimal_comma(values)` is true.
    """
    texts, indices = _encode_number_texts(values)
    has_decimal_comma = has_decimal_comma or _has_decimal_comma(texts)
    return np.array([_parse_number(text, has_decimal_comma) for text in texts], np.float64)[indices]


def uses_decimal_comma(values: pa.Array) -> bool:
    """Return whether `values` are mostly numbers, of which one has an unambiguous decimal comma."""
    return _has_decimal_comma(_encode_number_texts(values)[0])


def parse_nested_cell(text: str) -> Any:
    """Parse a list or an object that was saved as JSON or as a Python literal. Return None if it is neither.

    Nothing is evaluated: an expression such as `datetime(...)` becomes None.
    """
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return _convert_syntax_node(ast.parse(text, mode="eval").body)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None


def _convert_syntax_node(node: ast.expr | None) -> Any:
    match node:
        case ast.Dict(keys, values):
            return dict(
                zip(map(str, map(_convert_syntax_node, keys)), map(_convert_syntax_node, values), strict=True)
            )
        case ast.List(items) | ast.Call(ast.Name("array"), [ast.List(items), *_]):
            return list(map(_convert_syntax_node, items))
        case ast.Constant(str() | bytes() | int() | float() as value):
            return value
    return None


def _encode_number_texts(values: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts of `values`, normalized, and each value's index into them."""
    encoded = pc.fill_null(to_strings(values), "").dictionary_encode()
    texts = [text.strip().lower().replace("\u2212", "-") for text in encoded.dictionary.to_pylist()]
    return texts, encoded.indices.to_numpy()


def _has_decimal_comma(texts: list[str]) -> bool:
    if not any("," in text and _is_decimal_comma_unambiguous(text) for text in texts):
        return False
    return sum(_parse_number(text, True) == np.inf for text in texts) <= len(texts) / 2


def _is_decimal_comma_unambiguous(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not _THOUSANDS_COMMA.fullmatch(text)


def _to_string(value: Any) -> str | None:
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        if value != value:
            return None
        return f"{value:.16e}" if abs(value) >= 2**53 else repr(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict):
        try:
            return orjson.dumps(value, default=str).decode()
        except TypeError:  # a lone surrogate, a huge integer or deep nesting
            return _BOUNDED_REPR.repr(value)
    return None if value is None else str(value)


def _parse_number(text: str, has_decimal_comma: bool) -> float:
    if text in _MISSING_MARKERS:
        return np.nan
    if _DECIMAL_COMMA.fullmatch(text) if has_decimal_comma else _is_decimal_comma_unambiguous(text):
        text = text.replace(".", "").replace(",", ".")
    try:
        return _BOOLEAN_VALUES[text] if text in _BOOLEAN_VALUES else float(text.replace("_", " "))
    except ValueError:
        return np.inf
