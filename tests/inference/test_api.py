"""The forms of the `model` argument."""

from pathlib import Path

import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.inference.api import get_model_sources


def test_model_sources_expand_loaded_models(tiny_models, monkeypatch):
    directory = Path(tiny_models["big5"])
    monkeypatch.chdir(directory.parent)
    scorer = ray_persona.load(Path(directory.name), "fp32")
    monkeypatch.undo()
    assert get_model_sources(scorer) == [str(directory)]
    assert get_model_sources(("emotion", scorer, Path("mbti"))) == ["emotion", str(directory), Path("mbti")]
    assert get_model_sources("emotion") == ["emotion"]
    assert get_model_sources(None) == []


@pytest.mark.parametrize(
    ("model", "message"), [(3, "got int"), (["big5", None], "got NoneType"), ([], "empty")]
)
def test_load_rejects_invalid_model(model, message):
    with pytest.raises(InputError, match=message):
        ray_persona.load(model)
