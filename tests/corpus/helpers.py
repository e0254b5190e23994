"""Helpers that write input files and read them as a worker does."""

import bz2
import gzip
import json
import lzma
import pickle
from compression import zstd
from dataclasses import dataclass

from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.reading import open_corpus

COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@dataclass
class CorpusContents:
    """All results of a corpus. Indexing by column names returns those values of each post."""

    posts: list
    rejected: list  # of (row, reason)
    filtered: int

    def __getitem__(self, columns):
        if isinstance(columns, str):
            return [post[columns] for post in self.posts]
        return [tuple(post[column] for column in columns) for post in self.posts]

    @property
    def reasons(self):
        return [reason for _, reason in self.rejected]


def read_corpus(inputs, **options):
    """Open `inputs` with `options`, and read every split."""
    return read_all_splits(open_corpus(inputs, ReadOptions.parse(options)))


def read_all_splits(corpus):
    """Read every split from a pickled copy of `corpus`, as a worker does."""
    splits = corpus.splits
    corpus = pickle.loads(pickle.dumps(corpus))
    batches = [batch for split in splits for batch in corpus.read(split)]
    return CorpusContents(
        [post for batch in batches for post in batch.posts.to_pylist()],
        [(row["row"], row["reason"]) for batch in batches for row in batch.rejected.to_pylist()],
        sum(batch.filtered for batch in batches),
    )


def write_file(path, content):
    """Write `content` to `path`, compressed according to its suffix, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(data))
    return path


def to_json_lines(*records):
    """Serialize `records` as JSON Lines."""
    return "".join(json.dumps(record) + "\n" for record in records)
