"""Windowing and per-user sampling, as seen through the predictor."""

import numpy as np
import pyarrow as pa
import pytest

from ray_persona.inference.predictor import Predictor
from ray_persona.models.serialization import load_model
from tests.factories import make_posts_table


@pytest.mark.parametrize("name", ["big5", "emotion"])
def test_long_post_score_is_length_weighted_mean_of_windows(name, tiny_models):
    predictor = Predictor(load_model(tiny_models[name]), "fp32")
    first, second = "we love music " * 40 + "today.", "never bad rain " * 10 + "again"
    post_scores, *window_scores = predictor.score(pa.array([f"{first} {second}", first, second])).raw
    expected = np.average(window_scores, axis=0, weights=[len(first), len(second)])
    np.testing.assert_allclose(post_scores, expected, atol=1e-6)


def test_user_sample_is_independent_of_post_order(tiny_models):
    predictor = Predictor(load_model(tiny_models["mbti"]), "fp32")
    posts = make_posts_table(users=1, posts_each=120)["text"].to_pylist()
    scores = predictor.score(pa.array([posts, posts[::-1], posts[:50]])).raw
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-6)
    assert np.abs(scores[0] - scores[2]).max() > 1e-4
