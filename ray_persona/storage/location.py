"""`Location`: a file or directory on a local disk or in object storage."""

import mmap
import os
import pickle
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import pyarrow as pa
from pyarrow import fs

from ray_persona.errors import InputError
from ray_persona.storage.retry import StorageError, is_disk_full, retry_storage_errors

# Only the S3 client can repeat a request of an open stream, or one that Ray Train makes. Its delays double
# from 50 ms, so these attempts take about 25 seconds.
_S3_CLIENT_ATTEMPTS = 10
_CHECKSUM_VARIABLE = "AWS_REQUEST_CHECKSUM_CALCULATION"
# A key is not percent-decoded, as in the providers' own tools, and may contain `?`, as a glob does.
_BUCKET_URI = re.compile(r"((?:s3|gs|gcs)://[^/?]+)(.*)", re.DOTALL)
_QUERY_START = re.compile(
    r"""\?(?=
        \w+=[^/?]*$  # in the last path segment
        | (?:[^/?]*&)?(?:endpoint_override|region|scheme|allow_\w+|tls_\w+)=  # an option of pyarrow
        | [\w-]+=[^/?]*(?::|%3[aA])  # a URL or a port: pyarrow must reject a misspelt endpoint_override
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True, eq=False)
class Location:
    """A path in a file system. Requests to object storage are retried unless `retries` is false."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""
    retries: bool = True

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | Location) -> Location:
        """Parse a local path or a URI."""
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        if "://" not in text:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        scheme = text.partition("://")[0]
        address, query = split_query(text)
        match = _BUCKET_URI.fullmatch(address)
        uri, key = (match[1] + _normalize_query(query), match[2]) if match else (text, "")
        try:
            filesystem, root = fs.FileSystem.from_uri(uri)
        except pa.ArrowException, OSError:
            # The URI may contain a secret, and so may pyarrow's message about it.
            raise InputError(f"Cannot open the {scheme}:// address. Check its spelling and access.") from None
        if scheme == "s3":
            filesystem = _get_s3_filesystem(pickle.dumps(filesystem.__reduce__()[1][0]))
        return cls(filesystem, (root + key).rstrip("/") or "/", "" if scheme == "file" else f"{scheme}://")

    def __truediv__(self, name: str) -> Location:
        return self.with_path(posixpath.join(self.path, name))

    def __str__(self) -> str:
        """Omit the credentials and options of a URI. For display only: parsing it loses the endpoint."""
        return self.scheme + self.path

    def __eq__(self, other: object) -> bool:
        """Compare the path and the server. Credentials for S3 do not affect which object is meant."""
        if not isinstance(other, Location):
            return NotImplemented
        if (self.scheme, self.path) != (other.scheme, other.path):
            return False
        if isinstance(self.filesystem, _S3FileSystem) and isinstance(other.filesystem, _S3FileSystem):
            return self.filesystem.endpoint == other.filesystem.endpoint
        return self.filesystem.equals(other.filesystem)

    def __hash__(self) -> int:
        return hash((self.scheme, self.path))

    @property
    def name(self) -> str:
        """Return the last component of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        """Return the directory that contains this location."""
        return self.with_path(posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        """Return whether this location is on a mounted disk."""
        return not self.scheme

    def with_path(self, path: str) -> Location:
        """Return the location of `path` in the same file system."""
        return Location(self.filesystem, path, self.scheme, self.retries)

    def get_info(self) -> fs.FileInfo:
        """Return the type, size and modification time."""
        return self._request(lambda: self.filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        """Return whether a file or directory exists here."""
        return self.get_info().type != fs.FileType.NotFound

    def is_directory(self) -> bool:
        """Return whether a directory exists here."""
        return self.get_info().type == fs.FileType.Directory

    def list_entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        """List the files and subdirectories, in no defined order. A missing directory has none."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self._request(lambda: self.filesystem.get_file_info(selector))

    def list_files(self, *, recursive: bool = False) -> list[Location]:
        """List the files, sorted by path. A missing directory has none."""
        paths = sorted(entry.path for entry in self.list_entries(recursive=recursive) if entry.is_file)
        return [self.with_path(path) for path in paths]

    def open(self) -> pa.NativeFile:
        """Open the file for random-access reading."""
        return self._request(lambda: self.filesystem.open_input_file(self.path))

    def read_with[Result](self, reader: Callable[[pa.NativeFile], Result]) -> Result:
        """Return `reader(stream)` for this file. A retry reopens the file and calls `reader` again."""

        def read_file() -> Result:
            with self.filesystem.open_input_file(self.path) as stream:
                return reader(stream)

        return self._request(read_file)

    def read_bytes(self) -> bytes:
        """Read the whole file."""
        return self.read_with(lambda stream: stream.read())

    @contextmanager
    def open_atomic(self) -> Iterator[pa.NativeFile]:
        """Open a stream for writing. The file appears only when the block exits without an error."""
        if not self.is_local:
            # Closing an upload stream publishes the object even after an error, so buffer it on disk first.
            with tempfile.TemporaryFile() as buffer:
                with pa.PythonFile(open(buffer.fileno(), "wb", closefd=False), "w") as stream:
                    yield stream
                content = mmap.mmap(buffer.fileno(), 0) if buffer.seek(0, os.SEEK_END) else b""
                self._request(lambda: self._upload(content))
            return
        self.filesystem.create_dir(self.parent.path)
        partial_file = self.parent / f".{self.name}.{uuid.uuid4().hex}.partial"
        try:
            with self.filesystem.open_output_stream(partial_file.path, compression=None) as stream:
                yield stream
            os.replace(partial_file.path, self.path)
        finally:
            partial_file.delete()

    def write_bytes(self, content: bytes) -> None:
        """Create or replace the file atomically."""
        with self.open_atomic() as stream:
            stream.write(content)

    def move_to(self, destination: Location) -> None:
        """Move the file to `destination` in the same file system, replacing any file there."""
        if self.is_local:
            os.makedirs(destination.parent.path, exist_ok=True)
            os.replace(self.path, destination.path)
        else:  # two idempotent requests, because a repeated move would not find its source
            self._request(lambda: self.filesystem.copy_file(self.path, destination.path))
            with suppress(FileNotFoundError):
                self._request(lambda: self.filesystem.delete_file(self.path))

    def delete(self) -> None:
        """Delete the file, or the directory with its contents, if it exists."""
        delete_path = self.filesystem.delete_dir if self.is_directory() else self.filesystem.delete_file
        with suppress(FileNotFoundError):
            self._request(lambda: delete_path(self.path))

    def delete_if_empty(self) -> None:
        """Delete the directory if it has no entries."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)
        elif not self.list_entries():
            self.delete()

    def _upload(self, content: bytes | mmap.mmap) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(pa.py_buffer(content))

    def _request[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action`. In object storage, retry it, and raise a StorageError that names this location."""
        if self.is_local:
            return action()
        try:
            return retry_storage_errors(action) if self.retries else action()
        except FileNotFoundError:
            raise
        except OSError as error:
            error_class = type(error) if isinstance(error, StorageError) else StorageError
            remedy = "Check the bucket, its endpoint and the credentials."
            if is_disk_full(error):
                remedy = "Free some space in the bucket."
            raise error_class(f"Cannot use {self}: {str(error).rstrip('.')}. {remedy}") from None


