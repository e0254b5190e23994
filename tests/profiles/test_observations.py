"""Users with the same set of texts are one observation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ray_persona.analysis.report.findings import ReportData
from ray_persona.profiles.run import FinishedRun
from ray_persona.scoring import duplicates
from tests.factories import make_posts_table
from tests.scoring.corpora import assert_same_results, read_output_table, read_record

COPY_COUNT = 30
OPTIONS = {"group_by": "community", "period": "month", "keep": "text"}


def copy_account(posts, count):
    """Return `count` accounts that differ only in a mention and a link."""
    return pd.concat(
        posts.assign(
            user_id=f"copy{index}",
            post_id=posts.post_id + f"-{index}",
            text=posts.text + f" @friend{index} https://example.com/{index}",
        )
        for index in range(count)
    )


@pytest.fixture(scope="module")
def posts():
    posts = make_posts_table(13, 16).to_pandas()
    posts["community"] = np.where(posts.user_id.str[4:].astype(int) < 7, "a", "b")
    is_copied = posts.user_id == "user0"
    return pd.concat([posts[~is_copied], copy_account(posts[is_copied], COPY_COUNT)], ignore_index=True)


@pytest.fixture(scope="module")
def duplicates_output(score_in_process, posts, tmp_path_factory):
    out = tmp_path_factory.mktemp("duplicates")
    score_in_process(posts, out, **OPTIONS)
    return out


def get_user_means(out, community, column):
    posts = read_output_table(out, "posts").query("community == @community")
    return posts[column].astype(float).groupby(posts.user_id).mean()


def drop_copies(means):
    return means[means.index.str.startswith("user") | (means.index == "copy0")]


def test_interval_counts_duplicates_once(duplicates_output):
    row, means = (
        read_output_table(duplicates_output, "groups").iloc[0],
        get_user_means(duplicates_output, "a", "big5_openness"),
    )
    weights = np.array([COPY_COUNT, *[1] * 6]) / 36
    error = drop_copies(means).std() * np.linalg.norm(weights)
    assert (row.n_users, row.big5_n_users, row.big5_n_independent) == (36, 36, 7)
    assert row.big5_n_effective == pytest.approx(1 / (weights**2).sum())
    assert [row.big5_openness, row.big5_openness_se] == pytest.approx([means.mean(), error], rel=1e-3)
    expected = stats.t.interval(0.95, 6, means.mean(), error)
    assert [row.big5_openness_low, row.big5_openness_high] == pytest.approx(expected, abs=error / 100)


def test_results_do_not_depend_on_shards_or_partitions(
    score_in_process, posts, duplicates_output, tmp_path, monkeypatch
):
    monkeypatch.setattr(duplicates, "PARTITION_ROWS", 5)
    assert score_in_process(posts, tmp_path / "sharded", shard_size=40, **OPTIONS)["timings"]["shards"] > 5
    assert_same_results(tmp_path / "sharded", duplicates_output)


def test_reliability_counts_duplicates_once(duplicates_output):
    record = read_record(duplicates_output)
    for model in record["models"].values():
        assert model["statuses"]["ok"] == 42
        assert [band["users"] for band in model["reliability_by_posts"]] == [13]


def test_report_counts_duplicates_once(duplicates_output):
    findings = ReportData(FinishedRun.open(duplicates_output))
    assert findings.duplicate_user_counts == [COPY_COUNT - 1, 0]
    assert len(set(findings.sample["writer"].to_pylist())) == 13
    rows = [row for row in findings.group_comparison.rows if row["model"] == "big5"]
    assert [(row["n_users"], row["n_independent"]) for row in rows] == [(42, 13)] * 5
    for row in rows:
        first, second = (
            drop_copies(get_user_means(duplicates_output, group, row["score"])) for group in "ab"
        )
        assert row["estimate"] == pytest.approx(second.mean() - first.mean(), abs=1e-6)
        assert row["se"] == pytest.approx((first.var() / 6 + second.var() / 5) ** 0.5, rel=1e-3)


def test_identical_accounts_have_no_interval_and_no_test(score_in_process, output_directory):
    posts = make_posts_table(6, 1).to_pandas().assign(community="people")
    copies = posts.iloc[[0] * COPY_COUNT].assign(user_id=[f"copy{index}" for index in range(COPY_COUNT)])
    score_in_process(pd.concat([posts[1:], copies.assign(community="copies")]), output_directory, **OPTIONS)
    for table in ("groups", "trends"):
        row = read_output_table(output_directory, table).iloc[0]
        assert (row.n_users, row.emotion_n_thin_users, row.emotion_n_independent) == (30, 30, 1)
        assert row[["emotion_joy_se", "emotion_joy_low", "emotion_joy_high"]].isna().all()
    assert not ReportData(FinishedRun.open(output_directory)).group_comparison


def test_fingerprint_ignores_repeats_and_sharding(score_in_process, output_directory):
    posts = make_posts_table(1, 60).to_pandas().assign(community="a")
    repeated = copy_account(posts, 3).assign(user_id="large")
    frame = pd.concat([copy_account(posts, 1), repeated, repeated[:7], copy_account(posts[1:], 2)[59:]])
    score_in_process(
        frame, output_directory, models=["big5"], group_by="community", keep_repeats=True, shard_size=20
    )
    assert read_output_table(output_directory, "groups")[
        ["n_users", "big5_n_independent"]
    ].to_numpy().tolist() == [[3, 2]]


def test_users_merge_by_user_and_row_fingerprints(score_in_process, output_directory):
    texts = make_posts_table(1, 4).to_pandas().text
    rows = [
        *[("first", 0, 1), ("first", 1, 2), ("same set", 1, 1), ("same set", 0, 2)],
        *[("third", 2, 3), ("fourth", 2, 3), ("fourth", 3, 4)],
    ]
    frame = pd.DataFrame(
        [(user, texts[index], f"2024-0{month}-10") for user, index, month in rows],
        columns=["user_id", "text", "created_at"],
    )
    score_in_process(frame, output_directory, models=["big5"], period="month")
    trends = read_output_table(output_directory, "trends")
    assert (trends.n_users.tolist(), trends.big5_n_independent.tolist()) == ([2, 2, 2, 1], [1, 1, 1, 1])
