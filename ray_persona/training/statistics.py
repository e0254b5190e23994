"""Computes the sizes, label moments and term counts of the training shards in one pass."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import compute_run_ids, find_run_offsets, get_column, hash_strings
from ray_persona.datasets.cases import Cases, LabelScale
from ray_persona.datasets.shards import Shards
from ray_persona.models.config import TextSummary
from ray_persona.models.network import Network
from ray_persona.models.settings import Settings
from ray_persona.tasks import Task
from ray_persona.text.normalization import count_words
from ray_persona.text.tokenization import tokenize

SUMMARY_WORD_COUNT = 300
POSTS_PER_CHUNK = 5_000
TEXT_SAMPLE_SIZE = 5_000
# Partial counts are pruned to this multiple of the final size. That bounds memory, and can only undercount.
PRUNING_FACTOR = 10

# `writer_count` is the number of distinct people who wrote the term.
TERM_COUNTS_SCHEMA = pa.schema({"term": pa.string(), "writer_count": pa.int64(), "frequency": pa.int64()})


@dataclass
class DatasetStatistics:
    """Statistics of labelled training posts, which can be merged across shards."""

    counts: Counter[str] = field(default_factory=Counter)  # posts, users, people, words and tokens
    # By input index, [3, targets]: the weighted count, sum and sum of squares of the labels.
    label_moments: dict[int, np.ndarray] = field(default_factory=dict)
    term_counts: pa.Table = field(default_factory=TERM_COUNTS_SCHEMA.empty_table)  # the network's terms
    word_counts: pa.Table = field(default_factory=TERM_COUNTS_SCHEMA.empty_table)  # lower-cased words
    text_sample: list[str] = field(default_factory=list)  # for language detection

    @property
    def total_label_moments(self) -> np.ndarray:
        """The sum of `label_moments` over all inputs."""
        return np.sum(list(self.label_moments.values()), axis=0)

    def compute_label_scale(self, input_index: int | None = None) -> LabelScale:
        """Compute each target's mean and standard deviation in one input, or by default in all."""
        moments = None if input_index is None else self.label_moments.get(input_index)
        counts, sums, square_sums = self.total_label_moments if moments is None else moments
        means = sums / np.maximum(counts, 1)
        return means, np.sqrt(np.maximum(square_sums / np.maximum(counts, 1) - means**2, 0))

    def select_vocabulary(self, settings: Settings) -> pa.Table:
        """Select the top `vocabulary_size` terms that at least `min_writers` people wrote."""
        terms = self.term_counts.filter(pc.field("writer_count") >= settings.min_writers)
        return _select_top_terms(terms, settings.vocabulary_size)

    def build_text_summary(self, settings: Settings) -> TextSummary:
        """Build the model config's summary of the training text."""
        words = self.word_counts.filter(pc.field("writer_count") >= settings.min_writers)
        return TextSummary(
            posts=self.counts["posts"],
            users=self.counts["users"],
            mean_words=self.counts["words"] / self.counts["posts"],
            word_shares={
                word["term"]: round(word["frequency"] / self.counts["tokens"], 7)
                for word in _select_top_terms(words, SUMMARY_WORD_COUNT).to_pylist()
            },
        )


def compute_statistics(
    post_shards: Shards, network_class: type[Network], task: Task, settings: Settings
) -> DatasetStatistics:
    """Compute the statistics of each shard, and merge them."""
    shard_statistics = post_shards.collect(
        partial(_compute_shard_statistics, network_class=network_class, task=task, settings=settings)
    )
    return reduce(partial(_merge_statistics, settings=settings), shard_statistics, DatasetStatistics())


