"""The design matrix of a comparison: pairing, merging of duplicate users, and the checks for collinearity."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ray_persona.analysis.compare.rows import UserRows, count_distinct
from ray_persona.analysis.compare.variables import MAX_LEVELS, Specification
from ray_persona.arrays import mark_run_starts
from ray_persona.errors import InputError

MIN_OBSERVATIONS = 5  # in each level
_COLLINEARITY_TOLERANCE = 1e-9  # the unexplained fraction of a column's sum of squares
_CONSTANT_TOLERANCE = 1e-12  # the range of a column, relative to its magnitude


@dataclass(frozen=True)
class Observations:
    """The rows of a regression: one for each level and each set of users with the same texts."""

    averaging: sparse.csr_array  # [observations, user rows]: the mean over duplicate users and both periods
    differencing: sparse.csr_array | None  # the same for the change, in a paired design
    cluster_ids: np.ndarray  # numbered from 0; equal for the observations of one user
    level_indices: np.ndarray  # into `levels`
    levels: list[int]  # indices into the levels of `by`; the reference is first
    user_indices: np.ndarray  # the distinct users
    level_user_counts: np.ndarray
    exclusions: dict[str, int]  # user counts, by reason
    omitted_levels: list[str]

    @classmethod
    def from_rows(
        cls, rows: UserRows, is_valid: np.ndarray, observation_ids: np.ndarray, specification: Specification
    ) -> Self:
        """Pair and merge the `rows` where `is_valid` holds. `observation_ids` has an id for each user."""
        first = second = np.flatnonzero(is_valid)
        exclusions, user_count = {}, count_distinct(rows.user_indices[first])
        if specification.split_time:
            is_pair = (np.diff(rows.user_indices[first]) == 0) & (np.diff(rows.level_indices[first]) == 0)
            first, second = first[:-1][is_pair], first[1:][is_pair]
            paired_count = count_distinct(rows.user_indices[first])
            exclusions["without posts both before and after the split"] = user_count - paired_count
            user_count = paired_count
            if user_count < MIN_OBSERVATIONS:
                raise InputError(
                    f"Too few users: {user_count} have scored posts both before and after --split-at "
                    f"{specification.split_label}, and a test needs {MIN_OBSERVATIONS}. Choose another date."
                )
        level_count = max(len(specification.levels), 1)
        keys = (
            observation_ids[rows.user_indices[first]].astype(np.int64) * level_count
            + rows.level_indices[first]
        )
        sorted_keys = np.sort(keys)  # several times as fast as `np.unique`, which hashes
        level_sizes = np.bincount(
            sorted_keys[mark_run_starts(sorted_keys)] % level_count, minlength=level_count
        )
        levels = _select_levels(level_sizes, specification)
        is_kept = np.isin(keys % level_count, levels)
        first, second = first[is_kept], second[is_kept]
        keys, indices, sizes = np.unique(keys[is_kept], return_inverse=True, return_counts=True)
        user_indices = np.flatnonzero(np.bincount(rows.user_indices[first]))
        exclusions["in a level that was not compared"] = user_count - len(user_indices)

        before, after = (
            sparse.csr_array((1 / sizes[indices], (indices, columns)), (len(keys), len(is_valid)))
            for columns in (first, second)
        )
        level_order = np.zeros(level_count, np.int64)
        level_order[levels] = np.arange(len(levels))
        return cls(
            averaging=(before + after) / 2,
            differencing=after - before if specification.split_time else None,
            cluster_ids=np.cumsum(np.diff(keys // level_count, prepend=-1) > 0) - 1,
            level_indices=level_order[keys % level_count],
            levels=levels,
            user_indices=user_indices,
            level_user_counts=np.bincount(rows.level_indices[first])[levels],
            exclusions=exclusions,
            omitted_levels=[
                specification.levels[index] for index in np.setdiff1d(level_sizes.nonzero(), levels)
            ],
        )

    @property
    def independent_count(self) -> int:
        """Return the number of users after merging duplicates."""
        return int(self.cluster_ids[-1]) + 1

    @cached_property
    def level_sizes(self) -> np.ndarray:
        """Return the number of observations in each of `levels`."""
        return np.bincount(self.level_indices)

    @property
    def is_clustered(self) -> bool:
        """Return whether a user has observations in several levels."""
        return self.independent_count < len(self.cluster_ids)

    def compute_outcomes(self, values: np.ndarray) -> np.ndarray:
        """Convert [outcomes, user rows] to [outcomes, observations]: means, or changes in a paired design."""
        return _apply_operator(self.averaging if self.differencing is None else self.differencing, values)


@dataclass(frozen=True)
class Design:
    """Regressors as [terms, observations]. The first `contrast_count` terms are those to test."""

    observations: Observations
    terms: np.ndarray
    contrast_count: int
    length_terms: np.ndarray | None  # what adjusting for length adds; None if it is collinear with a contrast
    slope_scale: float  # the standard deviation of a numeric `by`, whose term is standardized; otherwise 1
    unused_controls: list[str]  # those that pairing cancels

    @classmethod
    def from_observations(
        cls, observations: Observations, rows: UserRows, specification: Specification
    ) -> Self:
        """Build the terms. Raise InputError for a constant or collinear column, or too few observations."""
        by, intercept = specification.by, np.ones((1, len(observations.cluster_ids)))
        slope_scale, unused_controls = 1.0, []
        if by is None:
            blocks = {"--split-at": intercept}
        else:
            if by.levels:
                contrasts = observations.level_indices == np.arange(1, len(observations.levels))[:, None]
            else:
                values = _apply_operator(observations.averaging, rows.terms[by.name])
                _require_variation(values[0], by.name)
                slope_scale = values.std(ddof=1)
                contrasts = (values - values.mean()) / slope_scale
            blocks = {f"--by {by.name!r}": contrasts, "the intercept": intercept}
        for control in specification.controls:
            values = rows.terms[control.name]
            if _is_constant(values[:, observations.averaging.indices]).all():
                raise InputError(
                    f"--control {control.name!r} is constant among the users compared. Remove it."
                )
            block = _build_covariates(
                values, observations, specification, is_categorical=bool(control.levels)
            )
            blocks[f"--control {control.name!r}"] = block
            if not len(block):
                unused_controls.append(control.name)
        terms = np.concatenate(list(blocks.values()))
        if observations.independent_count < len(terms) + 2:
            raise InputError(
                f"Too few users: {observations.independent_count} independent observations for a regression "
                f"with {len(terms)} terms. Remove a --control, or add users."
            )
        _require_full_rank(terms, [name for name, block in blocks.items() for _ in block])
        contrast_count = len(next(iter(blocks.values())))
        lengths = _build_covariates(rows.words_per_post[None], observations, specification)
        length_terms = _select_length_terms(terms, contrast_count, lengths)
        return cls(observations, terms, contrast_count, length_terms, slope_scale, unused_controls)

    def list_term_sets(self) -> list[np.ndarray]:
        """List `terms` and, if adjusting for length adds any, `terms` with `length_terms`."""
        if self.length_terms is None or not len(self.length_terms):
            return [self.terms]
        return [self.terms, np.concatenate([self.terms, self.length_terms])]

    @cached_property
    def inverse_grams(self) -> list[np.ndarray]:
        """Return (X'X)^-1 for each term set. It is independent of the outcome, so all scores share it."""
        from statsmodels.regression.linear_model import OLS  # takes a second to import

        outcome = np.zeros(self.terms.shape[1])
        return [
            OLS(outcome, terms.T, hasconst=True).fit().normalized_cov_params
            for terms in self.list_term_sets()
        ]


def _select_levels(level_sizes: np.ndarray, specification: Specification) -> list[int]:
    """Return the indices of the levels to compare: the reference, then the others in their own order."""
    by, reference = specification.by, specification.reference_index
    requirement = f"A test needs {MIN_OBSERVATIONS} users with different texts"
    if not (by and by.levels):
        if level_sizes[0] < MIN_OBSERVATIONS:
            raise InputError(
                f"Too few users: {level_sizes[0]}. {requirement}, and with a value of every column."
            )
        return [0]
    largest = np.argsort(-level_sizes, kind="stable")[:MAX_LEVELS].tolist()
    if np.count_nonzero(level_sizes) == 1:
        raise InputError(
            f"--by {by.name!r} is constant: all the users compared have {by.levels[largest[0]]!r}. "
            "Choose a column that varies."
        )
    reference = largest[0] if reference is None else reference
    others = [index for index in largest if level_sizes[index] >= MIN_OBSERVATIONS and index != reference]
    if level_sizes[reference] < MIN_OBSERVATIONS or not others:
        # This message can be saved as a note, and the name of a small level could identify a user.
        other_size = np.delete(level_sizes, reference).max(initial=0)
        raise InputError(
            f"Too few users for --by {by.name!r}: the reference level has {level_sizes[reference]:,}, and "
            f"the largest other level has {other_size:,}. {requirement} in both. Choose another "
            "--reference, merge levels, or add users."
        )
    return [reference, *sorted(others[: MAX_LEVELS - 1])]


def _require_variation(values: np.ndarray, name: str) -> None:
    """Raise InputError unless enough `values` differ from the most frequent one to estimate a slope."""
    differing_count = len(values) - np.unique(values, return_counts=True)[1].max()
    if _is_constant(values):
        raise InputError(f"--by {name!r} is constant among the users compared. Choose a column that varies.")
    if differing_count < min(MIN_OBSERVATIONS, len(values) - 1):
        raise InputError(
            f"Too few users for --by {name!r}: only {differing_count} differ from its most frequent value, "
            f"and a slope needs {MIN_OBSERVATIONS}. Choose another column, or add users."
        )


def _build_covariates(
    values: np.ndarray,
    observations: Observations,
    specification: Specification,
    *,
    is_categorical: bool = False,
) -> np.ndarray:
    """Build one variable's terms: its mean if there is a `by`, and its change in a paired design.

    Changes are not centred, so that without `by` the intercept is the change at constant covariates.
    """
    blocks = []
    if specification.by:
        means = _apply_operator(observations.averaging, values)
        means = means[~_is_constant(means)]
        blocks.append(means - means.mean(axis=1, keepdims=True))
    if observations.differencing is not None:
        changes = _apply_operator(observations.differencing, values)
        magnitudes = np.abs(values).max(axis=1)
        blocks.append(changes[np.abs(changes).max(axis=1) > _CONSTANT_TOLERANCE * magnitudes])
    terms = np.concatenate([block[int(is_categorical) :] for block in blocks])  # one level is the baseline
    return terms / np.sqrt((terms**2).mean(axis=1, keepdims=True))


def _require_full_rank(terms: np.ndarray, names: list[str]) -> None:
    gram = terms @ terms.T
    for index in range(1, len(terms)):
        if (weights := _find_linear_combination(gram, index, list(range(index)))) is not None:
            involved = dict.fromkeys(names[other] for other in np.flatnonzero(np.abs(weights) > 1e-6))
            involved.pop("the intercept", None)
            raise InputError(
                f"{names[index]} is collinear with {' and '.join(involved) or 'the intercept'}, so their "
                "effects cannot be separated. Remove that control."
            )


def _select_length_terms(terms: np.ndarray, contrast_count: int, lengths: np.ndarray) -> np.ndarray | None:
    """Drop the `lengths` that the covariates determine. Return None if a contrast determines one."""
    combined = np.concatenate([terms, lengths])
    gram, selected = combined @ combined.T, list(range(len(terms)))
    for index in range(len(terms), len(combined)):
        if _find_linear_combination(gram, index, selected[contrast_count:]) is None:
            if _find_linear_combination(gram, index, selected) is not None:
                return None
            selected.append(index)
    return combined[selected[len(terms) :]] if len(selected) < terms.shape[1] else None


def _find_linear_combination(gram: np.ndarray, index: int, others: list[int]) -> np.ndarray | None:
    """Return the weights with which the terms `others` reproduce the term `index`, or None if they cannot."""
    weights = np.linalg.solve(gram[np.ix_(others, others)], gram[others, index])
    unexplained = 1 - weights @ gram[others, index] / gram[index, index]
    return weights if unexplained < _COLLINEARITY_TOLERANCE else None


def _is_constant(values: np.ndarray) -> np.ndarray:
    low, high = values.min(axis=-1).astype(float), values.max(axis=-1).astype(float)
    return high - low <= _CONSTANT_TOLERANCE * np.maximum(np.abs(low), np.abs(high))


def _apply_operator(operator: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    result = np.empty((len(values), operator.shape[0]))
    for index, row in enumerate(values):
        result[index] = operator @ row
    return result
