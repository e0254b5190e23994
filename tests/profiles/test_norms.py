"""Percentiles from merged histograms, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ray_persona.profiles.norms import MAX_BINS, Distribution


@given(st.lists(st.floats(-1e3, 1e3, width=32), min_size=1), st.integers(0, 20))
def test_percentiles_of_few_users_are_exact(values, split_index):
    values = np.array(values)
    merged = Distribution.from_values(values[:split_index]) + Distribution.from_values(values[split_index:])
    expected = stats.percentileofscore(values, values, kind="mean")
    np.testing.assert_allclose(merged.compute_percentiles(values), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_binned_percentiles_are_accurate_and_merge_invariant(distribution):
    values = getattr(np.random.default_rng(0), distribution)(size=300_000).astype(np.float32)
    unsplit = Distribution.from_values(values)
    parts = [Distribution.from_values(part) for part in np.split(values, [10, 5000, 90_000])]
    assert len(unsplit.bins) <= MAX_BINS
    assert np.array_equal(
        sum(parts[1:], parts[0]).compute_percentiles(values), unsplit.compute_percentiles(values)
    )
    assert (
        np.abs(unsplit.compute_percentiles(values) - 100 * (stats.rankdata(values) - 0.5) / len(values)).max()
        < 0.02
    )
