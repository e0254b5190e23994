"""The bundled lexicon, and the storage of a lexicon in a model directory."""

import csv
import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pytest

from ray_persona.errors import InputError
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.lexicon.lexicon import read_bundled_word_lists
from ray_persona.models.lexicon.liwc import TRIGNET_CATEGORIES
from ray_persona.models.lexicon.terms import can_match_token, normalize_term
from ray_persona.text.normalization import clean_texts, mask_texts
from ray_persona.text.tokenization import tokenize


@pytest.fixture(scope="module")
def bundled():
    return Lexicon.load(None)


def test_bundled_lexicon_is_complete_and_redistributable(bundled):
    assert bundled.categories == TRIGNET_CATEGORIES
    assert (bundled.licensed, bundled.skipped) == (False, 0)
    assert sum(map(bool, bundled.terms.values())) > 4500
    assert min(map(len, read_bundled_word_lists().values())) > 100


def test_bundled_terms_can_match_tokens(bundled):
    assert [term for term in bundled.terms if not can_match_token(term) or term != normalize_term(term)] == []


def test_bundled_terms_contain_no_mbti_type(bundled):
    assert [term for term in bundled.terms if re.search("[ie][ns][tf][jp]", term)] == []


def test_each_exclusion_overrides_a_stem():
    for terms in read_bundled_word_lists().values():
        stems = tuple(term[:-1] for term in terms if term.endswith("*"))
        assert [term for term in terms if term[0] == "!" and not term[1:].startswith(stems)] == []


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("the", "function"),
        ("don’t", "function"),
        ("happiest", "affect"),
        ("mortgages", "home money"),
        ("praying", "relig"),
        (":d", "affect informal"),
        ("weekends", "relativ leisure"),  # a longer stem inherits the categories of a shorter one
        ("workouts", "leisure"),  # unless a category excludes it
        ("environment", ""),
        ("parentheses", ""),
        ("rabbit", ""),
        ("diesel", ""),
        ("", ""),
    ],
)
def test_bundled_lookup(bundled, word, expected):
    assert [bundled.categories[index] for index in bundled.lookup(word)] == expected.split()


def test_bundled_lexicon_covers_real_posts(bundled, real_data):
    with open(real_data / "kaggle-mbti" / "train.csv", encoding="utf-8", newline="") as file:
        posts = [post for row in csv.DictReader(file) for post in row["posts"].strip("'").split("|||")]
    tokens = tokenize(mask_texts(clean_texts(pa.array(posts))))
    distinct, counts = tokens.vocabulary.to_pylist(), np.bincount(tokens.ids)
    is_word = np.array([any(map(str.isalnum, token)) for token in distinct])
    is_known = np.array([bool(bundled.lookup(token.lower())) for token in distinct])
    assert counts[is_word & is_known].sum() / counts[is_word].sum() > 0.85


def test_lexicon_round_trips_through_directory_and_pickle(tmp_path):
    lexicon = Lexicon(categories=("a", "é"), licensed=True, skipped=3, terms={"caf*": (0, 1), "cafard": ()})
    lexicon.save(tmp_path / "model")
    for copy in Lexicon.from_directory(tmp_path / "model"), pickle.loads(pickle.dumps(lexicon)):
        assert (copy.categories, copy.licensed, copy.skipped) == (("a", "é"), True, 3)
        assert (copy.lookup("café"), copy.lookup("cafard")) == ((0, 1), ())


@pytest.mark.parametrize("overrides", [{"format_version": 2}, {"terms": {"a": [1]}}, {"terms": None}])
def test_invalid_or_newer_stored_lexicon_is_rejected(tmp_path, overrides):
    (tmp_path / "lexicon.json").write_text(json.dumps({"categories": ["x"], "terms": {"a": [0]}} | overrides))
    with pytest.raises(InputError, match="invalid or from a newer release"):
        Lexicon.from_directory(tmp_path)


def test_missing_stored_lexicon_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is missing"):
        Lexicon.from_directory(tmp_path)
