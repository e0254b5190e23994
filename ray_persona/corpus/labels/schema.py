"""The label schema of each file: its own label columns, or those of a separate table of users."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby

import pyarrow as pa

from ray_persona.corpus.columns import detect_role_column, find_column, format_names
from ray_persona.corpus.files import InputFile
from ray_persona.corpus.labels.classes import ClassColumn, find_class_column
from ray_persona.corpus.labels.targets import (
    Target,
    find_label_columns,
    find_list_column,
    find_targets,
    parse_label_lists,
)
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.corpus.readers.base import RowBatch
from ray_persona.corpus.readers.detection import open_reader
from ray_persona.corpus.readers.research import TRAITS, EssaysReader, GoEmotionsReader
from ray_persona.corpus.readers.streams import Span
from ray_persona.corpus.reading import CorpusFile
from ray_persona.corpus.values import to_ids, to_strings
from ray_persona.errors import InputError

_SCHEMA_SAMPLE_ROWS = 200_000  # the sample that determines which columns are numeric and per-user


@dataclass(frozen=True)
class LabelSchema:
    """The targets that one file or table provides."""

    targets: dict[str, Target] = field(default_factory=dict)
    task: str | None = None  # if the format defines it
    list_column: str | None = None
    labels: Sequence[str] = ()  # the labels that occur in `list_column`
    is_from_table: bool = False
    class_column: ClassColumn | None = None


class UserLabelTable:
    """The table of `--labels`, with one row per user, held in memory."""

    def __init__(
        self,
        file: InputFile,
        read_options: ReadOptions,
        options: LabelOptions,
        expected_names: Sequence[str] = (),
    ) -> None:
        self.file = file
        expected_columns = [
            name for name in (read_options.user_column, options.person_column, *options.target) if name
        ]
        reader = open_reader(file, None, read_options.encoding, expected_columns)
        row_batches = list(reader.iter_rows(Span(), reader.column_names)) if reader else []
        if not reader or not row_batches:
            raise InputError(f"{file} is empty. --labels needs a table with a row per user.")
        if invalid_rows := [row for row_batch in row_batches for row, _ in row_batch.invalid_rows]:
            raise InputError(f"{file}: row {invalid_rows[0]:,} cannot be parsed. Repair or remove it.")
        names = reader.column_names
        user = (
            find_column(read_options.user_column or "", names)
            or detect_role_column("user", names, str(file))
            or find_column("id", names)
        )
        if not user:
            raise InputError(
                f"{file} has no user column among {format_names(names)}. Rename one of them to user_id."
            )
        self.person = find_column(options.person_column or "", names)
        self._cells = _concat_columns(row_batches, find_label_columns(names, (user, self.person)))
        users = pa.concat_arrays(
            [to_ids(row_batch.cells[user], user, str(file)) for row_batch in row_batches]
        )
        self.row_indices: dict[str, int] = {}
        for index, name in enumerate(users.to_pylist()):
            first_index = index if name is None else self.row_indices.setdefault(name, index)
            if first_index != index and any(
                values[first_index] != values[index] for values in self._cells.values()
            ):
                raise InputError(
                    f"{file} lists the user {name!r} twice, with different values. Keep one row."
                )
        self.schema = LabelSchema(find_targets(self._cells, users, expected_names), is_from_table=True)
        if not self.schema.targets:
            raise InputError(
                f"{file} has no column of numbers, yes or no, or MBTI types among {format_names(names)}. "
                "Pass a table of labels to --labels."
            )
        if self.person:
            person_ids = [
                to_ids(row_batch.cells[self.person], self.person, str(file)) for row_batch in row_batches
            ]
            self._cells[self.person] = pa.concat_arrays(person_ids)

    def get_cells(self, users: pa.Array) -> dict[str, pa.Array]:
        """Return the table's cells for each of `users`, with null for a user who is not listed."""
        indices = pa.array(map(self.row_indices.get, users.to_pylist()), pa.int64())
        return {name: values.take(indices) for name, values in self._cells.items()}


def infer_label_schemas(
    corpus_files: Sequence[CorpusFile],
    table: UserLabelTable | None,
    options: LabelOptions,
    expected_names: Sequence[str] | None,
) -> list[LabelSchema]:
    """Infer each file's schema. Adjacent files with equal columns count as shards of one table."""
    schemas = []
    for _, group in groupby(
        corpus_files,
        lambda corpus_file: (corpus_file.reader.file.input_index, tuple(corpus_file.reader.column_names)),
    ):
        shards = list(group)
        schema = _infer_own_schema(shards, options, expected_names)
        if table and shards[0].mapping.columns.user and not _should_use_own_labels(schema, shards[0], table):
            schema = table.schema
        schemas += [schema] * len(shards)
    if (
        table
        and not any(schema.is_from_table for schema in schemas)
        and not any(corpus_file.mapping.columns.user for corpus_file in corpus_files)
    ):
        raise InputError(
            f"--labels needs users, and {corpus_files[0].mapping.source} has no user column. "
            "Set --user-column."
        )
    return schemas


