"""The tests of a run's scores under a specification, one model at a time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ray_persona.analysis.columns import ScoreColumn, list_score_columns
from ray_persona.analysis.compare.design import Design, Observations
from ray_persona.analysis.compare.regression import fit_outcomes
from ray_persona.analysis.compare.results import Row
from ray_persona.analysis.compare.rows import (
    ModelUsers,
    UserRows,
    count_distinct,
    read_model_users,
    read_user_rows,
)
from ray_persona.analysis.compare.tabulation import add_q_values, build_rows
from ray_persona.analysis.compare.variables import Specification, VariableSource
from ray_persona.errors import InputError


@dataclass(frozen=True)
class ModelSample:
    """The users on which one model's scores were tested."""

    name: str
    users: ModelUsers
    is_valid: np.ndarray  # for each user row
    design: Design
    exclusions: dict[str, int]  # user counts, by reason
    constant_scores: list[str]  # those without residual variance, which have no row

    @property
    def user_count(self) -> int:
        """Return the number of users, duplicates included."""
        return len(self.design.observations.user_indices)

    @property
    def thin_count(self) -> int:
        """Return the number of users whose status is thin."""
        return int(self.users.is_thin[self.design.observations.user_indices].sum())


@dataclass(frozen=True)
class Estimation:
    """The table of a comparison, and the samples that it rests on."""

    specification: Specification  # with the reference level resolved
    user_rows: UserRows
    rows: list[Row]
    samples: list[ModelSample]
    skipped_models: dict[str, str]  # the reason, by name

    @classmethod
    def from_source(cls, source: VariableSource, specification: Specification) -> Self:
        """Test every score. Raise the first model's InputError if no model can be tested."""
        regressors = {variable.name for variable in specification.variables if variable.source == "users"}
        scores = [score for score in list_score_columns(source.run) if score.name not in regressors]
        models = source.run.record["models"]
        post_scores = [score for score in scores if not models[score.model]["per_user"]]
        user_rows = read_user_rows(source, specification, post_scores)
        has_partial_users = specification.split_time or (np.diff(user_rows.user_indices) == 0).any()
        samples: list[ModelSample] = []
        rows, skipped_models = [], {}
        for model in sorted(
            dict.fromkeys(score.model for score in scores), key=lambda name: models[name]["per_user"]
        ):
            try:
                if models[model]["per_user"] and has_partial_users:
                    raise InputError(
                        f"{model} scores a user's posts as a whole, so it cannot compare them between "
                        "periods or levels. Use a per-post model."
                    )
                model_scores = [score for score in scores if score.model == model]
                sample, model_rows = _test_model(source, specification, user_rows, model_scores, samples)
            except InputError as error:
                skipped_models[model] = str(error)
                continue
            samples.append(sample)
            rows += model_rows
            specification = replace(specification, reference_index=sample.design.observations.levels[0])
        if not samples:
            raise InputError(
                next(iter(skipped_models.values()), "Every score is a regressor. Remove a --control.")
            )
        return cls(specification, user_rows, add_q_values(rows), samples, skipped_models)

    @property
    def largest_sample(self) -> ModelSample:
        """Return the sample with the most users."""
        return max(self.samples, key=lambda sample: sample.user_count)


def compute_contrast_rows(
    design: Design,
    specification: Specification,
    outcomes: list[ScoreColumn],
    values: np.ndarray,
    *,
    is_sparse: bool = False,
) -> list[Row]:
    """Test the `values` [outcomes, user rows], and return rows without q values."""
    observations, by = design.observations, specification.by
    counts = {"n_users": len(observations.user_indices), "n_independent": observations.independent_count}
    suffix = ", after vs before" if specification.split_time else ""
    contrasts: list[Row]
    if by is None:
        contrasts, max_difference = (
            [{"contrast": "after vs before", "level": "after", "reference": "before"}],
            1.0,
        )
    elif by.levels:
        reference, *levels = (by.levels[index] for index in observations.levels)
        contrasts = [describe_contrast(level, reference, suffix) for level in levels]
        max_difference = 2.0 if specification.split_time else 1.0
    else:
        contrasts, max_difference = [{"contrast": f"slope of {by.name}{suffix}"}], np.inf
    fits = fit_outcomes(design, values, is_sparse=is_sparse)
    contrasts = [contrast | counts for contrast in contrasts]
    return build_rows(outcomes, contrasts, *fits, max_difference=max_difference)


def describe_contrast(level: str, reference: str, suffix: str = "") -> Row:
    """Return the columns that identify the contrast of two levels."""
    return {"contrast": f"{level} vs {reference}{suffix}", "level": level, "reference": reference}


def _test_model(
    source: VariableSource,
    specification: Specification,
    user_rows: UserRows,
    scores: list[ScoreColumn],
    previous_samples: list[ModelSample],
) -> tuple[ModelSample, list[Row]]:
    model = scores[0].model
    values, users = user_rows.read_scores(source, scores), read_model_users(source, model)
    is_valid = np.isfinite(values).all(axis=0)
    scored_count = count_distinct(user_rows.user_indices[is_valid])
    if len(is_valid) and not scored_count:
        raise InputError(
            f"Too few users: {model} scored none of them, because it does not read their language. "
            "Score again with another model, or with --languages."
        )
    exclusions = {
        "without a post in the model's languages": count_distinct(user_rows.user_indices) - scored_count
    }
    if specification.exclude_thin:
        is_valid &= ~users.is_thin[user_rows.user_indices]
        exclusions["with too little text"] = scored_count - count_distinct(user_rows.user_indices[is_valid])
    design = _find_design(previous_samples, is_valid, users) or Design.from_observations(
        Observations.from_rows(user_rows, is_valid, users.observation_ids, specification),
        user_rows,
        specification,
    )
    rows = compute_contrast_rows(design, specification, scores, values)
    if not rows:
        raise InputError(
            f"Every score of {model} is constant, or is determined exactly by the regressors, so it has no "
            "standard error. Use another model, or add users."
        )
    tested_names = {row["score"] for row in rows}
    constant_scores = [score.name for score in scores if score.name not in tested_names]
    exclusions = user_rows.exclusions | exclusions | design.observations.exclusions
    nonzero_exclusions = {reason: count for reason, count in exclusions.items() if count}
    return ModelSample(model, users, is_valid, design, nonzero_exclusions, constant_scores), rows


def _find_design(samples: list[ModelSample], is_valid: np.ndarray, users: ModelUsers) -> Design | None:
    """Return the design of a sample with the same user rows and the same duplicates, if there is one."""
    for sample in samples:
        has_same_rows = np.array_equal(sample.is_valid, is_valid)
        if has_same_rows and np.array_equal(sample.users.observation_ids, users.observation_ids):
            return sample.design
    return None
