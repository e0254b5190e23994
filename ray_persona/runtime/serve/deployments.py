"""The two autoscaling Serve deployments, and the client that the ingress calls them through."""

import asyncio
import logging
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeStatus

from ray_persona.runtime.memory import tune_memory
from ray_persona.runtime.ray_patches import bind_replica_to_loopback
from ray_persona.runtime.serve.batching import MAX_CALLS, TARGET_CALLS
from ray_persona.runtime.serve.messages import EncodedResponse, InferenceRequest, build_error_response
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.release import ModelRelease
from ray_persona.runtime.serve.replica import PostsReplica, ProfilesReplica

POOL_NAMES = ("posts", "profiles")

_MAX_ATTEMPTS = 3  # scoring has no side effects, so a call whose replica died is safe to repeat
_NO_REPLICA = build_error_response(503, "No replica could process the request. Retry later.")
_log = logging.getLogger(__name__)


class _PoolDeployment:
    async def __init__(  # type: ignore[misc]
        self, pool_name: str, release: ModelRelease, options: ServeOptions
    ) -> None:
        bind_replica_to_loopback()
        tune_memory()
        replica_class = PostsReplica if pool_name == "posts" else ProfilesReplica
        self._replica = replica_class(release, options)
        await self._replica.load_models()

    async def __call__(self, batch: list[InferenceRequest]) -> list[EncodedResponse]:
        return await self._replica.score_batch(batch)


def build_deployment_settings(options: ServeOptions) -> dict[str, Any]:
    """Return the settings of every deployment. A replica stops after its successor starts, and drains."""
    return {
        "max_surge_percent": 100,
        "graceful_shutdown_timeout_s": options.timeout,
        "graceful_shutdown_wait_loop_s": 1,
        "max_constructor_retry_count": 3,
        "logging_config": {"enable_access_log": False},
    }


def bind_pool(
    pool_name: str, release: ModelRelease, options: ServeOptions, cpus_per_replica: float = 1
) -> serve.Application:
    """Build the autoscaling deployment of one pool."""
    min_replicas = _get_min_replicas(pool_name, release, options)
    deployment = serve.deployment(
        _PoolDeployment,
        name=pool_name,
        ray_actor_options={"num_cpus": cpus_per_replica, "num_gpus": options.gpu_share},
        max_ongoing_requests=MAX_CALLS,
        autoscaling_config={
            "min_replicas": min_replicas,
            "initial_replicas": max(min_replicas, 1),  # so that a model that cannot be loaded fails at once
            "max_replicas": options.get_replica_range(pool_name)[1],
            "target_ongoing_requests": TARGET_CALLS,
            "upscale_delay_s": options.upscale_delay,
            "downscale_delay_s": options.downscale_delay,
            "look_back_period_s": 11,  # must exceed Serve's reporting interval of 10 s
        },
        **build_deployment_settings(options),
    )
    return deployment.bind(pool_name, release, options)


class DeploymentPool:
    """A ReplicaPool that is backed by a Serve deployment."""

    def __init__(self, handle: DeploymentHandle, release: ModelRelease, options: ServeOptions) -> None:
        self.name = handle.deployment_name
        self.app_name = handle.app_name
        self.replica_count = 0
        self.is_ready = False
        self._handle = handle
        self._scales_to_zero = _get_min_replicas(self.name, release, options) == 0

    async def score_batch(self, batch: list[InferenceRequest]) -> list[EncodedResponse]:
        """Send `batch` to a replica, and to another one if that replica dies."""
        for _ in range(_MAX_ATTEMPTS):
            response = self._handle.remote(batch)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()  # the replica stops after its current step
                raise
            except (RayError, RayServeException) as error:
                _log.warning(f"A call to the {self.name} pool failed: {type(error).__name__}.")
        return [_NO_REPLICA] * len(batch)

    def update_status(self, status: ServeStatus) -> None:
        """Update `replica_count` and `is_ready`. A pool that has scaled to zero stays ready."""
        application = status.applications.get(self.app_name)
        if application and (deployment := application.deployments.get(self.name)):
            counts_by_state: dict[Any, int] = deployment.replica_states  # the keys are a private str enum
            self.replica_count = counts_by_state.get("RUNNING", 0)
            has_loaded = self.is_ready or deployment.status == "HEALTHY"
            self.is_ready = self.replica_count > 0 or (self._scales_to_zero and has_loaded)


def _get_min_replicas(pool_name: str, release: ModelRelease, options: ServeOptions) -> int:
    if pool_name == "posts" and not release.per_post_configs:
        return 0
    return options.get_replica_range(pool_name)[0]
