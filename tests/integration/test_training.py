"""`train` and `crossval` on the embedded Ray."""

import json
import os
import shutil
import signal
from contextlib import nullcontext

import psutil
import pytest
import torch
from safetensors.torch import load_file

import ray_persona
from ray_persona.cli import main
from ray_persona.errors import InputError, RunError
from ray_persona.storage.location import Location
from ray_persona.training.checkpoint import CheckpointStore
from tests.factories import get_tiny_settings
from tests.training.helpers import TASK_BY_ARCHITECTURE, make_labelled_table, write_table

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.fixture
def data_path(tmp_path):
    return write_table(make_labelled_table("traits", people=20), tmp_path / "data.parquet")


def format_assignments(architecture, encoder=None, **settings):
    return [f"{key}={value}" for key, value in (get_tiny_settings(architecture, encoder) | settings).items()]


def test_cli_writes_model_without_private_data(tmp_path, capsys):
    frame = make_labelled_table("traits")
    frame.loc[frame["user_id"] == "writer0x1", "text"] += " mysecret"
    users = frame.groupby("user_id", as_index=False)["warmth"].first()
    users.loc[len(users)] = ["silent_one", 3.0]
    posts_path = write_table(frame[["user_id", "text"]], tmp_path / "posts.parquet")
    data_arguments = [posts_path, "--labels", write_table(users, tmp_path / "users.parquet")]
    directory = tmp_path / "my model"
    command = ["train", "ngram", *data_arguments, "-o", str(directory)]

    assert main(command) == 0
    captured = capsys.readouterr()
    assert "1 labelled ids have no posts: silent_one" in captured.err
    assert "Trivial baseline" in captured.out
    files = {file.name: file.read_bytes() for file in directory.iterdir()}
    assert {"README.md", "metrics.json", "learning-curve.svg", "weights.safetensors"} < files.keys()
    for secret in (b"writer0x", b"silent_one", b"mysecret", frame["text"][0].encode(), bytes(tmp_path)):
        assert not [name for name, content in files.items() if secret in content]
    scores = ray_persona.load(directory).predict(["love love love", "never never"])
    high_score, low_score = scores["my_model_warmth"].to_pylist()
    assert high_score > 3 > low_score

    mtime = (directory / "config.json").stat().st_mtime_ns
    assert main(command) == 0
    assert (directory / "config.json").stat().st_mtime_ns == mtime
    assert main([*command, "--set", "seed=1"]) == 2
    assert "already holds another model" in capsys.readouterr().err
    assert main([*command[:-1], str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err

    def record_correlation(*flags):
        arguments = [str(directory), *data_arguments, "--record", "Training data", "--json", *flags]
        assert main(["evaluate", *arguments]) == 0
        return json.loads(capsys.readouterr().out)["metrics"]["r"]["value"]

    card, correlation = directory / "README.md", record_correlation()
    assert f"| r | {correlation:.3f}" in card.read_text().split("### Training data")[1]
    record_correlation("--posts-per-user", "10")
    correlation = record_correlation("--posts-per-user", "2")
    assert f"|---|---|\n| 2 | {correlation:.3f}" in card.read_text().split("by the number of posts")[1]


def test_worker_does_not_publish_after_losing_lock(data_path, tmp_path, monkeypatch):
    driver_pid = os.getpid()

    def check_lock():
        if os.getpid() != driver_pid:
            raise RunError("Another command took over")

    monkeypatch.setattr("ray_persona.training.api.lock_output_directory", lambda *_: nullcontext(check_lock))
    with pytest.raises(RunError, match="took over"):
        ray_persona.train("ngram", data_path, tmp_path / "model")
    assert [file.name for file in (tmp_path / "model").iterdir()] == [".training"]


def test_holds_lock_and_reports_progress(data_path, tmp_path):
    directory, events = tmp_path / "model", []

    def start_second_run(event):
        with pytest.raises(InputError, match="Another command"):
            ray_persona.train("ngram", data_path, directory, set=["seed=1"])
        events.append(event)

    record = ray_persona.train("ngram", data_path, directory, progress=start_second_run)
    assert (events[-1].stage, events[-1].completed) == ("training", len(record["history"]))
    assert events[-1].metrics == record["history"][-1]
    assert not [file.name for file in directory.iterdir() if file.name.startswith(".")]
    assert ray_persona.train("ngram", data_path, directory) == record


def test_interrupted_overwrite_does_not_authorize_other_run(data_path, tiny_models, tmp_path):
    directory = shutil.copytree(tiny_models["big5"], tmp_path / "model")
    config = (directory / "config.json").read_bytes()
    checkpoint_store = CheckpointStore(Location.from_path(directory / ".training"))
    checkpoint_store.claim({"architecture": "c2w2s4pt"}, overwrite=True)
    with pytest.raises(InputError, match="already holds a finished model"):
        ray_persona.train("ngram", data_path, directory)
    assert (directory / "config.json").read_bytes() == config


@pytest.mark.parametrize(
    "architecture",
    ["su4mlc", *(pytest.param(name, marks=pytest.mark.slow) for name in ("c2w2s4pt", "trignet"))],
)
def test_two_workers_match_one_worker(architecture, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_persona.training.distributed.POSTS_PER_SHARD", 70)
    frame = make_labelled_table(TASK_BY_ARCHITECTURE[architecture], people=16)
    path = write_table(frame, tmp_path / "data.parquet")
    # Batches of 3 split unevenly over two workers, and some shard's last batch leaves one worker no example.
    settings = format_assignments(
        architecture, tiny_encoder, epochs=1, batch_size=3, learning_rate=1e-4, dropout=0
    )
    records = [
        ray_persona.train(architecture, path, tmp_path / str(workers), workers=workers, set=settings)
        for workers in (1, 2)
    ]
    assert records[0]["history"][0] == pytest.approx(records[1]["history"][0], rel=1e-3)
    expected, actual = (load_file(tmp_path / workers / "weights.safetensors") for workers in "12")
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_killed_worker_resumes_to_same_weights(tmp_path):
    path = write_table(make_labelled_table("labels", people=200), tmp_path / "data.parquet")
    options = {"workers": 2, "set": format_assignments("su4mlc", epochs=6, patience=6, batch_size=16)}
    killed_pids = []

    def kill_worker(event):
        if event.metrics.get("epoch") and not killed_pids:
            children = psutil.Process().children(recursive=True)
            worker = next(child for child in children if "RayTrainWorker" in " ".join(child.cmdline()))
            killed_pids.append(worker.pid)
            os.kill(worker.pid, signal.SIGKILL)

    ray_persona.train("su4mlc", path, tmp_path / "expected", **options)
    ray_persona.train("su4mlc", path, tmp_path / "actual", progress=kill_worker, **options)
    expected, actual = (load_file(tmp_path / name / "weights.safetensors") for name in ("expected", "actual"))
    assert killed_pids
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_split_by_person_prevents_leakage():
    """Each person has eight ids and a unique word, which predicts only that person's label."""
    frame = make_labelled_table("traits", people=30)
    frame["text"] = frame["text"].str.replace("love|never", "", regex=True) + " " + frame["user_id"]
    frame["human"] = frame["user_id"]
    frame["user_id"] += "-" + (frame.index % 8).astype(str)
    options = {"folds": 2, "person_column": "human", "set": {"characters": 0, "min_writers": 2}}
    stages = set()
    by_id = ray_persona.crossval("ngram", frame, split_by="id", **options)
    by_person = ray_persona.crossval(
        "ngram", frame, progress=lambda event: stages.add(event.stage), **options
    )
    assert (by_id["people"], by_person["people"], by_person["cases"]) == (240, 30, 240)
    assert by_id["metrics"]["r"]["value"] > 0.6 > 0.2 > by_person["metrics"]["r"]["value"]
    assert stages - {"fold 1/2"} == {"fold 2/2"}
