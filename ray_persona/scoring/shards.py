"""The score stage: one shard of the spill becomes a part of `posts/`, and its users' sums."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import compute_sort_indices, concat_columns, get_column
from ray_persona.inference.api import Scorer
from ray_persona.inference.batch import PostBatch, hash_readable_texts
from ray_persona.inference.user_samples import get_sample_sizes, sample_users
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.attributes import select_constant_columns
from ray_persona.profiles.distance import count_training_words
from ray_persona.profiles.groups import compute_period_starts
from ray_persona.profiles.metadata import build_no_match_error
from ray_persona.profiles.pseudonyms import is_identifying_column
from ray_persona.profiles.run import POST_KEYS
from ray_persona.scoring.aggregation import aggregate_block, write_partial_sums
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.metadata import look_up_users
from ray_persona.scoring.plan import ShardPlan
from ray_persona.scoring.predictions import ShardPredictor
from ray_persona.scoring.read import FILTERED, count_values, reject_repeats, write_rejected
from ray_persona.scoring.reuse import ScoreCache
from ray_persona.scoring.spill import read_key_range
from ray_persona.storage.files import read_arrow, write_arrow, write_json, write_parquet
from ray_persona.text.sampling import select_sample_candidates
from ray_persona.text.tokenization import split_into_windows, tokenize

# Corpus-level statistics use a sample of about this many posts, selected by a hash of their text.
_WORD_COUNT_SAMPLE_SIZE = 20_000
_SPLIT_HALF_SAMPLE_SIZE = 250_000


def pin_precision(job: ScoringJob) -> str:
    """Return the run's precision. The first worker resolves it for all others, and for a resumed run."""
    file = job.scratch / "precision"
    if not file.exists():
        from ray_persona.inference.predictor import resolve_precision  # imports torch

        file.write_bytes(resolve_precision(job.options.precision, job.device).encode())
    return file.read_bytes().decode()


def require_metadata_match(job: ScoringJob, plan: ShardPlan) -> None:
    """Raise InputError, before any model runs, unless `--metadata` has a row for one of the users."""
    assert job.metadata
    for shard_index in range(len(plan.shards)):
        posts, _ = _read_shard(job, plan, shard_index)
        if look_up_users(job.metadata_file, posts["user_id"], [])[1]:
            return
    raise build_no_match_error(job.metadata.id_column)


def sample_split_user(job: ScoringJob, plan: ShardPlan, block_index: int) -> None:
    """Store the sample and the language of a split user, which each of their shards needs for scoring."""
    sample_sizes = get_sample_sizes(job.configs)
    candidates, post_counts = [], Counter[str]()
    for shard_index in plan.blocks[block_index]:
        posts, _ = _read_shard(job, plan, shard_index)
        post_counts += count_values(posts["user_id"])
        candidates.append(select_sample_candidates(posts, sample_sizes))
        candidates = [select_sample_candidates(pa.concat_tables(candidates), sample_sizes)]
    users = sample_users(_filter_by_min_posts(job, candidates[0], post_counts), job.configs)
    write_arrow(job.scratch / "surveys" / str(block_index), users)


