"""The loss and metrics of `classes`, against torch and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from ray_persona.tasks import Classes

TASK = Classes(["a", "b", "c"])


def test_loss_is_cross_entropy_and_ignores_missing_rows():
    outputs = torch.tensor([[2.0, -1, 0], [0, 90, -90], [1, 2, 3]])
    labels = torch.tensor([[0.2, 0.3, 0.5], [0, 0, 1], [np.nan] * 3])
    expected = torch.nn.functional.cross_entropy(outputs[:2], labels[:2], reduction="none")
    assert TASK.compute_loss(outputs, labels).tolist() == pytest.approx([*expected.tolist(), 0])


def test_exactly_one_label_for_ties_and_extreme_outputs():
    scores = TASK.compute_scores(np.array([[0, 0, 0], [-1e4, 1e4, 1e4], [0, 0.1, 0.2]]))
    assert scores.sum(axis=1) == pytest.approx(1)
    assert TASK.build_label_columns(TASK.predict_labels(scores))["label"].to_pylist() == ["a", "b", "c"]


@pytest.mark.parametrize("is_baseline", [False, True])
def test_metrics_match_scikit_learn(is_baseline):
    rng = np.random.default_rng(0)
    classes, row_weights = rng.choice(3, 200, p=[0.2, 0.5, 0.3]), rng.integers(0, 3, 200)
    labels, weights = np.eye(3)[classes], np.tile(row_weights[:, None], 3)
    if is_baseline:
        scores = np.tile(np.average(labels, axis=0, weights=row_weights), (200, 1))
        actual = TASK.compute_baselines(labels, weights)
    else:
        scores = TASK.compute_scores(labels + rng.normal(size=labels.shape))
        actual = TASK.compute_metrics(labels, scores, TASK.predict_labels(scores), weights)
    pair, options = (classes, scores.argmax(axis=1)), {"sample_weight": row_weights}
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(*pair, **options))
    assert actual["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average=None, **options))
    assert actual["macro_recall"] == pytest.approx(metrics.recall_score(*pair, average=None, **options))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(classes, scores, **options))
    matrix = TASK.build_confusion_matrix(labels, TASK.predict_labels(scores))
    assert matrix.tolist() == metrics.confusion_matrix(*pair).tolist()
