"""The input files that paths, directories and globs refer to."""

import logging
import os
import posixpath
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyarrow import fs

from ray_persona.corpus.archives import WORKBOOK_MEMBER, ZIP_MAGIC, check_expansion, open_archive
from ray_persona.corpus.columns import format_names
from ray_persona.corpus.listing import (
    get_uncompressed_name,
    has_data_suffix,
    list_input_files,
    select_members,
)
from ray_persona.corpus.redaction import is_redacting, register_file_names
from ray_persona.errors import InputError, SensitiveInputError
from ray_persona.storage.location import Location
from ray_persona.storage.retry import StorageError

Input = str | os.PathLike[str] | Location
Inputs = Input | Sequence[Input]


class NoPostsError(SensitiveInputError):
    """A file holds no posts. It is skipped if it is optional, and is an error otherwise."""


class StatusChange(NamedTuple):
    """A local file's ctime, which also reveals a replacement that preserves the size and the mtime."""

    hostname: str
    ctime_ns: int


class ZipMember(NamedTuple):
    """A file inside a zip file."""

    path: str
    size: int  # after expansion


@dataclass(frozen=True)
class InputFile:
    """A file and its metadata at the time of its listing. For a `member`, they are those of the zip file."""

    location: Location
    name: str  # unique among the files that are read together
    size: int
    mtime_ns: int
    input_index: int = 0  # the index of the input that refers to it
    is_optional: bool = False  # found in a directory, without a data or compression suffix
    status_change: StatusChange | None = None  # None in object storage
    member: ZipMember | None = None

    def __str__(self) -> str:
        return f"{self.location}/{self.member.path}" if self.member else str(self.location)

    def __hash__(self) -> int:
        return hash((str(self), self.size, self.mtime_ns))

    @property
    def uncompressed_name(self) -> str:
        """The base name without a compression suffix."""
        return get_uncompressed_name(self.member.path if self.member else self.location.path)

    @property
    def version(self) -> tuple[object, ...]:
        """The metadata that changes when the content does."""
        return self.size, self.mtime_ns, self.status_change

    @property
    def content_size(self) -> int:
        """The number of bytes that `open` gives."""
        return self.member.size if self.member else self.size

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the file, or the member, for reading bytes."""
        if self.member:
            with open_archive(self.location, self.version) as archive, archive.open(self.member.path) as file:
                yield file
        else:
            with self.location.open() as file:
                yield file

    def find_sibling(self, name: str) -> InputFile | None:
        """Return the file `name` in the same directory, with any compression suffix, or None."""
        if self.member:
            path = posixpath.join(posixpath.dirname(self.member.path), name)
            with open_archive(self.location, self.version) as archive:
                try:
                    member = archive.getinfo(path)
                except KeyError:
                    return None
            check_expansion([member], self.size, str(self.location))
            sibling_name = posixpath.join(posixpath.dirname(self.name), name)
            return _build_member(self, sibling_name, ZipMember(path, member.file_size))
        for suffix in ("", ".gz", ".zst", ".bz2", ".xz"):
            location = self.location.parent / (name + suffix)
            _register_paths(location)
            if (info := location.get_info()).is_file:
                return _build_input_file(location, posixpath.join(posixpath.dirname(self.name), name), info)
        return None


def find_files(inputs: Inputs) -> list[InputFile]:
    """List each file of `inputs` once, named by its path relative to their common directory.

    Directories that ray-persona wrote are skipped, unless an input names a path inside one.
    """
    output_directories: set[str] = set()
    entries: dict[str | Location, tuple[Location, fs.FileInfo, int, bool]] = {}
    for index, path in enumerate([inputs] if isinstance(inputs, str | os.PathLike | Location) else inputs):
        root = Location.from_path(path)
        try:
            listing = list_input_files(root, output_directories)
        except OSError as error:
            _register_paths(root)
            raise build_read_error(root, error) from None
        for info, is_optional in listing:
            location = root.with_path(info.path)
            identity = os.path.realpath(info.path) if root.is_local else location
            entries.setdefault(identity, (location, info, index, is_optional))
    if output_directories:
        _report_output_directories(output_directories, has_other_input=bool(entries))
    if not entries:
        raise InputError("No input was given. Name a file, a directory or a glob.")
    names = _build_unique_names([str(location) for location, *_ in entries.values()])
    files = (
        _build_input_file(location, name, info, index, is_optional)
        for name, (location, info, index, is_optional) in zip(names, entries.values(), strict=True)
    )
    return [member for file in files for member in _expand_archive(file)]


def find_single_file(path: Input) -> InputFile:
    """Return the one file at `path`. Raise InputError if there are several."""
    files = find_files(path)
    if len(files) > 1:
        raise InputError(f"{Location.from_path(path)} holds {len(files)} files. Name exactly one.")
    return files[0]


def get_status_change(location: Location) -> StatusChange | None:
    """Return the ctime that this host sees, or None for a remote or inaccessible file."""
    if not location.is_local:
        return None
    try:
        return StatusChange(socket.gethostname(), os.stat(location.path).st_ctime_ns)
    except OSError:
        return None


def build_read_error(location: Location, error: OSError) -> Exception:
    """Build the error for a failed read. A remote failure stays an OSError, so that it is retried."""
    if isinstance(error, StorageError):
        return error
    error_class = InputError if location.is_local or isinstance(error, FileNotFoundError) else StorageError
    return error_class(f"Cannot read {location}: {error}")


def _expand_archive(file: InputFile) -> list[InputFile]:
    """Return the members that may hold posts if `file` is a zip file, and otherwise `file` itself."""
    try:
        if not file.location.name.lower().endswith(".zip") and (
            has_data_suffix(file.location.name)
            or file.location.read_with(lambda raw: raw.read(4)) != ZIP_MAGIC
        ):
            return [file]
        with open_archive(file.location, file.version) as archive:
            members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    except OSError as error:
        raise build_read_error(file.location, error) from None
    if WORKBOOK_MEMBER in members:
        return [file]
    if not (selected := select_members(members)):
        if file.is_optional:
            return [file]
        raise InputError(f"{file} holds no file of posts. Check it; docs/formats.md lists the formats.")
    check_expansion([members[path] for path in selected], file.size, str(file))
    return [
        _build_member(
            replace(file, is_optional=is_optional or file.is_optional),
            f"{file.name}/{path}",
            ZipMember(path, members[path].file_size),
        )
        for path, is_optional in selected.items()
    ]


def _build_member(archive: InputFile, name: str, member: ZipMember) -> InputFile:
    file = replace(archive, name=name, member=member)
    register_file_names(str(file), name, member.path)
    return file


def _build_unique_names(paths: list[str]) -> list[str]:
    """Remove the common directory of `paths`, and number equal paths, which are on different endpoints."""
    prefix_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (they may be URIs)
    counts: Counter[str] = Counter()
    names = []
    for path in paths:
        counts[path] += 1
        names.append(path[prefix_length:] + (f" ({counts[path]})" if counts[path] > 1 else ""))
    return names


def _report_output_directories(directories: set[str], *, has_other_input: bool) -> None:
    if not has_other_input:
        example = repr(min(directories))
        raise SensitiveInputError(
            f"The input holds only ray-persona's own output, in {example}. "
            "Name the corpus itself, or OUT/posts to read scored posts.",
            example,
        )
    names = format_names(sorted(map(posixpath.basename, directories)), 5)
    logging.getLogger(__name__).warning(
        "Skipped directories that ray-persona wrote: %s.", len(directories) if is_redacting() else names
    )


def _register_paths(location: Location, *names: str) -> None:
    """Register `location` for redaction, with its key, which object storage quotes without the bucket."""
    register_file_names(str(location), location.path, location.path.partition("/")[2], *names)


def _build_input_file(
    location: Location, name: str, info: fs.FileInfo, input_index: int = 0, is_optional: bool = False
) -> InputFile:
    _register_paths(location, name)
    status_change = get_status_change(location)
    return InputFile(location, name, info.size, info.mtime_ns or 0, input_index, is_optional, status_change)
