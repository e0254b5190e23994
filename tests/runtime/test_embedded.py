"""The parts of the embedded Ray's start-up that differ between Linux and macOS."""

import os
import socket
import tempfile

import pytest

from ray_persona.runtime import embedded, memory

MACOS_MAX_SOCKET_PATH_BYTES = 103
LONGEST_SOCKET_SUFFIX = "/ray/session_2027-01-01_00-00-00_000000_4194304/sockets/plasma_store"


@pytest.mark.parametrize("reusable", [False, True])
def test_reserved_port_refuses_clients_and_other_sockets(reusable):
    with embedded.reserve_port(reusable=reusable) as port, socket.socket() as competitor:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port), timeout=5)
        with pytest.raises(OSError, match="in use"):
            competitor.bind(("127.0.0.1", port))


def test_server_can_bind_reusable_port():
    with embedded.reserve_port(reusable=True) as port, socket.create_server(("127.0.0.1", port)):
        socket.create_connection(("127.0.0.1", port), timeout=5).close()


@pytest.mark.parametrize("temp_root_length", [22, 23, 48])  # macOS uses 48
def test_socket_paths_fit_macos_limit(temp_root_length, monkeypatch):
    prefix = "x" * (temp_root_length - len("/tmp/12345678"))
    with tempfile.TemporaryDirectory(prefix=prefix, dir="/tmp") as temp_root:
        monkeypatch.setattr(tempfile, "tempdir", temp_root)
        with embedded._create_session_directory() as (directory, _):
            assert len(directory + LONGEST_SOCKET_SUFFIX) <= MACOS_MAX_SOCKET_PATH_BYTES
            assert os.path.isdir(directory)
        assert not os.path.exists(directory)


def test_gloo_uses_platform_name_of_loopback_interface(monkeypatch):
    monkeypatch.setattr(socket, "if_indextoname", {1: "lo0"}.get)
    monkeypatch.setattr(embedded.ray_patches, "reload_auth_token", lambda: None)  # a session may be open
    with embedded._isolate_network():
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo0"


def test_mallopt_is_not_called_without_glibc(monkeypatch):
    monkeypatch.setattr(memory.platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(memory.ctypes, "CDLL", lambda _: pytest.fail("macOS has no mallopt"))
    thresholds = []
    monkeypatch.setattr(memory.gc, "set_threshold", thresholds.append)
    memory.tune_memory()
    assert thresholds
