"""`--metadata`, the kept columns of `users/`, and per-user models in `groups/`."""

from datetime import date

import pandas as pd
import pyarrow.parquet as pq
import pytest
from ray import cloudpickle

from ray_persona import InputError
from ray_persona.cli.score import format_summary
from ray_persona.scoring import metadata as stored_metadata
from ray_persona.scoring import spill
from ray_persona.scoring.pipeline import LocalExecutor
from tests.factories import make_posts_table
from tests.scoring.corpora import assert_same_results, read_output_table, read_record
from tests.scoring.test_output import RecordingExecutor, SimulatedKill
from tests.scoring.test_privacy import KEY, read_all_text

MODELS = ["big5", "mbti"]
OPTIONS = {"models": MODELS, "group_by": ["party", "site"], "keep": ["likes", "badge", "language", "text"]}


@pytest.fixture(scope="module")
def posts():
    """Nine users. `badge` varies only in one post of the large user, who is split across small shards."""
    large = make_posts_table(1, 60, seed=1).to_pandas().assign(user_id="large")
    frame = pd.concat([make_posts_table(8, 6).to_pandas(), large], ignore_index=True)
    sites = frame.user_id.isin(["user0", "user1", "user2", "user3"]).map({True: "x", False: "y"})
    return frame.assign(site=sites, likes=frame.index, badge=frame.index == 100, language="own")


@pytest.fixture(scope="module")
def members():
    """No row for user7, and two rows without a user."""
    user_ids = [*(f"user{index}" for index in range(7)), "large", "absent1", "absent2"]
    return pd.DataFrame(
        {"author": user_ids, "party": ["red", "blue"] * 5, "age": range(30, 40), "n_posts": 5}
    )


@pytest.fixture(scope="module")
def joined_output(score_in_process, posts, members, tmp_path_factory):
    score_in_process(posts, directory := tmp_path_factory.mktemp("joined"), metadata=members, **OPTIONS)
    return directory


def test_users_have_metadata_and_constant_columns(joined_output, members):
    users, record = read_output_table(joined_output, "users").set_index("user_id"), read_record(joined_output)
    assert record["user_columns"] == ["party", "age", "metadata_n_posts", "kept_language", "site"]
    assert list(users.columns[-6:]) == ["mbti_text_set_hash", *record["user_columns"]]
    assert users.age.dropna().to_dict() == members.set_index("author").age[:8].to_dict()
    assert users.loc["user0", ["party", "site", "kept_language", "n_posts"]].tolist() == [
        "red",
        "x",
        "own",
        6,
    ]
    summary = format_summary(record, "out", is_new_run=True)
    assert "Metadata: 8 users matched, 1 user without a row, 2 rows without a scored user." in summary
    assert "Not in groups/" not in summary


def test_crossed_groups_equal_statistics_of_users(joined_output):
    groups = read_output_table(joined_output, "groups").set_index(["party", "site"])
    users = read_output_table(joined_output, "users").groupby(["party", "site"])
    assert groups.mbti_n_users.to_dict() == users.size().to_dict() and len(groups) == 4
    for name in ("big5_openness", "mbti_thinking"):
        assert groups[name].to_dict() == pytest.approx(users[name].mean().to_dict(), abs=1e-6)
        assert groups[f"{name}_se"].to_dict() == pytest.approx(users[name].sem().to_dict(), abs=1e-5)
    scored_posts = read_output_table(joined_output, "posts")
    assert groups.n_posts.to_dict() == scored_posts.groupby(["party", "site"]).size().to_dict()


def test_resumed_sharded_run_equals_single_shard(
    score_in_process, posts, members, joined_output, tmp_path, output_directory
):
    members[::-1].to_csv(file := tmp_path / "members.csv", index=False)
    with pytest.raises(SimulatedKill):
        score_in_process(
            posts, output_directory, RecordingExecutor(2), metadata=file, shard_size=15, **OPTIONS
        )
    record = score_in_process(posts, output_directory, metadata=members, shard_size=15, **OPTIONS)
    assert record["timings"]["shards_resumed"] == 2
    assert record["metadata"] == read_record(joined_output)["metadata"]
    assert len({pq.read_schema(part) for part in (output_directory / "users").iterdir()}) == 1
    assert_same_results(output_directory, joined_output, ["posts", "users", "groups"])


def test_changed_metadata_is_another_run_that_reuses_scores(
    score_in_process, posts, members, output_directory
):
    score_in_process(posts, output_directory, metadata=members, models=MODELS)
    options = {"metadata": members.assign(age=members.age + 1), "models": MODELS}
    with pytest.raises(InputError, match="different metadata"):
        score_in_process(posts, output_directory, **options)
    record = score_in_process(posts, output_directory, reuse=output_directory, overwrite=True, **options)
    assert record["models"]["big5"]["reused"] == len(posts)
    assert read_output_table(output_directory, "users").age.min() == 31


