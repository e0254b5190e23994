"""Downloads of an encoder by the real Hub client, from a stub server on loopback."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

from ray_persona.errors import InputError
from ray_persona.models.transformer.files import EncoderRecord, compute_fingerprint, locate_encoder
from tests.models.hub_stub import REPOSITORY, read_files, serve_hub

RECORDED_COMMIT, NEWER_COMMIT = "a" * 40, "b" * 40
RECORDED_FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"recorded weights"}
NEWER_FILES = RECORDED_FILES | {"model.safetensors": b"newer weights"}
TIMEOUT_VARIABLES = ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"]


@pytest.fixture
def hub(tmp_path):
    """A stub Hub whose `main` is newer than the recorded commit, and an empty cache."""
    with serve_hub(
        {RECORDED_COMMIT: RECORDED_FILES, NEWER_COMMIT: NEWER_FILES}, tmp_path / "cache"
    ) as server:
        yield server


@pytest.fixture
def record(tmp_path):
    directory = tmp_path / "recorded"
    directory.mkdir()
    for name, content in RECORDED_FILES.items():
        (directory / name).write_bytes(content)
    return EncoderRecord(
        name=REPOSITORY, revision=RECORDED_COMMIT, fingerprint=compute_fingerprint(directory)
    )


def download_in_subprocess(hub, tmp_path, variables):
    """Download in a new process, because the client reads its environment variables only on import."""
    script = f"from {locate_encoder.__module__} import *; print({locate_encoder.__name__}({REPOSITORY!r}))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "home")} | variables
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_only_recorded_revision_is_downloaded(hub, record):
    assert read_files(record.locate()) == RECORDED_FILES
    assert [path for path in hub.request_paths if "models" in path and RECORDED_COMMIT not in path] == []


def test_cached_revision_needs_no_request(hub, record):
    snapshot = record.locate()
    hub.request_paths.clear()
    assert record.locate() == locate_encoder(REPOSITORY) == snapshot
    assert hub.request_paths == []


def test_new_model_records_commit_of_main(hub, record):
    snapshot = locate_encoder(REPOSITORY)
    assert read_files(record.locate()) == RECORDED_FILES
    assert locate_encoder(REPOSITORY) == snapshot
    assert EncoderRecord.from_directory(REPOSITORY, snapshot).revision == NEWER_COMMIT


def test_explicit_revision_is_used_although_another_is_cached(hub, record):
    assert read_files(locate_encoder(REPOSITORY)) == NEWER_FILES
    name = f"{REPOSITORY}@{RECORDED_COMMIT}"
    assert EncoderRecord.from_directory(name, locate_encoder(name)) == record


def test_deleted_revision_falls_back_to_identical_main(hub, record):
    hub.commits = {NEWER_COMMIT: NEWER_FILES}
    with pytest.raises(InputError, match="not the one that this model was trained on"):
        record.locate()
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.commits = {NEWER_COMMIT: RECORDED_FILES}
    assert read_files(record.locate()) == RECORDED_FILES


@pytest.mark.parametrize("variable", TIMEOUT_VARIABLES)
@pytest.mark.parametrize("seconds", [1_500_000_000, 10**30, -1])
def test_out_of_range_timeout_is_bounded_and_restored(hub, record, monkeypatch, variable, seconds):
    monkeypatch.setattr(constants, variable, seconds)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    assert read_files(record.locate()) == RECORDED_FILES
    assert (getattr(constants, variable), constants.HF_HUB_DISABLE_TELEMETRY) == (seconds, False)
    assert "HF_HUB_DISABLE_TELEMETRY" not in os.environ


def test_download_disables_telemetry_and_keeps_valid_timeout(hub, record, monkeypatch):
    def raise_settings(*arguments, **keywords):
        telemetry = constants.HF_HUB_DISABLE_TELEMETRY, os.environ["HF_HUB_DISABLE_TELEMETRY"]
        raise RuntimeError(constants.HF_HUB_ETAG_TIMEOUT, *telemetry)

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 42)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_settings)
    with pytest.raises(InputError) as raised:
        record.locate()
    assert raised.value.__cause__.args == (42, True, "1")
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "0"


def test_inherited_timeouts_do_not_overflow(hub, tmp_path):
    result = download_in_subprocess(hub, tmp_path, dict.fromkeys(TIMEOUT_VARIABLES, "1500000000"))
    assert result.returncode == 0, result.stderr
    assert NEWER_COMMIT in result.stdout


def test_unparseable_timeout_raises_input_error(hub, tmp_path):
    result = download_in_subprocess(hub, tmp_path, {"HF_HUB_ETAG_TIMEOUT": "2.5"})
    message = result.stderr.splitlines()[-1]
    assert all(part in message for part in ("InputError", "'2.5'", "HF_HUB_ETAG_TIMEOUT"))


def test_failed_download_reports_underlying_error(hub, record, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))  # bound without listening, so it refuses connections
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        with pytest.raises(InputError, match=r"not on this machine.*Connection refused.*Connect once"):
            locate_encoder(REPOSITORY)


def test_unknown_encoder_reports_http_status(hub):
    with pytest.raises(InputError, match=r"no encoder someone/other.*404.*HF_TOKEN"):
        locate_encoder("someone/other")
