"""Independent observations: users with the same set of texts are merged into one.

A fingerprint is the sum modulo 2**64 of the hashes of a set of masked, lower-cased texts. Accounts that
differ only in links, mentions, case or repeats therefore have equal fingerprints.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.profiles.sums import sum_by_keys

FINGERPRINT = "_key"  # the column that spill files are sorted and partitioned by
ROW_FINGERPRINT = "row fingerprint"  # of only those texts of a user that fall in one group or period


def format_text_set_column(model_name: str) -> str:
    """Return the name of the column of `users/` that holds each user's fingerprint for a model."""
    return f"{model_name}_text_set_hash"


def compute_fingerprints(text_hashes: pa.Table, keys: Sequence[str] = ()) -> pa.Table:
    """Return `fingerprint:<model>` per user and `keys`, in the row order of `sum_by_keys`."""
    terms = {name: "max" for name in text_hashes.column_names if name.startswith("fingerprint:")}
    return sum_by_keys(_aggregate_columns(text_hashes, ["user_id", *keys, "hash"], terms), ["user_id", *keys])


def merge_duplicates(observations: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Merge rows with equal `keys` and FINGERPRINT. Any order of partial merges gives the same result."""
    functions = {name: "sum" for name in observations.column_names if ":" in name}
    if ROW_FINGERPRINT in observations.column_names:
        functions[ROW_FINGERPRINT] = "min"
    return _aggregate_columns(observations, [*keys, FINGERPRINT], functions)


def drop_duplicates(observations: pa.Table, tie_breakers: Sequence[str]) -> pa.Table:
    """Keep one row per FINGERPRINT: the first in ascending order of the `tie_breakers` columns."""
    order = pc.sort_indices(observations, [(name, "ascending") for name in (FINGERPRINT, *tie_breakers)])
    _, first_indices = np.unique(observations[FINGERPRINT].take(order).to_numpy(), return_index=True)
    return observations.take(order.take(first_indices))


def _aggregate_columns(table: pa.Table, keys: list[str], functions: dict[str, str]) -> pa.Table:
    result = table.group_by(keys, use_threads=False).aggregate(list(functions.items()))
    result_names = [f"{name}_{function}" for name, function in functions.items()]
    return result.select([*keys, *result_names]).rename_columns([*keys, *functions])
