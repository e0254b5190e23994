"""The report's statistics, compared with pandas, SciPy and scikit-learn."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn.decomposition import PCA

import ray_persona
from ray_persona.analysis import accuracy
from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.report import sample, scores
from ray_persona.analysis.report.findings import ReportData
from ray_persona.analysis.report.groups import Trends
from ray_persona.analysis.report.scores import Population
from ray_persona.analysis.report.text_correlates import find_text_correlates
from ray_persona.models.config import STARTERS_DIRECTORY
from ray_persona.profiles.run import FinishedRun
from tests.analysis.markup_corpus import GROUPS, make_markup_corpus
from tests.factories import make_posts_table

JOY = ScoreColumn("m_joy", "m")


@pytest.fixture(scope="module")
def report_data(full_run):
    run = FinishedRun.open(full_run)
    assert len(run.list_files("users")) > 1
    return ReportData(run)


@pytest.fixture(scope="module")
def ok_users(full_run):
    users = pd.read_parquet(full_run / "users")
    assert (users.big5_status == "thin").any()
    return users[users.big5_status == "ok"]


def test_distributions_exclude_thin_users(report_data, ok_users):
    assert len(report_data.population.distributions) == 5 + 4 + 12
    for score, distribution in report_data.population.distributions.items():
        values = ok_users[score.name].astype(float)
        assert distribution.count == len(values)
        assert [distribution.mean, distribution.std] == pytest.approx([values.mean(), values.std()], rel=1e-5)
        assert distribution.compute_percentiles(5, 50) == pytest.approx(
            values.quantile([0.05, 0.5]).to_numpy(), abs=1e-6
        )


def test_sampling_keeps_means_exact(report_data, monkeypatch):
    monkeypatch.setattr(scores, "MAX_SAMPLED_ROWS", 10)
    population = Population.from_run(report_data.run)
    assert population.is_sampled
    for score, distribution in population.distributions.items():
        assert 3 < len(distribution.values) == len(distribution.sample) < 20
        assert distribution.mean == report_data.population.distributions[score].mean


def test_correlations_match_pandas(report_data, ok_users):
    expected = ok_users[[score.name for score in report_data.correlation_scores]].corr().to_numpy()
    lower_triangle = np.tril_indices(len(expected), -1)
    assert report_data.population.compute_correlations(report_data.correlation_scores)[
        lower_triangle
    ] == pytest.approx(expected[lower_triangle], abs=1e-5)


def test_activity_histograms(report_data):
    corpus = make_markup_corpus()
    assert (
        report_data.date_histogram.post_counts.tolist()
        == corpus.groupby(corpus.created_at.dt.month).size().tolist()
    )
    assert report_data.post_count_histogram.tolist() == [0, 3, 0, 19, 18]


def test_length_correlations_match_pandas(report_data, ok_users):
    lengths = ok_users.n_words / ok_users.n_posts
    for model in report_data.models:
        assert len(model.length_correlations) == len(model.scores)
        for score, r in model.length_correlations.items():
            assert r == pytest.approx(ok_users[score.name].corr(lengths, "spearman"))


def test_group_section_equals_compare(report_data, full_run):
    assert report_data.groups.names == GROUPS
    rows = pd.DataFrame(report_data.group_comparison.rows).set_index(["score", "contrast"]).sort_index()
    expected = ray_persona.compare(full_run, by="<u>community", no_save=True).to_pandas()
    assert len(rows) == 2 * (5 + 4 + 12)
    pd.testing.assert_frame_equal(rows, expected.set_index(["score", "contrast"]).sort_index())


def test_groups_only_section_matches_welch_test(score_in_process, tmp_path):
    posts = make_posts_table(36, 3).to_pandas()
    posts["community"] = np.array(list("aaaabbbcccab"))[posts.user_id.str[4:].astype(int) % 12]
    posts["community"] = posts.community.mask(posts.user_id.isin(["user0", "user1"]), "c")
    for name, options in (("full", {}), ("public", {"groups_only": True})):
        score_in_process(posts, tmp_path / name, models=["big5"], group_by="community", **options)
    scored_posts = pd.read_parquet(tmp_path / "full/posts")
    rows = ReportData(FinishedRun.open(tmp_path / "public")).group_comparison.rows
    assert len(rows) == 2 * 5
    for row in rows:
        means = (
            scored_posts[row["score"]]
            .astype(float)
            .groupby([scored_posts.community, scored_posts.user_id])
            .mean()
        )
        first, second = means[row["level"]], means[row["reference"]]
        result = stats.ttest_ind(first, second, equal_var=False)
        pooled_std = np.average([first.var(), second.var()], weights=[len(first) - 1, len(second) - 1]) ** 0.5
        assert [row["low"], row["high"]] == pytest.approx(result.confidence_interval(), abs=row["se"] / 50)
        assert row["p"] == pytest.approx(result.pvalue, abs=0.01)
        assert row["effect_size"] == pytest.approx((first.mean() - second.mean()) / pooled_std, abs=0.01)


def test_downsampling_weights_periods_by_user_count():
    days = np.arange(90)
    means, users = np.where(days == 1, np.nan, days % 3), np.where(days == 1, 0, 1 + days % 3)
    columns = {"period": days.astype("datetime64[D]"), "m_n_users": users}
    rows = pa.table(columns | {JOY.name + suffix: means for suffix in ("", "_low", "_high")})
    mean_days, averages, lows, _ = Trends([("all", rows)]).compute_curve(rows, JOY)
    assert mean_days[:2] == pytest.approx([6 / 4, 26 / 6]) and averages == pytest.approx(
        [6 / 4] + [8 / 6] * 29
    )
    assert np.isnan(lows).all()
    assert Trends([("all", rows[30:])]).compute_curve(rows[30:], JOY)[2].tolist() == means[30:].tolist()


def test_projection_matches_sklearn_pca(report_data):
    projection = report_data.compute_projection(report_data.models[0])
    pca = PCA(2)
    expected = pca.fit_transform(np.array(projection.posts["big5_vector"].to_pylist()))
    assert np.abs(projection.points) == pytest.approx(np.abs(expected), abs=1e-6)
    assert projection.explained_variance_ratio == pytest.approx(pca.explained_variance_ratio_)


@pytest.mark.parametrize("target_count", [200, 400])
def test_post_sample_is_bounded_and_capped_per_user(report_data, monkeypatch, target_count):
    monkeypatch.setattr(sample, "TARGET_POST_COUNT", target_count)
    posts = sample.sample_posts(report_data.run, ["post_id"]).to_pandas()
    assert target_count / 2 < len(posts) < target_count * 1.5
    assert posts.writer.value_counts().max() == 25 and posts.post_id.is_unique


def make_scored_posts(score_texts):
    posts = make_posts_table(40, 20).to_pandas()
    return pa.table({"writer": posts.user_id, "text": posts.text, JOY.name: score_texts(posts.text)})


def test_correlates_recover_known_words_and_categories():
    posts = make_scored_posts(
        lambda texts: texts.str.count("(?i)money") - texts.str.count("(?i)friend") * 1.0
    )
    high, low = find_text_correlates(
        None, posts.cast(pa.schema({"writer": "string", "text": "string", "m_joy": "float"})), [JOY]
    )[JOY]
    assert (high.words[0][0], high.categories[0][0], low.words[0][0]) == ("money", "money", "friend")
    assert high.posts[0][1] == max(posts[JOY.name].to_pylist())
    assert all("money" in text.lower() for text, _ in high.posts)
    assert all("friend" in text.lower() for text, _ in low.posts)


def test_correlates_ignore_skewed_noise():
    rng, false_positive_count = np.random.default_rng(0), 0
    posts = make_scored_posts(lambda texts: np.zeros(len(texts))).to_pandas()
    texts = posts.text + [f" rare{index}" for index in rng.integers(100, size=len(posts))]
    noise = {f"m_{index}": rng.lognormal(0, 3, len(posts)) for index in range(20)}
    table = pa.table({"writer": posts.writer.tolist(), "text": texts.tolist(), **noise})
    for high, low in find_text_correlates(None, table, [ScoreColumn(name, "m") for name in noise]).values():
        false_positive_count += bool(high.words or low.words)
    assert false_positive_count <= 3


def test_per_user_correlates_aggregate_by_writer(run_copy):
    corpus = make_markup_corpus()
    coffee = corpus.text.str.count("(?i)coffee").groupby(corpus.user_id).mean()
    for file in (run_copy / "users").iterdir():
        users = pq.read_table(file).to_pandas()
        users.assign(mbti_thinking=users.user_id.map(coffee)).to_parquet(file)
    high, _ = ReportData(FinishedRun.open(run_copy)).text_correlates[ScoreColumn("mbti_thinking", "mbti")]
    assert high.words[0][0] == "coffee"


def describe_accuracy(task, tests=(), **metrics):
    estimates = {
        name: dict(zip(("value", "low", "high", "baseline"), row, strict=True))
        for name, row in metrics.items()
    }
    result = {"people": 1200, "cases": 5000, "metrics": estimates, "targets": {}}
    record = {"dev": result, "tests": dict.fromkeys(tests, result)}
    (accuracy_result,) = accuracy.list_accuracy_results({"task": task, "metrics": record})
    return accuracy_result.describe_result()


def test_accuracy_descriptions():
    x, y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], 200_000).T
    concordance = np.mean(np.diff(x) * np.diff(y) > 0)
    description = describe_accuracy("traits", ["Essays"], r=(0.3, 0.25, 0.35, 0))
    assert f"about {concordance:.0%} of the time" in description and "1,200 people" in description
    assert "does not show" not in description and "optimistic" not in description

    description = describe_accuracy("types", auc=(0.55, 0.49, 0.61, 0.5))
    assert (
        "55% of the time" in description
        and "does not show that it beats" in description
        and "optimistic" in description
    )

    description = describe_accuracy(
        "labels", ["Test"], micro_f1=(0.6, 0.5, 0.7, 0.3), precision=[0.7] * 4, recall=[0.52] * 4
    )
    assert (
        "70% of the labels that it gave" in description
        and "found 52%" in description
        and "gets 0.30" in description
    )


def test_mbti_headline_is_the_figure_in_the_readme():
    metrics = json.loads((STARTERS_DIRECTORY / "mbti/metrics.json").read_text())
    (result,) = accuracy.list_accuracy_results({"task": "types", "metrics": metrics})
    headline = f"AUC {result.primary_metric['value']:.2f}".replace("0.", ".")
    assert f"| {headline} on" in (STARTERS_DIRECTORY.parents[1] / "README.md").read_text()


def test_agreement_with_a_teacher_is_not_accuracy():
    dev_result = {"reference": "teacher", "metrics": {"r": {"value": 0.9}}}
    assert accuracy.list_accuracy_results({"task": "traits", "metrics": {"dev": dev_result}}) == []
