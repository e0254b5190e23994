"""Cleaning, masking and word counts."""

import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.text.languages import detect_scripts
from ray_persona.text.normalization import clean_texts, count_words, mask_texts


def apply_to_text(function, text):
    return function(pa.array([text], pa.string()))[0].as_py()


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("  two\r\n lines\u00a0here\t", "two lines here"),
        ("salt &amp; pepper &#8212; &lt;3", "salt & pepper — <3"),
        ("a.example/?x=1&copy=2 AT&T &nosuch;", "a.example/?x=1&copy=2 AT&T &nosuch;"),
        ("cafe\u0301", "café"),
        (None, ""),
    ],
)
def test_clean_texts(raw, cleaned):
    assert apply_to_text(clean_texts, raw) == cleaned


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("see https://a.example/x?y=1 and WWW.b.example", "see ^ and ^"),
        ("@ann_1, @bo.bsky.social @cy@host.example u/some-one", "@ , @ @ @"),
        ("as an INFJ I like intps, an ENTP's wit and ISTJ-A", "as an I like , an wit and"),
        ("my_enfp_life INTJ/INTP", "my /"),
        ("a #bestpractice for the #PresidentJoe fan", "a #bestpractice for the #PresidentJoe fan"),
    ],
)
def test_mask_texts(text, masked):
    assert apply_to_text(mask_texts, text) == masked


@pytest.mark.parametrize(
    ("text", "expected"), [("", 0), ("one two three", 3), ("今天很好", 4), ("ok 你好", 3)]
)
def test_count_words(text, expected):
    assert apply_to_text(count_words, text) == expected


FRAGMENTS = [
    "INFJ",
    "Kſ",
    "_",
    "@a",
    "www.",
    "u/abc",
    "&amp;",
    "’s",
    " ",
    "\u00a0",
    "é",
    "你",
    "ツ",
    "я",
    "-t",
    "\0",
]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=12).map("".join))
def test_small_and_large_batches_agree(text):
    for function in (clean_texts, mask_texts, lambda texts: pa.array(detect_scripts(texts))):
        assert apply_to_text(function, text) == function(pa.array([text] * 20))[0].as_py()


def test_large_batch_matches_the_standard_library():
    words = ["plain", "it’s", "cafe\u0301", "é", "\u212b", "😀\ufe0f", "\u1100\u1161"]
    texts = [" ".join(words[index % 7 :][: index % 3]) for index in range(600)]
    cleaned = clean_texts(pa.array(texts))
    assert cleaned.to_pylist() == [unicodedata.normalize("NFC", text) for text in texts]
    assert count_words(cleaned[5:]).to_pylist() == [len(text.split()) for text in texts[5:]]
