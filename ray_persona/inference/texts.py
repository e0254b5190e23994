"""In-memory texts of Python calls and HTTP requests, preprocessed like a corpus. Imports no torch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, override

import numpy as np
import pyarrow as pa

from ray_persona.arrays import scatter_rows
from ray_persona.corpus.posts import build_text_columns, clean_and_validate_texts
from ray_persona.errors import InputError
from ray_persona.inference.arguments import parse_texts
from ray_persona.inference.batch import ModelResults, PostBatch
from ray_persona.inference.preprocessing import build_model_columns, preprocess_posts
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.norms import Norms
from ray_persona.profiles.users import add_percentiles, build_user_rows
from ray_persona.text.deduplication import REPEAT, deduplicate_posts


class TextBatch:
    """Independent texts for the per-post models.

    Give each model `get_model_inputs(config)`, and pass the results to `build_scores`. `rejection_reasons`
    holds each text's rejection reason, or None. `cleaned` and `batch` hold the accepted texts.
    """

    def __init__(self, configs: Sequence[ModelConfig], texts: Iterable[str | None]) -> None:
        self.cleaned, self.rejection_reasons = clean_and_validate_texts(parse_texts(texts))
        self.batch = self._build_batch(configs, self.cleaned)

    def get_model_inputs(self, config: ModelConfig) -> pa.Array:
        """Return the input of `Predictor.predict` for one model. It may be empty."""
        return self.batch.get_model_inputs(config)

    def build_scores(self, results: ModelResults) -> pa.Table:
        """Return the per-post columns, a row per text, null for a rejected or excluded text."""
        is_accepted = np.array([reason is None for reason in self.rejection_reasons], bool)
        return scatter_rows(self.batch.build_post_scores(results), is_accepted)

    def explain_exclusions(self) -> list[str | None]:
        """Return, for each text, why the language filter excluded it from every model, or None."""
        exclusions = iter(self.batch.explain_exclusions())
        return [None if reason else next(exclusions) for reason in self.rejection_reasons]

    def _build_batch(self, configs: Sequence[ModelConfig], cleaned: pa.Array) -> PostBatch:
        per_post_configs = [config for config in configs if not config.per_user]
        return PostBatch(per_post_configs, pa.table(build_model_columns(cleaned, configs)), None)


class UserTimeline(TextBatch):
    """One user's texts, for all models. Repeats are rejected, and the user's language is filtered too."""

    def build_profile(
        self, results: ModelResults, user_id: str | None = None, norms: Norms | None = None
    ) -> dict[str, Any]:
        """Return the user's row of `users/`. Its percentiles are null without `norms`."""
        batch = self.batch
        sums = batch.compute_sums(batch.build_post_scores(results))
        users = build_user_rows(batch.configs, sums, batch.build_user_scores(results))
        if norms is not None:
            users = add_percentiles(users, batch.configs, norms)
        return users.to_pylist()[0] | {"user_id": user_id}

    @override
    def _build_batch(self, configs: Sequence[ModelConfig], cleaned: pa.Array) -> PostBatch:
        if not len(cleaned):
            counts = ", ".join(
                f"{reason}: {count}" for reason, count in Counter(self.rejection_reasons).items()
            )
            raise InputError(f"A profile needs a post with text, and there is none ({counts or 'no posts'}).")
        rows = [row for row, reason in enumerate(self.rejection_reasons) if reason is None]
        # With these columns constant, `deduplicate_posts` keeps the first occurrence of each text.
        constants = dict.fromkeys(("user_id", "post_id", "created_at", "source"), pa.repeat("", len(rows)))
        posts = pa.table({**constants, **build_text_columns(cleaned), "row": rows})
        posts, repeats = deduplicate_posts(preprocess_posts(posts, configs))
        for row in repeats["row"].to_pylist():
            self.rejection_reasons[row] = REPEAT
        return PostBatch.from_complete_users(configs, posts)
