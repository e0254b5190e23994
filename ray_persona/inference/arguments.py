"""Validation of the `texts` argument of `predict` and `profile`."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from ray_persona.errors import InputError

_CONVERSION_ERRORS = (pa.ArrowException, TypeError, UnicodeError, OverflowError)
_TEXT_TYPES = (
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
    pa.null(),
)


def parse_texts(texts: Any) -> pa.Array:
    """Convert a one-dimensional collection of strings and missing values to a string array."""
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        return _convert_arrow(texts)
    _require_one_column(texts)
    values = list(texts)
    try:
        return pa.array(values, pa.string(), from_pandas=True)
    except _CONVERSION_ERRORS:
        raise InputError(_describe_invalid_value(values)) from None


def _require_one_column(texts: Any) -> None:
    """Reject the arguments whose iteration would yield characters, keys, column names or rows."""
    type_name = type(texts).__name__
    if isinstance(texts, str | bytes | bytearray):
        raise InputError(f'texts must be a list of posts, got one {type_name}. Pass ["a post"].')
    if isinstance(texts, Mapping):
        raise InputError(
            f'texts must be a list of posts, got {type_name}. Pass texts.values() or texts["text"].'
        )
    # On the type, because a pandas Series exposes its index labels as attributes.
    is_table = any(hasattr(type(texts), name) for name in ("columns", "column_names"))
    if is_table or getattr(texts, "ndim", 1) > 1:
        example = 'texts["text"]' if is_table else "texts[:, 0]"
        raise InputError(
            f"texts must be one column of posts, got a table ({type_name}). Pass a column, such as {example}."
        )
    if getattr(texts, "ndim", 1) == 0 or not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise InputError(f"texts must be a list of posts, got {type_name}.")


def _convert_arrow(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    value_type = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if value_type not in _TEXT_TYPES:
        raise InputError(
            f"texts must hold strings, got an Arrow array of {value_type}. Pass the text column."
        )
    try:
        strings = texts.cast(pa.string())
    except pa.ArrowInvalid:
        raise InputError(_describe_invalid_value(texts.to_pylist())) from None
    return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings


def _describe_invalid_value(values: list[Any]) -> str:
    for index, value in enumerate(values):
        try:
            pa.array([value], pa.string(), from_pandas=True)
        except _CONVERSION_ERRORS:
            if isinstance(value, str | bytes):
                return f"texts[{index}] is not valid Unicode. Decode it with errors='replace'."
            return f"texts[{index}] must be str or None, got {type(value).__name__}."
    return "texts cannot be converted to one string array. Pass a list of str, under 2 GB in total."
