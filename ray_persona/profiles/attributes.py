"""The columns of posts that have one value per user, and therefore describe the user."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column


def select_constant_columns(rows: pa.Table) -> pa.Table:
    """Return a row per `user_id`, with the scalar columns that are constant within every user.

    Null is a value like any other: a column that is set on only some of a user's posts describes the posts.
    """
    _, first_indices, user_indices = np.unique(
        _encode_values(get_column(rows, "user_id")), return_index=True, return_inverse=True
    )
    names = []
    for field in rows.schema:
        if not pa.types.is_nested(field.type) and not isinstance(field.type, pa.BaseExtensionType):
            codes = _encode_values(get_column(rows, field.name))
            if np.array_equal(codes, codes[first_indices][user_indices]):
                names.append(field.name)
    return rows.select(names).take(first_indices)


def merge_constant_columns(parts: Sequence[pa.Table]) -> pa.Table:
    """Combine the results of `select_constant_columns` for disjoint parts of the same users' posts."""
    names = [name for name in parts[0].column_names if all(name in part.column_names for part in parts)]
    return select_constant_columns(pa.concat_tables(part.select(names) for part in parts))


def _encode_values(values: pa.Array) -> np.ndarray:
    """Return integer codes that are equal where `values` are."""
    return pc.fill_null(values.dictionary_encode().indices, -1).to_numpy()
