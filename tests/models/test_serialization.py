"""Loading rejects a model directory that is too new, modified or unsafe."""

import json
import shutil

import pytest

from ray_persona.errors import InputError
from ray_persona.models.serialization import load_model


@pytest.fixture
def model_directory(tiny_models, tmp_path):
    return shutil.copytree(tiny_models["big5"], tmp_path / "model")


def edit_config(directory, **changes):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_load_rejects_newer_format(model_directory):
    edit_config(model_directory, format_version=2)
    with pytest.raises(InputError, match="has format 2"):
        load_model(model_directory)


def test_load_rejects_modified_weights(model_directory):
    weights = model_directory / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="missing or was changed"):
        load_model(model_directory)


@pytest.mark.parametrize("name", ["../outside", "/outside", "inner/../../outside"])
def test_load_rejects_file_outside_directory(model_directory, name):
    edit_config(model_directory, files={name: "0"})
    with pytest.raises(InputError, match=r"Invalid model config .*: field 'files\."):
        load_model(model_directory)
