"""Backoff and timeouts, on a simulated clock."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ray_persona.storage import retry as retry_module
from ray_persona.storage.location import Location
from ray_persona.storage.retry import StorageError, retry, retry_storage_errors

NETWORK_ERROR = OSError("AWS Error NETWORK_CONNECTION during GetObject operation: curlCode: 7")


@pytest.fixture
def delays(monkeypatch):
    delays = []
    clock = SimpleNamespace(sleep=delays.append, monotonic=lambda: sum(delays))
    monkeypatch.setattr(retry_module, "time", clock)
    return delays


def test_retry_doubles_delay_until_success(delays):
    action = Mock(side_effect=[KeyError, KeyError, KeyError, "result"])
    assert retry(action, is_temporary=lambda _: True, timeout_seconds=10) == "result"
    assert delays == [0.05, 0.1, 0.2]


def test_retry_raises_permanent_error_immediately(delays):
    with pytest.raises(KeyError):
        retry(Mock(side_effect=KeyError), is_temporary=lambda _: False, timeout_seconds=10)
    assert delays == []


def test_nested_retries_share_two_minute_timeout(delays):
    filesystem = Mock(**{"open_input_file.side_effect": NETWORK_ERROR})
    with pytest.raises(StorageError, match=r"Cannot use s3://bucket/key.*NETWORK_CONNECTION"):
        retry_storage_errors(Location(filesystem, "bucket/key", "s3://").read_bytes)
    assert sum(delays) == pytest.approx(120)


def test_read_restarts_after_failure_mid_stream(delays, tmp_path):
    (local_file := Location.from_path(tmp_path / "file")).write_bytes(b"abcd")
    errors = [NETWORK_ERROR]

    def read_in_halves(stream):
        first_half = stream.read(2)
        if errors:
            raise errors.pop()
        return first_half + stream.read(2)

    assert Location(local_file.filesystem, local_file.path, "s3://").read_with(read_in_halves) == b"abcd"
    assert len(delays) == 1
