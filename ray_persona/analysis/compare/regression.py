"""Least squares for many outcomes that share a design, with HC3 or cluster-robust standard errors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from ray_persona.analysis.compare.design import Design, Observations

CLASSICAL = "classical"
SMALL_LEVEL_SIZE = 20  # observations; only a smaller level gets small-sample corrections
_UNBALANCED_RATIO = 3
_COCHRAN_FACTOR = 25  # a mean is nearly normal from this many observations per unit of squared skewness
_MAX_BLOCK_CELLS = 16_000_000
_EXACT_FIT_TOLERANCE = 1e-6  # relative to the outcome's magnitude; scores are stored as float32


@dataclass(frozen=True)
class ContrastFits:
    """Arrays of [outcomes, contrasts]. An outcome without residual variance has NaN errors."""

    estimates: np.ndarray
    errors: np.ndarray
    skew_adjusted_errors: np.ndarray  # at least the classical error where `_mark_skewed_contrasts` applies
    error_types: np.ndarray  # "HC3", "CR1", "paired", "Welch" or CLASSICAL
    degrees_of_freedom: np.ndarray
    scales: np.ndarray  # `estimates / scales` is the effect size
    omnibus_p: np.ndarray  # equal within a row; NaN for a single contrast

    @classmethod
    def concatenate(cls, blocks: list[Self]) -> Self:
        """Concatenate the outcomes of `blocks`."""
        return cls(*map(np.concatenate, zip(*(vars(block).values() for block in blocks), strict=True)))

    def compute_p_values(self, *, is_skew_adjusted: bool = False) -> np.ndarray:
        """Compute the two-sided p values of the t-tests."""
        errors = self.skew_adjusted_errors if is_skew_adjusted else self.errors
        return 2 * stats.t.sf(np.abs(self.estimates / errors), self.degrees_of_freedom)


def fit_outcomes(
    design: Design, values: np.ndarray, *, is_sparse: bool = False
) -> tuple[ContrastFits, ContrastFits | None]:
    """Fit `values` [outcomes, user rows] without and, if the design allows it, with post length.

    With `is_sparse`, every standard error is at least the classical one. Otherwise that lower bound applies
    only to an outcome that is constant in a level, or skewed with a level under SMALL_LEVEL_SIZE.
    """
    inverse_grams, term_sets = design.inverse_grams, design.list_term_sets()
    block_size = max(_MAX_BLOCK_CELLS // design.terms.shape[1], 1)
    blocks: list[list[ContrastFits]] = [[] for _ in term_sets]
    for start in range(0, len(values), block_size):
        outcomes = design.observations.compute_outcomes(values[start : start + block_size])
        level_variances = np.array([_compute_level_variances(design, outcome) for outcome in outcomes])
        for fits, terms, inverse_gram in zip(blocks, term_sets, inverse_grams, strict=True):
            fits.append(_fit_block(design, terms, inverse_gram, outcomes, level_variances, is_sparse))
    unadjusted, adjusted = ContrastFits.concatenate(blocks[0]), ContrastFits.concatenate(blocks[-1])
    return unadjusted, None if design.length_terms is None else adjusted


def _fit_block(
    design: Design,
    terms: np.ndarray,
    inverse_gram: np.ndarray,
    outcomes: np.ndarray,
    level_variances: np.ndarray,
    is_sparse: bool,
) -> ContrastFits:
    """Fit `outcomes` with one decomposition. statsmodels' robust covariances would need one per outcome."""
    observations, contrast_count = design.observations, design.contrast_count
    term_count, row_count = terms.shape
    pseudoinverse = inverse_gram @ terms
    coefficients = outcomes @ pseudoinverse.T
    influences = pseudoinverse[:contrast_count].copy()  # estimates = influences @ outcome
    classical_factors = (influences**2).sum(axis=1)
    if observations.is_clustered:
        error_type = "CR1"
        cluster_count = observations.independent_count
        cluster_starts = np.flatnonzero(np.diff(observations.cluster_ids, prepend=-1))
        influences *= np.sqrt(
            cluster_count / (cluster_count - 1) * (row_count - 1) / (row_count - term_count)
        )
    elif term_count == 1:
        error_type = "paired"
        influences *= np.sqrt(row_count / (row_count - 1))
    else:
        error_type = "HC3"
        # The only user in a level of a control has leverage 1, and no influence on a contrast.
        complements = 1 - np.einsum("tr,tr->r", pseudoinverse, terms)
        influences /= np.where(complements > 1e-9, complements, np.inf)

    errors, wald_statistics = np.full((len(outcomes), contrast_count), np.nan), np.full(len(outcomes), np.nan)
    skew_adjusted_errors, is_classical = errors.copy(), np.zeros(errors.shape, bool)
    for index, outcome in enumerate(outcomes):
        residuals = outcome - coefficients[index] @ terms
        residual_variance = residuals @ residuals / (row_count - term_count)
        negligible_variance = _EXACT_FIT_TOLERANCE**2 * (outcome @ outcome) / row_count
        if residual_variance <= negligible_variance:
            continue
        contributions = influences * residuals
        if observations.is_clustered:
            contributions = np.add.reduceat(contributions, cluster_starts, axis=1)
        covariance = contributions @ contributions.T
        is_constant = level_variances[index] <= negligible_variance
        has_lower_bound = is_skewed = _mark_skewed_contrasts(observations, residuals)
        if len(sizes := observations.level_sizes) > 1:
            is_small = np.minimum(sizes[0], sizes[1:]) < SMALL_LEVEL_SIZE
            has_lower_bound = (is_skewed & is_small) | is_constant[0] | is_constant[1:]
        classical_variances = residual_variance * classical_factors
        lower_bounds = (is_sparse | has_lower_bound) * classical_variances
        is_classical[index] = lower_bounds > covariance.diagonal() * (1 + 1e-9)
        variances = np.maximum(covariance.diagonal(), lower_bounds)
        np.fill_diagonal(covariance, variances)
        errors[index] = np.sqrt(variances)
        skew_adjusted_errors[index] = np.sqrt(np.maximum(variances, is_skewed * classical_variances))
        if contrast_count > 1:
            estimates = coefficients[index, :contrast_count]
            wald_statistics[index] = estimates @ np.linalg.lstsq(covariance, estimates)[0]

    degrees_of_freedom = _compute_degrees_of_freedom(observations, term_count)
    pooled_stds = np.sqrt(np.average(level_variances, axis=1, weights=observations.level_sizes - 1))
    omnibus_p = stats.f.sf(wald_statistics / contrast_count, contrast_count, degrees_of_freedom.min())
    return ContrastFits(
        *np.broadcast_arrays(
            coefficients[:, :contrast_count] / design.slope_scale,
            errors / design.slope_scale,
            skew_adjusted_errors / design.slope_scale,
            np.where(is_classical, CLASSICAL, error_type),
            degrees_of_freedom,
            np.where(np.isnan(errors), np.nan, pooled_stds[:, None]) / design.slope_scale,
            omnibus_p[:, None],
        )
    )


