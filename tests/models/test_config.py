"""Model source resolution, and the validation of `config.json`."""

from dataclasses import replace
from pathlib import Path

import pytest

from ray_persona.errors import InputError
from ray_persona.models.config import (
    STARTERS_DIRECTORY,
    format_model_source,
    list_shared_locations,
    locate_model,
    read_config,
    resolve_model_source,
)
from ray_persona.models.sources import ModelReference


def test_starter_name_resolves_to_starter():
    assert resolve_model_source("big5") == format_model_source("big5") == "big5"
    assert locate_model("big5").path == str(STARTERS_DIRECTORY / "big5")


@pytest.mark.parametrize("source", [Path("big5"), "./big5"], ids=repr)
def test_path_with_starter_name_resolves_to_directory(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = str(Path.cwd() / "big5")
    assert resolve_model_source(source) == format_model_source(source) == expected
    assert locate_model(source).path == expected


def test_uri_options_are_resolved_but_not_displayed():
    uri = "s3://key:secret@bucket/model?endpoint_override=127.0.0.1:1&region=us-east-1"
    assert resolve_model_source(uri) == uri
    assert format_model_source(uri) == "s3://bucket/model"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("mine=big5", ModelReference("starter", "big5", "mine")),
        ("lexicon", ModelReference("lexicon", "lexicon")),
        ("org/model", ModelReference("hub", "org/model", None, "main")),
        ("a=org/model@refs/pr/1", ModelReference("hub", "org/model", "a", "refs/pr/1")),
        ("runs/model@main", ModelReference("hub", "runs/model", None, "main")),
        ("runs/misspelt", ModelReference("path", "{}/runs/misspelt")),
        ("org/words.dic", ModelReference("path", "{}/org/words.dic")),
        ("lr=0.1", ModelReference("path", "{}/lr=0.1")),
        ("lr=0.1/misspelt", ModelReference("path", "{}/lr=0.1/misspelt")),
        ("a=lr=0.1", ModelReference("path", "{}/lr=0.1", "a")),
        ("a=s3://bucket/model?region=x", ModelReference("path", "s3://bucket/model?region=x", "a")),
        (Path("a=org/model"), ModelReference("path", "{}/a=org/model")),
    ],
    ids=str,
)
def test_source_syntax(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("lr=0.1").mkdir()
    reference = ModelReference.parse(source)
    assert reference == replace(expected, address=expected.address.format(Path.cwd()))
    assert ModelReference.parse(str(reference)) == reference


def test_name_replaces_column_prefix_and_changes_fingerprint():
    original, renamed = read_config("big5"), read_config("mine=big5")
    assert renamed.score_columns == [f"mine_{target}" for target in original.targets]
    assert renamed.fingerprint != original.fingerprint == read_config("big5=big5").fingerprint


def test_only_paths_must_be_shared(tmp_path):
    sources = ["a=big5", "lexicon", "org/model", None, f"b={tmp_path}"]
    assert [location.path for location in list_shared_locations(sources)] == [str(tmp_path)]


def test_unknown_model_error_lists_starters():
    with pytest.raises(InputError, match="big5, mbti, emotion"):
        read_config("big6")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        (b"[]", "expected an object with an integer 'format_version'"),
        (b'{"format_version": "1"}', "expected an object with an integer 'format_version'"),
        (b'{"format_version": 1}', "field 'name': Field required"),
    ],
)
def test_invalid_config_error_names_cause(content, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"Invalid model config .*config.json: {cause}"):
        read_config(tmp_path)
