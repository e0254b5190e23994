"""A preview of an input of any size, from a few thousand rows sampled across its files."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa

from ray_persona.corpus.files import Inputs, find_files
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.posts import POSTS_SCHEMA, ReadResult, build_posts
from ray_persona.corpus.readers.platform import share_revisions
from ray_persona.corpus.readers.streams import Span
from ray_persona.corpus.reading import Corpus, CorpusFile, open_files

_MAX_OPENED_FILES = 200
_SAMPLE_SPAN_COUNT = 16  # in total, across all files
_MAX_EXACT_ROWS = 50_000  # an input up to this size is read completely
_MAX_BATCHES_PER_SPAN = 3  # bounds the read of a file that is not seekable


@dataclass(frozen=True)
class CorpusPreview:
    """The sampled posts and counts of an input, with estimates for the whole of it."""

    corpus: Corpus  # the files that were opened
    file_count: int
    total_bytes: int
    row_count: int  # in the whole input
    is_exact: bool  # every row was read
    posts: pa.Table
    rejected: Counter[str]
    first_rejected: dict[str, tuple[str, int]]  # by reason: (source, row), if the row number is known
    filtered: int
    unreadable_times: int
    seconds_per_row: float  # CPU time for reading and cleaning

    @property
    def sampled_row_count(self) -> int:
        """The number of rows that were read."""
        return len(self.posts) + self.rejected.total() + self.filtered

    @property
    def scale(self) -> float:
        """The factor that extrapolates a count from the sample to the whole input."""
        return self.row_count / max(self.sampled_row_count, 1)

    @property
    def user_count(self) -> int:
        """The number of users, which is an estimate unless every row was read."""
        users = self.posts["user_id"].combine_chunks().drop_null().dictionary_encode().indices.to_numpy()
        counts = np.bincount(users)
        grouped_by_user = np.count_nonzero(np.diff(users)) < 1.1 * len(counts)
        if grouped_by_user:  # the user count is then proportional to the row count
            return round(len(counts) * self.scale)
        singleton_count, doubleton_count = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
        chao_estimate = singleton_count * (singleton_count - 1) / (2 * doubleton_count + 2)
        unseen_count = min(chao_estimate, singleton_count * (self.scale - 1))
        return round(len(counts) + unseen_count)


def preview_corpus(inputs: Inputs, options: ReadOptions) -> CorpusPreview:
    """Read a small input completely, or sample a large one."""
    files = find_files(inputs)
    sampled_files = files[:: len(files) // _MAX_OPENED_FILES + 1]
    corpus = open_files(sampled_files, options, needs_users=False)
    exact = len(sampled_files) == len(files) and corpus.estimated_rows <= _MAX_EXACT_ROWS
    if exact:
        share_revisions([corpus_file.reader for corpus_file in corpus.files])
    corpus_files = corpus.files if exact else corpus.files[:: len(corpus.files) // _SAMPLE_SPAN_COUNT + 1]
    seconds, timed_row_count = 0.0, 0
    batches: list[ReadResult] = []
    first_rejected: dict[str, tuple[str, int]] = {}
    for corpus_file in corpus_files:
        if exact:
            spans = [Span()]
        else:
            spans = corpus_file.reader.sample_spans(max(_SAMPLE_SPAN_COUNT // len(corpus_files), 1))
        for span in spans:
            start_time = time.process_time()
            span_batches = _read_span(corpus, corpus_file, span, None if exact else _MAX_BATCHES_PER_SPAN)
            batches += span_batches
            if not span.start:  # later spans include the seek time
                seconds += time.process_time() - start_time
                timed_row_count += sum(
                    len(batch.posts) + len(batch.rejected) + batch.filtered for batch in span_batches
                )
            if span.rows_before or not span.start:  # otherwise the row numbers are unknown
                for row in (row for batch in span_batches for row in batch.rejected.to_pylist()):
                    first_rejected.setdefault(row["reason"], (row["source"], row["row"]))
    size = sum(file.content_size for file in files)
    preview = CorpusPreview(
        corpus=corpus,
        file_count=len(files),
        total_bytes=size,
        row_count=round(corpus.estimated_rows * size / sum(file.content_size for file in sampled_files)),
        is_exact=exact,
        posts=pa.concat_tables(
            [POSTS_SCHEMA.empty_table(), *(batch.posts.select(POSTS_SCHEMA.names) for batch in batches)]
        ),
        rejected=Counter(reason for batch in batches for reason in batch.rejected["reason"].to_pylist()),
        first_rejected=first_rejected,
        filtered=sum(batch.filtered for batch in batches),
        unreadable_times=sum(batch.unreadable_times for batch in batches),
        seconds_per_row=seconds / max(timed_row_count, 1),
    )
    return replace(
        preview,
        row_count=preview.sampled_row_count if exact else max(preview.row_count, preview.sampled_row_count),
    )


def _read_span(
    corpus: Corpus, corpus_file: CorpusFile, span: Span, max_batch_count: int | None
) -> list[ReadResult]:
    batches = []
    row_batches = corpus_file.reader.iter_rows(span, corpus_file.mapping.required_columns)
    for row_batch in islice(row_batches, max_batch_count):
        if span.end is not None and len(row_batch):  # a sampled span may start or end in a multi-line row
            first_row, last_row = row_batch.row_numbers[0] if span.start else 0, row_batch.row_numbers[-1]
            row_batch.invalid_rows = [
                (row, reason) for row, reason in row_batch.invalid_rows if first_row <= row <= last_row
            ]
        batches.append(build_posts(row_batch, corpus_file.mapping, corpus.selection)[0])
    return batches
