"""Hosts the ingress as a deployment of one Serve application, for a Serve config or a RayService."""

import asyncio
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_persona.errors import InputError
from ray_persona.runtime.ray_patches import bind_replica_to_loopback
from ray_persona.runtime.serve.api import IngressApp
from ray_persona.runtime.serve.deployments import POOL_NAMES, bind_pool, build_deployment_settings
from ray_persona.runtime.serve.gate import get_api_key
from ray_persona.runtime.serve.ingress import Ingress
from ray_persona.runtime.serve.metrics import ClusterMetrics
from ray_persona.runtime.serve.options import API_KEY_VARIABLE, ServeOptions
from ray_persona.runtime.serve.release import ModelRelease

_POLL_INTERVAL_SECONDS = 1


@serve.ingress()
class _IngressDeployment:
    def __init__(self, release: ModelRelease, options: ServeOptions, *handles: DeploymentHandle) -> None:
        # The key is read on the node, so that it appears in no config and on no status page.
        if not get_api_key() and not options.allow_no_key:
            raise InputError(
                f"{API_KEY_VARIABLE} is not set. Set it on every node, or add `allow_no_key: true` to `args`."
            )
        bind_replica_to_loopback()
        self._ingress = Ingress(release, options, handles, ClusterMetrics())
        self._monitor_task = asyncio.create_task(self._monitor_pools())

    def __serve_build_asgi_app__(self) -> IngressApp:
        return self._ingress.app

    async def _monitor_pools(self) -> None:
        async for _ in self._ingress.poll_status(_POLL_INTERVAL_SECONDS):
            pass


def build(arguments: dict[str, Any]) -> serve.Application:
    """Build the application of a Serve config, whose `args` are the flags of `serve` with underscores."""
    options = ServeOptions.parse(arguments)
    release = ModelRelease.from_options(options)
    ingress = serve.deployment(
        _IngressDeployment,
        name="front",  # Serve configs refer to this name
        max_ongoing_requests=2 * options.max_queue + 64,  # so that the batchers return 429 before Serve does
        max_queued_requests=options.max_queue,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        **build_deployment_settings(options),
    )
    return ingress.bind(release, options, *(bind_pool(name, release, options) for name in POOL_NAMES))
