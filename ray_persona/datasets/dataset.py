"""Reads labelled and unlabelled inputs into one schema, which also carries the rejected rows for counting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import build_list_array, get_column
from ray_persona.corpus.files import Inputs, find_files
from ray_persona.corpus.labels.corpus import (
    LABELLED_POSTS_SCHEMA,
    LABELS_COLUMN,
    LabelledCorpus,
    open_labelled_corpus,
)
from ray_persona.corpus.labels.targets import compute_user_ranges, describe_conflict
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.corpus.reading import Corpus, open_corpus, open_files
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.shards import (
    get_label_matrix,
    preprocess_labelled_posts,
)
from ray_persona.errors import InputError
from ray_persona.options.base import as_tuple
from ray_persona.storage.location import Location
from ray_persona.tasks import TASKS, Task, TaskName

UNLABELLED = -1  # the `input` value of an unlabelled post
REJECTION_COLUMN = "rejection_reason"  # null for an accepted post
DATASET_SCHEMA = LABELLED_POSTS_SCHEMA.append(pa.field(REJECTION_COLUMN, pa.string()))


class ArrowStreamExportable(Protocol):
    """An in-memory table, such as a pandas DataFrame or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


DataArgument = Inputs | ArrowStreamExportable


@dataclass(frozen=True)
class LabelledDataset:
    """A labelled corpus, and optionally an unlabelled one for distillation."""

    task: Task
    labelled: LabelledCorpus | None  # None if teachers label the posts of `unlabelled` after they are read
    read_options: ReadOptions
    unlabelled: Corpus | None = None
    should_mask: bool = True  # otherwise the texts are only cleaned

    @classmethod
    def open(
        cls,
        inputs: Inputs,
        read_options: ReadOptions,
        label_options: LabelOptions,
        *,
        task: TaskName | Sequence[TaskName] | None = None,
        targets: list[str] | None = None,
        unlabelled: Inputs = (),
    ) -> LabelledDataset:
        """Open one or several paths. `task` and `targets` are inferred from the data if they are None."""
        labelled = open_labelled_corpus(
            as_tuple(inputs), read_options, label_options, task=task, targets=targets
        )
        resolved_task = TASKS[labelled.task](labelled.targets)
        if not unlabelled:
            return cls(resolved_task, labelled, read_options)
        unlabelled_options = read_options.model_copy(update={"no_users": not resolved_task.per_user})
        return cls(
            resolved_task, labelled, read_options, open_corpus(as_tuple(unlabelled), unlabelled_options)
        )

    @classmethod
    def open_unlabelled(cls, inputs: Inputs, read_options: ReadOptions, task: Task) -> LabelledDataset:
        """Open posts whose labels are all missing, for the teachers of `task` to fill in."""
        corpus = open_files(find_files(as_tuple(inputs)), read_options, needs_users=task.per_user)
        return cls(task, None, read_options, corpus)

    @property
    def corpora(self) -> list[Corpus]:
        """The labelled corpus and the unlabelled one, where they exist."""
        return list(filter(None, [self.labelled.corpus if self.labelled else None, self.unlabelled]))

    @property
    def split_count(self) -> int:
        """The number of file splits, which can be read in parallel."""
        return sum(len(corpus.splits) for corpus in self.corpora)

    @property
    def estimated_rows(self) -> int:
        """The estimated row count of both corpora."""
        return sum(corpus.estimated_rows for corpus in self.corpora)

    def list_first_files(self) -> list[Location]:
        """List the first file of each input."""
        locations: list[Location] = []
        for corpus in self.corpora:
            files = (corpus_file.reader.file for corpus_file in reversed(corpus.files))
            locations += {file.input_index: file.location for file in files}.values()
        return locations

    def read_split(self, split_index: int) -> Iterator[pa.Table]:
        """Yield the tables of one split, in `DATASET_SCHEMA`. The labelled splits come first."""
        labelled_splits = self.labelled.splits if self.labelled else []
        if self.labelled and split_index < len(labelled_splits):
            for batch in self.labelled.read(labelled_splits[split_index]):
                # The row number stands in for `person`, so that rejected rows spread over the shards.
                rejected = {
                    "person": batch.rejected["row"].cast(pa.string()),
                    REJECTION_COLUMN: batch.rejected["reason"],
                }
                yield _concat_as_dataset_schema(batch.posts, pa.table(rejected))
        elif self.unlabelled:
            for batch in self.unlabelled.read(self.unlabelled.splits[split_index - len(labelled_splits)]):
                yield self._convert_unlabelled_posts(batch.posts)

    def preprocess_shard(self, shard: pa.Table) -> pa.Table:
        """Preprocess a shard that holds all rows of its people. Rejected rows keep only their reason."""
        shard = _to_dataset_schema(shard)
        accepted = shard.filter(pc.field(REJECTION_COLUMN).is_null())
        if self.task.labelled_by == "user":
            self._require_one_value_per_user(accepted)
        posts = preprocess_labelled_posts(accepted, self.read_options, should_mask=self.should_mask)
        cases = Cases.from_posts(posts, self.task)
        lacks_labels = np.isnan(cases.labels).all(axis=1) & (cases.input_indices != UNLABELLED)
        lacks_labels &= self.labelled is not None
        new_reasons = ["repeat_or_too_few_posts"] * (len(accepted) - len(posts))
        new_reasons += [f"{self.task.labelled_by}_without_labels"] * int(lacks_labels.sum())
        reasons = pa.chunked_array(
            [*shard[REJECTION_COLUMN].drop_null().chunks, pa.array(new_reasons, pa.string())]
        )
        return _concat_as_dataset_schema(
            posts.filter(np.repeat(~lacks_labels, cases.post_counts)), pa.table({REJECTION_COLUMN: reasons})
        )

    def _require_one_value_per_user(self, posts: pa.Table) -> None:
        """Check all rows of all inputs; `open_labelled_corpus` checks only a sample of each input."""
        targets, user_ids = self.task.targets, get_column(posts, "user_id")
        for target, values in zip(targets, get_label_matrix(posts, len(targets)).T, strict=True):
            if conflict := describe_conflict(compute_user_ranges(values, user_ids)):
                raise InputError(
                    f"The target {target!r} varies within a user: {conflict}. Correct the rows, give "
                    "different users different ids across all inputs, or choose other columns with --target."
                )

    def _convert_unlabelled_posts(self, posts: pa.Table) -> pa.Table:
        post_count, target_count = len(posts), len(self.task.targets)
        person_keys = pc.coalesce(posts["user_id"], posts["text_hash"])
        columns = {
            "input": np.full(post_count, UNLABELLED if self.labelled else 0),
            "person": pc.binary_join_element_wise("unlabelled", person_keys, ":"),
            "user_id": posts["user_id"],
            "text": posts["text"],
            LABELS_COLUMN: build_list_array(
                np.full(post_count * target_count, np.nan), np.full(post_count, target_count)
            ),
        }
        return _to_dataset_schema(pa.table(columns))


