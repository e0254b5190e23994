"""The correction for multiple testing that `compare` and the report share."""

import numpy as np

FALSE_DISCOVERY_RATE = 0.05


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Apply the Benjamini-Hochberg correction to `p_values`, ignoring NaN."""
    from statsmodels.stats.multitest import fdrcorrection

    q_values, is_tested = np.full(p_values.shape, np.nan), ~np.isnan(p_values)
    q_values[is_tested] = fdrcorrection(p_values[is_tested])[1]
    return q_values
