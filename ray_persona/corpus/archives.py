"""The members of zip files, which are read in place, with a limit on their expansion."""

import lzma
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from zipfile import BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from ray_persona.errors import InputError, SensitiveInputError
from ray_persona.storage.location import Location

ZIP_MAGIC = b"PK\x03\x04"
WORKBOOK_MEMBER = "xl/workbook.xml"
# docs/formats.md states these limits. Text compresses about 10 times.
MAX_EXPANSION_FACTOR = 100
TOLERATED_EXPANSION_BYTES = 16 << 20
_CORRUPTION_ERRORS = (
    *(BadZipFile, EOFError, NotImplementedError, UnicodeError, zlib.error, lzma.LZMAError),
    pa.ArrowInvalid,  # a negative offset
)


@contextmanager
def open_archive(location: Location, version: Hashable) -> Iterator[ZipFile]:
    """Open the zip file at `location`. Raise InputError if it, or a member that is read, is corrupt.

    The last zip file stays open, and is reused for the same `version`, which identifies its content.
    """
    try:
        yield _open_shared_archive(location, version)
    except _CORRUPTION_ERRORS as error:
        cause = f"({error})"
        raise SensitiveInputError(
            f"{location} is a truncated, corrupt or unsupported zip file {cause}. Download or copy it again.",
            cause,
        ) from None


@lru_cache(maxsize=1)  # parsing the central directory for each member would take quadratic time
def _open_shared_archive(location: Location, _version: Hashable) -> ZipFile:
    return ZipFile(location.open())


def check_expansion(members: Sequence[ZipInfo], archive_size: int, name: str) -> None:
    """Raise InputError if `members` are encrypted or expand too much. `zipfile` enforces their sizes."""
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{name} is encrypted. Unpack it, and name the directory.")
    size = sum(member.file_size for member in members)
    compressed_size = min(sum(member.compress_size for member in members), archive_size)
    if size > max(TOLERATED_EXPANSION_BYTES, MAX_EXPANSION_FACTOR * compressed_size):
        raise InputError(
            f"{name} would expand to {size / 1e6:,.0f} MB, more than {MAX_EXPANSION_FACTOR} times its size. "
            "If you trust it, unpack it and name the directory."
        )