def _mark_skewed_contrasts(observations: Observations, residuals: np.ndarray) -> np.ndarray:
    """Mark the unbalanced contrasts whose smaller level fails Cochran's rule for skewed `residuals`.

    A small sample of a skewed score usually lacks the tail, so that its mean and its variance are both too
    low, and a robust test rejects too often.
    """
    sizes = observations.level_sizes
    if len(sizes) == 1:
        return np.zeros(1, bool)
    smaller_sizes = np.minimum(sizes[0], sizes[1:])
    is_skewed = np.maximum(sizes[0], sizes[1:]) >= _UNBALANCED_RATIO * smaller_sizes
    if is_skewed.any():
        squares = residuals**2
        squared_skewness = (squares @ residuals) ** 2 * len(residuals) / squares.sum() ** 3
        is_skewed &= smaller_sizes < _COCHRAN_FACTOR * squared_skewness
    return is_skewed


def _compute_level_variances(design: Design, outcome: np.ndarray) -> np.ndarray:
    level_indices, sizes = design.observations.level_indices, design.observations.level_sizes
    deviations = outcome - (np.bincount(level_indices, outcome) / sizes)[level_indices]
    return np.bincount(level_indices, deviations**2) / (sizes - 1)


def _compute_degrees_of_freedom(observations: Observations, term_count: int) -> np.ndarray:
    """Return the residual degrees of freedom, or Welch's for equal variances if a level is small."""
    level_sizes = observations.level_sizes
    residual = observations.independent_count - (1.0 if observations.is_clustered else term_count)
    if len(level_sizes) == 1:
        return np.array([residual])
    sizes = np.array(np.broadcast_arrays(level_sizes[:1], level_sizes[1:]), float)
    welch = compute_welch_degrees_of_freedom(1 / sizes, sizes)
    return np.where(sizes.min(axis=0) < SMALL_LEVEL_SIZE, np.minimum(welch, residual), residual)


def compute_welch_degrees_of_freedom(mean_variances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Compute Welch's degrees of freedom. The first axis of both arguments holds the two groups."""
    return mean_variances.sum(axis=0) ** 2 / (mean_variances**2 / (sizes - 1)).sum(axis=0)