def _should_use_own_labels(schema: LabelSchema, corpus_file: CorpusFile, table: UserLabelTable) -> bool:
    """Return whether a file's labels take precedence over `table`. Counts such as likes do not."""
    known_names = [*table.schema.targets, *TRAITS, "neuroticism"]
    if (schema.task and schema.targets) or any(find_column(name, known_names) for name in schema.targets):
        return True
    if not any(target.is_per_user and target.is_default for target in schema.targets.values()):
        return False
    user = str(corpus_file.mapping.columns.user)
    id_batches = (
        to_ids(row_batch.cells[user], user, corpus_file.mapping.source)
        for row_batch in corpus_file.reader.iter_rows(Span(), [user])
    )
    return all(table.row_indices.keys().isdisjoint(users.to_pylist()) for users in id_batches)


def _infer_own_schema(
    corpus_files: list[CorpusFile], options: LabelOptions, expected_names: Sequence[str] | None
) -> LabelSchema:
    reader, columns = corpus_files[0].reader, corpus_files[0].mapping.columns
    if reader.task == "traits":
        is_binary = isinstance(reader, EssaysReader)
        targets = {
            name: Target(name, is_binary=is_binary, is_per_user=True)
            for name in TRAITS
            if name in reader.column_names
        }
        return LabelSchema(targets, reader.task)
    if isinstance(reader, GoEmotionsReader):
        labels = reader.labels or collect_labels(corpus_files, "labels")[0]
        return LabelSchema({}, reader.task, "labels", labels, class_column=ClassColumn("labels", False))
    person = find_column(options.person_column or "", reader.column_names)
    list_column_name = find_list_column(reader.column_names)
    names = find_label_columns(
        reader.column_names, (columns.user, *columns.text, columns.id, columns.time, person, list_column_name)
    )
    columns_to_read = [*names, columns.user] if columns.user else names
    cells = _sample_columns(corpus_files, columns_to_read) if names else {}
    users = cells.pop(columns.user, None) if columns.user else None
    labels, is_single_label = (
        collect_labels(corpus_files, list_column_name)
        if list_column_name and expected_names is None
        else ([], False)
    )
    class_column = find_class_column(cells, options.target, expected_names or ())
    if list_column_name and options.target in ((), (list_column_name,)):
        class_column = ClassColumn(list_column_name, is_single_label and not reader.task)
    targets = find_targets(cells, users, expected_names or ())
    return LabelSchema(targets, reader.task, list_column_name, labels, class_column=class_column)


def _sample_columns(corpus_files: list[CorpusFile], names: list[str]) -> dict[str, pa.Array]:
    """Read the first rows of the columns `names` as strings. A wide table yields fewer rows."""
    max_row_count = min(_SCHEMA_SAMPLE_ROWS, 50 * _SCHEMA_SAMPLE_ROWS // len(names))
    row_batches: list[RowBatch] = []
    row_count = 0
    for row_batch in chain.from_iterable(file.reader.iter_rows(Span(), names) for file in corpus_files):
        row_batches.append(replace(row_batch, cells={name: row_batch.cells[name] for name in names}))
        row_count += len(row_batch)
        if row_count >= max_row_count:
            break
    return _concat_columns(row_batches, names) if row_batches else {}


def collect_labels(corpus_files: Sequence[CorpusFile], column: str) -> tuple[list[str], bool]:
    """Collect the sorted labels from all rows of `column`, because a rare label may come last.

    Also return whether they are exclusive classes: there are several, and every row has exactly one.
    """
    labels: set[str] = set()
    is_single_label = True
    for corpus_file in corpus_files:
        for row_batch in corpus_file.reader.iter_rows(Span(), [column]):
            label_lists, _ = parse_label_lists(row_batch.cells[column])
            labels.update(*label_lists)
            is_single_label &= all(len(label_list) == 1 for label_list in label_lists)
    return sorted(labels), is_single_label and len(labels) > 1


def _concat_columns(row_batches: list[RowBatch], names: Sequence[str]) -> dict[str, pa.Array]:
    return {
        name: pa.concat_arrays([to_strings(row_batch.cells[name]) for row_batch in row_batches])
        for name in names
    }
