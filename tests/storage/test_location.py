"""The operations of `Location`, on a local disk and on an S3 server."""

import pickle
import threading
import uuid
from dataclasses import replace

import pytest

from ray_persona.errors import InputError, RunError
from ray_persona.storage.location import Location
from tests.s3 import s3  # noqa: F401


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_files_are_written_listed_read_and_deleted(root):
    directory = Location.from_path(root + "/out/")
    assert (directory.exists(), directory.list_files()) == (False, [])
    for name in ("b.gz", "a", "deep/c"):
        (directory / name).write_bytes(name.encode())
    assert directory.is_directory()
    assert [str(file) for file in directory.list_files()] == [f"{root}/out/a", f"{root}/out/b.gz"]
    assert [file.read_bytes() for file in directory.list_files(recursive=True)] == [b"a", b"b.gz", b"deep/c"]
    (directory / "a").delete()
    (directory / "a").delete()
    with pytest.raises(FileNotFoundError):
        (directory / "a").read_bytes()
    directory.delete()
    assert not directory.exists()


def test_delete_keeps_paths_with_same_prefix(root):
    for name in ("out/a", "out2/a", "out.txt"):
        (Location.from_path(root) / name).write_bytes(b"x")
    Location.from_path(root + "/out").delete()
    assert [str(file) for file in Location.from_path(root).list_files(recursive=True)] == [
        f"{root}/out.txt",
        f"{root}/out2/a",
    ]


def test_move_replaces_destination(root):
    source, destination = Location.from_path(f"{root}/staged/a"), Location.from_path(f"{root}/table/a")
    for content in (b"first", b"second"):
        source.write_bytes(content)
        source.move_to(destination)
        assert (source.exists(), destination.read_bytes()) == (False, content)


def test_failed_write_keeps_only_previous_file(root):
    file = Location.from_path(root) / "file"
    file.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), file.open_atomic() as stream:
        stream.write(b"half")
        assert file.read_bytes() == b"old"
        raise ZeroDivisionError
    assert [entry.read_bytes() for entry in file.parent.list_files()] == [b"old"]


@pytest.mark.parametrize(
    "name", ["my posts.csv", "año #1.csv", "100%.csv", "a%20b", "part-?.csv", "day=1/a+b"]
)
def test_names_are_not_percent_decoded(root, name):
    Location.from_path(f"{root}/{name}").write_bytes(b"x")
    assert [str(file) for file in Location.from_path(root).list_files(recursive=True)] == [f"{root}/{name}"]


@pytest.mark.parametrize("size", [0, 50_000])
def test_empty_and_multipart_files_round_trip(root, size):
    content = bytes(range(256)) * size
    (Location.from_path(root) / "large").write_bytes(content)
    assert Location.from_path(root + "/large").read_bytes() == content


def test_uri_credentials_are_used_but_never_displayed(s3):  # noqa: F811
    options = f"?endpoint_override=127.0.0.1:{s3.port}&scheme=http"
    file = Location.from_path(f"s3://tester:{s3.secret}@bucket/secret/file{options}")
    file.write_bytes(b"x")
    assert Location.from_path("s3://bucket/secret/file").read_bytes() == b"x"
    assert str(file) == "s3://bucket/secret/file"
    with pytest.raises(RunError, match=r"Cannot use s3://bucket/secret.*credentials") as denied:
        Location.from_path(f"s3://tester:hunter2@bucket/secret{options}").list_files()
    with pytest.raises(InputError, match="Cannot open the s3:// address") as invalid:
        Location.from_path(f"s3://tester:hunter2@bucket/secret{options}&no_such_option=1")
    assert "hunter2" not in f"{denied.value} {invalid.value}"


@pytest.mark.slow
def test_unpickled_location_retries_during_outage(s3):  # noqa: F811
    """Without the retries of Location, only those of the S3 client remain."""
    file = pickle.loads(pickle.dumps(replace(Location.from_path("s3://bucket/outage/file"), retries=False)))
    s3.stop()
    restart = threading.Timer(4, s3.start)
    restart.start()
    try:
        file.write_bytes(b"x")
    finally:
        restart.join()
    assert file.read_bytes() == b"x"
