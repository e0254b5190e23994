"""Redaction of an error that a Ray worker raises."""

import pandas as pd
import pytest

import ray_persona
from ray_persona.errors import InputError
from ray_persona.scoring.options import KEY_VARIABLE
from tests.scoring.test_redaction import ROUNDED_ID, assert_redacted


def test_worker_error_is_redacted(ray_session, tiny_models, tmp_path, output_directory, monkeypatch, capfd):
    monkeypatch.setenv(KEY_VARIABLE, "0123456789abcdef" * 4)
    posts = pd.DataFrame({"user": ["a"] * 3000 + [ROUNDED_ID], "text": "we watered the garden"})
    posts.to_csv(file := tmp_path / "SECRET.csv", index=False)
    with pytest.raises(InputError, match="were rounded") as raised:
        ray_persona.score(file, output_directory, model=[tiny_models["big5"]], pseudonymise=True)
    assert_redacted(raised.value)
    assert "SECRET" not in "".join(capfd.readouterr())
