"""The model calls of one shard, which skip the examples that an earlier run has scored."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import (
    build_list_array,
    compute_ranks_in_runs,
    concat_columns,
    get_column,
    hash_strings,
    mark_run_starts,
    scatter_rows,
)
from ray_persona.inference.api import Scorer
from ray_persona.inference.batch import PostBatch
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.reliability import HALVES
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.plan import Shard
from ray_persona.scoring.reuse import ScoreCache


class ShardPredictor:
    """Predicts the scores of one shard, or takes them from `cache`."""

    def __init__(self, job: ScoringJob, scorer: Scorer, cache: ScoreCache | None, shard: Shard) -> None:
        self._job, self._scorer, self._cache, self._shard = job, scorer, cache, shard
        self.reused_counts: Counter[str] = Counter()  # posts or samples, by model name
        self.sample_scores: list[pa.Table] = []  # the rows of `samples/`

    def predict_posts(self, batch: PostBatch) -> pa.Table:
        """Return a row of the per-post models' scores for each post."""
        results = {}
        for config in batch.per_post_configs:
            hashes = get_column(batch.posts, "text_hash").filter(batch.readable[config.name])
            results[config.name] = self._predict(
                config, batch.get_model_inputs(config), "posts", "text_hash", hashes
            )
        return batch.build_post_scores(results)

    def predict_users(self, batch: PostBatch, split_interval: int) -> pa.Table:
        """Return a row of the per-user models' scores for each user.

        One user in `split_interval` also has the scores of their sample's two halves, for reliability.
        """
        results, half_scores = {}, []
        for config in batch.per_user_configs:
            user_samples = batch.get_model_inputs(config)
            is_split = pc.list_value_length(user_samples).to_numpy() > 1
            is_split &= hash_strings(pc.list_element(user_samples, 0)) % np.uint64(split_interval) == 0
            user_count, split_count = len(user_samples), is_split.sum()
            samples = pa.concat_arrays([user_samples, *_split_samples(user_samples.filter(is_split))])
            # Make a user's three samples adjacent, so that the model encodes their posts only once.
            user_indices = np.concatenate([np.arange(user_count), *[np.flatnonzero(is_split)] * 2])
            order = np.argsort(user_indices, kind="stable")
            hashes = self._hash_samples(config, samples)
            scores = self._predict(config, samples.take(order), "samples", "sample_hash", hashes.take(order))
            scores = scores.take(np.argsort(order))
            self.sample_scores.append(scores.append_column("sample_hash", hashes))
            results[config.name] = scores.slice(0, user_count)
            for index, half in enumerate(HALVES):
                rows = scores.select(config.score_columns)
                rows = rows.slice(user_count + index * split_count, split_count)
                rows = rows.rename_columns([f"{half} {name}" for name in config.score_columns])
                half_scores.append(scatter_rows(scatter_rows(rows, is_split), batch.get_sampled_mask(config)))
        return concat_columns(batch.build_user_scores(results), *half_scores)

    def _predict(
        self, config: ModelConfig, examples: pa.Array, table: str, hash_column: str, hashes: pa.Array
    ) -> pa.Table:
        """Return a row per example. `hashes` identify the examples in `hash_column` of a cached `table`."""
        has_embeddings = self._job.options.embeddings and not config.per_user
        schema = config.output_schema
        if has_embeddings:
            schema = schema.append(pa.field(f"{config.name}_vector", pa.list_(pa.float32())))
        tables, row_indices = [schema.empty_table()], np.full(len(examples), -1)
        cached = self._cache and self._cache.find_rows(table, self._shard, hash_column, hashes, schema.names)
        if cached:
            cached = cached.filter(pc.is_valid(cached[config.score_columns[0]]))
            cached_indices = pc.index_in(hashes, get_column(cached, hash_column))
            row_indices = pc.fill_null(cached_indices, -1).to_numpy().copy()
            tables.append(cached.select(schema.names).cast(schema))
        is_new = row_indices < 0
        self.reused_counts[config.name] += int((~is_new).sum())
        if is_new.any():
            row_indices[is_new] = sum(map(len, tables)) + np.arange(is_new.sum())
            scores = self._scorer.get_predictor(config).predict(examples.filter(is_new), has_embeddings)
            for name in set(schema.names) - set(scores.column_names):  # a model without embeddings
                field = schema.field(name)
                scores = scores.append_column(field, pa.nulls(len(scores), field.type))
            if is_new.all():
                return scores
            tables.append(scores)
        return pa.concat_tables(tables).take(row_indices)

    def _hash_samples(self, config: ModelConfig, samples: pa.ListArray) -> pa.Array:
        texts = (f"{config.name}\n{text}" for text in pc.binary_join(samples, "\n").to_pylist())
        if self._job.pseudonymizer:
            return pa.array(map(self._job.pseudonymizer.hash_text, texts), pa.string())
        return pa.array(
            (hashlib.blake2b(text.encode(), digest_size=16).hexdigest() for text in texts), pa.string()
        )


def _split_samples(samples: pa.ListArray) -> list[pa.ListArray]:
    """Split each sample into its posts at even and at odd indices."""
    sample_indices = pc.list_parent_indices(samples).to_numpy()
    is_odd = compute_ranks_in_runs(mark_run_starts(sample_indices)) % 2 == 1
    posts = samples.flatten()
    return [
        build_list_array(posts.filter(mask), np.bincount(sample_indices[mask], minlength=len(samples)))
        for mask in (~is_odd, is_odd)
    ]
