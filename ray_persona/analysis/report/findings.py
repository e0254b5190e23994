"""The data that the report's templates render, computed from a run one file at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ray_persona.analysis.accuracy import AccuracyResult, list_accuracy_results
from ray_persona.analysis.columns import ScoreColumn, list_score_columns, read_column_names
from ray_persona.analysis.compare.files import read_saved_comparisons
from ray_persona.analysis.compare.results import Comparison
from ray_persona.analysis.report.activity import DateHistogram, compute_post_count_histogram
from ray_persona.analysis.report.group_comparison import compare_groups
from ray_persona.analysis.report.groups import LargestGroups, Trends
from ray_persona.analysis.report.projection import PCAProjection
from ray_persona.analysis.report.sample import sample_posts
from ray_persona.analysis.report.scores import Population
from ray_persona.analysis.report.text_correlates import TextCorrelates, find_text_correlates
from ray_persona.errors import InputError
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import to_matrix

_MAX_PLOTTED_SCORES = 10  # per model
_MAX_CORRELATION_SCORES = 24


@dataclass(frozen=True)
class ModelSection:
    """The data for one model's section of the report."""

    name: str
    record: dict[str, Any]  # the model's entry in run.json
    scores: list[
        ScoreColumn
    ]  # in the model's order, or by descending mean if it has many labels or categories
    accuracy_results: list[AccuracyResult]
    median_reliability: float | None
    length_correlations: dict[ScoreColumn, float]  # by descending magnitude

    @property
    def score_kind(self) -> str:
        """Return what a score is: "percentage", "probability", or "value" on the labels' scale."""
        if self.record["architecture"] == "dictionary":
            return "percentage"
        return "value" if self.record["task"] == "traits" else "probability"

    @property
    def plotted_scores(self) -> list[ScoreColumn]:
        """Return the scores that get a panel in each chart."""
        return self.scores[:_MAX_PLOTTED_SCORES]


class ReportData:
    """The templates' `data`. They access it by attribute name, which no type checker verifies."""

    def __init__(self, run: FinishedRun) -> None:
        self.run = run
        self.record = run.record
        self.date_histogram = DateHistogram.from_run(run)
        self.post_count_histogram = compute_post_count_histogram(run)
        self.population = Population.from_run(run)
        self.groups = LargestGroups.from_run(run)
        self.trends = Trends.from_run(run, self.groups)
        self.models = [self._build_section(name, record) for name, record in self.record["models"].items()]
        self._per_post_models = [model for model in self.models if not model.record["per_user"]]
        self._post_columns = read_column_names(run, "posts")
        self._text_columns = self.record["text_columns"]
        self.group_comparison: Comparison | None = None
        try:
            self.group_comparison = compare_groups(run, self.groups)
        except InputError as error:
            self._group_comparison_error = str(error)

    @cached_property
    def saved_comparisons(self) -> dict[str, Comparison]:
        """Read the comparisons that `compare` saved, by the stem of their file names."""
        return read_saved_comparisons(self.run)

    @cached_property
    def omissions(self) -> dict[str, str]:
        """Explain, by the title of each part that the page lacks, what it needs."""
        options, omissions = self.record["options"], {}
        if not self.group_comparison:
            omissions["Differences between groups"] = self._group_comparison_error
        if not self.trends:
            omissions["Scores over time"] = (
                "No period has enough users with timed posts and per-post scores."
                if options["period"]
                else "Score with --period."
            )
        if options["groups_only"]:
            title = "Distributions, correlations, post length, words and vectors"
            return omissions | {
                title: "They need rows about users or posts, which --groups-only does not write."
            }
        if not self.record["users"]:
            omissions["Reliability"] = "It compares halves of a user's posts, and the run has no users."
        if not self.text_correlates:
            omissions["Words and example posts"] = (
                "Too few scored posts have enough words."
                if self._text_columns
                else "They need the text, which --pseudonymise does not allow."
                if options["pseudonymise"]
                else "Score with --keep text."
            )
        if not any(map(self.compute_projection, self.models)):
            omissions["Post vectors"] = (
                "No model gave enough distinct vectors."
                if options["embeddings"]
                else "Score with --embeddings."
            )
        if len(self.correlation_scores) < 2:
            omissions["Correlations"] = "They need two scores with values."
        return omissions

    @cached_property
    def duplicate_user_counts(self) -> list[int]:
        """Count, in each of the largest groups, the users who repeat another user's set of texts."""
        model_names = [model.name for model in self.models if model.record["in_groups"]]
        return self.groups.count_duplicate_users(model_names) if self.groups and model_names else []

    @cached_property
    def correlation_scores(self) -> list[ScoreColumn]:
        """Select the scores of the correlation matrix, with an equal limit for each model."""
        max_per_model = max(_MAX_CORRELATION_SCORES // len(self.models), 2)
        scores = [score for model in self.models for score in model.plotted_scores[:max_per_model]]
        return [score for score in scores if score in self.population.distributions][:_MAX_CORRELATION_SCORES]

    @cached_property
    def sample(self) -> pa.Table | None:
        """Sample the posts, or return None if they have neither text nor vectors."""
        vector_columns = [
            name for model in self.models if (name := f"{model.name}_vector") in self._post_columns
        ]
        if not self._post_columns or not (vector_columns or self._text_columns):
            return None
        score_columns = [score.name for model in self._per_post_models for score in model.plotted_scores]
        return sample_posts(self.run, [*score_columns, *vector_columns], self._text_columns)

    @cached_property
    def text_correlates(self) -> dict[ScoreColumn, tuple[TextCorrelates, TextCorrelates]]:
        """Find the correlates of high and of low values of each plotted score, if the run kept the text."""
        if self.sample is None or not self._text_columns:
            return {}
        scores = [score for model in self.models for score in model.plotted_scores]
        scores = [score for score in scores if score in self.population.distributions]
        return find_text_correlates(self.run, self.sample, scores)

    def compute_projection(self, model: ModelSection) -> PCAProjection | None:
        """Project the sampled post vectors of `model`, or return None if the run has none."""
        vector_column = f"{model.name}_vector"
        if not self.sample or vector_column not in self._post_columns:
            return None
        return PCAProjection.from_sample(self.sample, vector_column)

    def _build_section(self, name: str, model_record: dict[str, Any]) -> ModelSection:
        scores = [score for score in list_score_columns(self.run) if score.model == name]
        if len(scores) > _MAX_PLOTTED_SCORES and (
            model_record["task"] != "traits" or model_record["architecture"] == "dictionary"
        ):
            scores.sort(key=lambda score: -self._compute_prevalence(score))
        reliabilities = [
            value for score in scores if (value := self.record["reliability"].get(score.name)) is not None
        ]
        median_reliability = float(np.median(reliabilities)) if reliabilities else None
        correlations = [
            (score, r)
            for score in scores
            if (r := self.population.compute_length_correlation(score)) is not None
        ]
        correlations.sort(key=lambda item: -abs(item[1]))
        return ModelSection(
            name,
            model_record,
            scores,
            list_accuracy_results(model_record),
            median_reliability,
            dict(correlations),
        )

    def _compute_prevalence(self, score: ScoreColumn) -> float:
        """Return a sort key: the mean, or in a --groups-only run the sum over groups or periods."""
        if distribution := self.population.distributions.get(score):
            return distribution.mean
        rows = self.groups.rows if self.groups else self.trends.series[0][1] if self.trends else None
        return float(np.nansum(to_matrix(rows, [score.name]))) if rows else 0
