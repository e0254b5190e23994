"""Sufficient statistics, which add up across shards, and the means and intervals derived from them.

In a table of sums, every column whose name contains a colon is additive:

    all:posts, all:words                 every post, whether or not a model reads it
    count:<model>, words:<model>         the posts that the model reads
    sum:<column>, squares:<column>       the scores of those posts, and their squares
    odd count:<model>, odd sum:<column>  the same for the odd half, for split-half reliability
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.models.config import ModelConfig

CONFIDENCE = 0.95


def to_matrix(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Convert `columns` to a float64 array [columns, rows], with NaN for null."""
    return np.array([table[column].to_numpy() for column in columns], np.float64).reshape(len(columns), -1)


def to_float_column(values: np.ndarray) -> pa.Array:
    """Convert `values` to a float32 output column, with null for NaN."""
    return pa.array(values.astype(np.float32), from_pandas=True)


def compute_sum_terms(table: pa.Table, config: ModelConfig) -> dict[str, np.ndarray]:
    """Return each row's terms of `count:`, `sum:` and `squares:` for one model. A null score gives 0."""
    values = to_matrix(table, config.score_columns)
    terms = {f"count:{config.name}": (~np.isnan(values[0])).astype(np.int64)}
    for column, row in zip(config.score_columns, np.nan_to_num(values, copy=False), strict=True):
        terms |= {f"sum:{column}": row, f"squares:{column}": row * row}
    return terms


def sum_by_keys(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Group by `keys` and sum the additive columns. The result is sorted by `keys`."""
    additive_columns = [name for name in table.column_names if ":" in name and name not in keys]
    totals = table.group_by(list(keys), use_threads=False).aggregate(
        [(name, "sum") for name in additive_columns]
    )
    totals = totals.select([*keys, *(f"{name}_sum" for name in additive_columns)]).rename_columns(
        [*keys, *additive_columns]
    )
    return totals.take(pc.sort_indices(totals, [(key, "ascending") for key in keys]))


def compute_means_and_errors(sums: pa.Table, config: ModelConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return means and standard errors, both [columns, rows]. They are NaN for under 1 and 2 values."""
    count = sums[f"count:{config.name}"].to_numpy()
    totals = to_matrix(sums, [f"sum:{column}" for column in config.score_columns])
    squares = to_matrix(sums, [f"squares:{column}" for column in config.score_columns])
    means = totals / np.where(count > 0, count, np.nan)
    squared_deviations = np.maximum(squares - totals * means, 0)
    return means, np.sqrt(squared_deviations / np.where(count > 1, count * (count - 1.0), np.nan))


def compute_half_widths(errors: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return the half-widths of t intervals at CONFIDENCE, from standard `errors` of `count` values."""
    from scipy.special import stdtrit

    return errors * stdtrit(np.maximum(count - 1, 1), (1 + CONFIDENCE) / 2)
