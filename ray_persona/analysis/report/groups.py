"""The largest groups, and trends over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.profiles.groups import find_row_indices
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import to_matrix

MAX_TREND_GROUPS = 4
_MAX_GROUPS = 12
_MAX_PERIODS, _DOWNSAMPLED_POINT_COUNT = 60, 30


@dataclass(frozen=True)
class LargestGroups:
    """The rows of groups/ with the most users, in descending order."""

    rows: pa.Table
    total_count: int  # of all groups in the run

    @classmethod
    def from_run(cls, run: FinishedRun) -> Self | None:
        """Read the largest groups of `run`, or return None if it has no group."""
        sort_keys = [("n_users", "descending"), ("n_posts", "descending")]
        largest: list[pa.Table] = []
        total_count = 0
        for groups in run.read("groups"):
            rows = pa.concat_tables([*largest, groups])
            largest = [rows.take(pc.sort_indices(rows, sort_keys)[:_MAX_GROUPS])]
            total_count += len(groups)
        return cls(largest[0], total_count) if total_count else None

    @property
    def key_columns(self) -> list[str]:
        """Return the `--group-by` columns, which precede `n_users`."""
        return self.rows.column_names[: self.rows.column_names.index("n_users")]

    @property
    def title(self) -> str:
        """Return the display name of the grouping."""
        return " × ".join(self.key_columns)

    @property
    def names(self) -> list[str]:
        """Return the display name of each group."""
        keys = self.rows.select(self.key_columns).to_pylist()
        return [" / ".join(map(_format_group_value, key.values())) for key in keys]

    def count_duplicate_users(self, models: Sequence[str]) -> list[int]:
        """Count each group's users in excess of its independent observations: the maximum over `models`."""
        user_counts, observation_counts = (
            to_matrix(self.rows, [self.get_count_column(model, name) for model in models])
            for name in ("n_users", "n_independent")
        )
        return np.nan_to_num(user_counts - observation_counts).max(axis=0).astype(int).tolist()

    def get_count_column(self, model: str, name: str) -> str:
        """Return `<model>_<name>`. Format version 1 lacks it, and treats every user as independent."""
        return f"{model}_{name}" if f"{model}_{name}" in self.rows.column_names else f"{model}_n_users"


@dataclass(frozen=True)
class Trends:
    """Named time series from trends/: one for each of the largest groups, or one for all users."""

    series: list[tuple[str, pa.Table]]  # each table is sorted by period

    @classmethod
    def from_run(cls, run: FinishedRun, groups: LargestGroups | None) -> Self | None:
        """Read the series of `run`, or return None if it has none."""
        tables = run.read("trends")
        if groups:
            largest = groups.rows[:MAX_TREND_GROUPS]
            tables = (
                table.filter(pa.array(find_row_indices(table, largest, groups.key_columns) >= 0))
                for table in tables
            )
        if not (nonempty_tables := [table for table in tables if len(table)]):
            return None
        rows = pa.concat_tables(nonempty_tables).sort_by("period")
        if not groups:
            return cls([("all users", rows)])
        group_indices = find_row_indices(rows, largest, groups.key_columns)
        names = groups.names[: len(largest)]
        return cls([(name, rows.filter(group_indices == index)) for index, name in enumerate(names)])

    @cached_property
    def start_days(self) -> np.ndarray:
        """Return the sorted start of every period, in days since the Unix epoch."""
        return np.unique(np.concatenate([_get_start_days(rows) for _, rows in self.series]))

    @property
    def is_downsampled(self) -> bool:
        """Return whether `compute_curve` averages adjacent periods."""
        return len(self.start_days) > _MAX_PERIODS

    def compute_curve(self, rows: pa.Table, score: ScoreColumn) -> np.ndarray:
        """Return [4, points]: days, means, and lower and upper bounds, which are NaN if downsampled."""
        days = _get_start_days(rows)
        means, lows, highs = get_means_and_intervals(rows, score)
        if not self.is_downsampled:
            return np.array([days, means, lows, highs])
        bins = np.searchsorted(self.start_days, days) * _DOWNSAMPLED_POINT_COUNT // len(self.start_days)
        weights = np.where(np.isnan(means), 0, rows[f"{score.model}_n_users"].to_numpy())
        weight_sums, *sums = (np.bincount(bins, weights * np.nan_to_num(term)) for term in (1, days, means))
        averages = np.array(sums)[:, weight_sums > 0] / weight_sums[weight_sums > 0]
        return np.concatenate([averages, np.full_like(averages, np.nan)])


def get_means_and_intervals(rows: pa.Table, score: ScoreColumn) -> np.ndarray:
    """Return [3, rows]: the means, and the lower and upper bounds of their confidence intervals."""
    values = np.array([rows[score.name + suffix].to_numpy() for suffix in ("", "_low", "_high")], np.float64)
    return values.clip(*score.bounds)  # format version 1 stores intervals unclipped


def _get_start_days(rows: pa.Table) -> np.ndarray:
    return rows["period"].cast(pa.int32()).to_numpy()


def _format_group_value(value: Any) -> str:
    return str(value).strip() or "(blank)"
