"""The corpus: inputs that are validated on opening, then read in independent splits."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from ray_persona.corpus.changes import report_changes_on_error, verify_unchanged
from ray_persona.corpus.columns import format_names, require_column
from ray_persona.corpus.files import InputFile, Inputs, NoPostsError, find_files
from ray_persona.corpus.mapping import ColumnMapping, get_requested_fields, map_columns, require_users
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.platforms.base import NOT_A_POST
from ray_persona.corpus.platforms.revisions import Revisions
from ray_persona.corpus.posts import POSTS_SCHEMA, ReadResult, build_posts, check_unparseable
from ray_persona.corpus.readers.arrow import TableReader
from ray_persona.corpus.readers.base import Reader, RowBatch
from ray_persona.corpus.readers.detection import open_reader
from ray_persona.corpus.readers.platform import PlatformReader, apply_platform, share_revisions
from ray_persona.corpus.readers.streams import Span
from ray_persona.corpus.redaction import is_redacting
from ray_persona.corpus.selection import Selection
from ray_persona.corpus.values import to_strings
from ray_persona.errors import InputError

SPLIT_BYTES = 8 << 20
_MAX_SPLITS = 2048
_MIN_PARALLEL_FILES = 32  # this many files occupy all workers, so they need no scan for split points
_TRIAL_ROW_COUNT = 256


@dataclass(frozen=True)
class CorpusFile:
    """One file of a corpus, with the properties that were inferred from its first batch."""

    reader: Reader
    mapping: ColumnMapping
    estimated_rows: int
    schema: pa.Schema
    invalid_row_counts: Counter[str] | None  # by reason; None unless the first batch is the whole file


@dataclass(frozen=True)
class Split:
    """A span of one file that a worker can read independently."""

    file: CorpusFile
    span: Span

    @property
    def source(self) -> str:
        """The file's name in the `source` column."""
        return self.file.mapping.source


