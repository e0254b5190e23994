"""The invented exports in `inputs/`, each with the result that `expected.json` gives it."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from ray_persona.analysis.inspection import summarize_preview
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.preview import preview_corpus
from ray_persona.errors import InputError
from tests.corpus.helpers import read_corpus

INPUTS = Path(__file__).parent / "inputs"
CASES = json.loads((INPUTS / "expected.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_export_gives_expected_posts(name):
    case = CASES[name]
    flags = case.get("options", [])
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    if "error_contains" in case:
        with pytest.raises(InputError, match=case["error_contains"]):
            read_corpus(INPUTS / name, **options)
        return
    summary = summarize_preview(preview_corpus(INPUTS / name, ReadOptions(**options)), ReadOptions(**options))
    assert (summary["posts"], summary["users"]) == (case["posts"], case.get("users", summary["users"]))
    result = read_corpus(INPUTS / name, **options)
    assert len(set(result["user_id", "text"])) == case["posts"]
    for text in case.get("texts", []):
        assert any(text in actual for actual in result["text"])
    assert not any(markup in text for text in result["text"] for markup in ("<p>", "<br", "<b>", '"type"'))
    if "times" in case:
        assert sorted(result["created_at"]) == sorted(map(datetime.fromisoformat, case["times"]))
