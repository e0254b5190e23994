"""The input of `score`, files or in-memory tables, divided into units that one task reads."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import pyarrow as pa
import xxhash

from ray_persona.corpus.columns import list_stored_columns
from ray_persona.corpus.files import InputFile, Inputs, find_files
from ray_persona.corpus.mapping import ColumnMapping
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.platforms.revisions import Revisions
from ray_persona.corpus.posts import ReadResult
from ray_persona.corpus.readers.arrow import TableReader
from ray_persona.corpus.readers.platform import PlatformReader, apply_platform
from ray_persona.corpus.reading import Split, open_files, open_table, read_table
from ray_persona.corpus.selection import Selection
from ray_persona.errors import InputError
from ray_persona.profiles.run import RECORD_FILE, is_derived, parse_run_id
from ray_persona.scoring.output import OUTPUT_FLAG
from ray_persona.storage.location import Location

_MIN_UNIT_ROWS, _MAX_UNIT_ROWS = 20_000, 250_000
_TARGET_UNIT_COUNT = 64
_TABLE_BATCH_ROWS = 32_768
_VALIDATION_ROWS = 256


class PostSource(Protocol):
    """A corpus that tasks can read in parallel."""

    fingerprint: str
    estimated_rows: int
    files: list[Location]
    has_times: bool
    has_post_ids: bool  # true only for files that all have an id column
    kept_text_columns: list[str]  # the names in `keep` that refer to the posts' text

    def plan_units(self) -> int:
        """Divide the input into units, and return their count. Call this before `read`."""

    def read(self, unit_index: int) -> Iterator[ReadResult]:
        """Yield the batches of one unit."""

    def verify_unchanged(self) -> None:
        """Raise InputError, with the file's name, if an input file has changed since it was opened."""


class FileSource:
    """A PostSource of files."""

    def __init__(
        self,
        inputs: Inputs,
        options: ReadOptions,
        output_directory: Location,
        metadata_path: str | None = None,
    ) -> None:
        files = find_files(inputs)
        if metadata_path:  # that table may be in the same directory as the posts
            metadata_location = Location.from_path(metadata_path)
            files = [file for file in files if file.location != metadata_location] or files
        corpus = open_files(_drop_output_files(files, output_directory), options)
        self.has_times = any(corpus_file.mapping.columns.time for corpus_file in corpus.files)
        self.has_post_ids = all(corpus_file.mapping.columns.id for corpus_file in corpus.files)
        self.kept_text_columns = _find_kept_text_columns(corpus.files[0].mapping, options)
        self.fingerprint, self.estimated_rows = corpus.fingerprint, corpus.estimated_rows
        self.files = [corpus_file.reader.file.location for corpus_file in corpus.files]
        self._corpus = corpus
        self._units: list[list[Split]] = []

    def plan_units(self) -> int:
        """Group the splits into units, independently of the worker count, which may change on resuming."""
        target_rows = min(max(self.estimated_rows / _TARGET_UNIT_COUNT, _MIN_UNIT_ROWS), _MAX_UNIT_ROWS)
        split_counts = Counter(split.source for split in self._corpus.splits)
        self._units, unit_rows = [], 0.0
        for split in self._corpus.splits:
            if not self._units or unit_rows >= target_rows:
                self._units.append([])
                unit_rows = 0
            self._units[-1].append(split)
            unit_rows += split.file.estimated_rows / split_counts[split.source]
        return len(self._units)

    def read(self, unit_index: int) -> Iterator[ReadResult]:
        """Yield the batches of the unit's splits."""
        for split in self._units[unit_index]:
            yield from self._corpus.read(split)

    def verify_unchanged(self) -> None:
        """Raise InputError if an input file or one of its companions has changed."""
        self._corpus.verify_unchanged()


