"""Split-half reliability: the correlation between users' scores from two disjoint halves of their posts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from ray_persona.models.config import ModelConfig
from ray_persona.profiles.observations import FINGERPRINT, drop_duplicates
from ray_persona.profiles.sums import to_matrix
from ray_persona.profiles.users import get_ok_scores

HALVES = ("even", "odd")
_MIN_CORRELATION_USERS = 3
_MIN_USERS_PER_BAND = 10
_BAND_COUNT = 13  # users are banded by post count: 1, 2 to 3, 4 to 7, and so on up to 4,096 or more
_MIN_RELATIVE_VARIANCE = 1e-12  # anything smaller is rounding error


def build_split_halves(
    config: ModelConfig, users: pa.Table, sums: pa.Table, scores: pa.Table, fingerprints: pa.ChunkedArray
) -> pa.Table:
    """Return the fingerprint, post count and both halves' scores of each user whose status is ok."""
    even_scores, odd_scores = _compute_half_scores(config, sums, scores)
    columns = {FINGERPRINT: fingerprints, "posts": users[f"{config.name}_n_posts"]}
    for half, values in zip(HALVES, (even_scores, odd_scores), strict=True):
        columns |= {f"{half} {name}": row for name, row in zip(config.score_columns, values, strict=True)}
    is_complete = ~np.isnan(even_scores[0] + odd_scores[0] + get_ok_scores(users, config)[0])
    return pa.table(columns).filter(is_complete)


def _compute_half_scores(config: ModelConfig, sums: pa.Table, scores: pa.Table) -> list[np.ndarray]:
    """Return the scores [columns, users] of each of HALVES, with NaN for an empty half."""
    if config.per_user:
        return [_get_half_scores(config, scores, half) for half in HALVES]
    totals, odd_totals = (
        to_matrix(sums, [f"{term}:{name}" for name in config.score_columns]) for term in ("sum", "odd sum")
    )
    counts, odd_counts = to_matrix(sums, [f"count:{config.name}", f"odd count:{config.name}"])
    halves = ((totals - odd_totals, counts - odd_counts), (odd_totals, odd_counts))
    return [total / np.where(count > 0, count, np.nan) for total, count in halves]


def _get_half_scores(config: ModelConfig, table: pa.Table, half: str) -> np.ndarray:
    return to_matrix(table, [f"{half} {name}" for name in config.score_columns])


def compute_moments(config: ModelConfig, partitions: Iterable[pa.Table], *, by_posts: bool) -> np.ndarray:
    """Return the sums of 1, x, y, x², y² and xy over the users' two halves, as [6, columns, bands + 1].

    `partitions` are rows of `build_split_halves`, with equal fingerprints in one partition; these count once.
    Unless `by_posts`, all users go in the extra last band, which `compute_reliability_by_posts` omits.
    """
    moments = np.zeros((6, len(config.score_columns), _BAND_COUNT + 1))
    tie_breakers = ["posts", *(f"{half} {config.score_columns[0]}" for half in HALVES)]
    for partition in partitions:
        # Averaging duplicates whose posts are split differently would make the halves agree.
        users = drop_duplicates(partition, tie_breakers)
        x, y = (_get_half_scores(config, users, half) for half in HALVES)
        bands = np.minimum(np.log2(users["posts"].to_numpy()).astype(int), _BAND_COUNT - 1)
        one_hot_bands = np.eye(_BAND_COUNT + 1)[bands if by_posts else np.full_like(bands, _BAND_COUNT)]
        moments += np.stack([term @ one_hot_bands for term in (np.ones_like(x), x, y, x * x, y * y, x * y)])
    return moments


def compute_reliability(config: ModelConfig, moments: np.ndarray) -> dict[str, float | None]:
    """Return each score column's reliability over all users, or None where it is undefined."""
    return _compute_spearman_brown(config, moments.sum(axis=2))


def compute_reliability_by_posts(config: ModelConfig, moments: np.ndarray) -> list[dict[str, Any]]:
    """Return the reliabilities within each band of post counts that has at least 10 users."""
    return [
        {
            "min_posts": 2**band,
            "max_posts": 2 ** (band + 1) - 1 if band < _BAND_COUNT - 1 else None,
            "users": int(user_count),
            "reliability": _compute_spearman_brown(config, moments[:, :, band]),
        }
        for band, user_count in enumerate(moments[0, 0, :_BAND_COUNT])
        if user_count >= _MIN_USERS_PER_BAND
    ]


def _compute_spearman_brown(config: ModelConfig, moments: np.ndarray) -> dict[str, float | None]:
    """Extrapolate Pearson's r between the halves to the full number of posts. `moments` is [6, columns]."""
    n, x, y, xx, yy, xy = moments
    x_variance, y_variance = n * xx - x * x, n * yy - y * y  # both scaled by n²
    with np.errstate(all="ignore"):
        correlations = (n * xy - x * y) / np.sqrt(x_variance * y_variance)
        reliabilities = 2 * correlations / (1 + correlations)
    is_defined = np.isfinite(reliabilities) & (n >= _MIN_CORRELATION_USERS)
    is_defined &= (x_variance > _MIN_RELATIVE_VARIANCE * n * xx) & (
        y_variance > _MIN_RELATIVE_VARIANCE * n * yy
    )
    return {
        name: float(reliabilities[index]) if is_defined[index] else None
        for index, name in enumerate(config.score_columns)
    }
