"""Texts that a Scorer rejects."""

import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.inference.texts import UserTimeline


def test_rejected_texts_have_reasons_and_null_scores(tiny_models):
    scorer, texts = ray_persona.load(tiny_models["emotion"]), ["good day", "", None, "good  day", "RT @a: b"]
    assert scorer.predict(texts)["emotion_joy"].is_valid().to_pylist() == [True, False, False, True, False]
    assert UserTimeline(scorer.configs, texts).rejection_reasons == [
        None,
        "no_text",
        "no_text",
        "repeat",
        "repost",
    ]
    assert len(scorer.predict([])) == 0


def test_invalid_arguments_raise_input_error(tiny_models):
    with pytest.raises(InputError, match="scores users"):
        ray_persona.load(tiny_models["mbti"]).predict(["a post"])
    scorer = ray_persona.load(tiny_models["big5"])
    for texts, expected in [
        ("a post", "list of posts"),
        ([3], r"texts\[0\] must be str or None, got int"),
        ([""], "no_text: 1"),
        ([], "no posts"),
    ]:
        with pytest.raises(InputError, match=expected):
            scorer.profile(texts)
