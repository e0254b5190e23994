"""The words and lexicon categories that go with the compared variable, on a bounded sample of posts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.compare.design import Design, Observations
from ray_persona.analysis.compare.estimation import Estimation, compute_contrast_rows
from ray_persona.analysis.compare.results import Row, is_significant, rank_rows
from ray_persona.analysis.compare.rows import compute_row_keys, encode_posts, list_post_columns
from ray_persona.analysis.compare.tabulation import add_q_values
from ray_persona.analysis.compare.variables import Specification, VariableSource
from ray_persona.analysis.terms import DocumentTermMatrix, count_terms, join_text_columns
from ray_persona.arrays import compute_ranks_in_runs, get_column, hash_strings, mark_run_starts
from ray_persona.storage.files import read_parquet
from ray_persona.text.normalization import clean_texts, mask_texts

MAX_USERS = 10_000  # shared equally among the levels
MAX_POSTS = 150_000


@dataclass(frozen=True)
class WordTests:
    """The significant terms, and the size of the sample."""

    rows: list[Row]  # with the columns of WORD_SCHEMA
    word_count: int
    category_count: int
    user_count: int
    post_count: int

    @classmethod
    def from_estimation(cls, source: VariableSource, estimation: Estimation) -> Self:
        """Test each term's percentage of a user's tokens, under the specification of the scores."""
        specification, user_rows = estimation.specification, estimation.user_rows
        observation_ids = estimation.largest_sample.users.observation_ids
        selected_indices = _sample_rows(source, estimation)
        posts = _read_posts(source, estimation, selected_indices)
        post_rows, post_indices = posts["row"].to_numpy(), np.arange(len(posts))
        ones = np.ones(len(posts))
        # A word's writers are counted after merging duplicates, so that copies do not make it common.
        writer_indices = np.unique(
            observation_ids[user_rows.user_indices[selected_indices]], return_inverse=True
        )[1]
        writers = sparse.csr_array((ones, (writer_indices[post_rows], post_indices)))
        membership = sparse.csr_array((ones, (post_rows, post_indices)), (len(selected_indices), len(posts)))
        texts = mask_texts(clean_texts(get_column(posts, "text")))
        words, categories = (matrix.sum_by_writer(membership) for matrix in count_terms(texts, writers))

        sampled_rows = user_rows.take_rows(selected_indices)
        observations = Observations.from_rows(
            sampled_rows, words.token_counts > 0, observation_ids, specification
        )
        design = Design.from_observations(observations, sampled_rows, specification)
        word_rows = _test_terms(design, specification, words, "word")
        category_rows = _test_terms(design, specification, categories, "category")
        return cls(
            rank_rows([row for row in word_rows + category_rows if is_significant(row)]),
            len({row["term"] for row in word_rows}),
            len({row["term"] for row in category_rows}),
            len(observations.user_indices),
            len(posts),
        )


def _test_terms(
    design: Design, specification: Specification, matrix: DocumentTermMatrix, kind: str
) -> list[Row]:
    """Test the terms of `matrix` as one family, and return rows of WORD_SCHEMA."""
    if not matrix.terms:
        return []
    percentages = matrix.counts.T.astype(np.float32).toarray(order="C")
    percentages *= 100 / np.maximum(matrix.token_counts, 1)
    outcomes = [ScoreColumn(term, kind) for term in matrix.terms]
    rows = add_q_values(compute_contrast_rows(design, specification, outcomes, percentages, is_sparse=True))
    return [{"term": row.pop("score"), "kind": row.pop("model"), **row} for row in rows]


def _sample_rows(source: VariableSource, estimation: Estimation) -> np.ndarray:
    """Return the ascending indices of the tested rows whose user ids hash lowest in each level."""
    user_rows, observations = estimation.user_rows, estimation.largest_sample.design.observations
    indices = np.sort(observations.averaging.indices)
    user_ids = source.user_ids.take(user_rows.user_indices[indices]).combine_chunks()
    indices = indices[np.lexsort((hash_strings(user_ids, seed=1), user_rows.level_indices[indices]))]
    period_count = 2 if estimation.specification.split_time else 1  # a user's two rows are adjacent
    ranks = compute_ranks_in_runs(mark_run_starts(user_rows.level_indices[indices])) // period_count
    return np.sort(indices[ranks < MAX_USERS // len(observations.levels)])


def _read_posts(source: VariableSource, estimation: Estimation, selected_indices: np.ndarray) -> pa.Table:
    """Read `text` and `row`, an index into `selected_indices`, with an equal limit on each row's posts."""
    specification, rows = estimation.specification, estimation.user_rows.take_rows(selected_indices)
    is_level_per_post = specification.by and specification.by.source == "posts"
    user_ids = source.user_ids.take(rows.user_indices).combine_chunks()
    row_keys = compute_row_keys(
        pc.index_in(user_ids, user_ids).to_numpy(),
        rows.level_indices if is_level_per_post else np.zeros_like(rows.level_indices),
        rows.is_after,
        specification,
    )
    text_columns, max_per_row = source.run.record["text_columns"], MAX_POSTS // len(selected_indices)
    columns = list(dict.fromkeys([*list_post_columns(specification), "text_hash", *text_columns]))
    file_samples = []
    for file in source.run.list_files("posts"):
        is_selected = pc.is_in(get_column(read_parquet(file, ["user_id"]), "user_id"), user_ids)
        if not is_selected.true_count:
            continue
        posts, arrays = encode_posts(read_parquet(file, columns).filter(is_selected), specification)
        user_indices = pc.index_in(posts["user_id"], user_ids).to_numpy()
        keys = compute_row_keys(user_indices, arrays["level"], arrays["is_after"], specification)
        sample = {
            "row": pc.index_in(pa.array(keys), pa.array(row_keys)),
            "text_hash": posts["text_hash"],
            "text": join_text_columns(posts, text_columns),
        }
        file_samples.append(_limit_posts(pa.table(sample).drop_null(), max_per_row))
    return _limit_posts(pa.concat_tables(file_samples), max_per_row)


def _limit_posts(posts: pa.Table, max_per_row: int) -> pa.Table:
    posts = posts.sort_by([("row", "ascending"), ("text_hash", "ascending")])
    return posts.filter(compute_ranks_in_runs(mark_run_starts(posts["row"].to_numpy())) < max_per_row)
