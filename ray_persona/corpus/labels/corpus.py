"""A corpus with labels, from a research corpus, a generic table or a separate table of users."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ray_persona.corpus.columns import find_column, format_names, require_column
from ray_persona.corpus.files import Inputs, find_files, find_single_file
from ray_persona.corpus.labels.classes import (
    build_class_matrix,
    extract_classes,
    list_distinct_values,
    validate_classes,
)
from ray_persona.corpus.labels.resolution import (
    TASK_REQUIREMENTS,
    explain_exclusion,
    find_target,
    infer_common_targets,
    resolve_task,
    select_targets,
    validate_target,
)
from ray_persona.corpus.labels.schema import LabelSchema, UserLabelTable, collect_labels, infer_label_schemas
from ray_persona.corpus.labels.targets import Target, build_label_matrix, is_suitable_for_task
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.corpus.posts import ReadResult, build_posts
from ray_persona.corpus.readers.base import RowBatch
from ray_persona.corpus.readers.pan import PanReader
from ray_persona.corpus.readers.research import KaggleMbtiReader
from ray_persona.corpus.readers.streams import FileStream, Span
from ray_persona.corpus.reading import Corpus, CorpusFile, Split, open_files
from ray_persona.corpus.values import to_ids
from ray_persona.errors import InputError
from ray_persona.options.base import as_tuple

LABELS_COLUMN = "truth"  # a value per target, NaN where missing
LABELLED_POSTS_SCHEMA = pa.schema(
    [
        ("input", pa.int16()),  # the index of the DATA argument
        ("person", pa.string()),  # the unit of splits and resampling; a person may have several user ids
        ("user_id", pa.string()),
        ("text", pa.string()),
        (LABELS_COLUMN, pa.list_(pa.float32())),
    ]
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FileTargets:
    """Where one file's labels are."""

    targets: list[Target | None]  # None for a target that the file lacks
    is_from_table: bool
    person_column: str | None  # None unless the file itself has it


