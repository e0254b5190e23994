"""Stored data of format version 1 opens, resumes and scores as it did in the release that wrote it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import percentileofscore

import ray_persona

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TOLERANCE = 1e-4  # fp32 results differ between processors in their last digits

# The arguments of the `score` calls in generate.py.
MODELS = [FIXTURES / "models" / architecture for architecture in ("c2w2s4pt", "trignet", "su4mlc")]
SCORE_OPTIONS = {"model": MODELS, "precision": "fp32", "group_by": "community", "period": "month"}
INPUT_MTIME_NS = 1_700_000_000 * 10**9
TABLE_KEYS = {
    "posts": ["post_id"],
    "users": ["user_id"],
    "periods": ["user_id", "period"],
    "groups": ["community"],
    "trends": ["community", "period"],
}


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.fixture(scope="module")
def posts():
    """The run id of an in-memory table depends only on its content."""
    return pq.read_table(FIXTURES / "data" / "posts.parquet")


@pytest.fixture(scope="module")
def fresh_output(ray_session, posts, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("fresh")
    ray_persona.score(posts, output_directory, **SCORE_OPTIONS)
    return output_directory


def read_record(output_directory):
    return json.loads((output_directory / "run.json").read_text())


def read_table(output_directory, table):
    return pd.read_parquet(output_directory / table).sort_values(TABLE_KEYS[table], ignore_index=True)


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


def assert_outputs_close(output_directory, expected_directory):
    for table in TABLE_KEYS:
        assert_frames_close(read_table(output_directory, table), read_table(expected_directory, table))
    actual, expected = read_record(output_directory), read_record(expected_directory)
    for key in ("rows_read", "posts_scored", "users", "rejected"):
        assert actual[key] == expected[key], key


def assert_scores_close(scorer, expected):
    profile = scorer.profile(EXPECTED["texts"])
    actual_profile = {column: profile[column] for column in expected["profile"]}
    assert actual_profile == pytest.approx(expected["profile"], abs=TOLERANCE)
    if expected["posts"]:  # a per-user model has no scores of posts
        predictions = scorer.predict(EXPECTED["texts"]).to_pydict()
        for column, values in expected["posts"].items():
            is_numeric = isinstance(values[0], float)
            assert predictions[column] == (pytest.approx(values, abs=TOLERANCE) if is_numeric else values)


@pytest.mark.parametrize("architecture", ["c2w2s4pt", "trignet", "su4mlc", "ngram", "encoder"])
def test_a_model_keeps_its_fingerprint_and_scores(architecture, copy_fixture, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(copy_fixture("hub-cache")))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    scorer = ray_persona.load(FIXTURES / "models" / architecture, "fp32")
    assert scorer.configs[0].fingerprint == EXPECTED["models"][architecture]["fingerprint"]
    assert_scores_close(scorer, EXPECTED["models"][architecture])


@pytest.mark.parametrize("starter", ["big5", "mbti", "emotion"])
def test_a_starter_keeps_its_fingerprint_and_scores(starter):
    scorer = ray_persona.load(starter, "fp32")
    assert scorer.configs[0].fingerprint == EXPECTED["starters"][starter]["fingerprint"]
    assert_scores_close(scorer, EXPECTED["starters"][starter])


def test_report_reads_a_finished_output(copy_fixture):
    page = Path(ray_persona.report(copy_fixture("finished"))).read_text()
    posts_scored = read_record(FIXTURES / "finished")["posts_scored"]
    for expected in ("gardening", "music", "c2w2s4pt", "trignet", "su4mlc", f">{posts_scored}<"):
        assert expected in page


@pytest.mark.parametrize("table", TABLE_KEYS)
def test_export_reads_a_finished_output_and_replaces_its_exports(copy_fixture, table):
    output_directory = copy_fixture("finished")
    (path,) = ray_persona.export(output_directory, table=table)
    exported = pd.read_csv(path, encoding="utf-8-sig").sort_values(TABLE_KEYS[table], ignore_index=True)
    expected = read_table(FIXTURES / "finished", table).select_dtypes("number")
    assert_frames_close(exported[expected.columns].astype(float), expected.astype(float))


def test_the_same_call_leaves_a_finished_output_unchanged(copy_fixture, posts):
    output_directory = copy_fixture("finished")
    record = ray_persona.score(posts, output_directory, **SCORE_OPTIONS)
    assert record["id"] == read_record(FIXTURES / "finished")["id"]
    assert read_files(output_directory) == read_files(FIXTURES / "finished")


def test_the_same_call_on_a_file_leaves_a_finished_output_unchanged(copy_fixture, tmp_path, monkeypatch):
    """The run id of a file depends on its absolute path and mtime, which this test reproduces."""
    output_directory = copy_fixture("finished-from-file")
    os.utime(copy_fixture("data") / "posts.parquet", ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))
    monkeypatch.chdir(tmp_path)
    options = SCORE_OPTIONS | {"model": FIXTURES / "models" / "ngram"}
    record = ray_persona.score("/proc/self/cwd/data/posts.parquet", output_directory, **options)
    assert record["id"] == read_record(FIXTURES / "finished-from-file")["id"]
    assert read_files(output_directory) == read_files(FIXTURES / "finished-from-file")


def test_a_different_call_needs_overwrite_and_then_removes_the_old_files(ray_session, copy_fixture, posts):
    output_directory, options = copy_fixture("finished"), {"model": MODELS[0], "precision": "fp32"}
    with pytest.raises(ray_persona.InputError, match="--overwrite"):
        ray_persona.score(posts, output_directory, **options)
    ray_persona.score(posts, output_directory, overwrite=True, **options)
    assert read_files(output_directory).keys() & read_files(FIXTURES / "finished").keys() == {
        Path("run.json")
    }


def test_a_fresh_run_has_the_stored_scores(fresh_output):
    for table in ("posts", "users"):
        expected = read_table(FIXTURES / "finished", table)
        columns = [
            name for model in read_record(fresh_output)["models"].values() for name in model["columns"]
        ]
        columns = expected.columns.intersection([*TABLE_KEYS[table], *columns])
        assert_frames_close(read_table(fresh_output, table)[columns], expected[columns])


def test_norms_rank_users_within_a_finished_output(ray_session, posts, tmp_path):
    """Only users with the status `ok` are ranked, and a tie counts half."""
    ray_persona.score(posts.slice(0, 60), tmp_path, norms=FIXTURES / "finished", **SCORE_OPTIONS)
    users, reference = (
        read_table(directory, "users").query("c2w2s4pt_status == 'ok'")
        for directory in (tmp_path, FIXTURES / "finished")
    )
    assert 3 <= len(users) < len(reference)
    for column in ("c2w2s4pt_warmth", "trignet_introversion", "su4mlc_joy"):
        expected = percentileofscore(reference[column], users[column], kind="mean")
        rank_width = 100 / len(reference)  # a tie can resolve either way on another processor
        np.testing.assert_allclose(users[f"{column}_percentile"], expected, atol=rank_width)


def test_reuse_takes_the_scores_of_a_finished_output(fresh_output, posts, tmp_path):
    record = ray_persona.score(posts, tmp_path, reuse=FIXTURES / "finished", **SCORE_OPTIONS)
    assert_outputs_close(tmp_path, fresh_output)
    reused_counts = {name: model["reused"] for name, model in record["models"].items()}
    assert reused_counts["c2w2s4pt"] == reused_counts["su4mlc"] == record["posts_scored"]
    assert reused_counts["trignet"] == pq.read_table(FIXTURES / "finished" / "samples").num_rows


def test_an_unfinished_output_resumes_to_the_result_of_a_fresh_run(fresh_output, copy_fixture, posts):
    output_directory = copy_fixture("unfinished")
    record = ray_persona.score(posts, output_directory, shard_size=80, **SCORE_OPTIONS)
    assert_outputs_close(output_directory, fresh_output)
    assert not list(output_directory.glob(".ray-persona*"))
    assert record["timings"]["shards"] > record["timings"]["shards_resumed"] == 2


def mark_first_epoch(checkpoint_file, loss):
    """Replace a stored loss. A restart would otherwise be indistinguishable from a resumed run."""
    tensors = load_file(checkpoint_file)
    position = json.loads(bytes(tensors["position/json"].tolist()))
    position["history"][0]["loss"] = loss
    tensors["position/json"] = torch.tensor(list(json.dumps(position).encode()), dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, checkpoint_file)


def test_a_checkpoint_resumes_to_the_uninterrupted_model(ray_session, copy_fixture):
    model_directory, expected, marker_loss = copy_fixture("checkpoint"), EXPECTED["checkpoint"], 123.0
    mark_first_epoch(model_directory / ".training" / "checkpoint.safetensors", marker_loss)
    data_file = FIXTURES / "data" / "traits.parquet"
    record = ray_persona.train(
        "c2w2s4pt", data_file, model_directory, name="resumed", set=expected["settings"]
    )
    expected_losses = [marker_loss, *(epoch["loss"] for epoch in expected["history"][1:])]
    assert [epoch["loss"] for epoch in record["history"]] == pytest.approx(expected_losses, abs=TOLERANCE)
    assert_scores_close(ray_persona.load(model_directory, "fp32"), expected)
    assert not (model_directory / ".training").exists()
