"""Confidence intervals, pooled folds and baselines."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from ray_persona.analysis import accuracy
from ray_persona.evaluation.metrics import Predictions, compute_metrics, concat_folds
from ray_persona.models.config import STARTERS_DIRECTORY, read_config
from tests.factories import DIMENSIONS, EMOTIONS


def make_predictions(labels, scores=None, person_indices=None, fold_index=0):
    """Make unweighted predictions. By default the scores are random, and each row is a person."""
    row_count = len(labels)
    scores = np.random.default_rng(fold_index).random(labels.shape) if scores is None else scores
    person_indices = np.arange(row_count) if person_indices is None else person_indices
    weights, fold_indices = np.ones(row_count), np.full(row_count, fold_index)
    return {"": Predictions(labels, scores, scores > 0.5, person_indices, weights, fold_indices)}


def read_emotion_metrics():
    return json.loads((STARTERS_DIRECTORY / "emotion" / "metrics.json").read_bytes())


def test_bootstrap_resamples_people(tiny_models):
    config, (labels, scores) = (
        read_config(tiny_models["big5"]),
        np.random.default_rng(0).normal(size=(2, 30, 5)),
    )
    original = compute_metrics(config, make_predictions(labels, scores))["metrics"]["r"]
    repeated_arrays = (np.repeat(array, 10, axis=0) for array in (labels, scores, np.arange(30)))
    repeated = compute_metrics(config, make_predictions(*repeated_arrays))["metrics"]["r"]
    assert repeated == pytest.approx(original, abs=1e-4)
    assert original["high"] - original["low"] == pytest.approx(2 * 1.96 / np.sqrt(30 * 5), rel=0.25)


def test_training_mean_has_zero_pooled_correlation(tiny_models):
    labels, folds = np.random.default_rng(0).normal(size=(3, 10, 5)), []
    for index in range(3):
        training_mean = np.delete(labels, index, axis=0).mean(axis=(0, 1))
        folds.append(make_predictions(labels[index], np.tile(training_mean, (10, 1)), fold_index=index))
    result = compute_metrics(read_config(tiny_models["big5"]), concat_folds(folds))
    assert (result["people"], result["metrics"]["r"]["value"]) == (30, 0)


def test_crossval_baseline_is_constant_across_folds(tiny_models):
    folds = [make_predictions(np.full((10, 5), value), fold_index=i) for i, value in enumerate([1.0, 3.0])]
    result = compute_metrics(read_config(tiny_models["big5"]), concat_folds(folds))
    assert (result["metrics"]["rmse"]["baseline"], result["metrics"]["r"]["baseline"]) == (1, 0)


@pytest.mark.parametrize(
    ("model", "targets", "expected"), [("mbti", DIMENSIONS, 1), ("emotion", EMOTIONS, 0)]
)
def test_baselines_are_finite_without_positive_labels(tiny_models, model, targets, expected):
    result = compute_metrics(read_config(tiny_models[model]), make_predictions(np.zeros((20, len(targets)))))
    assert result["metrics"]["macro_f1"]["baseline"] == expected
    assert "NaN" not in json.dumps(result)


def test_report_flags_result_below_baseline():
    goemotions, brighter = accuracy.list_accuracy_results(
        {"task": "labels", "metrics": read_emotion_metrics()}
    )
    assert "does worse than a guess" in brighter.describe_result()
    assert "does worse than a guess" not in goemotions.describe_result()


def test_stored_brighter_baseline_matches_data(real_data):
    labels = pd.read_csv(real_data / "brighter" / "eng-test.csv").drop(columns=["id", "text"]).to_numpy()
    expected = max(
        f1_score(labels, np.tile(prediction, (len(labels), 1)), average="micro")
        for prediction in product([0, 1], repeat=labels.shape[1])
    )
    stored = read_emotion_metrics()["tests"]["BRIGHTER English test"]["metrics"]["micro_f1"]
    assert stored["baseline"] == pytest.approx(expected, abs=1e-5)
