"""Norms: the distribution of each score column over users, for percentiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ray_persona.arrays import find_run_offsets

MAX_BINS = 8192
_SIGN_BIT = 1 << 31
_NORMS_SCHEMA = pa.schema(
    {
        "column": pa.string(),
        "bins": pa.list_(pa.int64()),
        "counts": pa.list_(pa.int64()),
        "lost_bits": pa.int8(),
    }
)


@dataclass(frozen=True)
class Distribution:
    """A mergeable histogram of float32 values, whose content does not depend on the order of merges.

    A value's bin is its sortable bit pattern without the `lost_bits` lowest bits. `lost_bits` is the smallest
    number that leaves at most MAX_BINS non-empty bins, so small populations are exact.
    """

    bins: np.ndarray  # ascending
    counts: np.ndarray
    lost_bits: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Build the histogram of `values`, which must not contain NaN."""
        return cls._from_bins(_to_sortable_bits(values), np.ones(len(values)), 0)

    @classmethod
    def _from_bins(cls, bins: np.ndarray, counts: np.ndarray, lost_bits: int) -> Self:
        order = np.argsort(bins, kind="stable")
        bins = bins[order]
        while len(offsets := find_run_offsets(bins)) > MAX_BINS:
            bins, lost_bits = bins >> 1, lost_bits + 1
        return cls(bins[offsets], np.add.reduceat(counts[order], offsets).astype(np.int64), lost_bits)

    def __add__(self, other: Self) -> Self:
        lost_bits = max(self.lost_bits, other.lost_bits)
        bins = np.concatenate([operand.bins >> (lost_bits - operand.lost_bits) for operand in (self, other)])
        return self._from_bins(bins, np.concatenate([self.counts, other.counts]), lost_bits)

    def compute_percentiles(self, values: np.ndarray) -> np.ndarray:
        """Return the percentage of users below each value. Ties count half, and NaN gives NaN."""
        if not len(self.bins):
            return np.full(len(values), np.nan)
        bits, bin_width = _to_sortable_bits(values), 2**self.lost_bits
        bins, bin_fractions = bits >> self.lost_bits, (bits % bin_width + 0.5) / bin_width
        cumulative_counts = np.concatenate([[0], np.cumsum(self.counts)])
        lower, upper = (
            cumulative_counts[np.searchsorted(self.bins, bins, side)] for side in ("left", "right")
        )
        percentiles = 100 * (lower + bin_fractions * (upper - lower)) / cumulative_counts[-1]
        return np.where(np.isnan(values), np.nan, percentiles)


@dataclass(frozen=True)
class Norms:
    """A Distribution per score column. Adding the norms of disjoint sets of users merges them."""

    columns: dict[str, Distribution]

    @classmethod
    def from_table(cls, table: pa.Table) -> Norms:
        """Deserialize the table of `norms/`."""
        rows = zip(*table.select(_NORMS_SCHEMA.names).columns, strict=True)
        return Norms(
            {
                name.as_py(): Distribution(
                    bins.values.to_numpy(), counts.values.to_numpy(), lost_bits.as_py()
                )
                for name, bins, counts, lost_bits in rows
            }
        )

    def to_table(self) -> pa.Table:
        """Serialize to the table of `norms/`, a row per score column."""
        rows = [{"column": name, **vars(distribution)} for name, distribution in self.columns.items()]
        return pa.Table.from_pylist(rows, _NORMS_SCHEMA)

    def select(self, columns: Sequence[str]) -> Norms:
        """Return the norms of `columns` only."""
        return Norms({name: self.columns[name] for name in columns})

    def __add__(self, other: Norms) -> Norms:
        return Norms({name: self.columns[name] + other.columns[name] for name in self.columns})


def _to_sortable_bits(values: np.ndarray) -> np.ndarray:
    """Convert the bits of float32 `values` to non-negative integers that sort in the same order."""
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(bits & _SIGN_BIT, 2 * _SIGN_BIT - bits, bits + _SIGN_BIT)
