"""`evaluate`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import ray_persona
from ray_persona.errors import InputError
from ray_persona.evaluation.model_card import write_card
from ray_persona.models.config import STARTERS_DIRECTORY, read_config
from ray_persona.storage.location import Location
from ray_persona.storage.lock import lock_output_directory
from tests.factories import EMOTIONS, TRAITS, make_posts_table
from tests.training.helpers import make_labelled_table, write_table


@pytest.fixture
def emotion_frame():
    frame = pd.DataFrame({"text": make_posts_table(users=20).to_pandas()["text"].unique()[:40]})
    frame[EMOTIONS[0]], frame[EMOTIONS[1]] = np.arange(40) < 2, np.arange(40) < 30
    return frame


def test_metrics_match_public_predictions(tiny_models, tmp_path):
    frame = make_posts_table(users=20).to_pandas()[["user_id", "text"]]
    labels = pd.DataFrame(
        np.random.default_rng(0).normal(0.3, 0.5, (20, 5)), frame["user_id"].unique(), TRAITS
    )
    path = write_table(frame.join(labels, on="user_id"), tmp_path / "test.parquet")
    result = ray_persona.evaluate(tiny_models["big5"], path, precision="fp32", trained_on=path)
    scores = ray_persona.load(tiny_models["big5"], "fp32").predict(frame["text"].tolist()).to_pandas()
    means = scores.groupby(frame["user_id"])["big5_openness"].mean()[labels.index]
    metrics, openness = result["targets"]["openness"], labels["openness"]
    assert metrics["r"]["value"] == pytest.approx(means.corr(openness), abs=1e-3)
    assert metrics["rmse"]["value"] == pytest.approx(((means - openness) ** 2).mean() ** 0.5, abs=1e-4)
    assert metrics["rmse"]["baseline"] == pytest.approx(openness.std(ddof=0), abs=1e-4)
    assert result["shared_with_training"] == {"people": 20, "texts": frame["text"].nunique()}

    rescaled_frame = frame.join(labels * 20 + 50, on="user_id")
    rescaled_metrics = ray_persona.evaluate(tiny_models["big5"], rescaled_frame, precision="fp32")["metrics"]
    assert set(rescaled_metrics) == {"r", "post_r"}
    assert rescaled_metrics["r"] == pytest.approx(result["metrics"]["r"], abs=1e-4)


def test_baseline_uses_evaluated_labels(tiny_models, emotion_frame):
    labels = emotion_frame[list(EMOTIONS[:2])].to_numpy()
    result = ray_persona.evaluate(tiny_models["emotion"], emotion_frame, precision="fp32")
    expected = f1_score(labels, np.tile([False, True], (40, 1)), average="micro")
    assert result["cases"] == 40
    assert result["metrics"]["micro_f1"]["baseline"] == pytest.approx(expected, abs=1e-5)
    assert result["metrics"]["precision"]["baseline"] == 0.75
    assert result["metrics"]["probability_over_rate"]["baseline"] == 1


def test_rejects_data_of_another_task(tiny_models, tmp_path):
    path = write_table(make_labelled_table("labels"), tmp_path / "data.parquet")
    with pytest.raises(InputError, match="no labels"):
        ray_persona.evaluate(tiny_models["big5"], path)


def test_accepts_loaded_model(tiny_models, emotion_frame):
    expected = ray_persona.evaluate(tiny_models["emotion"], emotion_frame, precision="fp32")
    scorer = ray_persona.load(tiny_models["emotion"])
    assert ray_persona.evaluate(scorer, emotion_frame, precision="fp32") == expected


def test_rejects_scorer_with_several_models(tiny_models, emotion_frame):
    scorer = ray_persona.load([tiny_models["emotion"], tiny_models["big5"]])
    with pytest.raises(InputError, match="model must be one model, got 2"):
        ray_persona.evaluate(scorer, emotion_frame)


def test_record_requires_directory_lock(tiny_models, emotion_frame, tmp_path):
    directory = shutil.copytree(tiny_models["emotion"], tmp_path / "model")
    location, metrics_file = Location.from_path(directory), directory / "metrics.json"
    starter_record = json.loads((STARTERS_DIRECTORY / "emotion" / "metrics.json").read_bytes())
    write_card(location, read_config(directory), starter_record)
    with lock_output_directory(location, "-o"):
        with pytest.raises(InputError, match="Another command"):
            ray_persona.evaluate(directory, emotion_frame, record="Held out")
        expected = ray_persona.evaluate(directory, emotion_frame)
    assert json.loads(metrics_file.read_bytes()) == starter_record

    ray_persona.evaluate(directory, emotion_frame, record="Held out")
    assert json.loads(metrics_file.read_bytes())["tests"]["Held out"] == expected
    assert not list(directory.glob(".*"))
