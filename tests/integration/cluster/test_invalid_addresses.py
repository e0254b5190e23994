"""Addresses that have no usable cluster. The tests start every server that they contact."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ray_persona import cli
from ray_persona.errors import InputError
from ray_persona.jobs import client
from ray_persona.runtime.cluster import connect_to_cluster

SCORE_ARGUMENTS = ["--", "score", "s3://bucket/posts", "-o", "s3://bucket/out"]


@contextmanager
def serve_response(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, json.dumps({"ray_version": "2.40.0"}), "The cluster runs Ray 2.40.0"),
        (200, "<html>Some other site</html>", "No Ray cluster answers"),
        (200, "{}", "No Ray cluster answers"),
        (404, "", "No Ray cluster answers"),
        (502, "", "No Ray cluster answers"),
    ],
)
def test_submit_rejects_incompatible_server(capsys, status, body, message):
    with serve_response(status, body) as address:
        assert cli.main(["submit", "--address", address, *SCORE_ARGUMENTS]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_listening", [False, True])
def test_submit_rejects_closed_or_unresponsive_port(capsys, monkeypatch, is_listening):
    monkeypatch.setattr(client, "_HANDSHAKE_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
        assert cli.main(["submit", "--address", f"http://me:hunter2@{address}", *SCORE_ARGUMENTS]) == 2
    assert f"No Ray cluster answers at http://{address}." in capsys.readouterr().err


def test_connect_rejects_closed_port_and_dashboard_url():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Ray cluster at {address}"):
            connect_to_cluster(address, in_job=False, verbose=False).__enter__()
        with pytest.raises(InputError, match="use `ray-persona submit"):
            connect_to_cluster(f"http://{address}", in_job=False, verbose=False).__enter__()