class Corpus:
    """The opened input files and their row selection. It is pickled for workers, so it holds no rows."""

    def __init__(
        self, corpus_files: list[CorpusFile], selection: Selection, skipped: Sequence[InputFile] = ()
    ) -> None:
        self.files = corpus_files
        self.selection, self.options = selection, selection.options
        self.skipped = list(skipped)  # empty files, and optional files that hold no posts
        self.estimated_rows = sum(corpus_file.estimated_rows for corpus_file in corpus_files)
        self.schema = POSTS_SCHEMA
        for column in self.options.kept_columns.values():
            data_types = {corpus_file.schema.field(column).type for corpus_file in corpus_files}
            data_type = data_types.pop() if len(data_types) == 1 else pa.string()
            self.schema = self.schema.append(pa.field(column, data_type))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' paths, sizes and mtimes, and of the options. Outputs store it."""
        files = (file for corpus_file in self.files for file in corpus_file.reader.files)
        unique_files = {(file.location, file.size, file.mtime_ns) for file in files}
        file_metadata = sorted((str(location), size, mtime_ns) for location, size, mtime_ns in unique_files)
        content = [file_metadata, self.options.model_dump(mode="json"), self.selection.fingerprint]
        return xxhash.xxh3_128_hexdigest(orjson.dumps(content))

    @cached_property
    def splits(self) -> list[Split]:
        """The units of parallel reading.

        A large text file is scanned once to number each split's rows, and so are the files of X and Bluesky
        for deletions and edits.
        """
        share_revisions([corpus_file.reader for corpus_file in self.files])
        total_bytes = sum(corpus_file.reader.file.size for corpus_file in self.files)
        target_bytes = max(SPLIT_BYTES, total_bytes // _MAX_SPLITS)
        max_unsplit_bytes = max(target_bytes, total_bytes / _MIN_PARALLEL_FILES)
        splits = []
        for corpus_file in self.files:
            reader = corpus_file.reader
            should_split = reader.file.size > max_unsplit_bytes or reader.is_split_without_scan
            with report_changes_on_error(reader.files):
                spans = reader.compute_spans(target_bytes) if should_split else [Span()]
            splits += [Split(corpus_file, span) for span in spans]
        return splits

    def verify_unchanged(self) -> None:
        """Raise InputError if a file has changed since its listing. Skipped optional files may change."""
        read_files = [file for corpus_file in self.files for file in corpus_file.reader.files]
        verify_unchanged([*read_files, *(file for file in self.skipped if not file.is_optional)])

    def read(self, split: Split) -> Iterator[ReadResult]:
        """Yield the batches of `split`. Raise InputError if its file changes before or during the read."""
        verify_unchanged(split.file.reader.files)
        with report_changes_on_error(split.file.reader.files):
            yield from self._read_batches(split)

    def _read_batches(self, split: Split) -> Iterator[ReadResult]:
        for row_batch in split.file.reader.iter_rows(split.span, split.file.mapping.required_columns):
            batch, _ = build_posts(row_batch, split.file.mapping, self.selection)
            columns = zip(batch.posts.columns, self.schema.types, strict=True)
            converted = [
                column if column.type == data_type else to_strings(column.combine_chunks())
                for column, data_type in columns
            ]
            yield replace(batch, posts=pa.table(converted, schema=self.schema))


def open_corpus(inputs: Inputs, options: ReadOptions | None = None) -> Corpus:
    """List and open `inputs`, which are files, directories or globs."""
    return open_files(find_files(inputs), options or ReadOptions.parse({}))


def open_files(files: Sequence[InputFile], options: ReadOptions, *, needs_users: bool = True) -> Corpus:
    """Open `files` as a corpus. Raise InputError for any problem that their first rows reveal."""
    selection = Selection(options)

    def open_file(file: InputFile) -> CorpusFile | None:
        with report_changes_on_error([file]):
            return _open_file(file, selection, needs_users)

    thread_count = 1 if files[0].location.is_local else 16  # opening a remote file is latency-bound
    context = copy_context()  # threads do not inherit `redact_input_values`
    with ThreadPoolExecutor(thread_count) as pool:
        opened = list(pool.map(lambda file: context.copy().run(open_file, file), files))
    corpus_files = [corpus_file for corpus_file in opened if corpus_file]
    if not corpus_files:
        subject = (
            f"{files[0]} holds"
            if len(files) == 1
            else f"{files[0]} and the other {len(files) - 1} files hold"
        )
        raise InputError(f"The input is empty: {subject} no posts. Check the path.")
    for name in get_requested_fields(options):
        if not any(name in corpus_file.mapping.fields for corpus_file in corpus_files):
            option = "--keep" if name in options.keep else "--where"
            require_column(name, corpus_files[0].reader.column_names, corpus_files[0].mapping.source, option)
    skipped_files = [file for file, corpus_file in zip(files, opened, strict=True) if not corpus_file]
    corpus = Corpus(corpus_files, selection, skipped_files)
    file_counts = [corpus_file.invalid_row_counts for corpus_file in corpus_files]
    if None not in file_counts:
        check_unparseable(corpus.estimated_rows, sum(filter(None, file_counts), Counter[str]()), options)
    if corpus.skipped:
        names = format_names([file.name for file in corpus.skipped], 5)
        if is_redacting():
            names = f"{len(corpus.skipped):,} of {len(files):,} files"
        logging.getLogger(__name__).warning("Skipped files that hold no posts: %s.", names)
    return corpus


def open_table(
    table: pa.Table, options: ReadOptions, source: str = "table", first_row: int = 1
) -> tuple[Reader, ColumnMapping]:
    """Detect the platform and the columns of an in-memory table, whose rows are numbered from `first_row`."""
    reader = apply_platform(TableReader(table, source, first_row), options)
    mapping = map_columns(
        source, reader.column_names, reader.columns, options, partial(reader.parse_rows, Span())
    )
    require_users(mapping, reader.column_names, options)
    for name in get_requested_fields(options):
        if name not in mapping.fields:
            require_column(name, reader.column_names, source, "--keep, --where or --group-by")
    return reader, mapping


def read_table(
    table: pa.Table,
    options: ReadOptions | Selection,
    source: str = "table",
    first_row: int = 1,
    revisions: Revisions | None = None,
) -> ReadResult:
    """Read an in-memory table, whose rows are numbered from `first_row`.

    To read many tables, pass one `Selection(options)`, so that the `only_users` file is read once, and the
    `revisions` of all of them.
    """
    selection = options if isinstance(options, Selection) else Selection(options)
    reader, mapping = open_table(table, selection.options, source, first_row)
    if isinstance(reader, PlatformReader):
        reader.revisions = reader.scan_revisions() if revisions is None else revisions
    no_rows = RowBatch(dict.fromkeys(mapping.required_columns, pa.nulls(0)), np.arange(0))
    return build_posts(
        next(reader.parse_rows(Span(), mapping.required_columns), no_rows), mapping, selection
    )[0]


def _is_table(reader: Reader) -> bool:
    """Return whether `reader` has records of several fields, unlike a note or a log."""
    if len(reader.column_names) < 2:
        return False
    row_batch = next(reader.iter_rows(Span(), reader.column_names[:1]), None)
    return row_batch is not None and len(row_batch) > 9 * len(row_batch.invalid_rows)


def _open_file(file: InputFile, selection: Selection, needs_users: bool) -> CorpusFile | None:
    """Detect the format and columns of `file`. Return None if it has no posts."""
    options = selection.options
    columns = (options.user_column, options.text_column, options.id_column, options.time_column)
    expected_columns = [name for name in (*columns, *get_requested_fields(options)) if name]
    reader = None
    try:
        reader = open_reader(
            file,
            options.format,
            options.encoding,
            expected_columns,
            options.column_names,
            options.text_column,
        )
        if reader is None:
            return None
        reader = apply_platform(reader, options)
        if not reader.column_names:
            row_batch = next(reader.iter_rows(Span(), []), None)
            if row_batch is not None and any(reason != NOT_A_POST for _, reason in row_batch.invalid_rows):
                raise NoPostsError(
                    f"{file}: no row can be parsed as {reader.format}. Repair it, or set --format."
                )
            return None
        mapping = map_columns(
            file.name,
            reader.column_names,
            reader.columns,
            options,
            partial(reader.iter_rows, Span()),
        )
    except NoPostsError:
        if file.is_optional and not (reader and _is_table(reader)):
            return None
        raise
    if needs_users:
        require_users(mapping, reader.column_names, options)
    first_batch = next(reader.iter_rows(Span(), mapping.required_columns), None)
    if first_batch is None:
        return None
    cells = {name: values[:_TRIAL_ROW_COUNT] for name, values in first_batch.cells.items()}
    trial_result, _ = build_posts(
        RowBatch(cells, first_batch.row_numbers[:_TRIAL_ROW_COUNT]), mapping, selection
    )
    invalid_row_counts = (
        Counter(reason for _, reason in first_batch.invalid_rows) if first_batch.fraction_read == 1 else None
    )
    return CorpusFile(
        reader, mapping, reader.estimate_row_count(first_batch), trial_result.posts.schema, invalid_row_counts
    )
