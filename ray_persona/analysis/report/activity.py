"""Histograms of posts over time and of posts per user."""

from collections import Counter
from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.profiles.run import FinishedRun

_MAX_SPAN_DAYS = {"day": 120, "month": 15 * 365, "year": np.inf}  # by bin width


@dataclass(frozen=True)
class DateHistogram:
    """Post counts in bins of one day, month or year."""

    first_date: date
    last_date: date
    bin_unit: str
    bin_edges: np.ndarray  # [bins + 1]
    post_counts: np.ndarray  # [bins]

    @classmethod
    def from_run(cls, run: FinishedRun) -> Self | None:
        """Count the posts of `run` by date, or return None if no post has a timestamp."""
        daily_counts: Counter[date] = Counter()
        for posts in run.read("posts", ["created_at"]):
            counts = pc.value_counts(posts["created_at"].drop_null().cast(pa.date32()))
            daily_counts.update(dict(zip(*(field.to_pylist() for field in counts.flatten()), strict=True)))
        if not daily_counts:
            return None
        first_date, last_date = min(daily_counts), max(daily_counts)
        span_days = (last_date - first_date).days
        bin_unit = next(unit for unit, max_days in _MAX_SPAN_DAYS.items() if span_days <= max_days)
        numpy_unit = bin_unit[0].upper()
        periods = np.array(list(daily_counts), "datetime64[D]").astype(f"datetime64[{numpy_unit}]")
        post_counts = np.bincount((periods - periods.min()).astype(int), list(daily_counts.values()))
        bin_edges = periods.min() + np.arange(len(post_counts) + 1).astype(f"timedelta64[{numpy_unit}]")
        return cls(first_date, last_date, bin_unit, bin_edges, post_counts)


def compute_post_count_histogram(run: FinishedRun) -> np.ndarray:
    """Count users in log2 bins of their post count: 1, 2 to 3, 4 to 7, and so on."""
    user_counts = np.zeros(64, np.int64)
    for users in run.read("users", ["n_posts"]):
        bin_indices = np.log2(users["n_posts"].to_numpy()).astype(int)
        user_counts += np.bincount(bin_indices, minlength=len(user_counts))
    return np.trim_zeros(user_counts, "b")
