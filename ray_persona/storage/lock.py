"""An exclusive lock on an output directory, which a killed command never keeps."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import filelock
import psutil

from ray_persona.errors import InputError, RunError
from ray_persona.storage.files import read_json, write_json
from ray_persona.storage.location import Location

LOCK_FILE = ".ray-persona.lock"
HEARTBEAT_SECONDS, LEASE_EXPIRY_SECONDS = 2.0, 10.0

LockCheck = Callable[[], None]  # raises RunError if the lock has been lost


@contextmanager
def lock_output_directory(directory: Location, flag: str, *, busy_remedy: str = "") -> Iterator[LockCheck]:
    """Validate, create and lock `directory`, the value of `flag`, and yield a picklable lock check.

    A directory that this call created is removed afterwards if it is still empty. `busy_remedy` is the
    alternative to waiting for another command; by default, it is to choose another directory.
    """
    reject_file(directory, flag)
    is_new = directory.is_local and not directory.exists()
    if directory.is_local:
        _create_writable_directory(directory, flag)
    hold_lock = _hold_file_lock if directory.is_local else _hold_lease
    try:
        with hold_lock(directory / LOCK_FILE, busy_remedy or f"give {flag} another directory") as check_lock:
            yield check_lock
    finally:
        if is_new:
            directory.delete_if_empty()


def reject_file(directory: Location, flag: str) -> None:
    """Raise InputError if `directory`, the value of `flag`, exists and is not a directory."""
    if directory.exists() and not directory.is_directory():
        raise InputError(f"{directory} is a file. Give {flag} a new or empty directory.")


def _create_writable_directory(directory: Location, flag: str) -> None:
    remedy = f"Give {flag} another directory."
    try:
        os.makedirs(directory.path, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {directory}: {error.strerror}. {remedy}") from None
    if not os.access(directory.path, os.W_OK):
        raise InputError(f"{directory} is not writable. {remedy}")


def _build_in_use_error(lock_file: Location, remedy: str) -> InputError:
    return InputError(
        f"Another command is writing to {lock_file.parent}. Wait for it to finish, or {remedy}."
    )


@contextmanager
def _hold_file_lock(lock_file: Location, remedy: str) -> Iterator[LockCheck]:
    """Hold an OS file lock, which the kernel releases when the process exits."""
    lock = filelock.FileLock(lock_file.path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout, FileNotFoundError:  # the previous holder may be removing the directory
        raise _build_in_use_error(lock_file, remedy) from None
    try:
        yield _check_file_lock
    finally:
        try:
            # Unlink before the release: filelock rejects a lock on an inode that is already unlinked.
            lock_file.delete()
        finally:
            lock.release()


def _check_file_lock() -> None:
    """Do nothing: a running process cannot lose a file lock."""


@contextmanager
def _hold_lease(lock_file: Location, remedy: str) -> Iterator[LockCheck]:
    """Hold a lease in object storage, which has no locks. It expires when `lock_file` stops changing."""
    _wait_for_lease_expiry(lock_file, remedy)
    token, stop_event = uuid.uuid4().hex, threading.Event()
    lease = {"token": token, "host": socket.gethostname(), "pid": os.getpid()}
    # A delayed heartbeat could overwrite the next holder's lease, and a delayed release would block the exit.
    file_without_retries = replace(lock_file, retries=False)

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if not _is_lease_held(file_without_retries, token):
                    return
                write_json(file_without_retries, lease | {"beat": time.time()})

    write_json(lock_file, lease)
    time.sleep(HEARTBEAT_SECONDS / 4)  # of two commands that start together, the later write wins
    if not _is_lease_held(lock_file, token):
        raise _build_in_use_error(lock_file, remedy)
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield partial(_check_lease, lock_file, token)
    finally:
        stop_event.set()
        heartbeat_thread.join()
        with suppress(OSError):
            if _is_lease_held(file_without_retries, token):
                file_without_retries.delete()


def _check_lease(lock_file: Location, token: str) -> None:
    if not _is_lease_held(lock_file, token):
        raise RunError(
            f"Another command took over {lock_file.parent} while this one could not reach it. "
            "Wait for that command to finish, or use another directory."
        )


def _wait_for_lease_expiry(lock_file: Location, remedy: str) -> None:
    """Return once the current lease is released or has expired. Raise InputError if it is renewed."""
    initial_lease = _read_lease(lock_file)
    if initial_lease is None:
        return
    # Another container may have the same hostname and its own pids, so still wait for two heartbeats.
    is_same_host = initial_lease["host"] == socket.gethostname()
    has_exited = is_same_host and not psutil.pid_exists(initial_lease["pid"])
    deadline = time.monotonic() + (2 * HEARTBEAT_SECONDS if has_exited else LEASE_EXPIRY_SECONDS)
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 4)
        lease = _read_lease(lock_file)
        if lease is None:
            return
        if lease != initial_lease:
            raise _build_in_use_error(lock_file, remedy)


def _is_lease_held(lock_file: Location, token: str) -> bool:
    return (_read_lease(lock_file) or {}).get("token") == token


def _read_lease(lock_file: Location) -> dict[str, Any] | None:
    try:
        return read_json(lock_file)
    except FileNotFoundError:
        return None
