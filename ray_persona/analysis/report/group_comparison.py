"""The report's comparison of the largest groups."""

import numpy as np

from ray_persona.analysis.columns import ScoreColumn, list_score_columns
from ray_persona.analysis.compare.api import compute_comparison
from ray_persona.analysis.compare.design import MIN_OBSERVATIONS
from ray_persona.analysis.compare.estimation import describe_contrast
from ray_persona.analysis.compare.methods import describe_group_summaries
from ray_persona.analysis.compare.regression import ContrastFits, compute_welch_degrees_of_freedom
from ray_persona.analysis.compare.results import COHENS_D, Comparison, Row
from ray_persona.analysis.compare.tabulation import add_q_values, build_rows
from ray_persona.analysis.compare.variables import Specification, Variable, VariableSource
from ray_persona.analysis.report.groups import LargestGroups
from ray_persona.errors import InputError
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import to_matrix


def compare_groups(run: FinishedRun, groups: LargestGroups | None) -> Comparison:
    """Compare each of `groups` with the largest. Raise an InputError that says why if that is impossible."""
    if not run.record["group_columns"]:
        raise InputError(
            "Score with --group-by COLUMN, or run `ray-persona compare` and then `report` again."
        )
    if groups is None or len(groups.rows) < 2:
        raise InputError(
            f"A comparison needs two groups, and the run wrote {groups.total_count if groups else 0}."
        )
    if run.record["options"]["groups_only"]:
        comparison = _compare_summaries(run, groups)
    else:
        table_name = "users" if set(groups.key_columns) <= set(run.record["user_columns"]) else "posts"
        by = Variable.from_groups(
            groups.title, table_name, groups.rows.select(groups.key_columns), groups.names
        )
        comparison = compute_comparison(VariableSource(run), Specification(by))
    if groups.total_count > len(groups.rows):
        comparison.notes.insert(
            0, f"These are the largest {len(groups.rows)} of {groups.total_count:,} groups."
        )
    return comparison


def _compare_summaries(run: FinishedRun, groups: LargestGroups) -> Comparison:
    """Run Welch's t-tests on the rows of groups/, which are all that a --groups-only run has."""
    all_scores = list_score_columns(run)
    rows = [
        row
        for model, model_record in run.record["models"].items()
        if model_record["in_groups"]
        for index in range(1, len(groups.rows))
        for row in _test_summaries(groups, index, [score for score in all_scores if score.model == model])
    ]
    if not rows:
        raise InputError(
            f"Too few users: a test needs two groups of {MIN_OBSERVATIONS} scored users with different texts."
        )
    methods = describe_group_summaries(run, groups.title, groups.names[0], rows)
    return Comparison(f"Differences by {groups.title}", COHENS_D, add_q_values(rows), None, [], methods)


def _test_summaries(groups: LargestGroups, index: int, scores: list[ScoreColumn]) -> list[Row]:
    """Test the group at `index` against the first, on one model's `scores`."""
    pair = groups.rows.take([0, index])
    count_names = ("n_users", "n_independent", "n_effective")
    user_counts, counts, effective_counts = to_matrix(
        pair, [groups.get_count_column(scores[0].model, name) for name in count_names]
    )[:, :, None, None]
    if not (counts >= MIN_OBSERVATIONS).all():
        return []
    means, errors = (  # [2, scores, 1]
        to_matrix(pair, [score.name + suffix for score in scores]).T[:, :, None] for suffix in ("", "_se")
    )
    contrast = describe_contrast(groups.names[index], groups.names[0])
    contrast |= {"n_users": int(user_counts.sum()), "n_independent": int(counts.sum())}
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant score gives NaN, and has no row
        fits = ContrastFits(
            estimates=means[1] - means[0],
            errors=np.hypot(*errors),
            skew_adjusted_errors=np.full(means[0].shape, np.nan),
            error_types=np.full(means[0].shape, "Welch"),
            degrees_of_freedom=compute_welch_degrees_of_freedom(errors**2, counts),
            scales=np.sqrt((errors**2 * effective_counts * (counts - 1)).sum(axis=0) / (counts.sum() - 2)),
            omnibus_p=np.full(means[0].shape, np.nan),
        )
        return build_rows(scores, [contrast], fits, max_difference=1)
