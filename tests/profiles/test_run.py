"""Reports and exports that are written into a finished run."""

import errno
import hashlib
import os
from pathlib import Path

import pytest

from ray_persona import InputError
from ray_persona.errors import RunError
from ray_persona.profiles.run import DERIVED_DIRECTORY, FinishedRun, is_derived
from ray_persona.storage.location import Location

NAME = "users.csv"


@pytest.fixture
def run(tmp_path):
    return FinishedRun(Location.from_path(tmp_path), {})


def write_derived_file(run, content):
    with run.open_derived_file(NAME) as stream:
        stream.write(content)


@pytest.mark.parametrize("previous_content", [None, b"previous"])
@pytest.mark.parametrize("failing_path", [NAME, f"{DERIVED_DIRECTORY}/{NAME}"])
def test_write_succeeds_after_disk_was_full(run, tmp_path, monkeypatch, previous_content, failing_path):
    if previous_content:
        write_derived_file(run, previous_content)
    replace = os.replace

    def replace_unless_failing(source, destination):
        if Path(destination) == tmp_path / failing_path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_unless_failing)
        with pytest.raises((OSError, RunError)):
            write_derived_file(run, b"interrupted")
    file = tmp_path / NAME
    assert (file.read_bytes() if file.exists() else None) == previous_content
    assert is_derived(run.directory, NAME) == bool(previous_content)

    write_derived_file(run, b"new")
    assert file.read_bytes() == b"new" and is_derived(run.directory, NAME)


def test_edited_file_is_not_replaced(run, tmp_path):
    write_derived_file(run, b"original")
    (tmp_path / NAME).write_bytes(b"edited")
    with pytest.raises(InputError, match="was edited"):
        write_derived_file(run, b"new")
    assert (tmp_path / NAME).read_bytes() == b"edited"


def test_digest_file_is_sha256_of_content(run, tmp_path):
    """Format version 1 stored the same bytes, so its reports and exports are still recognized."""
    write_derived_file(run, b"content")
    assert (tmp_path / DERIVED_DIRECTORY / NAME).read_text() == hashlib.sha256(b"content").hexdigest()
