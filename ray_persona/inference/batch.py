"""A batch of preprocessed posts, from language filtering to per-user sums: a shard, a request or a call."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import concat_columns, get_column, scatter_rows
from ray_persona.inference.user_samples import get_sample_sizes, sample_users
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.sums import compute_sum_terms, sum_by_keys, to_matrix
from ray_persona.profiles.users import OTHER_LANGUAGE, get_user_indices, is_language_allowed
from ray_persona.text.language_filter import get_readable_mask, mark_readable
from ray_persona.text.languages import is_script_allowed
from ray_persona.text.sampling import select_sample_candidates

OTHER_SCRIPT = "other_script"

ModelResults = Mapping[str, pa.Table]  # by model name: `Predictor.predict` of `PostBatch.get_model_inputs`


class PostBatch:
    """Selects each model's inputs from a table of posts, and aligns the models' results with its rows.

    `posts` comes from `preprocess_posts` and `users` from `sample_users`. If `users` is None, each post is
    filtered by its own language only. `readable` maps a model's name to the mask of the posts that it reads.
    """

    def __init__(self, configs: Sequence[ModelConfig], posts: pa.Table, users: pa.Table | None) -> None:
        posts = _mark_readable_by_models(posts, configs)
        self.configs, self.posts, self.users = configs, posts, users
        self.per_post_configs = [config for config in configs if not config.per_user]
        self.per_user_configs = [config for config in configs if config.per_user]
        self.readable = {config.name: get_readable_mask(posts, config.languages) for config in configs}
        if users is not None:
            user_indices = get_user_indices(posts, users)
            for config in configs:
                is_allowed = is_language_allowed(get_column(users, "language"), config)[user_indices]
                self.readable[config.name] = self.readable[config.name] & is_allowed

    @classmethod
    def from_complete_users(cls, configs: Sequence[ModelConfig], posts: pa.Table) -> Self:
        """Create a batch from a table that holds every post of each of its users."""
        posts = _mark_readable_by_models(posts, configs)
        candidates = select_sample_candidates(posts, get_sample_sizes(configs))
        return cls(configs, posts, sample_users(candidates, configs))

    def get_model_inputs(self, config: ModelConfig) -> pa.Array:
        """Return the texts that a per-post model reads, or a list of them per sampled user."""
        if not config.per_user:
            texts, readable = get_column(self.posts, f"_{config.text_form}"), self.readable[config.name]
            return texts if readable.all() else texts.filter(readable)
        assert self.users is not None
        return get_column(self.users, f"sample:{config.name}").filter(self.get_sampled_mask(config))

    def get_sampled_mask(self, config: ModelConfig) -> np.ndarray:
        """Return the mask of the users who have a non-empty sample for a per-user model."""
        assert self.users is not None
        return pc.list_value_length(self.users[f"sample:{config.name}"]).to_numpy() > 0

    def count_other_language_posts(self) -> dict[str, int]:
        """Count, by model name, the posts excluded for their script, language or user's language."""
        return {name: int((~readable).sum()) for name, readable in self.readable.items()}

    def explain_exclusions(self) -> list[str | None]:
        """Return, for each post, why no model reads it, or None if a model does."""
        scripts = self.posts["_script"].to_numpy()
        readable, allowed_script = np.zeros((2, len(scripts)), bool)
        for config in self.configs:
            readable |= self.readable[config.name]
            allowed_script |= is_script_allowed(scripts, config.languages)
        return [
            None if is_readable else OTHER_LANGUAGE if has_allowed_script else OTHER_SCRIPT
            for is_readable, has_allowed_script in zip(readable, allowed_script, strict=True)
        ]

    def build_post_scores(self, results: ModelResults) -> pa.Table:
        """Return the per-post models' columns, a row per post, null where a model does not read the post."""
        return concat_columns(
            *(
                scatter_rows(results[config.name], self.readable[config.name])
                for config in self.per_post_configs
            )
        )

    def build_user_scores(self, results: ModelResults) -> pa.Table:
        """Return `language`, `varied` and the per-user models' columns, sorted by `user_id`."""
        assert self.users is not None
        scores = (
            scatter_rows(results[config.name], self.get_sampled_mask(config))
            for config in self.per_user_configs
        )
        return concat_columns(self.users.select(["user_id", "language", "varied"]), *scores)

    def compute_sums(self, post_scores: pa.Table, keys: Mapping[str, pa.Array] | None = None) -> pa.Table:
        """Sum the sufficient statistics of a profile by user, and by the further per-post columns `keys`.

        The columns are described in `profiles.sums`.
        """
        word_counts = self.posts["n_words"].to_numpy().astype(np.int64)
        is_odd = self.posts["_odd"].to_numpy()
        terms = {"all:posts": np.ones_like(word_counts), "all:words": word_counts}
        for config in self.configs:
            readable = self.readable[config.name]
            terms[f"words:{config.name}"] = word_counts * readable
            if config.per_user:
                terms[f"count:{config.name}"] = readable.astype(np.int64)
                continue
            terms |= compute_sum_terms(post_scores, config)
            terms[f"odd count:{config.name}"] = (readable & is_odd).astype(np.int64)
            odd_scores = np.where(readable & is_odd, to_matrix(post_scores, config.score_columns), 0)
            for column, scores in zip(config.score_columns, odd_scores, strict=True):
                terms[f"odd sum:{column}"] = scores
        keys = {"user_id": self.posts["user_id"], **(keys or {})}
        return sum_by_keys(pa.table({**keys, **terms}), list(keys))


def _mark_readable_by_models(posts: pa.Table, configs: Sequence[ModelConfig]) -> pa.Table:
    return mark_readable(posts, (tuple(config.languages) for config in configs))


def hash_readable_texts(batch: PostBatch, keys: Mapping[str, pa.Array]) -> pa.Table:
    """Return each post's `user_id`, `keys` and hash. `fingerprint:<model>` is 0 if that model skips it."""
    hashes = batch.posts["_sample_key"].to_numpy()
    terms = {f"fingerprint:{config.name}": hashes * batch.readable[config.name] for config in batch.configs}
    return pa.table({"user_id": batch.posts["user_id"], **keys, "hash": hashes, **terms})