def drop_rejected(shard: pa.Table) -> pa.Table:
    """Return the accepted posts of `shard`, in `LABELLED_POSTS_SCHEMA`."""
    accepted = shard.filter(pc.field(REJECTION_COLUMN).is_null())
    return accepted.select(LABELLED_POSTS_SCHEMA.names).combine_chunks()


def count_rejected(shard: pa.Table) -> Counter[str]:
    """Count the rejected rows of `shard` by reason."""
    value_counts = shard[REJECTION_COLUMN].drop_null().value_counts().to_pylist()
    return Counter({entry["values"]: entry["counts"] for entry in value_counts})


def read_into_memory(dataset: LabelledDataset) -> tuple[pa.Table, Counter[str]]:
    """Read a dev or test dataset in this process. Return its posts, and the rejected counts by reason."""
    tables = [table for index in range(dataset.split_count) for table in dataset.read_split(index)]
    shard = dataset.preprocess_shard(pa.concat_tables([DATASET_SCHEMA.empty_table(), *tables]))
    posts, rejected_counts = drop_rejected(shard), count_rejected(shard)
    if not len(posts):
        raise build_no_posts_error(rejected_counts)
    return posts, rejected_counts


def build_no_posts_error(rejected_counts: Counter[str]) -> InputError:
    """Build the error for a dataset with no usable labelled post."""
    reasons = ", ".join(f"{reason}: {count}" for reason, count in rejected_counts.most_common())
    return InputError(
        f"The data has no usable labelled post ({reasons or 'the filters excluded every row'}). "
        "Check the ids in --labels, the filters and the column options."
    )


def _to_dataset_schema(table: pa.Table) -> pa.Table:
    """Cast `table` to `DATASET_SCHEMA`, filling missing columns with nulls."""
    names = set(table.column_names)
    columns = [
        table[field.name] if field.name in names else pa.nulls(len(table), field.type)
        for field in DATASET_SCHEMA
    ]
    return pa.table(columns, names=DATASET_SCHEMA.names).cast(DATASET_SCHEMA)


def _concat_as_dataset_schema(*tables: pa.Table) -> pa.Table:
    return pa.concat_tables([_to_dataset_schema(table) for table in tables])
