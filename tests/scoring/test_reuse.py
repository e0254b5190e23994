"""`--reuse` gives the result of a fresh run."""

import pandas as pd
import pytest

from ray_persona import InputError
from ray_persona.inference.predictor import Predictor
from tests.factories import make_posts_table
from tests.scoring.corpora import (
    GROUP_OPTIONS,
    assert_same_results,
    read_output_table,
    read_record,
)

KEY = "an invented key for these tests"


@pytest.fixture(autouse=True)
def set_pseudonym_key(monkeypatch):
    monkeypatch.setenv("RAY_PERSONA_KEY", KEY)


@pytest.mark.parametrize("options", [{}, {"pseudonymise": True}, {"keep_repeats": True, "embeddings": True}])
def test_reuse_scores_only_new_posts(
    score_in_process, varied_corpus, tmp_path, output_directory, monkeypatch, options
):
    old_output, fresh_output, options = tmp_path / "old", tmp_path / "fresh", options | GROUP_OPTIONS
    score_in_process(varied_corpus.drop(index=[100, 101]), old_output, shard_size=40, **options)
    updated_corpus = pd.concat(
        [
            varied_corpus[varied_corpus.user_id != "user3"],
            make_posts_table(1, 9, seed=7).to_pandas().assign(user_id="new"),
        ]
    )
    score_in_process(updated_corpus, fresh_output, **options)
    example_counts, predict = {}, Predictor.predict

    def count_and_predict(self, examples, *arguments):
        example_counts[self.config.name] = example_counts.get(self.config.name, 0) + len(examples)
        return predict(self, examples, *arguments)

    monkeypatch.setattr(Predictor, "predict", count_and_predict)
    record = score_in_process(updated_corpus, output_directory, reuse=old_output, shard_size=70, **options)
    assert_same_results(output_directory, fresh_output)
    assert example_counts == {"big5": 11, "emotion": 11, "mbti": 6}  # two users' samples, and their halves
    assert (
        record["models"]["big5"]["reused"]
        == read_output_table(output_directory, "posts").big5_openness.count() - 11
    )


@pytest.mark.parametrize(
    ("previous_options", "expected"),
    [
        ({"models": ["emotion"]}, "not scored with this big5"),
        ({"pseudonymise": True}, "--pseudonymise"),
        ({"period": "day", "groups_only": True}, "only groups"),
    ],
)
def test_incompatible_run_is_rejected(
    score_in_process, tmp_path, output_directory, previous_options, expected
):
    score_in_process(make_posts_table(2, 5), tmp_path / "old", **{"models": ["big5"]} | previous_options)
    with pytest.raises(InputError, match=expected):
        score_in_process(make_posts_table(2, 5), output_directory, models=["big5"], reuse=tmp_path / "old")


def test_auto_precision_follows_reused_run(
    score_in_process, varied_corpus, reference_output, output_directory
):
    score_in_process(varied_corpus, output_directory, precision="auto", reuse=reference_output)
    assert read_record(output_directory)["precision"] == "fp32"
