"""The HTTP endpoints."""

import asyncio
import time
from importlib.metadata import version
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.types import Message, Receive, Scope, Send

from ray_persona.runtime.serve import schemas
from ray_persona.runtime.serve.batching import ReplicaPool, RequestBatcher
from ray_persona.runtime.serve.gate import GateMiddleware
from ray_persona.runtime.serve.messages import EncodedResponse, InferenceRequest, build_error_response
from ray_persona.runtime.serve.metrics import LocalMetrics, ServiceMetrics
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.release import ModelRelease

# A per-user model reads a sample of the posts, so its cost hardly depends on the size of the request.
_PROFILE_OVERHEAD_TOKENS = 2048
_METRIC_PATHS = {"/v1/score", "/v1/profile", "/v1/models", "/healthz"}  # any other path is labelled "other"

_HEALTHY = EncodedResponse(200, b'{"status":"ok"}')
_NOT_READY = build_error_response(503, "The models are not loaded yet. Retry later.")
_NO_PER_POST_MODEL = build_error_response(404, "The served models score users, not posts. Use /v1/profile.")
_CLIENT_DISCONNECTED = build_error_response(499, "The client disconnected.")
_DOCUMENTED_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.Problem, "description": description}
    for status, description in {
        400: "The body is not UTF-8, or is nested too deeply",
        401: "The API key is missing or wrong",
        413: "The body is too large",
        422: "The body does not match the schema, or exceeds a limit",
        429: "Overloaded: wait for Retry-After",
        503: "No replica responded in time: wait for Retry-After",
    }.items()
}


class IngressApp:
    """The ASGI application that routes /v1/score to `posts_pool` and /v1/profile to `profiles_pool`."""

    def __init__(
        self,
        release: ModelRelease,
        posts_pool: ReplicaPool,
        profiles_pool: ReplicaPool,
        options: ServeOptions,
        metrics: ServiceMetrics,
        api_key: str | None,
    ) -> None:
        self._pools = (posts_pool, profiles_pool)
        self._metrics = metrics
        self._posts_batcher = RequestBatcher(posts_pool, options, metrics)
        self._profiles_batcher = RequestBatcher(profiles_pool, options, metrics, _PROFILE_OVERHEAD_TOKENS)
        self._gate = GateMiddleware(self._build_routes(release), api_key)

    def set_release(self, release: ModelRelease) -> None:
        """Rebuild the routes, so that /v1/models and /docs describe `release`."""
        self._gate.app = self._build_routes(release)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                path = scope["path"] if scope["path"] in _METRIC_PATHS else "other"
                self._metrics.count_requests(1, path, str(message["status"]))
                self._metrics.observe_latency(time.perf_counter() - start_time, path)
            await send(message)

        await self._gate(scope, receive, record_and_send)

    def _build_routes(self, release: ModelRelease) -> FastAPI:
        """Build the FastAPI application. A route's `name` determines its OpenAPI operation id."""
        app = FastAPIOffline(
            title="ray-persona",
            summary="Per-post scores and per-user profiles",
            version=version("ray-persona"),
            redoc_url=None,
            swagger_ui_parameters={"validatorUrl": None},
            exception_handlers={RequestValidationError: _handle_validation_error},
        )
        scores_schema = schemas.build_scores_schema(release.per_post_configs)
        profile_schema = schemas.build_profile_schema(release.configs)

        @app.post("/v1/score", name="score", response_model=scores_schema, responses=_DOCUMENTED_ERRORS)
        async def score_posts(body: schemas.ScoreRequest, request: Request) -> Response:
            """Run the per-post models, and return the scores of each post in order."""
            if not release.per_post_configs:
                return _NO_PER_POST_MODEL.to_http_response()
            return await self._run_inference(self._posts_batcher, body.to_inference_request(), request)

        @app.post("/v1/profile", name="profile", response_model=profile_schema, responses=_DOCUMENTED_ERRORS)
        async def profile_user(body: schemas.ProfileRequest, request: Request) -> Response:
            """Run the models on one user's posts, and return that user's row of `users/`."""
            inference_request = body.to_inference_request(body.user_id)
            return await self._run_inference(self._profiles_batcher, inference_request, request)

        @app.get("/v1/models", name="models", responses={401: _DOCUMENTED_ERRORS[401]})
        async def list_models() -> schemas.Models:
            """List the served models and the number of running replicas."""
            return schemas.Models(
                models=[schemas.ModelSummary.from_config(config) for config in release.configs],
                replicas={pool.name: pool.replica_count for pool in self._pools},
            )

        @app.get(
            "/healthz",
            name="health",
            response_model=schemas.Health,
            responses={503: {"model": schemas.Problem}},
        )
        async def check_health() -> Response:
            """Return 200 once the models are loaded. This requires no key and starts no replica."""
            is_ready = all(pool.is_ready for pool in self._pools)
            return (_HEALTHY if is_ready else _NOT_READY).to_http_response()

        if isinstance(self._metrics, LocalMetrics):
            registry = self._metrics.registry

            @app.get("/metrics", include_in_schema=False)
            async def get_metrics() -> Response:
                text = prometheus_client.generate_latest(registry)
                return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

        return app

    async def _run_inference(
        self, batcher: RequestBatcher, inference_request: InferenceRequest, request: Request
    ) -> Response:
        """Wait for the response, and cancel the inference if the client disconnects first."""
        result = batcher.submit(inference_request)
        # The body has been read, so the only remaining ASGI message is `http.disconnect`.
        disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
            response = result.result() if result.done() else _CLIENT_DISCONNECTED
        finally:
            result.cancel()
            disconnect.cancel()
        if response.status == 200:
            self._metrics.count_posts(len(inference_request.texts), batcher.pool.name)
        return response.to_http_response()


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Describe the first validation error. FastAPI's default handler would quote the input."""
    if isinstance(error.body, bytes):
        detail = "Send the body as JSON, with the header `Content-Type: application/json`."
    else:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        detail = f"{field_path}: {first_error['msg'].removeprefix('Value error, ')}"
    return build_error_response(422, detail).to_http_response()
