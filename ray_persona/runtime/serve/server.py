"""Hosts the ingress in this process, without Serve's proxy, which costs more than scoring a post."""

import asyncio
import gc
import logging
import re
import secrets
import socket
from collections.abc import Callable
from dataclasses import replace

import uvicorn
from ray import serve
from ray.serve.handle import DeploymentHandle
from uvicorn.loops.auto import auto_loop_factory

from ray_persona.errors import InputError, RunError
from ray_persona.inference.api import read_configs
from ray_persona.models.config import list_shared_locations
from ray_persona.models.sources import ModelReference
from ray_persona.models.transformer.files import fetch_encoder
from ray_persona.runtime.capacity import require_capacity
from ray_persona.runtime.gpu import require_usable_gpu
from ray_persona.runtime.ray_patches import is_serve_running
from ray_persona.runtime.serve.deployments import POOL_NAMES, bind_pool
from ray_persona.runtime.serve.ingress import Ingress
from ray_persona.runtime.serve.metrics import LocalMetrics
from ray_persona.runtime.serve.options import ServeOptions
from ray_persona.runtime.serve.protocol import BoundedHttpProtocol
from ray_persona.runtime.serve.release import FileStats, ModelRelease
from ray_persona.runtime.visibility import require_visible

_POLL_INTERVAL_SECONDS = 2
_DEPLOY_POLL_INTERVAL_SECONDS = 0.25
_log = logging.getLogger(__name__)


class StandaloneServer:
    """Deploys the pools on Ray, serves HTTP with uvicorn, and rolls out changes to the model directories."""

    def __init__(self, release: ModelRelease, options: ServeOptions, *, is_embedded: bool) -> None:
        self._release = release
        self._options = options
        self._polled_sources = [
            _locate_for_polling(ModelReference.parse(source)) for source in release.sources
        ]
        self._is_embedded = is_embedded
        # On the embedded Ray the pools share the cores, so that an idle pool reserves none.
        self._cpus_per_replica = 0 if is_embedded else 1
        prefix = f"ray-persona-{secrets.token_hex(3)}"  # a cluster may run several servers
        self._app_names = {pool_name: f"{prefix}-{pool_name}" for pool_name in POOL_NAMES}
        self._unverified_file_stats: FileStats | None = None  # of a release that has not become healthy

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve on `listener` until a signal arrives. Call `on_ready` once the models are loaded."""
        self._check_cluster()
        starts_serve = not is_serve_running()
        if starts_serve:
            serve.start(proxy_location="Disabled")
        runner = asyncio.Runner(loop_factory=auto_loop_factory())
        try:
            ingress = Ingress(self._release, self._options, self._deploy_release(), LocalMetrics())
            runner.run(self._serve_http(ingress, listener, on_ready))
            raise KeyboardInterrupt  # a background job ignores the SIGINT that uvicorn has raised again
        finally:
            with runner:
                if not self._is_embedded:
                    # Serve's handles need their event loop to shut down.
                    runner.run(self._delete_applications(shut_down_serve=starts_serve))

    def _check_cluster(self) -> None:
        options = self._options
        replica_count = sum(max(options.get_replica_range(name)[0], 1) for name in POOL_NAMES)
        require_capacity(replica_count, cpus=self._cpus_per_replica, gpus=options.gpu_share)
        if options.gpu_share and not self._is_embedded:
            require_usable_gpu()  # the autoscaler may just have started the first GPU node
        locations = list_shared_locations(self._release.sources)
        require_visible(*(path / "config.json" if path.is_directory() else path for path in locations))

    async def _serve_http(
        self, ingress: Ingress, listener: socket.socket, on_ready: Callable[[], None]
    ) -> None:
        """Run uvicorn. On SIGTERM or SIGINT it finishes the active requests, then raises the signal again."""
        config = uvicorn.Config(
            ingress.app,
            http=BoundedHttpProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
        )
        http_server = uvicorn.Server(config)
        watch_task = asyncio.create_task(self._watch_models(ingress, on_ready))
        watch_task.add_done_callback(lambda _: setattr(http_server, "should_exit", True))
        try:
            await http_server.serve([listener])
            if watch_task.done():
                watch_task.result()
        finally:
            watch_task.cancel()

    async def _watch_models(self, ingress: Ingress, on_ready: Callable[[], None]) -> None:
        """Wait for the first release, then roll out each new one that appears in the model directories."""
        await self._wait_until_running(ingress)
        gc.freeze()  # otherwise every full collection traverses all that Ray and FastAPI have imported
        on_ready()
        logged_error = None
        async for _ in ingress.poll_status(_POLL_INTERVAL_SECONDS):
            try:
                if await asyncio.to_thread(self._has_new_release):
                    await self._roll_out_release(ingress)
                logged_error = None
            except (InputError, RunError, OSError) as error:
                if str(error) != logged_error:
                    logged_error = str(error)
                    _log.warning(f"The rollout failed, and the running replicas keep serving. {error}")

    def _has_new_release(self) -> bool:
        """Check for a new config. After a failed rollout, check the files too: a copy may have finished."""
        if read_configs(self._polled_sources, self._options.languages) != self._release.configs:
            return True
        file_stats = self._unverified_file_stats
        return file_stats is not None and file_stats != self._release.read_file_stats()

    async def _roll_out_release(self, ingress: Ingress) -> None:
        self._release = await asyncio.to_thread(
            ModelRelease.from_options, self._options, self._release.sources
        )
        self._unverified_file_stats = await asyncio.to_thread(self._release.read_file_stats)
        await asyncio.to_thread(self._deploy_release)
        await self._wait_until_running(ingress)
        self._unverified_file_stats = None
        ingress.app.set_release(self._release)
        versions = (f"{config.name} {config.fingerprint}" for config in self._release.configs)
        _log.warning(f"Now serving {', '.join(versions)}.")

    def _deploy_release(self) -> list[DeploymentHandle]:
        for source in self._release.sources:
            fetch_encoder(source)
        targets = [
            serve.RunTarget(
                bind_pool(pool_name, self._release, self._options, self._cpus_per_replica), app_name, None
            )
            for pool_name, app_name in self._app_names.items()
        ]
        return serve.run_many(targets, wait_for_applications_running=False)

    async def _wait_until_running(self, ingress: Ingress) -> None:
        async for status in ingress.poll_status(_DEPLOY_POLL_INTERVAL_SECONDS):
            applications = [status.applications[name] for name in self._app_names.values()]
            for application in applications:
                if application.status == "DEPLOY_FAILED":
                    messages = (deployment.message for deployment in application.deployments.values())
                    raise _build_deploy_error("\n".join(messages))
            if all(application.status == "RUNNING" for application in applications):
                return

    async def _delete_applications(self, *, shut_down_serve: bool) -> None:
        for name in self._app_names.values():
            serve.delete(name)
        if shut_down_serve and not serve.status().applications:
            await serve.shutdown_async()  # otherwise the next deployment would find Serve without a proxy


def _locate_for_polling(reference: ModelReference) -> ModelReference:
    """Parse a URI once, which can send a request. Its requests are not retried: the next poll follows."""
    if reference.kind != "path":
        return reference
    return replace(reference, address=replace(reference.locate(), retries=False))


def _build_deploy_error(message: str) -> Exception:
    """Recover an InputError from `message`: Serve keeps only the text of a constructor's exception."""
    if match := re.search(r"^ray_persona\.errors\.InputError: (.+)", message, re.MULTILINE):
        return InputError(match[1])
    return RunError(f"The models could not be loaded.\n{message}")
