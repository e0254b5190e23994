"""The collections that `predict` and `profile` accept or reject."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ray_persona
from ray_persona import InputError

TEXTS = ["good morning my friend", None, "i love the rain"]
FRAME = pd.DataFrame({"user_id": ["a", "b", "c"], "text": TEXTS}, index=["columns", "ndim", "other"])


@pytest.fixture(scope="module")
def scorer(tiny_models):
    return ray_persona.load(tiny_models["big5"], "fp32")


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        iter,
        pd.Index,
        lambda _: FRAME["text"],
        lambda texts: pd.Series(texts, dtype="string"),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: np.array(texts, object),
        lambda texts: dict(enumerate(texts)).values(),
        lambda texts: pa.array(texts, pa.large_string()),
        lambda texts: pa.array(texts).dictionary_encode(),
        lambda texts: pa.chunked_array([texts[:1], texts[1:]], pa.string()),
    ],
)
def test_one_dimensional_collections_match_list(scorer, convert):
    assert scorer.predict(convert(TEXTS)) == scorer.predict(TEXTS)
    assert scorer.profile(convert(TEXTS)) == scorer.profile(TEXTS)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (FRAME, r'table \(DataFrame\).*texts\["text"\]'),
        (FRAME[["text"]], "DataFrame"),
        (pa.table({"text": TEXTS}), "one column"),
        (pa.record_batch({"text": TEXTS}), "one column"),
        (FRAME.to_numpy(), r"texts\[:, 0\]"),
        ({"text": TEXTS}, "got dict"),
        (FRAME.to_dict("records"), r"texts\[0\] must be str or None, got dict"),
        (["a post", ["nested"]], r"texts\[1\] must be str or None, got list"),
        (["a", None, "b", 4], r"^texts\[3\] must be str or None, got int\.$"),
        (pd.Series([1, 2]), "got int"),
        (pa.array([1, 2]), "Arrow array of int64"),
        (["a post", "cut \ud83d"], r"texts\[1\] is not valid Unicode"),
        (pa.array([b"\xff"]), r"texts\[0\] is not valid Unicode"),
        (np.array("a post"), "got ndarray"),
        (Path("posts.csv"), "list of posts, got .*Path"),
        (None, "got NoneType"),
    ],
)
def test_invalid_texts_raise_input_error(scorer, texts, message):
    for method in (scorer.predict, scorer.profile):
        with pytest.raises(InputError, match=message):
            method(texts)


def test_set_is_accepted_by_profile_only(scorer):
    assert scorer.profile(set(TEXTS)) == pytest.approx(scorer.profile(TEXTS), abs=1e-6)
    with pytest.raises(InputError, match="no order"):
        scorer.predict(set(TEXTS))
