"""Counts of words and lexicon categories in the text that a run kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from ray_persona.models.lexicon import Lexicon
from ray_persona.text.tokenization import tokenize

MIN_WRITERS_PER_WORD = 5  # a rarer word could identify its writer
_MAX_VOCABULARY_SIZE = 2_000
_MAX_POST_CHARACTERS = 2_000


@dataclass(frozen=True)
class DocumentTermMatrix:
    """Term counts by document. A document is one post, or all sampled posts of one writer."""

    terms: list[str]
    counts: sparse.csr_array  # [documents, terms]
    token_counts: np.ndarray  # [documents], including tokens that are not in `terms`

    def sum_by_writer(self, membership: sparse.csr_array) -> DocumentTermMatrix:
        """Sum the rows of each writer. `membership` is a [writers, posts] indicator matrix."""
        return DocumentTermMatrix(self.terms, membership @ self.counts, membership @ self.token_counts)


def join_text_columns(posts: pa.Table, text_columns: Sequence[str]) -> pa.ChunkedArray:
    """Join the `text_columns` of each post with spaces, and truncate the result."""
    texts = (pc.fill_null(posts[name].cast(pa.string()), "") for name in text_columns)
    return pc.utf8_slice_codeunits(pc.binary_join_element_wise(*texts, " "), 0, _MAX_POST_CHARACTERS)


def count_terms(
    texts: pa.Array, membership: sparse.csr_array
) -> tuple[DocumentTermMatrix, DocumentTermMatrix]:
    """Count in each masked text the words with the most writers, and the bundled lexicon's categories."""
    tokens = tokenize(pc.utf8_lower(texts))
    words = tokens.vocabulary.to_pylist()
    text_indices = np.repeat(np.arange(len(texts)), tokens.lengths)
    shape = (len(texts), len(words))
    counts = sparse.csr_array((np.ones(len(text_indices)), (text_indices, tokens.ids)), shape)
    writer_counts = (membership @ counts).count_nonzero(axis=0)
    word_indices = np.argsort(-writer_counts, kind="stable")[:_MAX_VOCABULARY_SIZE]
    word_indices = word_indices[writer_counts[word_indices] >= MIN_WRITERS_PER_WORD]

    lexicon = Lexicon.load()
    in_category = np.zeros((len(words), len(lexicon.categories)))
    for row, word in zip(in_category, words, strict=True):
        row[list(lexicon.lookup(word))] = 1
    frequent_words = [words[index] for index in word_indices]
    return (
        DocumentTermMatrix(frequent_words, counts[:, word_indices], tokens.lengths),
        DocumentTermMatrix(list(lexicon.categories), sparse.csr_array(counts @ in_category), tokens.lengths),
    )
