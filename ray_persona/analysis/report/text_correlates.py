"""The words, lexicon categories and example posts associated with high and low scores."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, stats

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.report.scores import MIN_SAMPLE_SIZE, read_ok_user_scores
from ray_persona.analysis.significance import FALSE_DISCOVERY_RATE, compute_q_values
from ray_persona.analysis.terms import DocumentTermMatrix, count_terms
from ray_persona.arrays import get_column
from ray_persona.profiles.run import FinishedRun
from ray_persona.profiles.sums import to_matrix
from ray_persona.text.normalization import clean_texts, count_words, mask_texts

_MAX_LISTED_WORDS, _MAX_LISTED_CATEGORIES, _MAX_QUOTES = 12, 4, 2
_MIN_QUOTE_WORDS, _MAX_QUOTE_CHARACTERS = 5, 240

type RankedTexts = list[tuple[str, float]]


@dataclass(frozen=True)
class TextCorrelates:
    """The terms and posts associated with one end of a score's range."""

    words: RankedTexts  # with Pearson's r
    categories: RankedTexts  # with Pearson's r
    posts: RankedTexts  # with the post's score, or its writer's for a per-user model


def find_text_correlates(
    run: FinishedRun, posts: pa.Table, scores: list[ScoreColumn]
) -> dict[ScoreColumn, tuple[TextCorrelates, TextCorrelates]]:
    """Find the correlates of high and of low values of each score, in the sample `posts`.

    A score that is not a column of `posts` is per-user: it is read from `run`, and correlated by writer.
    """
    texts = mask_texts(clean_texts(get_column(posts, "text")))
    writers = get_column(posts, "writer").dictionary_encode()
    writer_indices = writers.indices.to_numpy()
    membership = sparse.csr_array((np.ones(len(posts)), (writer_indices, np.arange(len(posts)))))
    post_matrices = count_terms(texts, membership)
    user_matrices = tuple(matrix.sum_by_writer(membership) for matrix in post_matrices)
    per_user_scores = [score for score in scores if score.name not in posts.column_names]
    users = _read_user_scores(run, per_user_scores, writers.dictionary) if per_user_scores else None
    is_quotable = count_words(texts).to_numpy() >= _MIN_QUOTE_WORDS

    correlates = {}
    for score in scores:
        is_per_user = score in per_user_scores
        (values,) = to_matrix(users if is_per_user else posts, [score.name])
        matrices = user_matrices if is_per_user else post_matrices
        words, categories = (_find_correlated_terms(matrix, values) for matrix in matrices)
        post_values = values[writer_indices] if is_per_user else values
        rows = np.flatnonzero(is_quotable & ~np.isnan(post_values))
        rows = rows[np.argsort(-post_values[rows], kind="stable")]
        high, low = (
            TextCorrelates(
                [(term, r) for term, r in words[::sign] if r * sign > 0][:_MAX_LISTED_WORDS],
                [(term, r) for term, r in categories[::sign] if r * sign > 0][:_MAX_LISTED_CATEGORIES],
                _select_quotes(rows[::sign][: len(rows) // 2], texts, writer_indices, post_values),
            )
            for sign in (1, -1)
        )
        if high.posts:
            correlates[score] = high, low
    return correlates


def _find_correlated_terms(matrix: DocumentTermMatrix, values: np.ndarray) -> RankedTexts:
    """List the terms whose relative frequency correlates significantly with `values`, by descending r."""
    rows = np.flatnonzero(~np.isnan(values) & (matrix.token_counts > 0))
    if len(rows) < MIN_SAMPLE_SIZE or not matrix.terms:
        return []
    # The square root limits the leverage of a short post.
    frequencies = (sparse.diags_array(1 / matrix.token_counts[rows]) @ matrix.counts[rows]).sqrt()
    # Significance uses ranks: with skewed scores, every word of one outlier would be significant.
    scores = np.array([values[rows], stats.rankdata(values[rows])])
    scores -= scores.mean(axis=1, keepdims=True)
    sums_of_squares = frequencies.power(2).sum(axis=0) - frequencies.sum(axis=0) ** 2 / len(rows)
    sums_of_squares = np.where(sums_of_squares > 1e-9, sums_of_squares, np.nan)
    with np.errstate(all="ignore"):
        denominators = np.sqrt(np.outer((scores**2).sum(axis=1), sums_of_squares))
        r, rank_r = np.clip(scores @ frequencies / denominators, -1, 1)
        t_statistics = rank_r * np.sqrt((len(rows) - 2) / (1 - rank_r**2))
    q_values = compute_q_values(2 * stats.t.sf(np.abs(t_statistics), len(rows) - 2))
    is_significant = (q_values <= FALSE_DISCOVERY_RATE) & (r * rank_r > 0)
    order = np.argsort(-r, kind="stable")
    return [(matrix.terms[index], r[index]) for index in order if is_significant[index]]


def _read_user_scores(run: FinishedRun, scores: list[ScoreColumn], user_ids: pa.Array) -> pa.Table:
    """Read one row for each of `user_ids`, in that order."""
    tables = read_ok_user_scores(run, scores, extra_columns=("user_id",))
    users = pa.concat_tables(table.filter(pc.is_in(table["user_id"], user_ids)) for table in tables)
    return users.take(pc.index_in(user_ids, get_column(users, "user_id")))


def _select_quotes(
    rows: np.ndarray, texts: pa.Array, writer_indices: np.ndarray, values: np.ndarray
) -> RankedTexts:
    """Select the first of `rows` that have distinct writers and distinct texts."""
    quotes: dict[str, float] = {}
    for row in rows[np.sort(np.unique(writer_indices[rows], return_index=True)[1])]:
        text = texts[row].as_py()
        quote = text[:_MAX_QUOTE_CHARACTERS] + "…" * (len(text) > _MAX_QUOTE_CHARACTERS)
        quotes.setdefault(quote, values[row])
        if len(quotes) == _MAX_QUOTES:
            break
    return list(quotes.items())