@dataclass(repr=False)
class ShardScorer:
    """The stage function of a pool actor. It loads each model on first use, and keeps it between shards."""

    job: ScoringJob
    plan: ShardPlan
    cache: ScoreCache | None

    @cached_property
    def _scorer(self) -> Scorer:
        job = self.job
        return Scorer(job.model_sources, pin_precision(job), job.device, configs=job.configs)

    def __call__(self, shard_index: int) -> None:
        job, plan = self.job, self.plan
        block_index = plan.find_block(shard_index)
        posts, repeats = _read_shard(job, plan, shard_index)
        batch = self._build_batch(posts, block_index)
        predictor = ShardPredictor(job, self._scorer, self.cache, plan.shards[shard_index])
        post_scores = predictor.predict_posts(batch)
        post_columns = self._build_post_columns(batch.posts)
        self._write_part("posts", shard_index, concat_columns(post_columns, post_scores))
        if job.has_users:
            keys = self._build_group_keys(post_columns)
            kept_values = select_constant_columns(
                post_columns.select(["user_id", *job.kept_output_names.values()])
            )
            sums, text_hashes = batch.compute_sums(post_scores, keys), hash_readable_texts(batch, keys)
            user_scores = None
            if shard_index == plan.blocks[block_index][0]:
                user_scores = predictor.predict_users(batch, -(-plan.posts // _SPLIT_HALF_SAMPLE_SIZE))
                if predictor.sample_scores:
                    sample_scores = pa.concat_tables(predictor.sample_scores, promote_options="default")
                    self._write_part("samples", shard_index, sample_scores)
            if len(plan.blocks[block_index]) == 1:
                aggregate_block(job, block_index, sums, text_hashes, kept_values, user_scores)
            else:
                write_partial_sums(job, shard_index, sums, text_hashes, kept_values, user_scores)
        rejected_counts = write_rejected(job, repeats, shard_index)
        rejected_counts += {FILTERED: len(posts) - len(batch.posts)}
        counts = self._count_posts(batch) | {"rejected": rejected_counts, "reused": predictor.reused_counts}
        write_json(job.scratch / "scored" / str(shard_index), counts)

    def _build_batch(self, posts: pa.Table, block_index: int) -> PostBatch:
        job = self.job
        if not job.has_users:
            return PostBatch(job.configs, posts, None)
        if len(self.plan.blocks[block_index]) > 1:
            users = read_arrow(job.scratch / "surveys" / str(block_index))
            posts = posts.filter(pc.is_in(posts["user_id"], get_column(users, "user_id")))
            return PostBatch(job.configs, posts, users)
        if job.read_options.min_posts > 1:
            posts = _filter_by_min_posts(job, posts, count_values(posts["user_id"]))
        return PostBatch.from_complete_users(job.configs, posts)

    def _build_post_columns(self, posts: pa.Table) -> pa.Table:
        """Return the columns of `posts/` that are not scores."""
        job = self.job
        columns = {name: posts[name] for name in POST_KEYS}
        if job.writes_input_row:
            columns["input_row"] = pc.subtract(posts["row"].cast(pa.int64()), 1)
        columns |= {name: posts[column] for column, name in job.kept_output_names.items()}
        if job.pseudonymizer:
            hashed_names = {"post_id", *_list_hashed_names(job, posts.schema)}
            for name in ("post_id", "created_at", *job.kept_output_names.values()):
                columns[name] = job.pseudonymizer.mask_values(columns[name], is_hashed=name in hashed_names)
        if not job.metadata_group_names:
            return pa.table(columns)
        groups, _ = look_up_users(job.metadata_file, posts["user_id"], job.metadata_group_names.values())
        return concat_columns(pa.table(columns), groups)

    def _build_group_keys(self, post_columns: pa.Table) -> dict[str, pa.Array]:
        job = self.job
        keys = {key: post_columns[name] for key, name in job.group_keys.items()}
        if job.options.period:
            keys["period"] = compute_period_starts(post_columns["created_at"], job.options.period)
        return keys

    def _write_part(self, table: str, shard_index: int, rows: pa.Table) -> None:
        if len(rows) and self.job.writes_individual_rows:
            if table == "posts":
                rows = rows.take(compute_sort_indices(rows, ["user_id", "created_at", "post_id"]))
            write_parquet(self.job.output.get_part_file(table, shard_index), rows)

    def _count_posts(self, batch: PostBatch) -> dict[str, Any]:
        posts = batch.posts
        counts: dict[str, Any] = {
            "posts": len(posts),
            "words": pc.sum(posts["n_words"], min_count=0).as_py(),
            "hashed": dict.fromkeys(_list_hashed_names(self.job, posts.schema), 1),
            "other_language": batch.count_other_language_posts(),
            "cut": {
                config.name: _count_truncated(batch.get_model_inputs(config), config)
                for config in batch.per_post_configs
            },
        }
        training_texts = {
            config.name: config.training_text for config in batch.configs if config.training_text
        }
        sampling_interval = np.uint64(-(-self.plan.posts // _WORD_COUNT_SAMPLE_SIZE))
        is_sampled = posts["_sample_key"].to_numpy() % sampling_interval == 0
        if training_texts and is_sampled.any():
            tokens = tokenize(pc.utf8_lower(get_column(posts, "_masked").filter(is_sampled)))
            counts["word_counts"] = {
                name: count_training_words(tokens, text) for name, text in training_texts.items()
            }
        return counts


def _read_shard(job: ScoringJob, plan: ShardPlan, shard_index: int) -> tuple[pa.Table, pa.Table]:
    """Return the shard's deduplicated posts, and the rows of `rejected/` for their repeats."""
    shard, files = plan.shards[shard_index], [job.scratch / "spill" / name for name in plan.spill]
    return reject_repeats(job, read_key_range(files, shard.low, shard.high))


def _list_hashed_names(job: ScoringJob, schema: pa.Schema) -> list[str]:
    """List the output names of the kept columns that are pseudonymised. `schema` is that of the posts."""
    if not job.pseudonymizer:
        return []
    options, group_columns = job.read_options, job.kept_group_columns.values()
    role_columns = (options.user_column, options.id_column, options.time_column)
    return [
        name
        for column, name in job.kept_output_names.items()
        if (column in role_columns and not pa.types.is_timestamp(schema.field(column).type))
        or is_identifying_column(name, schema.field(column).type, is_group=column in group_columns)
    ]


def _count_truncated(texts: pa.Array, config: ModelConfig) -> int:
    """Count the texts that have more windows than the model reads."""
    window, max_windows = config.settings["window"], config.settings["max_pieces"]
    long_texts = texts.filter(pc.greater(pc.binary_length(texts), window * max_windows // 2))
    window_counts = np.bincount(split_into_windows(long_texts, window, max_windows + 1)[1])
    return int((window_counts > max_windows).sum())


def _filter_by_min_posts(job: ScoringJob, posts: pa.Table, post_counts: Counter[str]) -> pa.Table:
    user_ids = [user_id for user_id, count in post_counts.items() if count >= job.read_options.min_posts]
    return posts.filter(pc.is_in(posts["user_id"], pa.array(user_ids, pa.string())))
