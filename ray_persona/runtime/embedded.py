"""The embedded Ray: private to one command, on loopback, and removed when the command ends."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray

from ray_persona.errors import InputError, RunError
from ray_persona.runtime import ray_patches
from ray_persona.runtime.gpu import require_cuda
from ray_persona.runtime.overrides import override_environment
from ray_persona.runtime.resources import compute_object_store_size, count_cpu_workers

_LOOPBACK = "127.0.0.1"
# A Unix socket's path may have 103 bytes on macOS. The session directory and Ray's socket names take 81.
_MAX_TEMP_ROOT_BYTES = 22
# Blocks until stdin closes, then terminates its process group and deletes the directory in $0.
_REAPER_SCRIPT = 'trap "" HUP TERM; read _; kill -TERM 0; sleep 2; rm -rf -- "$0"; kill -KILL 0'


def get_default_worker_count(gpu: bool) -> int:
    """Return one worker per GPU if `gpu`, else one per core that this process has the memory for."""
    return _require_gpu_count() if gpu else count_cpu_workers()


@contextmanager
def start_local_cluster(
    cpu_count: int, *, gpu: bool, verbose: bool, metrics_port: int | None
) -> Iterator[None]:
    """Run a single-node Ray for the duration of the block. It exports metrics only on `metrics_port`."""
    gpu_count = _require_gpu_count() if gpu else 0
    with (
        _create_session_directory() as (directory, process_group),
        _isolate_network(),
        ray_patches.skip_head_services(forward_logs=verbose),
        override_environment(
            RAY_TMPDIR=directory,
            RAY_enable_metrics_collection=str(int(metrics_port is not None)),
            RAY_task_events_report_interval_ms="0",  # disables reports that only the dashboard reads
            REPORTER_UPDATE_INTERVAL_MS="60000" if metrics_port is None else "5000",  # node statistics
            RAY_agent_register_timeout_ms="300000",  # this timeout and the next suit a loaded machine
            RAY_worker_register_timeout_seconds="300",
            RAY_worker_niceness="0",  # by default the workers yield to every other program
        ),
        reserve_port(reusable=True) as runtime_env_port,
        ray_patches.preassign_agent_ports(runtime_env_port, metrics_port),
        _manage_node_processes(process_group),
    ):
        try:
            ray.init(
                address="local",
                num_cpus=cpu_count,
                num_gpus=gpu_count,
                object_store_memory=compute_object_store_size(cpu_count),
                include_dashboard=False,
                log_to_driver=verbose,
            )
        except Exception as error:  # Ray raises plain Exception for some start-up failures
            cause = str(error).partition("\n")[0].rstrip(". ")
            raise RunError(f"Ray did not start: {cause}. Add --verbose to see Ray's messages.") from error
        yield


@contextmanager
def reserve_port(*, reusable: bool) -> Iterator[int]:
    """Yield a loopback port that refuses connections and that the kernel assigns to no other socket.

    If `reusable`, a server can bind it with SO_REUSEADDR. The port is held by an established connection,
    because on macOS a socket that is only bound blocks that server and lets clients time out.
    """
    with ExitStack() as stack:
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reusable)
            listener.bind((_LOOPBACK, 0))
            listener.listen()
            port = listener.getsockname()[1]
            stack.enter_context(socket.create_connection((_LOOPBACK, port)))
            stack.enter_context(listener.accept()[0])
        yield port


def _require_gpu_count() -> int:
    gpu_count = ray_patches.count_local_gpus()
    if not gpu_count:
        require_cuda()  # its message names the cause, where torch knows one
        raise InputError(
            "--gpu needs an NVIDIA GPU, and Ray detects none. Check `nvidia-smi`, or omit --gpu."
        )
    return gpu_count


@contextmanager
def _create_session_directory() -> Iterator[tuple[str, int]]:
    """Yield a private directory for Ray's sockets, logs and spilled objects, and a process group id.

    The directory may contain posts. If the driver is killed, a reaper process sees its pipe close, terminates
    the process group and deletes the directory.
    """
    temp_root = tempfile.gettempdir()
    if len(os.fsencode(temp_root)) > _MAX_TEMP_ROOT_BYTES:
        temp_root = "/tmp"
    directory = tempfile.mkdtemp(prefix="rp-", dir=temp_root)
    reaper = subprocess.Popen(
        ["/bin/sh", "-c", _REAPER_SCRIPT, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        yield directory, reaper.pid
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        reaper.kill()
        reaper.communicate()


@contextmanager
def _isolate_network() -> Iterator[None]:
    """Keep Ray on loopback, behind a new token, and apart from any other Ray on this machine."""
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    with ExitStack() as stack:
        stack.callback(ray_patches.reload_auth_token)
        stack.enter_context(ray_patches.override_import_time_settings(embedded=True))
        # Ray Train polls the dashboard and sends the token, by default to whichever process owns port 8265.
        closed_port = stack.enter_context(reserve_port(reusable=False))
        stack.enter_context(
            override_environment(
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on every platform, makes the node's address loopback
                RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
                RAY_USAGE_STATS_ENABLED="0",
                RAY_ADDRESS=None,
                RAY_API_SERVER_ADDRESS=f"http://{_LOOPBACK}:{closed_port}",
                RAY_AUTH_MODE="token",
                RAY_AUTH_TOKEN=secrets.token_hex(32),
                GLOO_SOCKET_IFNAME=socket.if_indextoname(1),  # lo on Linux, lo0 on macOS
                no_proxy="*" if no_proxy == "*" else ",".join(filter(None, [no_proxy, _LOOPBACK])),
            )
        )
        ray_patches.reload_auth_token()
        yield


@contextmanager
def _manage_node_processes(process_group: int) -> Iterator[None]:
    """Start Ray's processes in `process_group`. On exit, disconnect and kill them and their descendants."""
    node_processes: list[psutil.Process] = []

    def start_process(*args: Any, **kwargs: Any) -> subprocess.Popen:
        process = subprocess.Popen(*args, **kwargs, process_group=process_group)
        node_processes.append(psutil.Process(process.pid))
        return process

    with ray_patches.take_over_node_processes(start_process), ExitStack() as stack:
        stack.callback(_kill_process_trees, node_processes)
        stack.callback(ray.shutdown)
        yield


def _kill_process_trees(roots: list[psutil.Process]) -> None:
    descendants = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            root.suspend()  # so that the raylet starts no more workers
            descendants += root.children(recursive=True)
    # Descendants first, while their parent exists to reap them.
    for processes in (descendants, roots):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=2)