class LabelledCorpus:
    """A corpus whose batches have the columns of LABELLED_POSTS_SCHEMA."""

    def __init__(
        self, corpus: Corpus, options: LabelOptions, tasks: Sequence[str], targets: Sequence[str] | None
    ) -> None:
        self.corpus, self.options, self.estimated_rows = corpus, options, corpus.estimated_rows
        self._table = (
            UserLabelTable(find_single_file(options.labels), corpus.options, options, targets or ())
            if options.labels
            else None
        )
        schemas = infer_label_schemas(corpus.files, self._table, options, targets)
        self.task = resolve_task(schemas, tasks, options.target)
        if options.target and self.task != "classes":
            schemas = select_targets(schemas, options.target)
        elif self.task == "labels":
            schemas = [
                _use_class_column_as_list(corpus_file, schema, targets)
                for corpus_file, schema in zip(corpus.files, schemas, strict=True)
            ]
        if targets is not None:
            self.targets = list(targets)
        elif self.task == "classes":
            self.targets = self._collect_classes(schemas)
        else:
            self.targets = infer_common_targets(schemas, self.task, options)
        self._file_targets = {
            corpus_file.mapping.source: self._resolve_file_targets(corpus_file, schema)
            for corpus_file, schema in zip(corpus.files, schemas, strict=True)
        }
        reversed_names = {
            name
            for file_targets in self._file_targets.values()
            for name, target in zip(self.targets, file_targets.targets, strict=True)
            if target and target.is_reversed
        }
        self.reversed_targets = [name for name in self.targets if name in reversed_names]
        if targets is None:
            self._log_unused_columns(schemas)

    @property
    def splits(self) -> list[Split]:
        """The units of parallel reading."""
        return self.corpus.splits

    @cached_property
    def labelled_users(self) -> set[str] | None:
        """The users in `truth.txt` and `--labels`, with or without posts. None if neither is used."""
        pan_readers = {
            corpus_file.reader.companion_files: corpus_file.reader
            for corpus_file in self.corpus.files
            if isinstance(corpus_file.reader, PanReader)
        }
        groups = [set(reader.read_labels()) for reader in pan_readers.values()]
        if self._table and any(file_targets.is_from_table for file_targets in self._file_targets.values()):
            groups.append(set(self._table.row_indices))
        return set().union(*groups) if groups else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the inputs, options, task and targets. It feeds `request` in `metrics.json`."""
        table_metadata = self._table and (self._table.file.size, self._table.file.mtime_ns)
        inputs = [corpus_file.reader.file.input_index for corpus_file in self.corpus.files]
        content = [
            self.corpus.fingerprint,
            inputs,
            table_metadata,
            self.options.model_dump(),
            self.task,
            self.targets,
        ]
        return xxhash.xxh3_128_hexdigest(orjson.dumps(content))

    def read(self, split: Split) -> Iterator[ReadResult]:
        """Yield the labelled posts of `split` in batches."""
        reader, mapping = split.file.reader, split.file.mapping
        file_targets = self._file_targets[split.source]
        target_columns = (
            []
            if file_targets.is_from_table
            else list(dict.fromkeys(target.column for target in file_targets.targets if target))
        )
        required_columns = (*mapping.required_columns, *target_columns, file_targets.person_column)
        columns_to_read = [name for name in dict.fromkeys(required_columns) if name]
        label_source = str(self.options.labels) if file_targets.is_from_table else split.source
        for row_batch in reader.iter_rows(split.span, columns_to_read):
            batch, indices = self._build_posts(row_batch, split.file)
            users, texts, hashes = (
                batch.posts[name].combine_chunks() for name in ("user_id", "text", "text_hash")
            )
            if isinstance(reader, KaggleMbtiReader) and reader.generates_user_ids:
                # A generated id contains the file name, which the training and dev files may have in common.
                content_hash = xxhash.xxh32_hexdigest(FileStream.from_file(reader.file).read_head())
                users = pc.binary_join_element_wise(content_hash, users, "/")
            cells = {name: row_batch.cells[name].take(indices) for name in target_columns}
            if file_targets.is_from_table and self._table:
                cells = self._table.get_cells(users)
            if self.task == "classes":
                ((column, values),) = cells.items()
                label_matrix = build_class_matrix(values, self.targets, column, label_source)
            else:
                label_matrix = build_label_matrix(cells, file_targets.targets, len(indices), label_source)
            offsets = np.arange(len(indices) + 1, dtype=np.int32) * len(self.targets)
            columns = [
                np.full(len(indices), reader.file.input_index, np.int16),
                pc.coalesce(self._get_persons(split, row_batch, indices, users), users, hashes),
                users,
                texts,
                pa.ListArray.from_arrays(offsets, label_matrix.ravel()),
            ]
            yield replace(batch, posts=pa.table(columns, schema=LABELLED_POSTS_SCHEMA))

    def _build_posts(self, row_batch: RowBatch, corpus_file: CorpusFile) -> tuple[ReadResult, np.ndarray]:
        # A repost is not its author's writing, but its per-post labels are valid.
        keep_reposts = self.task in ("labels", "classes")
        return build_posts(row_batch, corpus_file.mapping, self.corpus.selection, keep_reposts=keep_reposts)

    def _collect_classes(self, schemas: list[LabelSchema]) -> list[str]:
        """Collect the classes of all selected posts, so that a class that --where excludes is no target."""
        classes: set[str] = set()
        for corpus_file, schema in zip(self.corpus.files, schemas, strict=True):
            column, values = self._require_class_column(corpus_file, schema), set[str]()
            columns_to_read = list(dict.fromkeys([*corpus_file.mapping.required_columns, column]))
            for row_batch in corpus_file.reader.iter_rows(Span(), columns_to_read):
                _, indices = self._build_posts(row_batch, corpus_file)
                values.update(list_distinct_values(row_batch.cells[column].take(indices)))
            classes |= extract_classes(values, column, corpus_file.mapping.source)
        return validate_classes(classes, column)

    def _require_class_column(self, corpus_file: CorpusFile, schema: LabelSchema) -> str:
        if len(self.options.target) > 1:
            raise InputError(
                "The task 'classes' reads one column, but --target names "
                f"{format_names(self.options.target)}. Name only the column of classes."
            )
        if not schema.class_column:
            raise self._build_no_labels_error(corpus_file, self.options.target)
        return schema.class_column.name

    def _build_no_labels_error(self, corpus_file: CorpusFile, targets: Sequence[str]) -> InputError:
        qualifier = f" for {format_names(targets)}" if targets else ""
        hint = "" if targets or self.task == "classes" else " For a column of class names, pass --target."
        return InputError(
            f"{corpus_file.mapping.source} has no labels{qualifier}. The task {self.task!r} needs "
            f"{TASK_REQUIREMENTS[self.task]}.{hint} "
            f"Its columns: {format_names(corpus_file.reader.column_names)}."
        )

    def _get_persons(
        self, split: Split, row_batch: RowBatch, indices: np.ndarray, users: pa.Array
    ) -> pa.Array:
        """Return each post's person id. All posts of one person stay in one data split."""
        if self.options.split_by != "person":
            return users
        if column := self._file_targets[split.source].person_column:
            return to_ids(row_batch.cells[column].take(indices), column, split.source)
        if self._table and self._table.person:
            return self._table.get_cells(users)[self._table.person]
        if isinstance(split.file.reader, PanReader):
            return pa.repeat(split.file.reader.person, len(indices))
        return users

    def _resolve_file_targets(self, corpus_file: CorpusFile, schema: LabelSchema) -> _FileTargets:
        source, column_names = corpus_file.mapping.source, corpus_file.reader.column_names
        targets: list[Target | None]
        if self.task == "classes":
            targets = [Target(self._require_class_column(corpus_file, schema))] * len(self.targets)
        elif schema.list_column and self.task == "labels":
            targets = [Target(schema.list_column, label=label) for label in self.targets]
        else:
            label_source = str(self.options.labels) if schema.is_from_table else source
            targets = [find_target(name, schema.targets) for name in self.targets]
            targets = [target and validate_target(target, self.task, label_source) for target in targets]
        if not any(targets):
            raise self._build_no_labels_error(corpus_file, self.targets)
        person = self.options.person_column
        if not person or (self._table and self._table.person and not find_column(person, column_names)):
            return _FileTargets(targets, schema.is_from_table, None)
        return _FileTargets(
            targets, schema.is_from_table, require_column(person, column_names, source, "--person-column")
        )

    def _log_unused_columns(self, schemas: list[LabelSchema]) -> None:
        """Log each numeric, yes-or-no or class column that is not a target, with the reason."""
        reasons: dict[str, str] = {}
        for corpus_file, schema in zip(self.corpus.files, schemas, strict=True):
            used = {
                target.column for target in self._file_targets[corpus_file.mapping.source].targets if target
            }
            for target in schema.targets.values():
                if target.column not in used:
                    reasons[target.column] = explain_exclusion(target, self.task)
            class_column = schema.class_column
            if class_column and class_column.is_default and class_column.name not in used:
                reasons.setdefault(class_column.name, "class names, which --task classes reads")
        for reason in dict.fromkeys(reasons.values()):
            columns = [column for column in reasons if reasons[column] == reason]
            logger.warning("Columns that are not targets (%s): %s.", reason, format_names(columns))
        if self._table and not any(schema.is_from_table for schema in schemas):
            logger.warning("--labels %s is not used: every input has label columns.", self.options.labels)


