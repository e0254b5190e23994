"""Calibration on simulated outputs whose optimal transform is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ray_persona.training.calibration import Validator
from tests.training.helpers import prepare_run, write_table


def test_platt_scaling_recovers_true_probabilities(tmp_path):
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 2, (8000, 2))
    frame = pd.DataFrame((rng.random(logits.shape) < expit(logits)).astype(int), columns=["a", "b"])
    frame["text"] = [f"post {index}" for index in range(len(frame))]
    recipe, _, dev_posts = prepare_run("ngram", write_table(frame, tmp_path / "data.parquet"), dev_share=0.5)
    dev_indices = [int(text.split()[1]) for text in dev_posts["text"].to_pylist()]
    calibration = Validator(dev_posts, recipe).validate(2 * logits[dev_indices] + 1).calibration
    assert calibration.scale == pytest.approx([0.5, 0.5], abs=0.05)
    assert calibration.shift == pytest.approx([-0.5, -0.5], abs=0.15)


def test_per_user_scale_depends_on_post_count(tmp_path):
    """A post is its label (+1 or -1) plus noise of variance 16, so the mean of n posts has the scale n/8."""
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user_id": np.arange(4000).astype(str), "a": rng.integers(0, 2, 4000)})
    frame = users.loc[np.arange(4000).repeat(24)]
    frame["text"] = (2 * frame["a"] - 1 + rng.normal(0, 4, len(frame))).astype(str)
    path = write_table(frame, tmp_path / "data.parquet")
    recipe, _, dev_posts = prepare_run("ngram", path, task="types", dev_share=0.5, characters=0)
    validator = Validator(dev_posts, recipe)

    def compute_means(samples):
        return np.array([[np.mean(list(map(float, sample)))] for sample in samples.to_pylist()])

    truncated_outputs = {
        count: compute_means(samples) for count, samples in validator.build_truncated_inputs().items()
    }
    calibration = validator.calibrate(compute_means(validator.examples.inputs), truncated_outputs)
    counts = np.array([1, 2, 5, 12, 24, 99])
    scales = calibration.apply(np.ones((len(counts), 1)), counts) - calibration.apply(
        np.zeros((1, 1)), counts
    )
    assert scales[:, 0] == pytest.approx(np.minimum(counts, 24) / 8, rel=0.2)


def test_trait_estimator_shrinks_by_post_count(tmp_path):
    rng = np.random.default_rng(0)
    traits, post_counts = rng.normal(3, 1, 1200), rng.choice([2, 30], 1200)
    user_indices = np.repeat(np.arange(1200), post_counts)
    frame = pd.DataFrame({"user_id": user_indices.astype(str), "warmth": traits[user_indices]})
    frame["text"] = [f"post {index}" for index in range(len(frame))]
    recipe, _, dev_posts = prepare_run("ngram", write_table(frame, tmp_path / "data.parquet"), dev_share=0.5)
    validator = Validator(dev_posts, recipe)
    outputs = validator.labels[validator.examples.group_indices] - 3 + rng.normal(0, 3, (len(dev_posts), 1))
    calibration = validator.validate(outputs).calibration
    means, (estimator,) = validator.examples.average(calibration.apply(outputs))[:, 0], calibration.estimates
    estimator_mse, mean_mse = (
        np.mean((predictions - validator.labels[:, 0]) ** 2)
        for predictions in (estimator.estimate(means, validator.cases.post_counts), means)
    )
    assert estimator.half_trust_posts == pytest.approx(9, rel=0.4)  # noise variance over trait variance
    assert estimator_mse == pytest.approx((9 / 11 + 9 / 39) / 2, rel=0.15)
    assert estimator_mse < mean_mse


def test_temperature_scaling_recovers_true_probabilities(tmp_path):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (8000, 3))
    classes = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # a sample of the softmax
    frame = pd.DataFrame({"text": [f"post {index}" for index in range(8000)], "label": classes})
    path = write_table(frame, tmp_path / "data.parquet")
    recipe, _, dev_posts = prepare_run("ngram", path, dev_share=0.5, characters=0)
    dev_indices = [int(text.split()[1]) for text in dev_posts["text"].to_pylist()]
    calibration = Validator(dev_posts, recipe).validate(2 * logits[dev_indices] + [2, 0, -2]).calibration
    assert calibration.scale == pytest.approx([0.5] * 3, abs=0.04)
    assert calibration.shift == pytest.approx([-1, 0, 1], abs=0.12)


@pytest.mark.parametrize("dev_classes", [["a"], ["a", "c"]])
def test_class_absent_from_dev_is_not_suppressed(dev_classes, tmp_path):
    frame = pd.DataFrame({"text": [f"post {index}" for index in range(600)], "label": ["a", "b", "c"] * 200})
    path = write_table(frame, tmp_path / "data.parquet")
    recipe, _, dev_posts = prepare_run("ngram", path, dev_share=0.5, characters=0)
    dev_classes_by_post = frame.set_index("text")["label"][dev_posts["text"].to_pylist()]
    validator = Validator(dev_posts.filter(dev_classes_by_post.isin(dev_classes).to_numpy()), recipe)
    calibration = validator.validate(validator.labels).calibration
    assert calibration.shift == pytest.approx([0, 0, 0], abs=0.3)
