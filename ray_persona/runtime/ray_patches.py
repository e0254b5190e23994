"""Every private Ray name that the project uses, each for a behavior that has no public switch.

They are the reason that pyproject.toml pins Ray's minor version. tests/runtime/test_ray_patches.py fails
when a name disappears or Ray no longer needs the patch. Ray's libraries are imported only on use.
"""

import ipaddress
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray import _raylet
from ray._private import log, node, ray_constants, services, worker
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from ray_persona.runtime.overrides import override_attribute

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


@contextmanager
def override_import_time_settings(*, embedded: bool) -> Iterator[None]:
    """Override settings whose environment variables Ray reads only once, in `import ray`.

    A Python caller may have imported Ray already, and must get its own settings back afterwards.
    """
    settings: dict[str, object] = {
        # Under `uv run`, Ray would upload the working directory and start each worker through uv.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
        # Ray's native handler would print a stack trace on SIGTERM, and outlast the session.
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
    }
    if embedded:
        settings["ENABLE_RAY_CLUSTER"] = False  # or every Ray process listens on all interfaces
    else:
        settings["NUM_REDIS_GET_RETRIES"] = 1  # or a wrong port is retried for minutes
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(override_attribute(ray_constants, name, value))
        yield


def reload_auth_token() -> None:
    """Make Ray read RAY_AUTH_MODE and the token again. It caches both for the life of the process."""
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def skip_head_services(*, forward_logs: bool) -> Iterator[None]:
    """Skip the head node's services that `ray.init` starts even when they are switched off or unused."""
    method_names = [
        "start_api_server",  # queries the cloud metadata addresses, even if `include_dashboard=False`
        "start_monitor",  # an autoscaler that cannot add nodes, and takes the fixed port 44217
    ]
    if not forward_logs:
        method_names.append("start_log_monitor")  # polls at 10 Hz, even if `log_to_driver=False`
    with ExitStack() as stack:
        for method_name in method_names:
            stack.enter_context(override_attribute(node.Node, method_name, _do_nothing))
        yield


@contextmanager
def preassign_agent_ports(runtime_env_port: int, metrics_port: int | None) -> Iterator[None]:
    """Give the raylet its agents' ports in advance, and export metrics only on `metrics_port`.

    The raylet aborts unless the agents report their ports within a fixed 15 seconds, which is too short on a
    loaded machine. `ray.init` has no public parameter for any of these ports.
    """
    start_raylet = node.Node.start_raylet
    unused_ports = [_raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME]
    if metrics_port is None:
        unused_ports += [_raylet.METRICS_AGENT_PORT_NAME, _raylet.METRICS_EXPORT_PORT_NAME]

    def start_raylet_with_ports(self: node.Node, *args: Any, **kwargs: Any) -> None:
        for port_name in unused_ports:
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, port_name, -1)
        self._ray_params.update(
            runtime_env_agent_port=runtime_env_port,
            metrics_export_port=metrics_port or 0,
            dashboard_agent_listen_port=0,  # the default is a fixed port, which another Ray may need
        )
        start_raylet(self, *args, **kwargs)

    with override_attribute(node.Node, "start_raylet", start_raylet_with_ports):
        yield


@contextmanager
def take_over_node_processes(start_process: Callable[..., subprocess.Popen]) -> Iterator[None]:
    """Start the local node's processes through `start_process`, and leave stopping them to the caller.

    `ray.shutdown` does nothing after an interrupted `ray.init`, and otherwise stops the raylet without
    waiting for its workers. On macOS, Ray's reaper would move the driver to a new process group, where Ctrl-C
    may not reach it.
    """
    with (
        override_attribute(services, "ConsolePopen", start_process),
        override_attribute(node.Node, "start_reaper_process", _do_nothing),
        override_attribute(node.Node, "kill_all_processes", _do_nothing),
    ):
        yield


@contextmanager
def mute_driver_console() -> Iterator[None]:
    """Drop the messages that Ray's Python code prints in the driver."""
    with (
        # Each Ray library resets its logger's level and handlers on import, but all use this handler class.
        override_attribute(log.PlainRayHandler, "emit", _do_nothing),
        # Errors such as a worker's death go to stdout, among the results, even if `log_to_driver=False`.
        override_attribute(worker, "print_to_stdstream", _do_nothing),
    ):
        yield


def count_local_gpus() -> int:
    """Count the NVIDIA GPUs that a local node would offer. Ray's public API needs a started node."""
    installed_count = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    visible_ids = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    return installed_count if visible_ids is None else min(installed_count, len(visible_ids))


def fetch_autoscaler_state() -> Any | None:
    """Fetch the autoscaler's `AutoscalingState` message, or return None unless autoscaler v2 is running.

    No public API tells an infeasible request from one whose nodes are still starting.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    if not is_autoscaler_v2():
        return None
    client = _raylet.GcsClient(ray.get_runtime_context().gcs_address)
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=30)).autoscaling_state


def reduce_scheduler_polling() -> AbstractContextManager[None]:
    """Wake Ray Data's scheduler when a task finishes, and otherwise rarely.

    By default it polls at a fixed 10 Hz. On a small machine that takes CPU time from the workers, and leaves
    each one idle between tasks.
    """
    from ray.data._internal.execution import streaming_executor_state

    return override_attribute(streaming_executor_state, "ray", _BackoffWaiter())


class _BackoffWaiter:
    """Replaces the `ray` module in the scheduler, which uses only `ray.wait`."""

    MIN_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS = 0.005, 1.0

    def __init__(self) -> None:
        self._timeout = self.MIN_TIMEOUT_SECONDS

    def wait(self, tasks: list[Any], **_: Any) -> tuple[list[Any], list[Any]]:
        """Wait for the first task, with exponential backoff, then return all ready and pending tasks."""
        ready, _pending = ray.wait(tasks, timeout=self._timeout, fetch_local=False)
        # After a task finishes, the scheduler needs a few iterations to submit that worker's next task.
        self._timeout = (
            self.MIN_TIMEOUT_SECONDS if ready else min(2 * self._timeout, self.MAX_TIMEOUT_SECONDS)
        )
        return ray.wait(tasks, num_returns=len(tasks), timeout=self.MIN_TIMEOUT_SECONDS, fetch_local=False)


def bind_replica_to_loopback() -> None:
    """Keep this replica's gRPC port on loopback if its node is. Serve would bind all interfaces."""
    from ray.serve._private import replica

    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")


def is_serve_running() -> bool:
    """Return whether the cluster has a Serve controller. `serve.status` is empty for an idle one too."""
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def connect_job_client(
    url: str, *, connect_timeout: float, handshake_timeout: float, request_timeout: float
) -> tuple[JobSubmissionClient, str]:
    """Connect to the Jobs API at `url`, and return the client and the cluster's Ray version.

    Ray's client has no timeouts, does not expose that version, and without a token sends no request, although
    the cluster may need none. Timeouts are in seconds.
    """
    from ray.job_submission import JobSubmissionClient

    class ClientWithTimeouts(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **kwargs: Any) -> Any:
            read_timeout = handshake_timeout if endpoint == "/api/version" else request_timeout
            return super()._do_request(method, endpoint, timeout=(connect_timeout, read_timeout), **kwargs)

    has_token = _raylet.AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True)
    client = ClientWithTimeouts(url, headers=None if has_token else {"Authorization": ""})
    return client, client._server_ray_version or "unknown"
