"""Inference inside a replica, which holds every model it needs so that no response mixes two releases."""

import asyncio
import gc
import logging
import os
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.values import to_string_array
from ray_persona.errors import InputError
from ray_persona.inference.api import Scorer, read_configs
from ray_persona.inference.texts import TextBatch, UserTimeline
from ray_persona.models.config import ModelConfig
from ray_persona.runtime.serve.messages import (
    CHARACTERS_PER_TOKEN,
    TOKENS_PER_POST,
    EncodedResponse,
    InferenceRequest,
    build_error_response,
)
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.release import ModelRelease

_WARM_UP_TEXT = "The first call of a model builds its kernels, and loads the language detector. " * 3
_INFERENCE_FAILED = build_error_response(
    500, "Scoring failed. The traceback is in the replica's log, which `serve --verbose` prints."
)
_log = logging.getLogger("ray.serve")


class Replica(ABC):
    """Scores batches of requests in short steps on one thread, so that concurrent calls interleave."""

    def __init__(self, release: ModelRelease, options: ServeOptions) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        pa.set_cpu_count(1)
        if read_configs(release.sources, options.languages) != release.configs:
            raise InputError("A model directory was changed after it was deployed. Deploy it again.")
        self._release = release
        self._fingerprints = {config.name: config.fingerprint for config in release.configs}
        self._max_tokens = options.batch_tokens
        device = "cuda" if options.gpu_share else "cpu"
        self._scorer = Scorer(release.sources, options.precision, device, configs=release.configs)
        self._executor = ThreadPoolExecutor(1)

    async def load_models(self) -> None:
        """Load and warm up the models by scoring one request."""
        if self._get_served_configs():
            await self._score_requests([InferenceRequest([_WARM_UP_TEXT])])
        gc.freeze()  # otherwise every full collection traverses all that torch and Ray have imported

    async def score_batch(self, batch: list[InferenceRequest]) -> list[EncodedResponse]:
        """Return one response per request. After an error, score each alone so that only the cause fails."""
        try:
            return await self._score_requests(batch)
        except Exception as error:
            # The exception's message is omitted, because it may quote a post.
            _log.error("%s in:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        if len(batch) == 1:
            return [_INFERENCE_FAILED]
        return [(await self.score_batch([request]))[0] for request in batch]

    async def _score_requests(self, batch: list[InferenceRequest]) -> list[EncodedResponse]:
        """Return one response per request, or raise for the whole batch."""
        served_configs = self._get_served_configs()
        served_names = [config.name for config in served_configs]
        indices_by_selection: dict[frozenset[str], list[int]] = defaultdict(list)
        for index, request in enumerate(batch):
            indices_by_selection[frozenset(request.model_names or served_names)].append(index)
        responses: dict[int, EncodedResponse] = {}
        for names, indices in indices_by_selection.items():
            if names.issubset(served_names):
                configs = [config for config in served_configs if config.name in names]
                results = await self._score_with_models([batch[index] for index in indices], configs)
                responses.update(zip(indices, results, strict=True))
            else:
                detail = (
                    f"body.models: this endpoint serves only {', '.join(served_names)}. Choose among those."
                )
                responses |= dict.fromkeys(indices, build_error_response(422, detail))
        return [responses[index] for index in range(len(batch))]

    @abstractmethod
    def _get_served_configs(self) -> list[ModelConfig]:
        """Return the configs of the models that a request may select."""

    @abstractmethod
    async def _score_with_models(
        self, batch: list[InferenceRequest], configs: list[ModelConfig]
    ) -> list[EncodedResponse]:
        """Return one response per request, from the models `configs`."""

    def _get_fingerprints(self, configs: Iterable[ModelConfig]) -> dict[str, str]:
        return {config.name: self._fingerprints[config.name] for config in configs}

    async def _run_step[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    def _predict(self, config: ModelConfig, inputs: pa.Array) -> pa.Table:
        return self._scorer.get_predictor(config).predict(inputs)

    def _split_by_tokens(self, inputs: pa.Array) -> Iterator[pa.Array]:
        """Yield one or more chunks. Each is within `batch_tokens`, not counting its last element."""
        texts = inputs if pa.types.is_string(inputs.type) else pc.binary_join(inputs, "")
        lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
        token_counts = lengths // CHARACTERS_PER_TOKEN + TOKENS_PER_POST
        chunk_indices = (np.cumsum(token_counts) - token_counts) // self._max_tokens
        boundaries = np.flatnonzero(np.diff(chunk_indices)) + 1
        for start, end in zip([0, *boundaries], [*boundaries, len(inputs)], strict=True):
            yield inputs[start:end]


class PostsReplica(Replica):
    """Serves /v1/score with the per-post models."""

    def _get_served_configs(self) -> list[ModelConfig]:
        return self._release.per_post_configs

    async def _score_with_models(
        self, batch: list[InferenceRequest], configs: list[ModelConfig]
    ) -> list[EncodedResponse]:
        texts = to_string_array([text for request in batch for text in request.texts])
        rows = chain.from_iterable(
            [
                await self._run_step(self._score_texts, chunk, configs)
                for chunk in self._split_by_tokens(texts)
            ]
        )
        responses = []
        for request in batch:
            posts = [request.get_id_field(index) | next(rows) for index in range(len(request.texts))]
            body = {"posts": posts, "models": self._get_fingerprints(configs)}
            responses.append(EncodedResponse(200, orjson.dumps(body)))
        return responses

    def _score_texts(self, texts: pa.Array, configs: list[ModelConfig]) -> list[dict[str, Any]]:
        """Return the fields of each text's JSON object."""
        posts = TextBatch(configs, texts)
        predictions = {
            config.name: self._predict(config, posts.get_model_inputs(config))
            for config in posts.batch.configs
        }
        rows = posts.build_scores(predictions).to_pylist()
        for row, rejection, exclusion in zip(
            rows, posts.rejection_reasons, posts.explain_exclusions(), strict=True
        ):
            if reason := rejection or exclusion:
                row["reason"] = reason
        return rows


class ProfilesReplica(Replica):
    """Serves /v1/profile with all models."""

    def _get_served_configs(self) -> list[ModelConfig]:
        return self._release.configs

    async def _score_with_models(
        self, batch: list[InferenceRequest], configs: list[ModelConfig]
    ) -> list[EncodedResponse]:
        responses: dict[int, EncodedResponse] = {}
        timelines: dict[int, UserTimeline] = {}
        for index, request in enumerate(batch):
            try:
                timelines[index] = await self._run_step(UserTimeline, configs, to_string_array(request.texts))
            except InputError as error:
                responses[index] = build_error_response(422, str(error))
        if timelines:
            predictions = {
                config.name: await self._predict_timelines(config, list(timelines.values()))
                for config in configs
            }
            for index, timeline in timelines.items():
                user_predictions = {name: tables.pop(0) for name, tables in predictions.items()}
                responses[index] = await self._run_step(
                    self._build_response, timeline, user_predictions, batch[index]
                )
        return [responses[index] for index in range(len(batch))]

    async def _predict_timelines(self, config: ModelConfig, timelines: list[UserTimeline]) -> list[pa.Table]:
        """Run one model on all `timelines` together, and split its predictions by timeline."""
        inputs = [timeline.get_model_inputs(config) for timeline in timelines]
        chunks = self._split_by_tokens(pa.concat_arrays(inputs))
        table = pa.concat_tables([await self._run_step(self._predict, config, chunk) for chunk in chunks])
        row_counts = [len(array) for array in inputs]
        return [
            table[end - count : end] for count, end in zip(row_counts, np.cumsum(row_counts), strict=True)
        ]

    def _build_response(
        self, timeline: UserTimeline, predictions: dict[str, pa.Table], request: InferenceRequest
    ) -> EncodedResponse:
        row = timeline.build_profile(predictions, request.user_id, self._release.norms)
        row["models"] = self._get_fingerprints(timeline.batch.configs)
        for key, reasons in (
            ("rejected", timeline.rejection_reasons),
            ("excluded", timeline.explain_exclusions()),
        ):
            entries = [
                {"index": index, "reason": reason, **request.get_id_field(index)}
                for index, reason in enumerate(reasons)
                if reason
            ]
            if entries:
                row[key] = entries
        return EncodedResponse(200, orjson.dumps(row))
