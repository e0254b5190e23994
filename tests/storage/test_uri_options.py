"""The options of a bucket URI. Every request goes to a server on loopback."""

import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from pyarrow import fs

from ray_persona import cli
from ray_persona.corpus.files import find_files
from ray_persona.errors import InputError, RunError
from ray_persona.storage import retry
from ray_persona.storage.location import Location, split_query
from tests.factories import make_posts_table
from tests.s3 import find_free_port, s3  # noqa: F401

ENDPOINT = "http://127.0.0.1:9000"  # only parsed


@pytest.fixture(autouse=True)
def forbid_default_endpoint(monkeypatch):
    """Fail before pyarrow sees a URI without its endpoint, for which it would ask Amazon for the region."""

    class CheckedFileSystem:
        @staticmethod
        def from_uri(uri):
            assert "?" in uri, "the options were lost"
            return from_uri(uri)

    from_uri = fs.FileSystem.from_uri
    monkeypatch.setattr(fs, "FileSystem", CheckedFileSystem)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "unused")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")  # nothing listens there


@pytest.mark.parametrize(
    "key", ["", "/", "/a b.csv", "/out/", "/day=1/*.csv", "/part-?.csv", "/d?y=1/a", "/a?"]
)
@pytest.mark.parametrize(
    "query",
    [
        f"?endpoint_override={ENDPOINT}",
        f"?endpoint_override={ENDPOINT}/",
        f"?endpoint_override={quote(ENDPOINT, safe='')}",
        f"?region=eu-west-1&endpoint_override={ENDPOINT}",
        f"?endpoint_override={ENDPOINT}&scheme=http/",
    ],
)
def test_endpoint_survives_pickling(key, query):
    location = pickle.loads(pickle.dumps(Location.from_path(f"s3://bucket{key}{query}")))
    assert pickle.loads(location.filesystem.pickled_options)["endpoint_override"] == ENDPOINT
    assert str(location) == f"s3://bucket{key}".rstrip("/")


@pytest.mark.parametrize("endpoint", ["http://[::1]:9000", "https://127.0.0.1/storage/v1/s3"])
def test_endpoint_allows_ipv6_address_and_path(endpoint):
    location = Location.from_path(f"s3://bucket/key?endpoint_override={endpoint}")
    assert pickle.loads(location.filesystem.pickled_options)["endpoint_override"] == endpoint


def test_equality_depends_on_endpoint_but_not_on_credentials():
    location = Location.from_path(f"s3://bucket/key?endpoint_override={ENDPOINT}")
    same = Location.from_path("s3://other:secret@bucket/key/?endpoint_override=127.0.0.1:9000&scheme=http")
    different = Location.from_path(f"s3://bucket/key?endpoint_override={ENDPOINT}1")
    assert location == same == pickle.loads(pickle.dumps(location / "child")).parent
    assert location != different
    assert len({location, same, different, location / "child"}) == 3


def test_options_are_split_from_bucket_uris_only():
    query = f"?endpoint_override={ENDPOINT}"
    assert split_query(f"gs://bucket/key{query}") == ("gs://bucket/key", query)
    for path in (f"/data/key{query}", "s3://bucket/d?y=1/*.csv", "s3://bucket/part-?.csv"):
        assert split_query(path) == (path, "")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("?endpoint_override=", "endpoint_override is empty"),
        (f"?endpoint_override={ENDPOINT}&endpoint_override={ENDPOINT}1", "endpoint_override is given twice"),
        (f"?endpoint_override={ENDPOINT}&scheme=http/posts", "scheme contains a path"),
        (f"?endpoint_overide={ENDPOINT}", "Check its spelling"),
        (f"?endpoint-override={ENDPOINT}", "Check its spelling"),
    ],
)
def test_invalid_options_are_rejected(query, expected):
    with pytest.raises(InputError, match=expected):
        Location.from_path(f"s3://bucket/key{query}")


def test_score_and_export_use_uri_endpoint(s3, score_in_process, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.secret)
    query = f"?endpoint_override=http://127.0.0.1:{s3.port}"
    posts = make_posts_table(3, 20).to_pandas()
    Location.from_path(f"s3://bucket/in/part-1.parquet{query}").write_bytes(posts.to_parquet())
    pattern = f"s3://bucket/in/part-?.parquet{query}"
    assert [str(file) for file in find_files(pattern)] == ["s3://bucket/in/part-1.parquet"]

    assert score_in_process(pattern, f"s3://bucket/out/{query}", models=["big5"])["rows_read"] == 60
    assert cli.main(["export", f"s3://bucket/out{query}"]) == 0
    assert capsys.readouterr().out == "s3://bucket/out/users.csv\n"
    assert Location.from_path(f"s3://bucket/out/users.csv{query}").read_bytes().count(b"\n") == 1 + 3


@pytest.fixture
def mock_s3():
    """Yield a URI and the queue of (status, body) pairs that its server returns before it returns 200."""
    responses = []

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = responses.pop(0) if responses else (200, b"")
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"s3://bucket/key?endpoint_override=http://127.0.0.1:{server.server_port}", responses
        finally:
            server.shutdown()


@pytest.mark.parametrize("code", [None, "TooManyRequests", "SlowDown", "RateLimited"])
def test_status_429_is_retried(mock_s3, code):
    uri, responses = mock_s3
    responses += [(429, f"<Error><Code>{code}</Code></Error>".encode() if code else b"")] * 3
    Location.from_path(uri).write_bytes(b"x")
    assert responses == []


def test_status_429_is_raised_after_timeout(mock_s3, monkeypatch):
    uri, responses = mock_s3
    responses += [(429, b"<Error><Code>RateLimited</Code></Error>")] * 2
    with monkeypatch.context() as patch, pytest.raises(RunError, match="429"):
        patch.setattr(retry, "STORAGE_TIMEOUT_SECONDS", 0)
        Location.from_path(uri).write_bytes(b"x")
    Location.from_path(uri).write_bytes(b"x")
    assert responses == []


def test_status_403_is_not_retried(mock_s3):
    uri, responses = mock_s3
    responses += [(403, b"<Error><Code>AccessDenied</Code></Error>")] * 2
    with pytest.raises(RunError, match="ACCESS_DENIED"):
        Location.from_path(uri).write_bytes(b"x")
    assert len(responses) == 1
