"""The limits that apply before the key is checked, on a real socket and without Ray."""

import socket
import threading
import time
from contextlib import suppress

import httpx
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from ray_persona.runtime.serve import gate, protocol
from tests.integration.serve.harness import API_KEY, read_until_closed, send_oversized_header
from tests.polling import wait_until

TIMEOUT_SECONDS = 0.5
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
POST_HEADERS = f"POST / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\n".encode()


async def respond_with_body_size(scope, receive, send):
    await PlainTextResponse(str(len((await receive())["body"])))(scope, receive, send)


@pytest.fixture
def port(monkeypatch):
    """The port of a uvicorn that is configured like the one in Serve's proxy."""
    monkeypatch.setenv("RAY_PERSONA_API_KEY", API_KEY)
    monkeypatch.setitem(gate.HTTP_PROTOCOLS, "auto", gate.HTTP_PROTOCOLS["auto"])
    (middleware,) = gate.proxy_middleware()
    app = middleware.cls(respond_with_body_size, *middleware.args, **middleware.kwargs)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_keep_alive=90))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started, 30)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def connection(port):
    with socket.create_connection(("127.0.0.1", port), timeout=10) as client:
        yield client


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def send_slowly_until_closed(connection, chunk):
    with pytest.raises(ConnectionError):
        for _ in range(200):
            connection.sendall(chunk)
            time.sleep(0.05)


@pytest.mark.parametrize(("size", "expected"), [(64 * 1024, b"200"), (64 * 1024 + 1, b"431")])
def test_header_limit_is_64_kib(connection, size, expected):
    start = b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\nCookie: "
    connection.sendall(start.ljust(size - 4, b"a") + b"\r\n\r\n")
    assert read_until_closed(connection).split()[1] == expected


def test_oversized_header_gets_json_error(port):
    assert b'{"detail":"The request line and headers are over 64 KiB.' in send_oversized_header(port)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        pytest.param(b"GET /", b"a", id="url"),
        pytest.param(b"GET / HTTP/1.1\r\n", b"a: b\r\n", id="many headers"),
        pytest.param(HEALTH_REQUEST + b"GET / HTTP/1.1\r\nCookie: ", b"a", id="second request"),
        pytest.param(POST_HEADERS + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: ", b"a", id="trailer"),
    ],
)
def test_header_limit_covers_url_and_trailers(connection, start, repeated):
    with suppress(ConnectionError):
        connection.sendall(start + repeated * (200_000 // len(repeated)))
    assert len(read_until_closed(connection)) < 1000


def test_pipelined_requests_are_limited(connection):
    connection.sendall(HEALTH_REQUEST * 1000)
    assert read_until_closed(connection).count(b"200 OK") < 1000


def test_header_limit_excludes_bodies_and_earlier_requests(port):
    headers = {"Authorization": f"Bearer {API_KEY}", "Cookie": "a" * 40_000}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False) as client:
        for content in (b"a" * 3_000_000, (b"a" * 100 for _ in range(30_000)), b"a" * 3_000_000):
            assert client.post("/", content=content).text == "3000000"


def test_silent_connection_is_closed(short_timeout, connection):
    assert read_until_closed(connection) == b""


def test_incomplete_headers_get_408(short_timeout, connection):
    connection.sendall(b"GET / HTTP/1.1\r\nHost")
    assert read_until_closed(connection).startswith(b"HTTP/1.1 408 ")


@pytest.mark.parametrize(
    ("start", "chunk"),
    [
        pytest.param(b"GET / HTTP/1.1\r\n", b"a: b\r\n", id="headers"),
        pytest.param(HEALTH_REQUEST, b"\r\n", id="blank lines after a response"),
        pytest.param(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n", b"a", id="body after 401"),
    ],
)
def test_more_bytes_do_not_extend_timeout(short_timeout, connection, start, chunk):
    connection.sendall(start)
    send_slowly_until_closed(connection, chunk)


def test_timeout_excludes_slow_body_and_keep_alive(short_timeout, connection):
    connection.sendall(POST_HEADERS + b"Content-Length: 2\r\n\r\na")
    time.sleep(2 * TIMEOUT_SECONDS)
    connection.sendall(b"b")
    time.sleep(2 * TIMEOUT_SECONDS)
    connection.sendall(POST_HEADERS + b"Connection: close\r\n\r\n")
    assert read_until_closed(connection).count(b"200 OK") == 2


@pytest.mark.parametrize("header", [b"Content-Length: 1000000", b"Transfer-Encoding: chunked"])
def test_body_requires_api_key(connection, header):
    connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n" + header + b"\r\n\r\n")
    assert read_until_closed(connection).startswith(b"HTTP/1.1 401 ")
