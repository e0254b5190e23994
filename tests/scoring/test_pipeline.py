"""The tables that `score` writes, which must not depend on the order, layout or sharding of the input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.models.config import read_config
from ray_persona.scoring import read, spill
from tests.scoring.corpora import CHINESE, GROUP_OPTIONS, assert_same_results, read_output_table, read_record


def test_every_row_is_scored_or_rejected(reference_output, varied_corpus):
    record, rejected = read_record(reference_output), read_output_table(reference_output, "rejected")
    assert record["rejected"] == {"no_text": 1, "no_user": 1, "repeat": 1, "repost": 1}
    assert (record["rows_read"], record["posts_scored"]) == (len(varied_corpus), len(varied_corpus) - 4)
    assert record["users"] == 28
    assert list(rejected.reason) == ["repeat", "no_text", "repost", "no_user"]
    assert list(read_output_table(reference_output, "posts").post_id.sort_values()) == sorted(
        varied_corpus.post_id.drop(rejected.row - 1)
    )
    assert "text" not in read_output_table(reference_output, "posts")
    assert not list(reference_output.rglob(".*"))


def test_thin_users_have_only_means(reference_output):
    thin_users = read_output_table(reference_output, "users").set_index("user_id").loc[["brief", "parrot"]]
    assert (thin_users.filter(like="_status") == "thin").all(axis=None)
    assert thin_users[["big5_openness", "mbti_thinking", "emotion_joy"]].notna().all(axis=None)
    assert thin_users.filter(regex="_estimate|_percentile|_type").isna().all(axis=None)


def test_other_language_or_script_has_null_scores(reference_output, varied_corpus):
    users = read_output_table(reference_output, "users").set_index("user_id")
    posts = read_output_table(reference_output, "posts")
    spanish = users.loc["spanish"]
    assert (spanish.language, spanish.big5_status, spanish.mbti_status) == ("es", *["other_language"] * 2)
    assert spanish.filter(regex="openness|thinking|joy|_type").isna().all()
    unscored_ids = varied_corpus.post_id[
        (varied_corpus.user_id == "spanish") | (varied_corpus.text == CHINESE)
    ]
    assert (
        set(posts.post_id[posts.big5_openness.isna()])
        == set(unscored_ids)
        == set(posts.post_id[posts.emotion_labels.isna()])
    )
    assert users.loc["user0", ["n_posts", "big5_n_posts", "mbti_n_posts"]].tolist() == [14, 13, 13]
    assert read_record(reference_output)["models"]["big5"]["statuses"] == {
        "ok": 25,
        "thin": 2,
        "other_language": 1,
    }


@pytest.mark.parametrize("shard_size", [25, 200])
def test_results_are_independent_of_order_layout_and_sharding(
    score_in_process, varied_corpus, reference_output, tmp_path, output_directory, monkeypatch, shard_size
):
    monkeypatch.setattr(read, "_SPILL_BYTES", 1)
    monkeypatch.setattr(spill, "_PAGE_ROWS", 16)
    shuffled = varied_corpus.sample(frac=1, random_state=shard_size)
    shuffled[:100].to_csv(tmp_path / "a.csv", index=False)
    shuffled[100:400].to_json(tmp_path / "b.jsonl", orient="records", lines=True, date_format="iso")
    shuffled[400:].to_parquet(tmp_path / "c.parquet")
    record = score_in_process(tmp_path, output_directory, shard_size=shard_size, **GROUP_OPTIONS)
    assert record["timings"]["shards"] > 600 // shard_size
    assert_same_results(output_directory, reference_output, ["users", "periods", "groups", "trends"])
    # Files with post ids have no `input_row`.
    expected_posts = read_output_table(reference_output, "posts").drop(columns="input_row")
    pd.testing.assert_frame_equal(
        read_output_table(output_directory, "posts"), expected_posts, atol=1e-5, rtol=0
    )
    assert (
        score_in_process(tmp_path, output_directory, **GROUP_OPTIONS) == record
    )  # although OUT is inside the input directory


def test_kept_repeats_are_distributed_over_shards(score_in_process, output_directory):
    frame = pd.DataFrame({"user_id": "bot", "text": ["buy this now"] * 600})
    score_in_process(frame, output_directory, keep_repeats=True, shard_size=100)
    assert max(len(pd.read_parquet(file)) for file in (output_directory / "posts").iterdir()) < 200
    assert read_output_table(output_directory, "users")[["n_posts", "big5_status"]].values.tolist() == [
        [600, "thin"]
    ]


def test_deduplication_keeps_earliest_post_and_ignores_ids(score_in_process, output_directory):
    rows = [
        ("u", "3", "2024-01-02", "same words"),
        ("u", "2", "2024-01-01", "same  words"),
        ("u", "1", None, "same words"),
        ("v", "4", "2024-01-03", "same words"),
        ("v", "4", "2024-01-03", "same words, edited"),
        ("v", "5", "2024-01-03", "see https://example.org/a"),
        ("v", "6", "2024-01-03", "see https://example.org/b"),
    ]
    record = score_in_process(
        pd.DataFrame(rows, columns=["user_id", "post_id", "created_at", "text"]), output_directory
    )
    assert list(read_output_table(output_directory, "posts").post_id) == ["2", "4", "4", "5", "6"]
    assert (record["rows_read"], record["rejected"]) == (7, {"repeat": 2})


@pytest.mark.parametrize(("min_posts", "shard_size"), [(14, None), (25, 40), (301, 40)])
def test_min_posts_applies_after_deduplication(
    score_in_process, varied_corpus, reference_output, output_directory, min_posts, shard_size
):
    users = read_output_table(reference_output, "users").query("n_posts >= @min_posts")
    if users.empty:
        with pytest.raises(InputError, match="None of the"):
            score_in_process(
                varied_corpus, output_directory, models=["big5"], min_posts=min_posts, shard_size=shard_size
            )
        assert not output_directory.exists()
        return
    record = score_in_process(varied_corpus, output_directory, min_posts=min_posts, shard_size=shard_size)
    assert list(read_output_table(output_directory, "users").user_id) == list(users.user_id)
    assert record["rejected"]["filtered"] == len(varied_corpus) - 4 - users.n_posts.sum()
    assert "filtered" not in set(read_output_table(output_directory, "rejected").reason)


def test_no_users_scores_only_posts(score_in_process, varied_corpus, output_directory, tiny_models):
    texts = varied_corpus[["text"]][-120:]
    with pytest.raises(InputError, match="--no-users"):
        score_in_process(texts, output_directory)
    record = score_in_process(
        texts,
        output_directory,
        models=["big5", "emotion"],
        no_users=True,
        keep="text",
        embeddings=True,
        shard_size=30,
    )
    posts = read_output_table(output_directory, "posts")
    assert (record["posts_scored"], record["users"], record["text_columns"]) == (118, 0, ["text"])
    assert not (output_directory / "users").exists()
    expected = ray_persona.load(tiny_models["big5"], "fp32").predict(posts.text, embeddings=True).to_pandas()
    np.testing.assert_allclose(posts.big5_openness, expected.big5_openness, atol=1e-5)
    np.testing.assert_allclose(
        np.stack(posts.big5_vector.dropna()), np.stack(expected.big5_vector.dropna()), atol=1e-5
    )


def test_truncated_posts_are_counted(score_in_process, output_directory, tiny_models):
    settings = read_config(tiny_models["emotion"]).settings
    max_words = settings["window"] * settings["max_pieces"] // 5
    frame = pd.DataFrame(
        {"user_id": "u", "text": ["rain " * (max_words + 10), "rain " * (max_words * 3 // 4)]}
    )
    assert score_in_process(frame, output_directory, models=["emotion"])["posts_cut"] == 1


def test_scorer_profile_equals_users_row(varied_corpus, reference_output, tiny_models):
    scorer = ray_persona.load(list(tiny_models.values()), "fp32")
    users = read_output_table(reference_output, "users").filter(regex="(?<!percentile)(?<!text_set_hash)$")
    for row in pa.Table.from_pandas(users).to_pylist():
        profile = scorer.profile(varied_corpus.text[varied_corpus.user_id == row["user_id"]], row["user_id"])
        assert {name: profile.pop(name) for name in row} == pytest.approx(row, abs=1e-5)
        assert set(profile.values()) == {None}
