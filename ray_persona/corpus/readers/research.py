"""The readers of labelled research corpora, which yield posts with their labels as additional columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.columns import (
    ColumnRoles,
    detect_role_column,
    find_column,
    find_role_columns,
    require_column,
)
from ray_persona.corpus.readers.base import LINE_TOO_LONG, NOT_UTF8, Reader, RowBatch, is_utf8
from ray_persona.corpus.readers.delimited import DelimitedReader
from ray_persona.corpus.readers.header import DelimitedLayout
from ray_persona.corpus.readers.streams import MAX_LINE_BYTES, FileStream, Span
from ray_persona.corpus.values import to_numbers, to_string_array, to_strings
from ray_persona.errors import InputError, SensitiveInputError
from ray_persona.text.normalization import transform_matching_texts
from ray_persona.text.tokenization import split_into_windows

TRAITS = ("extraversion", "stability", "agreeableness", "conscientiousness", "openness")
ESSAY_WINDOW_LENGTH = 300  # in characters
GOEMOTIONS_ROW = re.compile(rb"[^\t]*\t\d+(?:,\d+)*\t\w+\r?\n")

_PARALLEL_BATCH_ROWS = 2048
_ESSAY_COLUMNS = dict(zip(TRAITS, ("cEXT", "cNEU", "cAGR", "cCON", "cOPN"), strict=True))


class _RowPerUserReader(Reader):
    """Wraps a table that holds all of a user's text in one cell."""

    def __init__(self, table: Reader, required_columns: Sequence[str]) -> None:
        self.table, self.file = table, table.file
        option = f"--format {self.format}"
        self._source_names = {
            name: require_column(name, table.column_names, str(self.file), option)
            for name in required_columns
        }

    def compute_spans(self, target_bytes: int) -> list[Span]:
        """Return the spans of the wrapped table."""
        return self.table.compute_spans(target_bytes)

    def _iter_post_rows(
        self, span: Span, text: str, split_texts: Callable[[pa.Array], tuple[pa.Array, np.ndarray]]
    ) -> Iterator[RowBatch]:
        """Yield a row per post. `split_texts` returns the posts and each one's row index."""
        for row_batch in self.table.parse_rows(span, self.table.column_names):
            cells = row_batch.cells | {
                name: row_batch.cells[source_name] for name, source_name in self._source_names.items()
            }
            posts, row_indices = split_texts(
                pc.utf8_trim_whitespace(pc.fill_null(to_strings(cells.pop(text)), ""))
            )
            cells = {
                name: values.take(row_indices)
                for name, values in cells.items()
                if name != self._source_names[text]
            }
            cells |= {text: posts, self._source_names[text]: posts}
            yield replace(
                row_batch, cells=cells, row_numbers=row_batch.row_numbers[row_indices], reasons=None
            )


class KaggleMbtiReader(_RowPerUserReader):
    """Reads the Kaggle MBTI corpus: a `type`, and `posts` separated by `|||`."""

    format, task = "kaggle-mbti", "types"

    def __init__(self, table: Reader) -> None:
        super().__init__(table, ("type", "posts"))
        user = detect_role_column("user", table.column_names, str(self.file))
        self.generates_user_ids = not user
        self.columns = ColumnRoles(user or "user_id", ("posts",))
        self.column_names = list(table.column_names) if user else ["user_id", *table.column_names]

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield a row per post. Without a user column, the user id is `file:row`."""
        for row_batch in self._iter_post_rows(span, "posts", _split_kaggle_posts):
            if self.generates_user_ids:
                row_batch.cells["user_id"] = to_string_array(
                    [f"{self.file.name}:{row}" for row in row_batch.row_numbers.tolist()]
                )
            yield row_batch


class EssaysReader(_RowPerUserReader):
    """Reads the Essays corpus: one essay per user, with binary Big Five labels."""

    format, task = "essays", "traits"
    columns = ColumnRoles("#AUTHID", ("TEXT",))

    def __init__(self, table: Reader) -> None:
        super().__init__(table, ("#AUTHID", "TEXT", *_ESSAY_COLUMNS.values()))
        self.column_names = [*table.column_names, *TRAITS]

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield a row per window of each essay. Stability is the inverse of `cNEU`."""
        for row_batch in self._iter_post_rows(
            span, "TEXT", lambda text: split_into_windows(text, ESSAY_WINDOW_LENGTH, MAX_LINE_BYTES)
        ):
            for trait, column in _ESSAY_COLUMNS.items():
                labels = to_numbers(row_batch.cells[column])
                row_batch.cells[trait] = pa.array(1 - labels if column == "cNEU" else labels)
            yield row_batch


