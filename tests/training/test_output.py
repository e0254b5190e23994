"""Checks of the output directory that fail before Ray starts."""

import pytest
import torch

import ray_persona
from ray_persona.cli import main
from ray_persona.errors import InputError
from ray_persona.storage.location import Location
from ray_persona.storage.lock import lock_output_directory
from tests.s3 import s3  # noqa: F401
from tests.training.helpers import make_labelled_table, write_table


@pytest.fixture
def data_path(tmp_path):
    return write_table(make_labelled_table("traits", people=20), tmp_path / "data.parquet")


@pytest.mark.parametrize(("command", "flag"), [("train", "-o"), ("crossval", "--work-dir")])
def test_rejects_locked_directory(command, flag, data_path, tmp_path, capsys):
    (directory := tmp_path / "model").mkdir()
    with lock_output_directory(Location.from_path(directory), flag):
        assert main([command, "ngram", data_path, flag, str(directory), "--overwrite"]) == 2
    assert "Another command is writing" in capsys.readouterr().err
    assert not list(directory.iterdir())


def test_rejects_locked_directory_in_object_storage(s3, data_path):  # noqa: F811
    # A new SeaweedFS server stalls its first overwrite for about 12 s, which would let the lease expire.
    for content in (b"first", b"second"):
        Location.from_path("s3://bucket/warm-up").write_bytes(content)
    with (
        lock_output_directory(Location.from_path("s3://bucket/model"), "-o"),
        pytest.raises(InputError, match="Another command"),
    ):
        ray_persona.train("ngram", data_path, "s3://bucket/model")


@pytest.mark.parametrize(("suffix", "message"), [("", "is a file"), ("/model", "Cannot create")])
def test_rejects_unusable_output_path(suffix, message, data_path):
    with pytest.raises(InputError, match=message):
        ray_persona.train("ngram", data_path, data_path + suffix)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("command", "flag"), [("train", "-o"), ("crossval", "--work-dir")])
def test_missing_gpu_prints_one_message(command, flag, data_path, tmp_path, capsys):
    assert main([command, "ngram", data_path, flag, str(tmp_path / "model"), "--gpu"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "--gpu" in message
    assert not (tmp_path / "model").exists()
