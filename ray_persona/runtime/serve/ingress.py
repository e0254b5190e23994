"""The ingress that both hosts run: the ASGI application, its pools and the polling of their status."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeStatus

from ray_persona.runtime.serve.api import IngressApp
from ray_persona.runtime.serve.deployments import DeploymentPool
from ray_persona.runtime.serve.gate import get_api_key
from ray_persona.runtime.serve.metrics import ServiceMetrics
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.release import ModelRelease


class Ingress:
    """Connects an IngressApp to deployed pools. `handles` are in the order of POOL_NAMES."""

    def __init__(
        self,
        release: ModelRelease,
        options: ServeOptions,
        handles: Sequence[DeploymentHandle],
        metrics: ServiceMetrics,
    ) -> None:
        self.pools = [DeploymentPool(handle, release, options) for handle in handles]
        posts_pool, profiles_pool = self.pools
        self.app = IngressApp(release, posts_pool, profiles_pool, options, metrics, get_api_key())
        self._metrics = metrics

    async def poll_status(self, interval_seconds: float) -> AsyncIterator[ServeStatus]:
        """Update the pools and the replica gauge from Serve's status, and yield that status, indefinitely."""
        while True:
            try:
                status = await asyncio.to_thread(serve.status)
            except RayError, RayServeException:
                pass  # the controller is restarting, and the replicas keep serving without it
            else:
                for pool in self.pools:
                    pool.update_status(status)
                    self._metrics.set_replica_count(pool.replica_count, pool.name)
                yield status
            await asyncio.sleep(interval_seconds)
