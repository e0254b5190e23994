"""The statistics of users, periods and groups, against pandas or SciPy applied to `posts/`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon

import ray_persona
from ray_persona.models.config import read_config
from ray_persona.profiles.groups import build_observations, compute_model_columns, sum_observations
from ray_persona.profiles.observations import ROW_FINGERPRINT, merge_duplicates
from ray_persona.profiles.sums import compute_sum_terms, sum_by_keys
from ray_persona.text.normalization import mask_texts
from ray_persona.text.sampling import compute_sample_keys
from ray_persona.text.tokenization import split_words
from tests.factories import EMOTIONS, TRAITS, WORDS, make_posts_table
from tests.scoring.corpora import read_output_table, read_record

COLUMNS = [f"big5_{trait}" for trait in TRAITS] + [f"emotion_{label}" for label in EMOTIONS]


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), atol=1e-6, rtol=1e-5)


def add_suffix(suffix):
    return [column + suffix for column in COLUMNS]


@pytest.fixture(scope="module")
def posts(reference_output):
    posts = read_output_table(reference_output, "posts").astype(dict.fromkeys(COLUMNS, float))
    return posts.assign(period=posts.created_at.dt.tz_localize(None).dt.to_period("M").dt.start_time)


@pytest.fixture(scope="module")
def users(reference_output):
    return read_output_table(reference_output, "users").set_index("user_id")


def test_user_means_and_errors_match_posts(posts, users):
    by_user = posts.groupby("user_id")
    assert_close(users[COLUMNS], by_user[COLUMNS].mean())
    assert_close(users[add_suffix("_se")], by_user[COLUMNS].sem())
    assert users.n_posts.to_dict() == by_user.size().to_dict()
    assert users.n_words.to_dict() == by_user.n_words.sum().to_dict()
    assert users.big5_n_posts.to_dict() == by_user.big5_openness.count().to_dict()


def test_estimates_shrink_with_few_posts(users):
    ok = users[users.big5_status == "ok"]
    assert_close(
        ok.big5_openness_estimate, 0.1 + 0.8 * ok.big5_n_posts / (ok.big5_n_posts + 12) * ok.big5_openness
    )


@pytest.mark.parametrize("column", ["big5_openness", "mbti_thinking", "emotion_joy"])
def test_percentiles_rank_ok_users(users, column):
    ok = users[users.big5_status == "ok"]
    assert len(ok) == 25
    assert_close(ok[f"{column}_percentile"], stats.percentileofscore(ok[column], ok[column], kind="mean"))


def test_norms_come_from_an_earlier_run(
    score_in_process, reference_output, users, output_directory, tiny_models
):
    new_posts = make_posts_table(3, 20, seed=5).to_pandas()
    score_in_process(new_posts, output_directory, norms=reference_output)
    ranked, earlier = read_output_table(output_directory, "users"), users[users.big5_status == "ok"]
    assert_close(
        ranked.big5_openness_percentile,
        stats.percentileofscore(earlier.big5_openness, ranked.big5_openness, "mean"),
    )
    row = ray_persona.load(tiny_models["big5"], "fp32", norms=reference_output).profile(new_posts.text[:20])
    assert row["big5_openness_percentile"] == ranked.big5_openness_percentile[0]


def test_period_means_and_errors_match_posts(posts, reference_output):
    periods, by_period = read_output_table(reference_output, "periods"), posts.groupby(["user_id", "period"])
    assert list(zip(periods.user_id, pd.to_datetime(periods.period), strict=True)) == list(
        by_period.size().index
    )
    assert_close(periods[COLUMNS], by_period[COLUMNS].mean())
    assert_close(periods[add_suffix("_se")], by_period[COLUMNS].sem())
    assert_close(periods.n_posts, by_period.size())


def test_week_starts_on_monday(score_in_process, output_directory):
    times = ["2024-01-07T23:59Z", "2024-01-08T00:00Z", "2024-01-08T00:30+02:00"]
    score_in_process(
        pd.DataFrame({"user_id": "u", "text": list("abc"), "created_at": times}),
        output_directory,
        period="week",
    )
    periods = read_output_table(output_directory, "periods")
    assert dict(zip(periods.period.astype(str), periods.n_posts, strict=True)) == {
        "2024-01-01": 2,
        "2024-01-08": 1,
    }


@pytest.mark.parametrize(("table", "keys"), [("groups", ["community"]), ("trends", ["community", "period"])])
def test_group_statistics_match_user_means(posts, users, reference_output, table, keys):
    groups = read_output_table(reference_output, table)
    means = posts.groupby([*keys, "user_id"])[COLUMNS].mean().groupby(keys)
    low, high = stats.t.interval(0.95, means.count() - 1, means.mean(), means.sem())
    is_probability = np.char.startswith(COLUMNS, "emotion")
    low, high = (np.where(is_probability, np.clip(end, 0, 1), end) for end in (low, high))
    for suffix, expected in {"": means.mean(), "_se": means.sem(), "_low": low, "_high": high}.items():
        assert_close(groups[add_suffix(suffix)], expected)
    assert_close(groups.n_users, means.size())
    assert_close(groups.n_posts, posts.groupby(keys).size())
    scored = posts.dropna(subset="big5_openness")
    thin_users = scored.user_id.where(scored.user_id.map(users.big5_status) == "thin")
    assert_close(groups.big5_n_thin_users, thin_users.groupby([posts[key] for key in keys]).nunique())


@pytest.mark.parametrize(("copy_count", "max_coverage"), [(1, 0.958), (3, 0.97), (30, 1)])
def test_group_intervals_have_nominal_coverage(tiny_models, copy_count, max_coverage):
    """The first user of each group appears `copy_count` times."""
    config, rng = read_config(tiny_models["big5"]), np.random.default_rng(0)
    group_count, group_size = 2000, 8
    user_indices = np.repeat(
        np.arange(group_count * group_size), rng.integers(1, 30, group_count * group_size)
    )
    scores = (
        0.3
        + rng.normal(size=(5, group_count * group_size))[:, user_indices]
        + rng.normal(0, 2, (5, len(user_indices)))
    )
    terms = compute_sum_terms(pa.table(list(scores), config.score_columns), config)
    posts = pa.table(
        {
            "user_id": user_indices,
            "group": user_indices // group_size,
            "all:posts": np.ones_like(user_indices),
            **terms,
        }
    )
    user_sums = sum_by_keys(posts, ["user_id", "group"])
    indices = np.arange(len(user_sums))
    user_sums = user_sums.take(np.repeat(indices, np.where(indices % group_size, 1, copy_count)))
    observations = build_observations(user_sums, config, ["group"], *[user_sums["user_id"]] * 2)
    observations = merge_duplicates(observations.drop_columns(ROW_FINGERPRINT), ["group"])
    sums = sum_observations(observations, config, ["group"]).append_column("thin:big5", [[0] * group_count])
    rows = pa.table(compute_model_columns(sums, config)).to_pandas()
    covered = [(rows[f"{name}_low"] < 0.3) & (rows[f"{name}_high"] > 0.3) for name in config.score_columns]
    assert 0.942 < np.mean(covered) < max_coverage


def compute_expected_reliability(first_half, second_half):
    r = stats.pearsonr(first_half, second_half).statistic
    return pytest.approx(2 * r / (1 + r), abs=1e-3)


def test_split_half_reliability(posts, users, reference_output):
    ok = posts[posts.user_id.map(users.big5_status) == "ok"]
    halves = (
        ok.groupby(["user_id", ok.text_hash.map(lambda digits: int(digits, 16) % 2)])[COLUMNS]
        .mean()
        .unstack()
    )
    record = read_record(reference_output)
    for column in COLUMNS:
        assert record["reliability"][column] == compute_expected_reliability(
            halves[column][0], halves[column][1]
        )
    (band,) = record["models"]["big5"]["reliability_by_posts"]
    band_halves = halves.big5_openness[users.big5_n_posts.between(16, 31)[halves.index]]
    assert (band["min_posts"], band["max_posts"], band["users"]) == (16, 31, len(band_halves))
    assert band["reliability"]["big5_openness"] == compute_expected_reliability(
        band_halves[0], band_halves[1]
    )


def test_per_user_reliability_uses_sample_halves(score_in_process, output_directory, tiny_models):
    frame, model = make_posts_table(8, 60).to_pandas(), ray_persona.load(tiny_models["mbti"], "fp32")
    record = score_in_process(frame, output_directory, models=["mbti"])
    halves = []
    for _, texts in frame.groupby("user_id").text:
        sample = texts.to_numpy()[np.argsort(compute_sample_keys(mask_texts(pa.array(texts.tolist()))))[:50]]
        halves.append([model.profile(sample[start::2])["mbti_thinking"] for start in (0, 1)])
    assert record["reliability"]["mbti_thinking"] == compute_expected_reliability(*np.transpose(halves))


def test_distance_matches_jensen_shannon(score_in_process, output_directory):
    frame = make_posts_table(4, 20).to_pandas()
    distance = score_in_process(frame, output_directory, models=["big5"])["models"]["big5"]["distance"]
    tokens = pd.Series(
        [token for chunk in split_words(" ".join(frame.text).lower().split()) for token in chunk]
    )
    frequencies = tokens.value_counts(normalize=True).reindex(WORDS, fill_value=0)
    training = [0.015] * len(WORDS)
    expected = (
        jensenshannon([*frequencies, 1 - frequencies.sum()], [*training, 1 - sum(training)], base=2) ** 2
    )
    assert distance["divergence"] == pytest.approx(expected)
    assert distance["mean_words"] == pytest.approx(frame.text.str.split().str.len().mean())
