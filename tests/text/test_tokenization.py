"""Tokenization, and the splitting of long posts into windows."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.text.normalization import clean_texts
from ray_persona.text.tokenization import split_into_windows, split_words, tokenize

TEXTS = st.lists(st.text(st.sampled_from("ab é你 .!:)#@'\n\t😀") | st.characters(codec="utf-8"), max_size=80))


def test_tokenize_keeps_hashtags_emoticons_and_contractions():
    words = tokenize(pa.array(["Don't stop!!! #new_year :-) 3.5 well-made 你好 <3"])).to_lists()[0].as_py()
    assert words == ["Don't", "stop", "!!!", "#new_year", ":-)", "3.5", "well-made", "你", "好", "<3"]


@given(TEXTS)
def test_batched_tokenization_matches_single_texts(texts):
    cleaned = clean_texts(pa.array(["sliced off", *texts], pa.string()))[1:]
    expected = [
        [word for chunk in split_words(text.split(" ")) for word in chunk] for text in cleaned.to_pylist()
    ]
    assert tokenize(cleaned).to_lists().to_pylist() == expected
    assert [
        tokenize(cleaned[index : index + 1]).to_lists()[0].as_py() for index in range(len(texts))
    ] == expected


@given(TEXTS, st.integers(16, 40))
def test_windows_fit_limit_and_cover_text(texts, window):
    cleaned = clean_texts(pa.array(texts, pa.string()))
    windows, text_indices = split_into_windows(cleaned, window, 99)
    assert all(len(text) <= window for text in windows.to_pylist())
    for index, text in enumerate(cleaned.to_pylist()):
        assert "".join(windows.filter(text_indices == index).to_pylist()).replace(" ", "") == text.replace(
            " ", ""
        )
