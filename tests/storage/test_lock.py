"""The lock on an output directory: a file lock on a disk, and a lease in object storage."""

import pickle
import subprocess
import sys

import pytest

from ray_persona.errors import InputError, RunError
from ray_persona.storage import lock
from ray_persona.storage.location import Location
from ray_persona.storage.lock import LOCK_FILE, lock_output_directory


@pytest.fixture
def directory(tmp_path):
    return Location.from_path(tmp_path / "out")


def test_lock_is_exclusive_and_leaves_no_lock_file(directory):
    with lock_output_directory(directory, "-o") as check_lock:
        pickle.loads(pickle.dumps(check_lock))()
        (directory / "result").write_bytes(b"")
        for _ in range(2):  # a rejected command must not delete the holder's lock file
            with (
                pytest.raises(InputError, match=r"Another command.*-o"),
                lock_output_directory(directory, "-o"),
            ):
                pass
    assert [file.name for file in directory.list_files()] == ["result"]


def test_only_a_new_empty_directory_is_removed(directory):
    with lock_output_directory(directory, "-o"):
        assert directory.is_directory()
    assert not directory.exists()
    with lock_output_directory(directory.parent, "-o"):
        pass
    assert directory.parent.is_directory()


def test_lock_of_killed_process_is_released(directory):
    script = f"""
import os, signal
from ray_persona.storage.location import Location
from ray_persona.storage.lock import lock_output_directory
with lock_output_directory(Location.from_path({directory.path!r}), "-o"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    subprocess.run([sys.executable, "-c", script], check=False)
    assert (directory / LOCK_FILE).exists()
    with lock_output_directory(directory, "-o"):
        pass
    assert directory.list_files() == []


@pytest.mark.parametrize(("suffix", "expected"), [("", "is a file"), ("/below", "Cannot create")])
def test_invalid_directory_names_the_flag(directory, suffix, expected):
    directory.write_bytes(b"")
    with (
        pytest.raises(InputError, match=f"{expected}.*--work-dir"),
        lock_output_directory(Location.from_path(directory.path + suffix), "--work-dir"),
    ):
        pass


def test_lease_is_exclusive_until_it_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_EXPIRY_SECONDS", 30)
    file = Location.from_path(tmp_path / "lease")
    with lock._hold_lease(file, "-o"):
        stale_lease = file.read_bytes()
        with pytest.raises(InputError, match="Another command"), lock._hold_lease(file, "-o"):
            pass
    assert not file.exists()
    monkeypatch.setattr(lock, "LEASE_EXPIRY_SECONDS", 0.2)
    file.write_bytes(stale_lease)
    with lock._hold_lease(file, "-o") as check_lock:
        check_lock = pickle.loads(pickle.dumps(check_lock))
        check_lock()
        file.delete()
        with pytest.raises(RunError, match="took over"):
            check_lock()
