"""Dictionaries as models, against independent counts."""

import re
from fnmatch import fnmatch

import numpy as np
import pyarrow.parquet as pq
import pytest

import ray_persona
from ray_persona.errors import InputError
from ray_persona.models.config import read_config
from tests.factories import make_posts_table

CATEGORIES = {
    "affect": ["love", "hat*", "happ*", "sad"],  # one of TrigNet's, which must not hide the others
    "Time Words": ["to*", "morning", "never", "don't"],
    "self": ["i", "my", "love"],
}
TERMS = sorted({term for terms in CATEGORIES.values() for term in terms})


def write_dictionary(file, categories=CATEGORIES, extra_lines=()):
    if file.suffix == ".dicx":
        lines = [",".join(["DicTerm", *categories])]
        lines += [
            ",".join([term, *("X" * (term in terms) for terms in categories.values())]) for term in TERMS
        ]
    else:
        lines = ["%", *(f"{index}\t{name}" for index, name in enumerate(categories)), "%"]
        lines += [f"{term}\t{index}" for index, terms in enumerate(categories.values()) for term in terms]
    file.write_text("\n".join([*lines, *extra_lines]))
    return file


def count_percentages(text):
    words = re.findall("[a-z]+", text.lower())
    return [
        100 * sum(any(fnmatch(word, term) for term in terms) for word in words) / len(words)
        for terms in CATEGORIES.values()
    ]


@pytest.mark.parametrize("suffix", [".dic", ".dicx"])
def test_scores_match_independent_count(suffix, score_in_process, tmp_path):
    posts, columns = make_posts_table(), ["my_words_affect", "my_words_time_words", "my_words_self"]
    score_in_process(posts, tmp_path / "out", model=[write_dictionary(tmp_path / f"My-words{suffix}")])
    scores = pq.read_table(tmp_path / "out/posts").sort_by("post_id").select(columns)
    expected = [count_percentages(text) for text in posts.sort_by("post_id")["text"].to_pylist()]
    np.testing.assert_allclose(np.array(scores), expected, atol=1e-4)
    user = pq.read_table(tmp_path / "out/users").sort_by("user_id").to_pylist()[0]
    assert [user[name] for name in columns] == pytest.approx(np.mean(expected[:15], axis=0), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SAD... really, really - sad!!! :D 🙂", 50),
        ("@love so sad https://example.org/love", 50),
        ("sad INFJ, aged 30", 25),
        ("#sad day", 50),
        ("a :( day, sad", 50),  # a listed emoticon is a word
        ("?!", 0),
        ("sad " + "a very long post " * 6000, 100 / 24_001),
    ],
    ids=lambda value: str(value)[:20],
)
def test_definition_of_word(text, expected, tmp_path):
    scorer = ray_persona.load(write_dictionary(tmp_path / "d.dic", extra_lines=[":(\t0"]))
    for texts in ([text], [text, *["another post"] * 10]):  # small batches have their own code path
        assert scorer.predict(texts)["d_affect"][0].as_py() == pytest.approx(expected)


def test_bundled_lexicon():
    (row,) = ray_persona.load("lexicon").predict(["My mother paid the rent."]).to_pylist()
    assert (len(row), row["lexicon_function"], row["lexicon_money"], row["lexicon_death"]) == (15, 40, 40, 0)


def test_edit_changes_fingerprint_and_skipped_entries_are_reported(tmp_path, caplog):
    file = write_dictionary(tmp_path / "d.dic")
    fingerprint = read_config(file).fingerprint
    write_dictionary(file, extra_lines=["glad\t0", "kind of\t0"])
    assert read_config(file).fingerprint != fingerprint
    assert "not a single word: 1 of 12" in caplog.text


@pytest.mark.parametrize(
    ("name", "categories", "column"),
    [("d", ["Joy", "joy"], "d_joy"), ("d", ["status"], "d_status"), ("text", ["hash"], "text_hash")],
)
def test_column_clash_is_refused(name, categories, column, tmp_path):
    file = write_dictionary(tmp_path / "words.dic", dict.fromkeys(categories, ("word",)))
    with pytest.raises(InputError, match=f"two columns named {column}"):
        ray_persona.load(f"{name}={file}")


def test_missing_dictionary_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"missing\.dic: it is not a readable file"):
        ray_persona.load(tmp_path / "missing.dic")
