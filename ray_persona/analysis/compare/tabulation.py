"""The conversion of fitted contrasts to the rows of the tidy table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy import stats

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.compare.regression import ContrastFits
from ray_persona.analysis.compare.results import ROW_SCHEMA, Row
from ray_persona.analysis.significance import compute_q_values
from ray_persona.profiles.sums import CONFIDENCE


def build_rows(
    scores: Sequence[ScoreColumn],
    contrasts: Sequence[Row],
    fits: ContrastFits,
    adjusted_fits: ContrastFits | None = None,
    *,
    max_difference: float = np.inf,
) -> list[Row]:
    """Build a row for each testable score and contrast, without q values.

    Each of `contrasts` holds its constant columns. Intervals are clipped to `max_difference` times the range
    of the score, or to the estimate if that is larger.
    """
    half_widths = fits.errors * stats.t.ppf((1 + CONFIDENCE) / 2, fits.degrees_of_freedom)
    ranges = np.array([[score.bounds[1] - score.bounds[0]] for score in scores])
    limits = np.maximum(max_difference * ranges, np.abs(fits.estimates))
    lows, highs = np.clip([fits.estimates - half_widths, fits.estimates + half_widths], -limits, limits)
    missing = np.full(fits.estimates.shape, np.nan)
    arrays = {
        "estimate": fits.estimates,
        "se": fits.errors,
        "low": lows,
        "high": highs,
        "effect_size": fits.estimates / fits.scales,
        "p": fits.compute_p_values(),
        "p_skew_adjusted": fits.compute_p_values(is_skew_adjusted=True),
        "df": fits.degrees_of_freedom,
        "effect_size_low": lows / fits.scales,
        "effect_size_high": highs / fits.scales,
        "omnibus_p": fits.omnibus_p,
        "estimate_length_adjusted": adjusted_fits.estimates if adjusted_fits else missing,
        # A score that the length terms fit exactly has no standard error, and does not survive.
        "p_length_adjusted": np.nan_to_num(adjusted_fits.compute_p_values(), nan=1)
        if adjusted_fits
        else missing,
    }
    return [
        {"score": scores[score_index].name, "model": scores[score_index].model, **contrasts[contrast_index]}
        | {"se_type": str(fits.error_types[score_index, contrast_index])}
        | {name: float(values[score_index, contrast_index]) for name, values in arrays.items()}
        for score_index, contrast_index in np.argwhere(fits.errors > 0)
    ]


def add_q_values(rows: list[Row]) -> list[Row]:
    """Correct the p values over all `rows`, and return rows of ROW_SCHEMA with None for NaN."""
    columns = {name: [row.get(name) for row in rows] for name in ROW_SCHEMA.names}
    for suffix in ("", "_length_adjusted"):
        columns[f"q{suffix}"] = compute_q_values(np.array(columns[f"p{suffix}"])).tolist()
    outcomes = list(zip(columns["model"], columns["score"], strict=True))
    omnibus_p = dict(zip(outcomes, columns["omnibus_p"], strict=True))  # one test per score
    omnibus_q = dict(zip(omnibus_p, compute_q_values(np.array(list(omnibus_p.values()))), strict=True))
    columns["omnibus_q"] = [omnibus_q[outcome] for outcome in outcomes]
    arrays = [pa.array(columns[field.name], field.type, from_pandas=True) for field in ROW_SCHEMA]
    return pa.table(arrays, schema=ROW_SCHEMA).to_pylist()
