"""Dataset statistics, label scaling and the validation of training data."""

import numpy as np
import pytest

from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.dataset import LabelledDataset, read_into_memory
from ray_persona.datasets.shards import LocalShards, mark_held_out
from ray_persona.errors import InputError
from ray_persona.models.ngram import NGram
from ray_persona.training.statistics import compute_statistics
from tests.training.helpers import make_labelled_table, prepare_run, write_table


def test_stored_terms_require_min_writers(tmp_path):
    frame = make_labelled_table("traits")
    frame.loc[frame["user_id"] == "writer0x1", "text"] += " mysecret"
    frame.loc[frame.index % 64 == 0, "text"] += " shared"
    recipe, _, _ = prepare_run("ngram", write_table(frame, tmp_path / "data.parquet"))
    vocabulary = recipe.build_network().vocabulary
    assert "shared" in vocabulary
    assert not [term for term in vocabulary if "secre" in term]
    assert "mysecret" not in recipe.statistics.build_text_summary(recipe.settings).word_shares


def test_statistics_merge_across_shards(tmp_path):
    frame = make_labelled_table("traits").drop_duplicates(["user_id", "text"])
    dataset = LabelledDataset.open(
        write_table(frame, tmp_path / "data.parquet"), ReadOptions(), LabelOptions()
    )
    posts, settings = read_into_memory(dataset)[0], NGram.settings_class(word_pairs=False, characters=0)
    mask = mark_held_out(posts, 0, 0.3, 0)
    shards = LocalShards([posts.filter(mask), posts.filter(~mask)])
    statistics = compute_statistics(shards, NGram, dataset.task, settings)
    users_by_term = frame.assign(term=frame["text"].str.split()).explode("term").groupby("term")["user_id"]
    term_counts = statistics.term_counts.to_pandas().set_index("term")
    assert term_counts["writer_count"].to_dict() == users_by_term.nunique().to_dict()
    assert term_counts["frequency"].to_dict() == users_by_term.size().to_dict()
    warmth = frame.groupby("user_id")["warmth"].first()
    expected_scale = [warmth.mean(), warmth.std(ddof=0)]
    np.testing.assert_allclose(np.ravel(statistics.compute_label_scale()), expected_scale, rtol=1e-6)


def test_standardise_scales_each_input(tmp_path):
    rescaled_frame = make_labelled_table("traits", seed=1).assign(warmth=lambda frame: frame["warmth"] * 20)
    paths = [
        write_table(make_labelled_table("traits"), tmp_path / "a.parquet"),
        write_table(rescaled_frame, tmp_path / "b.parquet"),
    ]
    recipe, (posts,), _ = prepare_run("ngram", paths, standardise=True)
    cases = Cases.from_posts(posts, recipe.task)
    for input_index in (0, 1):
        labels = recipe.get_scaled_labels(cases)[cases.input_indices == input_index]
        assert (labels.mean(), labels.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (make_labelled_table("traits", people=5), "has 5 people"),
        (make_labelled_table("traits").assign(warmth=2.5), "constant in the training data: warmth"),
    ],
)
def test_rejects_insufficient_data(frame, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_run("c2w2s4pt", write_table(frame, tmp_path / "data.parquet"), task="traits")
