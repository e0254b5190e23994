"""Distillation without labelled data, and transformers classifiers as teachers and initial models."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import ray_persona
from ray_persona.cli import main
from ray_persona.errors import InputError
from ray_persona.models.config import read_config
from ray_persona.tasks import Traits, Types
from ray_persona.training import teachers
from tests.factories import get_tiny_settings, make_posts_table
from tests.models.classifiers import save_tiny_classifier
from tests.models.hub_stub import REPOSITORY, read_files, serve_hub
from tests.training.helpers import LocalWorkerGroup, make_labelled_table, write_table

pytestmark = pytest.mark.usefixtures("local_workers")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier") / "tone"
    save_tiny_classifier(directory, labels=("SADNESS", "JOY", "ANGER"))
    return directory


@pytest.fixture(scope="module")
def corpus():
    return make_posts_table(users=30, posts_each=10).to_pandas()


@pytest.fixture
def dev_tables(monkeypatch):
    """The dev posts of each run."""
    tables, train = [], LocalWorkerGroup.train

    def record_dev_posts(self, runs, progress):
        tables.extend(run.dev_posts.to_pandas() for run in runs)
        return train(self, runs, progress)

    monkeypatch.setattr(LocalWorkerGroup, "train", record_dev_posts)
    return tables


def test_agreement_matches_public_predictions(classifier, corpus, dev_tables, tmp_path, capsys):
    directory, path = tmp_path / "student", write_table(corpus, tmp_path / "corpus.parquet")
    settings = get_tiny_settings("su4mlc") | {"epochs": 1, "dev_share": 0.2}
    command = ["train", "su4mlc", "--teacher", str(classifier), "--unlabelled", path, "-o", str(directory)]
    assert main([*command, *(f"--set={key}={value}" for key, value in settings.items())]) == 0
    assert "Agreement with the teacher" in capsys.readouterr().out
    result = json.loads((directory / "metrics.json").read_bytes())["dev"]

    held_out = corpus[corpus["user_id"].isin(dev_tables[0]["user_id"])].reset_index()
    assert (result["users"], result["posts"]) == (6, len(held_out))
    scores = ray_persona.load([classifier, directory]).predict(held_out["text"].tolist()).to_pandas()
    profiles = scores.groupby(held_out["user_id"]).mean(numeric_only=True)
    for name, table in {"post_r": scores, "profile_r": profiles}.items():
        expected = table["tone_joy"].corr(table["student_joy"])
        assert result["targets"]["joy"][name]["value"] == pytest.approx(expected, abs=0.02)
    same_class = (scores["tone_label"] == scores["student_label"]).mean()
    assert result["metrics"]["post_same_class"]["value"] == pytest.approx(same_class, abs=0.02)
    card = (directory / "README.md").read_text()
    assert (
        f"| profile_r | {result['metrics']['profile_r']['value']:.3f}" in card.split("with the teacher\n")[1]
    )
    assert "--teacher TEACHER" in card and str(classifier) not in card


@pytest.mark.parametrize("teacher", ["emotion", "big5", "mbti"])
def test_student_learns_each_task(teacher, tiny_models, corpus, tmp_path):
    options = {"teacher": tiny_models[teacher], "unlabelled": corpus, "set": {"penalty": 0.03}}
    record = ray_persona.train("ngram", out=tmp_path, name="student", **options)
    student, expected = read_config(tmp_path), read_config(tiny_models[teacher])
    assert (student.task, student.targets, student.languages) == (expected.task, expected.targets, ["en"])
    assert ("post_r" in record["dev"]["metrics"]) == (not student.per_user)
    assert student.calibration.thresholds == ([0.5] * 4 if student.task == "labels" else None)
    scorer = ray_persona.load([tiny_models[teacher], tmp_path])
    profiles = pd.DataFrame(
        [scorer.profile(texts.tolist()) for _, texts in corpus.groupby("user_id")["text"]]
    )
    assert profiles[student.score_columns[0]].corr(profiles[expected.score_columns[0]]) > 0.5


def test_corpus_without_users_has_only_post_agreement(classifier, corpus, tmp_path):
    options = {"teacher": classifier, "unlabelled": corpus[["text"]], "set": {"penalty": 1}}
    record = ray_persona.train("ngram", out=tmp_path, name="student", **options)
    assert set(record["dev"]["metrics"]) == {"post_r", "post_rmse", "post_same_class"}


def test_resumed_run_does_not_run_the_teacher(classifier, corpus, tmp_path, monkeypatch):
    options = {"out": tmp_path, "name": "student", "teacher": classifier, "unlabelled": corpus}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalWorkerGroup, "train", lambda *_: 1 / 0)
        ray_persona.train("ngram", **options)
    monkeypatch.setattr(teachers, "load_model", lambda _: pytest.fail("The teacher ran again"))
    assert ray_persona.train("ngram", set={"penalty": 1}, **options)["dev"]["posts"] == 30


def test_chunks_cover_the_posts_and_keep_users_whole():
    posts = make_posts_table(users=5, posts_each=4)
    posts = posts.append_column("person", posts["user_id"])
    assert teachers.split_into_chunks(posts, Traits(["a"]), 7) == [(0, 7), (7, 14), (14, 20)]
    assert teachers.split_into_chunks(posts, Types(["a"]), 7) == [(0, 8), (8, 16), (16, 20)]
    assert teachers.split_into_chunks(posts[:0], Types(["a"]), 7) == []


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("su4mlc", {"teacher": (), "unlabelled": ()}, "DATA is missing"),
        ("su4mlc", {"dev": "dev.csv"}, "--dev needs labelled DATA"),
        ("su4mlc", {"labels": "users.csv"}, "--labels applies to labelled DATA"),
        ("su4mlc", {"task": "labels"}, "predicts classes, but this run of su4mlc trains labels"),
        ("trignet", {}, "trains types"),
        ("su4mlc", {"target": ["joy", "anger"]}, "Use a teacher with the same task and targets"),
        ("su4mlc", {"where": "user_id=user1"}, "Add users to --unlabelled"),
        ("su4mlc", {"out": None}, "out is missing"),
    ],
)
def test_invalid_request_is_refused(architecture, options, message, classifier, corpus, tmp_path):
    options = {"out": tmp_path / "student", "teacher": classifier, "unlabelled": corpus} | options
    with pytest.raises(InputError, match=message):
        ray_persona.train(architecture, **options)


def test_classifier_teaches_beside_labelled_data(classifier, corpus, tmp_path):
    options = {
        "teacher": classifier,
        "unlabelled": corpus,
        "set": {"epochs": 1, **get_tiny_settings("su4mlc")},
    }
    record = ray_persona.train("su4mlc", make_labelled_table("classes"), tmp_path / "student", **options)
    assert record["data"]["unlabelled_posts"] == len(corpus) and "accuracy" in record["dev"]["metrics"]


def test_init_starts_from_the_classifiers_encoder(classifier, tmp_path):
    frame = make_labelled_table("classes", people=10)
    ray_persona.train("encoder", frame, tmp_path / "tuned", init=classifier, set={"epochs": 1})
    expected = load_file(classifier / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    assert torch.equal(load_file(tmp_path / "tuned" / "weights.safetensors")["encoder.word_table"], expected)
    with pytest.raises(InputError, match="Train encoder, or pass it as --teacher"):
        ray_persona.train("su4mlc", frame, tmp_path / "other", init=classifier)


def test_evaluate_gives_the_classifier_its_own_text_form(classifier):
    frame = make_labelled_table("classes", people=4)[["text", "label"]]
    frame["text"] = "@sam " + frame["text"] + " intj https://example.com"
    result = ray_persona.evaluate(classifier, frame, precision="fp32", keep_repeats=True)
    scores = ray_persona.load(classifier, "fp32").predict(frame["text"].tolist()).to_pandas()
    expected = -np.log([scores[f"tone_{label}"][index] for index, label in enumerate(frame["label"])]).mean()
    assert result["metrics"]["log_loss"]["value"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="Omit --record"):
        ray_persona.evaluate(classifier, frame, record="Test")


def test_hub_name_is_pinned_in_the_card_and_the_settings(classifier, tmp_path):
    frame, commit, directory = make_labelled_table("classes", people=10), "a" * 40, tmp_path / "model"
    with serve_hub({commit: read_files(classifier)}, tmp_path / "cache"):
        options = {"init": REPOSITORY, "teacher": REPOSITORY, "set": {"epochs": 1}}
        record = ray_persona.train("encoder", frame, directory, **options)
        assert ray_persona.evaluate(REPOSITORY, frame, keep_repeats=True)["cases"] == len(frame)
    assert ["--teacher", f"{REPOSITORY}@{commit}"] in record["command"]
    assert ["--set", f"encoder={REPOSITORY}@{commit}"] in record["command"]
    assert not [file.name for file in directory.iterdir() if bytes(tmp_path) in file.read_bytes()]
