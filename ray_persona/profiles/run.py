"""The output directory of a finished `score` run, as read by reports, exports, norms and reuse."""

import hashlib
import io
import os
import re
from collections.abc import Buffer, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self, override

import orjson
import pyarrow as pa

from ray_persona.errors import InputError
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.norms import Norms
from ray_persona.storage.files import read_json, read_parquet
from ray_persona.storage.location import Location

RUN_FORMAT = "ray-persona run"
RUN_FORMAT_VERSION = 2
RECORD_FILE = "run.json"
TABLE_NAMES = ("posts", "users", "rejected", "periods", "groups", "trends", "norms", "samples")
POST_KEYS = ("user_id", "post_id", "created_at", "text_hash", "n_words")
RESERVED_COLUMNS = {*POST_KEYS, "input_row", "period", "n_users", "n_posts"}  # no kept column has these names
DERIVED_DIRECTORY = ".derived"  # holds the digests of each report or export, under the same file name

_HASH_BLOCK_BYTES = 2**23
_PART_NAME = re.compile(r"([0-9a-f]{16})-[0-9]{5,}(?:-[0-9]{5,})?\.parquet")


@dataclass(frozen=True)
class FinishedRun:
    """An output directory and its `record`, the content of `run.json`."""

    directory: Location
    record: dict[str, Any]

    @classmethod
    def open(cls, out: str | PathLike[str] | Location) -> Self:
        """Read and validate the record in the output directory `out`."""
        directory = Location.from_path(out)
        record_file = directory / RECORD_FILE
        if not record_file.exists():
            raise InputError(
                f"{directory} holds no finished run: {RECORD_FILE} is missing. "
                "Pass the output directory of a completed `score` command."
            )
        try:
            record = read_json(record_file)
        except orjson.JSONDecodeError:
            record = None
        if not isinstance(record, dict) or record.get("format") != RUN_FORMAT:
            raise InputError(
                f"{record_file} is damaged, or was not written by `score`. Pass another output directory."
            )
        if (version := record["format_version"]) > RUN_FORMAT_VERSION:
            raise InputError(
                f"{directory} has format {version}, but this release reads formats up to "
                f"{RUN_FORMAT_VERSION}. Upgrade ray-persona."
            )
        return cls(directory, _migrate_record(record))

    def list_files(self, table: str) -> list[Location]:
        """List this run's Parquet files of one of TABLE_NAMES, in order. An unwritten table has none."""
        files = [
            file for file in (self.directory / table).list_files() if parse_run_id(file) == self.record["id"]
        ]
        if len(files) != (expected_count := self.record["files"].get(table, 0)):
            raise InputError(
                f"{self.directory / table} holds {len(files)} of the {expected_count} files that `score` "
                "wrote. Restore the missing files, or score again with --overwrite."
            )
        return files

    def read(self, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Read one of TABLE_NAMES lazily, one file at a time."""
        return (read_parquet(file, columns) for file in self.list_files(table))

    def require_models(self, configs: Sequence[ModelConfig], option: str) -> None:
        """Raise InputError unless this run used each of `configs`. `option` is the flag that names it."""
        fingerprints = {model["fingerprint"] for model in self.record["models"].values()}
        for config in configs:
            if config.fingerprint not in fingerprints:
                raise InputError(
                    f"{option} {self.directory} was not scored with this {config.name} model. "
                    f"Pass the models of that run, or remove {option}."
                )

    @contextmanager
    def open_derived_file(self, name: str) -> Iterator[pa.NativeFile]:
        """Write a report or export atomically, and record its digest for `is_derived`.

        Overwriting the run deletes the file, unless it was edited. An edited file is never replaced.
        """
        file = self.directory / name
        digests = set()
        if file.exists():
            if not (digest := _find_recorded_digest(self.directory, name)):
                raise InputError(f"{file} was edited, or not written by ray-persona. Move it away first.")
            digests.add(digest)
        if file.is_local and not os.access(self.directory.path, os.W_OK):
            raise InputError(f"{self.directory} is not writable. Copy it to a writable directory.")
        with file.open_atomic() as stream:
            writer = _HashingWriter(stream)
            with pa.PythonFile(writer, "w") as hashing_stream:
                yield hashing_stream
            # Both the previous and the new digest are recorded before the file is replaced, so that the file
            # is still recognized whichever write fails.
            digests.add(writer.hash.hexdigest().encode())
            (self.directory / DERIVED_DIRECTORY / name).write_bytes(b"\n".join(sorted(digests)))


class _HashingWriter(io.RawIOBase):
    """Forwards writes to a stream, and hashes them. Closing it leaves the stream open."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self.hash = hashlib.sha256()
        self._stream = stream

    @override
    def writable(self) -> bool:
        return True

    @override
    def write(self, data: Buffer, /) -> int:
        self.hash.update(data)
        return self._stream.write(data)


def _migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that a version 1 record lacks. `format_version` stays that of the files."""
    if record["format_version"] > 1:
        return record
    column, group_by = record["group_column"], record["options"]["group_by"]
    kept_names = record["options"]["keep"]
    reserved_names = {
        *RESERVED_COLUMNS,
        *(name for model in record["models"].values() for name in model["columns"]),
    }
    model_keys = {
        name: {
            "posts_other_language": None,
            "revision": None,
            "in_groups": bool(column) and not model["per_user"],
        }
        for name, model in record["models"].items()
    }
    return record | {
        "kept_columns": [f"kept_{name}" if name in reserved_names else name for name in kept_names],
        "user_columns": [],
        "masked_columns": [],
        "metadata": None,
        "group_columns": [column] if column else [],
        "options": record["options"]
        | {"group_by": [group_by] if group_by else []}
        | dict.fromkeys(["languages", "metadata", "metadata_id_column"]),
        "unreadable_times": None,
        "models": {name: model | model_keys[name] for name, model in record["models"].items()},
    }


def read_norms(out: str | PathLike[str] | Location, configs: Sequence[ModelConfig]) -> Norms:
    """Read the norms of the score columns of `configs` from the finished run in `out`."""
    run = FinishedRun.open(out)
    run.require_models(configs, "--norms")
    tables = list(run.read("norms"))
    if not tables:
        raise InputError(
            f"--norms {run.directory} has no users to rank against. Pass a run that wrote users/."
        )
    return Norms.from_table(tables[0]).select([name for config in configs for name in config.score_columns])


def format_part_name(run_id: str, *indices: int) -> str:
    """Return the name of a table's Parquet file: `<run_id>-00012.parquet` for the index 12."""
    return "-".join([run_id, *(f"{index:05d}" for index in indices)]) + ".parquet"


def parse_run_id(file: Location) -> str | None:
    """Return the run id in the name of `file`, or None if `format_part_name` did not produce the name."""
    match = _PART_NAME.fullmatch(file.name)
    return match[1] if match else None


def is_derived(out: Location, name: str) -> bool:
    """Return whether the file `name` in `out` was written by `open_derived_file`, and is unedited."""
    return _find_recorded_digest(out, name) is not None


def _find_recorded_digest(out: Location, name: str) -> bytes | None:
    """Return the digest of the file `name` if it is one of those recorded for it."""
    file, digest_file = out / name, out / DERIVED_DIRECTORY / name
    if not (digest_file.exists() and file.exists()):
        return None
    digest = _compute_digest(file)
    return digest if digest in digest_file.read_bytes().split() else None


def _compute_digest(file: Location) -> bytes:
    digest = hashlib.sha256()
    with file.open() as stream:
        while block := stream.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest().encode()