class GoEmotionsReader(DelimitedReader):
    """Reads GoEmotions: a headerless TSV file whose label indices refer to `emotions.txt`."""

    task = "labels"
    columns = ColumnRoles(None, ("text",), "id")

    def __init__(self, stream: FileStream) -> None:
        super().__init__(stream, DelimitedLayout(("text", "labels", "id"), "\t", 0))
        self.format = "goemotions"
        names_file = stream.file.find_sibling("emotions.txt")
        self.companion_files = (names_file,) if names_file else ()
        self.labels = FileStream.from_file(names_file).read_text().split() if names_file else []

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span`, with label names in place of indices."""
        for row_batch in super().parse_rows(span, names):
            if "labels" in names:
                row_batch.cells["labels"] = transform_matching_texts(
                    row_batch.cells["labels"], ".", self._get_label_names
                )
            yield row_batch

    def _get_label_names(self, indices: str) -> str:
        try:
            return ",".join(self.labels[int(index)] for index in indices.split(","))
        except ValueError, IndexError:
            raise SensitiveInputError(
                f"{self.file}: the label index {indices[:40]!r} has no name. "
                "Put GoEmotions' emotions.txt in the same directory.",
                repr(indices[:40]),
            ) from None


class ParallelReader(Reader):
    """Reads `NAME.src`, with one document per line, and `NAME.tgt`, with the labels on the same lines."""

    format, task, column_names = "parallel", "labels", ("text", "labels")
    columns = ColumnRoles(None, ("text",))

    def __init__(self, stream: FileStream) -> None:
        self.file = stream.file
        name = stream.file.uncompressed_name.rpartition(".")[0] + ".tgt"
        if not (labels := stream.file.find_sibling(name)):
            raise SensitiveInputError(
                f"{stream.file} has no labels file. Put {name!r} in the same directory.", repr(name)
            )
        self.companion_files = (labels,)
        self._streams = stream, FileStream.from_file(labels, stream.encoding)

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield a row per pair of lines. Raise InputError if the files' line counts differ."""
        pairs = enumerate(zip_longest(*map(_iter_lines, self._streams)), 1)
        while line_pairs := list(islice(pairs, _PARALLEL_BATCH_ROWS)):
            texts, labels, row_numbers, invalid_rows, fraction_read = [], [], [], [], 1.0
            for row_number, (text_line, label_line) in line_pairs:
                if text_line is None or label_line is None:
                    if (text_line or label_line)[0] == b"":
                        continue  # empty lines at the end
                    raise InputError(
                        f"{self.file} and {self.companion_files[0]} differ in their number of lines. "
                        "Align them."
                    )
                fraction_read = text_line[1]
                if text_line[0] is None or label_line[0] is None:
                    invalid_rows.append((row_number, LINE_TOO_LONG))
                elif not is_utf8(text_line[0] + b" " + label_line[0]):
                    invalid_rows.append((row_number, NOT_UTF8))
                else:
                    texts.append(text_line[0].decode("utf-8-sig"))
                    labels.append(label_line[0].decode("utf-8-sig").split())
                    row_numbers.append(row_number)
            cells = {"text": to_string_array(texts), "labels": to_string_array(labels)}
            yield RowBatch(cells, np.array(row_numbers, np.int64), invalid_rows, fraction_read=fraction_read)


def detect_research_format(table: Reader, requested_format: str | None) -> Reader:
    """Wrap `table` in the reader of its research corpus, or return it unchanged."""
    texts = [name.casefold() for tier in find_role_columns("text", table.column_names) for name in tier]
    if requested_format == "kaggle-mbti" or (
        not requested_format and texts == ["posts"] and find_column("type", table.column_names)
    ):
        return KaggleMbtiReader(table)
    if requested_format == "essays" or (
        not requested_format
        and all(find_column(name, table.column_names) for name in ("#AUTHID", "TEXT", "cEXT"))
    ):
        return EssaysReader(table)
    return table


def _split_kaggle_posts(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    posts = pc.split_pattern(pc.replace_substring_regex(cells, r"(?s)^'(.*)'$", r"\1"), "|||")
    return posts.flatten(), pc.list_parent_indices(posts).to_numpy()


def _iter_lines(stream: FileStream) -> Iterator[tuple[bytes | None, float]]:
    """Yield each line, or None if it is too long, with the fraction of the file that is read."""
    previous_fraction = 0.0
    for block in stream.iter_blocks(Span()):
        lines = [None] if block.lines is None else block.lines.removesuffix(b"\n").split(b"\n")
        fractions = np.linspace(previous_fraction, block.fraction_read, len(lines) + 1)[1:].tolist()
        previous_fraction = block.fraction_read
        yield from zip((line and line.strip() for line in lines), fractions, strict=True)