def split_query(uri: str) -> tuple[str, str]:
    """Split a bucket URI into its path and its options, including the `?`. Other strings have none."""
    if _BUCKET_URI.match(uri) and (start := _QUERY_START.search(uri)):
        return uri[: start.start()], uri[start.start() :]
    return uri, ""


def _normalize_query(query: str) -> str:
    """Validate the options of a bucket URI and percent-encode them, whether or not they already were."""
    options: dict[str, str] = {}
    for name, value in parse_qsl(query.removeprefix("?"), keep_blank_values=True):
        value = value.rstrip("/")
        # The messages omit the value, which may hold a secret.
        if not value:  # pyarrow would use its default, which for endpoint_override is AWS
            raise InputError(f"The URI option {name} is empty. Give it a value, or remove it.")
        if options.setdefault(name, value) != value:
            raise InputError(f"The URI option {name} is given twice with different values. Remove one.")
        if "/" in value and name in ("region", "scheme"):
            raise InputError(f"The URI option {name} contains a path. Put the whole key before the `?`.")
    return f"?{urlencode(options, quote_via=quote)}" if options else ""


class _S3FileSystem(fs.S3FileSystem):
    """An S3 file system that keeps its retry strategy when it is pickled, which pyarrow's does not."""

    pickled_options: bytes
    endpoint: str  # host, port and path; empty for AWS

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_s3_filesystem, (self.pickled_options,)


@lru_cache(maxsize=16)
def _get_s3_filesystem(pickled_options: bytes) -> _S3FileSystem:
    options = pickle.loads(pickled_options) | {"allow_delayed_open": True}  # one request per small file
    endpoint = options["endpoint_override"] or ""
    # Many servers other than AWS reject the chunked uploads that optional checksums require.
    disables_checksums = endpoint and _CHECKSUM_VARIABLE not in os.environ
    if disables_checksums:
        os.environ[_CHECKSUM_VARIABLE] = "when_required"
    try:
        retry_strategy = fs.AwsDefaultS3RetryStrategy(_S3_CLIENT_ATTEMPTS)
        filesystem = _S3FileSystem(**options, retry_strategy=retry_strategy)
    finally:
        if disables_checksums:
            os.environ.pop(_CHECKSUM_VARIABLE, None)
    filesystem.pickled_options = pickled_options
    filesystem.endpoint = endpoint.rpartition("://")[2].rstrip("/")
    return filesystem
