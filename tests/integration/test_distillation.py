"""Distillation without labelled data on the embedded Ray."""

import numpy as np
import pytest

import ray_persona
from tests.factories import make_posts_table

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


def test_teacher_scores_every_chunk_of_every_shard(tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_persona.training.distributed.POSTS_PER_SHARD", 120)
    monkeypatch.setattr("ray_persona.training.distributed.POSTS_PER_TEACHER_TASK", {"cpu": 50})
    posts, directory, events = make_posts_table(users=14), tmp_path / "student", []
    record = ray_persona.train(
        "ngram", out=directory, teacher=tiny_models["emotion"], unlabelled=posts, progress=events.append
    )
    assert record["data"]["training_posts"] + record["data"]["dev_posts"] == len(posts)
    *_, last_event = (event for event in events if event.stage == "teacher")
    assert last_event.completed == last_event.total >= len(posts) / 50
    scores = ray_persona.load([tiny_models["emotion"], directory]).predict(posts["text"].to_pylist())
    assert np.corrcoef(scores["emotion_joy"], scores["student_joy"])[0, 1] > 0.8
    assert not (directory / ".training").exists()