def test_per_user_model_needs_constant_group_columns(score_in_process, posts, tmp_path, output_directory):
    record = score_in_process(posts, tmp_path / "both", models=MODELS, group_by="badge", shard_size=15)
    assert read_output_table(tmp_path / "both", "groups").filter(like="mbti").empty
    assert "Not in groups/: mbti." in format_summary(record, "out", is_new_run=True)
    with pytest.raises(InputError, match="--group-by badge varies within a user"):
        score_in_process(posts, output_directory, models=["mbti"], group_by="badge")
    score_in_process(posts, output_directory, models=["mbti"], group_by="site")
    assert read_output_table(output_directory, "groups").mbti_n_users.tolist() == [4, 5]


def test_table_without_a_match_is_refused_before_scoring(score_in_process, posts, members, output_directory):
    options = {"metadata": members[:2], "metadata_id_column": "party", "shard_size": 15}
    with pytest.raises(InputError, match="No id in column 'party'"):
        score_in_process(posts, output_directory, executor := RecordingExecutor(), **options)
    assert not executor.shards and not output_directory.exists()


def test_table_in_the_input_directory_is_not_read_as_posts(score_in_process, posts, members, tmp_path):
    posts[:12].to_csv(tmp_path / "posts.csv", index=False)
    members.to_csv(file := tmp_path / "members.csv", index=False)
    record = score_in_process(tmp_path, tmp_path / "out", models=["big5"], metadata=file)
    assert (record["rows_read"], record["metadata"]["matched_users"]) == (12, 2)


def test_pseudonymise_hides_identifying_metadata(
    score_in_process, posts, members, tmp_path, output_directory, monkeypatch
):
    monkeypatch.setenv("RAY_PERSONA_KEY", KEY)
    members = members.assign(surname="rawname", contact=5550100100, zip=98765, born=date(1971, 2, 3))
    members.to_parquet(file := tmp_path / "rawfile.parquet")
    options = {"models": ["big5"], "pseudonymise": True, "group_by": "party"}
    record = score_in_process(posts, output_directory, metadata=file, **options)
    assert record["masked_columns"] == ["surname", "contact", "zip", "born"]
    users = read_output_table(output_directory, "users").dropna(subset="age").sort_values("age")
    assert users[["party", "age"]].values.tolist() == members[["party", "age"]][:8].values.tolist()
    assert users[record["masked_columns"]].stack().str.fullmatch("[0-9a-f]{32}").all()
    content = read_all_text(output_directory)
    assert not [raw for raw in ("rawname", "rawfile", "user0", "absent1") if raw in content]
    with pytest.raises(InputError, match="duplicate ids in column 'author': <redacted>"):
        score_in_process(posts, output_directory, metadata=pd.concat([members] * 2), **options)


def test_text_set_hash_identifies_duplicate_users(score_in_process, posts, tmp_path, monkeypatch):
    copies = posts[posts.user_id == "user0"].assign(user_id="copy", text=lambda rows: rows.text.str.lower())
    hashes = []
    for key in (None, KEY, KEY[::-1]):
        monkeypatch.setenv("RAY_PERSONA_KEY", key or "")
        directory = tmp_path / str(len(hashes))
        score_in_process(pd.concat([posts[:12], copies]), directory, models=["big5"], pseudonymise=bool(key))
        hashes += read_output_table(directory, "users").big5_text_set_hash.tolist()
    assert sorted(pd.Series(hashes).value_counts()) == [1, 1, 1, 2, 2, 2]


def test_tasks_read_only_their_range_of_a_large_table(score_in_process, posts, output_directory, monkeypatch):
    members = pd.DataFrame({"user_id": [f"user{index}" for index in range(100_000)], "age": 30})
    task_sizes, row_counts = [], []

    class MeasuringExecutor(LocalExecutor):
        def run(self, function, items, placement):
            task_sizes.append(len(cloudpickle.dumps(function)))
            return super().run(function, items, placement)

    def read_and_count(*arguments):
        row_counts.append(len(rows := spill.read_key_range(*arguments)))
        return rows

    monkeypatch.setattr(stored_metadata, "read_key_range", read_and_count)
    score_in_process(posts, output_directory, MeasuringExecutor(), ["big5"], metadata=members, shard_size=15)
    assert max(task_sizes) < len(members)
    assert len(row_counts) > 4 and sum(row_counts[1:]) <= len(members)  # the first read checks for a match


@pytest.mark.parametrize("groups_only", [False, True])
def test_filtered_shards_and_unusual_column_types_do_not_change_results(
    score_in_process, posts, members, tmp_path, groups_only
):
    posts = posts.assign(site=posts.site.astype("category"), unset=None, ratio=float("nan"))
    members = members.assign(party=members.party.astype("category"), tags=[["a"]] * 10, note=None)
    options = {"models": MODELS, "metadata": members, "group_by": ["party", "site"], "period": "year"}
    options |= {"keep": ["unset", "ratio"], "min_posts": 7, "groups_only": groups_only}
    for name, shard_size in (("whole", 1000), ("sharded", 15)):
        record = score_in_process(posts, tmp_path / name, shard_size=shard_size, **options)
        assert (record["users"], record["metadata"]["matched_users"]) == (1, 1)
        assert record["groups"] == {"written": int(not groups_only), "hidden": int(groups_only)}
    tables = ["groups", "trends"] if groups_only else ["users", "groups", "trends"]
    assert_same_results(tmp_path / "sharded", tmp_path / "whole", tables)
