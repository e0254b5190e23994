"""Detection of a text's script and of a corpus's languages."""

import pyarrow as pa
import pytest

from ray_persona.text.languages import detect_corpus_languages, detect_scripts, is_script_allowed
from tests.factories import make_posts_table
from tests.scoring.corpora import SPANISH


@pytest.mark.parametrize(
    ("text", "is_english", "is_chinese"),
    [
        ("plain words", True, False),
        ("café 😀", True, False),
        ("😀 ^ 123", True, True),
        (r"¯\_(ツ)_/¯", True, True),
        ("我今天买了一个新的iPhone", False, True),
        ("the word 茶 means tea", True, False),
        ("доброе утро, John", False, False),
    ],
)
def test_script_is_allowed_by_language(text, is_english, is_chinese):
    scripts = detect_scripts(pa.array([text]))
    actual = [is_script_allowed(scripts, languages)[0] for languages in (["en"], ["zh"], [])]
    assert actual == [is_english, is_chinese, True]


def test_detect_languages_returns_frequent_languages():
    english = make_posts_table(4, 20)["text"].to_pylist()
    assert detect_corpus_languages(english + SPANISH * 5) == ["en", "es"]
    assert detect_corpus_languages(english + SPANISH[:1]) == ["en"]
    assert detect_corpus_languages(["ok"] * 50) == detect_corpus_languages([]) == []