class TableSource:
    """A PostSource of in-memory chunks. `fetch_chunk` converts one to a table, in the task that reads it."""

    def __init__(
        self,
        chunks: Sequence[Any],
        row_counts: Sequence[int],
        digests: Sequence[str],
        fetch_chunk: Callable[[Any], pa.Table],
        options: ReadOptions,
    ) -> None:
        if not sum(row_counts):
            raise InputError("The input is empty: the table has no rows. Pass a table with a row per post.")
        self._chunks, self._row_counts, self._fetch_chunk = chunks, row_counts, fetch_chunk
        self._selection = Selection(options)
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            " ".join([*digests, self._selection.fingerprint]).encode()
        )
        self.estimated_rows = sum(row_counts)
        self.files: list[Location] = []
        self.has_post_ids = False
        reader, mapping = open_table(fetch_chunk(chunks[0]).slice(0, _TABLE_BATCH_ROWS), options)
        self.has_times = bool(mapping.columns.time)
        self.kept_text_columns = _find_kept_text_columns(mapping, options)
        self._has_revisions = isinstance(reader, PlatformReader) and bool(reader.platform.revisions)
        self._revisions = Revisions()

    @classmethod
    def from_table(cls, table: pa.Table, options: ReadOptions) -> Self:
        """Slice `table` into chunks, and validate its first rows so that a missing column fails early."""
        chunks = [table.slice(start, _TABLE_BATCH_ROWS) for start in range(0, len(table), _TABLE_BATCH_ROWS)]
        row_counts, digests = list(map(len, chunks)), list(map(hash_table, chunks))
        source = cls(chunks, row_counts, digests, pa.table, options)
        read_table(table.slice(0, _VALIDATION_ROWS), options, revisions=Revisions())
        return source

    def plan_units(self) -> int:
        """Return the number of chunks, each of which is one unit. Collect their deletions and edits."""
        for chunk in self._chunks if self._has_revisions else ():
            reader = apply_platform(
                TableReader(self._fetch_chunk(chunk), "table", 1), self._selection.options
            )
            if isinstance(reader, PlatformReader):
                self._revisions.update(reader.scan_revisions())
        return len(self._chunks)

    def read(self, unit_index: int) -> Iterator[ReadResult]:
        """Yield the batches of one chunk."""
        table, first_row = self._fetch_chunk(self._chunks[unit_index]), sum(self._row_counts[:unit_index]) + 1
        for start in range(0, len(table), _TABLE_BATCH_ROWS):
            yield read_table(
                table.slice(start, _TABLE_BATCH_ROWS),
                self._selection,
                "table",
                first_row + start,
                self._revisions,
            )

    def verify_unchanged(self) -> None:
        """Do nothing: Arrow tables are immutable."""


def hash_table(table: pa.Table) -> str:
    """Return a digest of `table` that ignores its chunking and its schema metadata."""
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata().combine_chunks()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return xxhash.xxh3_128_hexdigest(sink.getvalue())


def _find_kept_text_columns(mapping: ColumnMapping, options: ReadOptions) -> list[str]:
    text_columns = {
        name for column in mapping.columns.text for name in (column, *list_stored_columns(column))
    }
    return [name for name in options.keep if mapping.fields.get(name) in text_columns]


def _drop_output_files(files: list[InputFile], output_directory: Location) -> list[InputFile]:
    """Drop the results in `output_directory` that are named explicitly, as by a shell-expanded glob."""

    def is_output_file(file: Location) -> bool:
        if file.parent == output_directory:
            return (output_directory / RECORD_FILE).exists() and (
                file.name == RECORD_FILE or is_derived(output_directory, file.name)
            )
        return file.parent.parent == output_directory and parse_run_id(file) is not None

    input_files = [file for file in files if not is_output_file(file.location)]
    if len(input_files) == len(files):
        return files
    if not input_files:
        raise InputError(
            f"The input is the result in {output_directory}. "
            f"Name the corpus itself, or give {OUTPUT_FLAG} another directory."
        )
    names = {str(file): file.name for file in find_files([file.location for file in input_files])}
    return [replace(file, name=names[str(file)]) for file in input_files]