def _compute_shard_statistics(
    posts: pa.Table, network_class: type[Network], task: Task, settings: Settings
) -> DatasetStatistics:
    if not len(posts):
        return DatasetStatistics()
    cases, texts = Cases.from_posts(posts, task), get_column(posts, "text")
    person_indices = compute_run_ids(posts, "person")
    has_label, labels = ~np.isnan(cases.labels), np.nan_to_num(cases.labels).astype(float)
    case_weights = cases.compute_weights(task, settings)
    case_moments = np.stack([has_label, labels, labels**2], axis=1) * case_weights[:, None, None]
    word_counts = _count_terms(texts, person_indices, lambda chunk: tokenize(pc.utf8_lower(chunk)).to_lists())
    term_counts = _count_terms(texts, person_indices, partial(network_class.extract_terms, settings))
    return DatasetStatistics(
        counts=Counter(
            posts=len(posts),
            users=pc.count_distinct(posts["user_id"]).as_py(),
            people=int(person_indices[-1]) + 1,
            words=pc.sum(count_words(texts)).as_py(),
            tokens=pc.sum(word_counts["frequency"], min_count=0).as_py(),
        ),
        label_moments={
            int(index): case_moments[cases.input_indices == index].sum(axis=0)
            for index in np.unique(cases.input_indices)
        },
        term_counts=_select_top_terms(term_counts, PRUNING_FACTOR * settings.vocabulary_size),
        word_counts=_select_top_terms(word_counts, PRUNING_FACTOR * SUMMARY_WORD_COUNT),
        text_sample=texts.take(np.argsort(hash_strings(texts))[:TEXT_SAMPLE_SIZE]).to_pylist(),
    )


def _count_terms(
    texts: pa.Array, person_indices: np.ndarray, extract_terms: Callable[[pa.Array], pa.Array | None]
) -> pa.Table:
    # No person spans two chunks, so the chunks' writer counts are additive.
    person_offsets = find_run_offsets(person_indices)
    chunk_offsets = [*person_offsets[find_run_offsets(person_offsets // POSTS_PER_CHUNK)], len(texts)]
    chunk_counts = [TERM_COUNTS_SCHEMA.empty_table()]
    for start, end in pairwise(chunk_offsets):
        if (term_lists := extract_terms(texts[start:end])) is None:
            break
        encoded = term_lists.flatten().dictionary_encode()
        term_ids, term_count = encoded.indices.to_numpy(), len(encoded.dictionary)
        writer_indices = person_indices[start:end][pc.list_parent_indices(term_lists).to_numpy()]
        writer_term_pairs = pc.unique(writer_indices * term_count + term_ids).to_numpy()
        writer_counts = np.bincount(writer_term_pairs % max(term_count, 1), minlength=term_count)
        frequencies = np.bincount(term_ids, minlength=term_count)
        columns = [encoded.dictionary, writer_counts, frequencies]
        chunk_counts.append(pa.table(columns, schema=TERM_COUNTS_SCHEMA))
    return _sum_term_counts(chunk_counts)


def _merge_statistics(
    first: DatasetStatistics, second: DatasetStatistics, settings: Settings
) -> DatasetStatistics:
    term_counts = _sum_term_counts([first.term_counts, second.term_counts])
    word_counts = _sum_term_counts([first.word_counts, second.word_counts])
    return DatasetStatistics(
        counts=first.counts + second.counts,
        label_moments={
            index: np.add(first.label_moments.get(index, 0), second.label_moments.get(index, 0))
            for index in first.label_moments | second.label_moments
        },
        term_counts=_select_top_terms(term_counts, PRUNING_FACTOR * settings.vocabulary_size),
        word_counts=_select_top_terms(word_counts, PRUNING_FACTOR * SUMMARY_WORD_COUNT),
        text_sample=(first.text_sample + second.text_sample)[:TEXT_SAMPLE_SIZE],
    )


def _sum_term_counts(tables: list[pa.Table]) -> pa.Table:
    sums = (
        pa.concat_tables(tables).group_by("term").aggregate([("writer_count", "sum"), ("frequency", "sum")])
    )
    return sums.select(["term", "writer_count_sum", "frequency_sum"]).rename_columns(TERM_COUNTS_SCHEMA.names)


def _select_top_terms(term_counts: pa.Table, max_count: int) -> pa.Table:
    sort_keys = [("writer_count", "descending"), ("frequency", "descending"), ("term", "ascending")]
    return term_counts.take(pc.sort_indices(term_counts, sort_keys)[:max_count])
