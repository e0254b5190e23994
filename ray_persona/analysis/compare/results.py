"""The tidy table of a comparison, and the result that `compare` prints, saves and the report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from ray_persona.analysis.significance import FALSE_DISCOVERY_RATE

type Row = dict[str, Any]

COHENS_D = "Cohen's d"

_STATISTICS = [
    *("estimate", "se", "low", "high", "effect_size", "p", "q", "q_length_adjusted", "n_users"),
    *("n_independent", "df", "effect_size_low", "effect_size_high", "omnibus_p", "omnibus_q"),
    *("estimate_length_adjusted", "p_length_adjusted", "p_skew_adjusted"),
]
ROW_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("score", "contrast")]
    + [(name, pa.int64() if name.startswith("n_") else pa.float64()) for name in _STATISTICS]
    + [(name, pa.string()) for name in ("se_type", "model", "level", "reference")]
)
WORD_SCHEMA = pa.schema(
    [("term", pa.string()), ("kind", pa.string())]
    + [field for field in ROW_SCHEMA if field.name not in ("score", "model")]
)


@dataclass(frozen=True)
class Comparison:
    """A finished comparison. Its fields are the keys of `--json` and of a saved comparison."""

    title: str
    effect_name: str  # what `effect_size` measures
    rows: list[Row]  # with the columns of ROW_SCHEMA
    words: list[Row] | None  # the significant ones, by descending effect size; None if none was tested
    notes: list[str]
    methods: str

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Read the fields from `content`, and ignore its other keys."""
        return cls(**{name: content[name] for name in cls.__dataclass_fields__})

    @property
    def contrasts(self) -> list[str]:
        """Return the distinct contrasts, in the order of `rows`."""
        return list(dict.fromkeys(row["contrast"] for row in self.rows))

    def to_table(self) -> pa.Table:
        """Return `rows`, with the methods paragraph in the schema's metadata."""
        return pa.Table.from_pylist(self.rows, ROW_SCHEMA.with_metadata({"methods": self.methods}))

    def summarize_findings(self) -> str:
        """Count the significant rows, and those that post length may explain, in a sentence or two."""
        significant_count = sum(map(is_significant, self.rows))
        summary = (
            f"{significant_count:,} of {len(self.rows):,} test{'s' * (len(self.rows) != 1)} "
            f"{'is' if significant_count == 1 else 'are'} significant at a {FALSE_DISCOVERY_RATE:.0%} "
            "false discovery rate."
        )
        if count := sum(map(depends_on_length, self.rows)):
            summary += f" {count} of those (†) do{'es' * (count == 1)} not survive adjusting for post length."
        return summary

    def list_words(self, contrast: str, kind: str, sign: int) -> list[Row]:
        """List the terms of `kind` whose estimate has `sign` in `contrast`, strongest first."""
        words = (row for row in self.words or [] if (row["contrast"], row["kind"]) == (contrast, kind))
        return [row for row in words if row["estimate"] * sign > 0]


def is_significant(row: Row) -> bool:
    """Return whether `row` passes the false discovery rate."""
    return row["q"] <= FALSE_DISCOVERY_RATE


def depends_on_length(row: Row) -> bool:
    """Return whether a significant `row` loses its significance or its sign when adjusted for length."""
    if not is_significant(row) or row["p_length_adjusted"] is None:
        return False
    has_same_sign = row["estimate"] * row["estimate_length_adjusted"] > 0
    return row["q_length_adjusted"] > FALSE_DISCOVERY_RATE or not has_same_sign


def rank_rows(rows: Sequence[Row]) -> list[Row]:
    """Sort `rows` with the significant ones first, and then by descending absolute effect size."""
    return sorted(rows, key=lambda row: (not is_significant(row), -abs(row["effect_size"])))


def format_p_value(value: float | None) -> str:
    """Format a p or q value as journals do."""
    return "–" if value is None else "<.001" if value < 0.001 else f"{value:.3f}".removeprefix("0")