def _use_class_column_as_list(
    corpus_file: CorpusFile, schema: LabelSchema, targets: Sequence[str] | None
) -> LabelSchema:
    """Read a column of class names as label lists, if the task `labels` finds no other label in `schema`."""
    column = schema.class_column
    if not (column and column.is_default) or schema.list_column:
        return schema
    if any(
        target.is_default and is_suitable_for_task(target, "labels") for target in schema.targets.values()
    ):
        return schema
    labels, _ = collect_labels([corpus_file], column.name)
    is_unrelated = targets is not None and set(targets).isdisjoint(labels)
    return schema if is_unrelated else replace(schema, list_column=column.name, labels=labels)


def open_labelled_corpus(
    inputs: Inputs,
    read_options: ReadOptions | None = None,
    label_options: LabelOptions | None = None,
    *,
    task: str | Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
) -> LabelledCorpus:
    """Open `inputs` with their labels. `task` and `targets` are inferred unless a model defines them.

    `task` may also list the tasks to choose from.
    """
    options = label_options or LabelOptions.parse({})
    files = find_files(inputs)
    if options.labels:  # the table may be in the same directory as the posts
        table_location = find_single_file(options.labels).location
        files = [file for file in files if file.location != table_location] or files
    corpus = open_files(files, read_options or ReadOptions.parse({}), needs_users=False)
    inferable_tasks = [name for name in TASK_REQUIREMENTS if targets is None or name != "classes"]
    return LabelledCorpus(corpus, options, as_tuple(task) or inferable_tasks, targets)
