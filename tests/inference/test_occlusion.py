"""`explain`, against `predict` on texts with one word deleted."""

import pytest

import ray_persona
from ray_persona.errors import InputError
from tests.models.classifiers import save_tiny_classifier


def test_contribution_is_score_minus_score_without_word(tiny_models, tmp_path):
    sources = [*tiny_models.values(), "lexicon", f"mood={save_tiny_classifier(tmp_path)}"]
    scorer = ray_persona.load(sources, "fp32", languages="any")
    words = ["@bob", "I", "love", "love", "this", "garden!", "https://example.org"]
    rows = scorer.explain("  ".join(words)).to_pylist()
    assert [row.pop("word") for row in rows] == words
    columns = [name for config in scorer.configs if not config.per_user for name in config.score_columns]
    for index, row in enumerate(rows):
        texts = [" ".join(words), " ".join(words[:index] + words[index + 1 :])]
        whole, occluded = scorer.predict(texts).to_pylist()
        assert row == pytest.approx({name: whole[name] - occluded[name] for name in columns}, abs=1e-4)


def test_single_word_is_compared_with_empty_text(tiny_models):
    (row,) = (
        ray_persona.load([tiny_models["big5"], tiny_models["emotion"], "lexicon"])
        .explain("happy")
        .to_pylist()
    )
    assert row["lexicon_affect"] == 100
    assert None not in row.values()


def test_text_in_other_script_has_null_contributions(scorer):
    table = scorer.explain("今天天气很好")
    assert table["word"].to_pylist() == list("今天天气很好")
    assert table["big5_openness"].null_count == 6


@pytest.mark.parametrize(("text", "message"), [(" ", "no_text"), (["a post"], "got list")])
def test_invalid_text_is_refused(scorer, text, message):
    with pytest.raises(InputError, match=message):
        scorer.explain(text)


def test_per_user_model_is_refused(tiny_models):
    with pytest.raises(InputError, match="scores users"):
        ray_persona.load(tiny_models["mbti"]).explain("a post")
