"""The distributions of a run's scores over users or posts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import stats

from ray_persona.analysis.columns import ScoreColumn, list_score_columns
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import to_matrix
from ray_persona.profiles.users import OK
from ray_persona.tasks.metrics import compute_correlation, divide_safely

MIN_SAMPLE_SIZE = 5  # for a correlation, or for a distribution over users
MAX_SAMPLED_ROWS = 100_000
_MAX_SAMPLED_CELLS = 5_000_000


@dataclass(frozen=True)
class ScoreDistribution:
    """The exact count, mean and standard deviation of one score, and a random sample of its values."""

    count: int
    mean: float
    std: float
    sample: np.ndarray  # aligned across scores, with NaN where a row lacks this score

    @property
    def values(self) -> np.ndarray:
        """Return the sample without NaN."""
        return self.sample[~np.isnan(self.sample)]

    def compute_percentiles(self, *ranks: float) -> Any:
        """Compute the sample's percentiles at `ranks` (0 to 100), or NaN if it is empty."""
        return np.percentile(self.values, ranks) if len(self.values) else np.full(len(ranks), np.nan)


@dataclass(frozen=True)
class Population:
    """The score distributions over users with status OK, or over posts if those users are too few."""

    unit: str  # "users" or "posts"
    distributions: dict[ScoreColumn, ScoreDistribution]  # omits scores that have no value
    words_per_post: np.ndarray  # aligned with each distribution's `sample`
    is_sampled: bool

    @classmethod
    def from_run(cls, run: FinishedRun) -> Self:
        """Compute the distributions in one pass over users/ or posts/."""
        max_ok_count = max(model["statuses"][OK] or 0 for model in run.record["models"].values())
        if max_ok_count >= MIN_SAMPLE_SIZE and run.list_files("users"):
            unit, row_count = "users", max_ok_count
            scores = list_score_columns(run)
            tables = read_ok_user_scores(run, scores, extra_columns=("n_words", "n_posts"))
        else:
            unit, row_count = "posts", run.record["posts_scored"]
            scores = list_score_columns(run, per_user=False)
            tables = run.read("posts", ["n_words", *(score.name for score in scores)])
        if not scores:
            return cls(unit, {}, np.zeros(0), False)
        sample_fraction = min(MAX_SAMPLED_ROWS, _MAX_SAMPLED_CELLS / len(scores)) / max(row_count, 1)
        return cls(unit, *_compute_distributions(tables, scores, sample_fraction), sample_fraction < 1)

    def compute_length_correlation(self, score: ScoreColumn) -> float | None:
        """Compute Spearman's correlation of `score` with words per post, or None if it is undefined."""
        if score not in self.distributions:
            return None
        distribution = self.distributions[score]
        values, lengths = distribution.values, self.words_per_post[~np.isnan(distribution.sample)]
        if len(values) < MIN_SAMPLE_SIZE or not (np.ptp(values) and np.ptp(lengths)):
            return None
        return float(stats.spearmanr(values, lengths).statistic)

    def compute_correlations(self, scores: list[ScoreColumn]) -> np.ndarray:
        """Compute the lower triangle of Pearson's r over pairwise complete rows. Undefined cells are NaN."""
        values = np.array([self.distributions[score].sample for score in scores], np.float64).T
        is_valid, values = ~np.isnan(values), np.nan_to_num(values)
        matrix = np.full((len(scores), len(scores)), np.nan)
        for index in range(1, len(scores)):
            is_complete = is_valid[:, :index] & is_valid[:, [index]]
            r = compute_correlation(values[:, :index], values[:, [index]], is_complete)
            is_defined = (is_complete.sum(axis=0) >= MIN_SAMPLE_SIZE) & (r != 0)  # 0 for a constant score
            matrix[index, :index] = np.where(is_defined, r, np.nan)
        return matrix


def read_ok_user_scores(
    run: FinishedRun, scores: list[ScoreColumn], extra_columns: tuple[str, ...] = ()
) -> Iterator[pa.Table]:
    """Read `scores` from each file of users/, with null where the model's status is not OK."""
    status_columns = {score.model: f"{score.model}_status" for score in scores}
    for users in run.read(
        "users", [*extra_columns, *status_columns.values(), *(score.name for score in scores)]
    ):
        is_ok = {model: pc.equal(users[column], OK) for model, column in status_columns.items()}
        columns = {score.name: pc.if_else(is_ok[score.model], users[score.name], None) for score in scores}
        yield pa.table({name: users[name] for name in extra_columns} | columns)


def _compute_distributions(
    tables: Iterator[pa.Table], scores: list[ScoreColumn], sample_fraction: float
) -> tuple[dict[ScoreColumn, ScoreDistribution], np.ndarray]:
    """Return the distributions, and the words per post of the sampled rows."""
    rng = np.random.default_rng(0)
    totals = np.zeros((3, len(scores)))
    samples = [np.zeros((len(scores), 0), np.float32)]
    lengths = [np.zeros(0)]
    for table in tables:
        values = to_matrix(table, [score.name for score in scores]) if len(table) else samples[0]
        is_valid = ~np.isnan(values)
        is_selected = is_valid.any(axis=0) & (rng.random(len(table)) < sample_fraction)
        samples.append(values[:, is_selected].astype(np.float32))
        post_counts = table["n_posts"].to_numpy() if "n_posts" in table.column_names else 1
        lengths.append((table["n_words"].to_numpy() / post_counts)[is_selected])
        values[~is_valid] = 0
        totals += [is_valid.sum(axis=1), values.sum(axis=1), np.einsum("cr,cr->c", values, values)]
    counts, sums, sums_of_squares = totals
    means = divide_safely(sums, counts)
    stds = np.sqrt(divide_safely(np.maximum(sums_of_squares - sums * means, 0), counts - 1))
    rows = zip(scores, counts, means, stds, np.concatenate(samples, axis=1), strict=True)
    distributions = {
        score: ScoreDistribution(int(count), mean, std, sample)
        for score, count, mean, std, sample in rows
        if count
    }
    return distributions, np.concatenate(lengths)
