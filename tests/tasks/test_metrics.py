"""The tasks' metrics, baselines and weights, against independent implementations."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import pearsonr
from sklearn import metrics

from ray_persona.tasks import Labels, Traits, Types
from tests.factories import DIMENSIONS


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random((200, 4)) < [0.1, 0.3, 0.5, 0.8]).astype(float)
    scores = expit(labels + rng.normal(size=labels.shape)).round(1)  # with ties
    predicted, weights = scores > 0.6, rng.integers(0, 4, len(labels)).astype(float)
    arguments = labels, scores, predicted, np.tile(weights[:, None], 4)

    def expect(function, *args, **kwargs):
        return pytest.approx(function(*args, sample_weight=weights, **kwargs))

    actual = Labels("abcd").compute_metrics(*arguments)
    assert actual["precision"] == expect(metrics.precision_score, labels, predicted, average="micro")
    assert actual["recall"] == expect(metrics.recall_score, labels, predicted, average="micro")
    assert actual["micro_f1"] == expect(metrics.f1_score, labels, predicted, average="micro")
    assert actual["macro_f1"] == expect(metrics.f1_score, labels, predicted, average=None)
    assert actual["hamming_loss"] == expect(metrics.hamming_loss, labels, predicted)
    assert actual["rare_micro_f1"] == expect(metrics.f1_score, labels[:, 0], predicted[:, 0])

    types, traits = Types(DIMENSIONS).compute_metrics(*arguments), Traits("abcd").compute_metrics(*arguments)
    for index, (y_true, y_score, y_pred) in enumerate(zip(labels.T, scores.T, predicted.T, strict=True)):
        assert types["auc"][index] == expect(metrics.roc_auc_score, y_true, y_score)
        assert types["macro_f1"][index] == expect(metrics.f1_score, y_true, y_pred, average="macro")
        assert traits["rmse"][index] == expect(metrics.root_mean_squared_error, y_true, y_score)
        repeated = (np.repeat(values, weights.astype(int)) for values in (y_true, y_score))
        assert traits["r"][index] == pytest.approx(pearsonr(*repeated).statistic)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("task", [Labels("abcdef"), Types("abcdef")], ids=lambda task: task.name)
def test_baseline_matches_exhaustive_search(task, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random((120, 6)) < rng.uniform(0.1, 0.8, 6)).astype(float)
    weights = rng.uniform(0.5, 2, (120, 1)) * (rng.random(labels.shape) < rng.uniform(0.4, 1, 6))
    labels[weights == 0] = 0
    results = [
        task.compute_metrics(labels, np.zeros_like(labels), np.tile(prediction, (len(labels), 1)), weights)
        for prediction in product([False, True], repeat=6)
    ]
    baselines = task.compute_baselines(labels, weights)
    assert baselines.keys() == results[0].keys()
    for name in baselines.keys() - {"probability_over_rate"}:
        select_best = np.min if name == "hamming_loss" else np.max
        assert baselines[name] == pytest.approx(select_best([result[name] for result in results], axis=0))


def test_trait_baseline_ignores_missing_labels():
    labels, weights = np.array([[1.0], [5.0], [0.0]]), np.array([[1.0], [1.0], [0.0]])
    assert Traits("a").compute_baselines(labels, weights) == {"r": [0], "rmse": [2]}


def test_mix_weights_match_type_mix():
    labels = np.array([[1, 1, 1, 1]] * 6 + [[0, 0, 0, 0]] * 2)
    weights = Types(DIMENSIONS).compute_mix_weights(labels, {"INTP": 10, "ESFJ": 30, "ENTP": 99})
    assert (weights[:6].sum(), weights[6:].sum()) == pytest.approx((2, 6))
