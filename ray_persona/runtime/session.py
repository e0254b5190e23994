"""Opens the Ray session of a command: the caller's Ray, a running cluster, or the embedded Ray.

The CLI builds its flags from this module, so Ray is imported only inside functions.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from pydantic import Field

from ray_persona.options.base import Options
from ray_persona.runtime.failures import unwrap_ray_errors
from ray_persona.runtime.overrides import override_attribute, override_environment

_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets it for a job's entrypoint
_VARIABLES_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")
_SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM


class RayOptions(Options):
    """Where a command runs, and on how many workers."""

    address: str | None = Field(
        None, description="join the Ray cluster that this machine is part of: HOST:PORT of its head, or auto"
    )
    workers: int | None = Field(
        None,
        ge=1,
        title="N",
        description="number of workers (default: one per GPU, or one per core; training on CPUs uses one)",
    )
    gpu: bool = Field(False, description="run the models on GPUs")
    verbose: bool = Field(False, description="show Ray's own messages and the workers' output")


@dataclass(frozen=True)
class Session:
    """An open session. `workers` is the requested count, or else the count that fitted when it opened."""

    workers: int
    embedded: bool


_open_sessions: list[Session] = []


@contextmanager
def start_session(
    options: RayOptions | None = None, *, extra_cpus: int = 0, metrics_port: int | None = None
) -> Iterator[Session]:
    """Run a block on Ray. A worker's InputError or RunError propagates without Ray's wrappers.

    The embedded Ray has `workers + 1 + extra_cpus` logical CPUs. It exports metrics only on `metrics_port`.
    """
    options = options or RayOptions()
    with ExitStack() as stack:
        original_values = {name: os.environ.get(name) for name in _VARIABLES_SET_BY_RAY}
        stack.enter_context(override_environment(**original_values))
        if not options.verbose:
            from ray_persona.runtime.ray_logging import suppress_ray_logs

            stack.enter_context(suppress_ray_logs())
        session = _open_session(stack, options, extra_cpus, metrics_port)
        _open_sessions.append(session)
        stack.callback(_open_sessions.pop)
        with _configure_ray_data(options.verbose), unwrap_ray_errors():
            if options.gpu:
                from ray_persona.runtime.gpu import require_usable_gpu

                require_usable_gpu()
            yield session


def _open_session(
    stack: ExitStack, options: RayOptions, extra_cpus: int, metrics_port: int | None
) -> Session:
    """Initialize Ray unless it is initialized already, and register the cleanup on `stack`."""
    import ray

    from ray_persona.runtime.capacity import count_available_workers
    from ray_persona.runtime.cluster import connect_to_cluster
    from ray_persona.runtime.embedded import get_default_worker_count, start_local_cluster

    if _open_sessions and _open_sessions[-1].embedded:
        default_count = get_default_worker_count(gpu=True) if options.gpu else _open_sessions[-1].workers
        return Session(options.workers or default_count, embedded=True)
    if not ray.is_initialized():
        in_job = _JOB_CONFIG_VARIABLE in os.environ
        if not in_job and not options.address:
            worker_count = options.workers or get_default_worker_count(options.gpu)
            reader_count = get_default_worker_count(gpu=False) if options.gpu else 0
            cpu_count = max(worker_count, reader_count) + 1 + extra_cpus
            local_cluster = start_local_cluster(
                cpu_count, gpu=options.gpu, verbose=options.verbose, metrics_port=metrics_port
            )
            _initialize_ray(stack, local_cluster, options.verbose)
            return Session(worker_count, embedded=True)
        connection = connect_to_cluster(options.address or "auto", in_job=in_job, verbose=options.verbose)
        _initialize_ray(stack, connection, options.verbose)
    return Session(options.workers or count_available_workers(gpu=options.gpu), embedded=False)


def _initialize_ray(stack: ExitStack, ray_context: AbstractContextManager[None], verbose: bool) -> None:
    """Enter `ray_context`, which calls `ray.init`, on `stack`."""
    from ray_persona.runtime.ray_logging import drop_log_level_notice

    install_sigterm_handler = stack.enter_context(_exit_on_sigterm())
    with nullcontext() if verbose else drop_log_level_notice():
        stack.enter_context(ray_context)
    install_sigterm_handler()


@contextmanager
def _exit_on_sigterm() -> Iterator[Callable[[], object]]:
    """Turn SIGTERM into exit status 143 after unwinding the stack, and restore the caller's handler.

    Yields a function that installs the handler again. Call it after `ray.init`, which installs its own.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    terminated = False

    def handle_sigterm(*_: object) -> None:
        nonlocal terminated
        terminated = True
        sys.exit(_SIGTERM_EXIT_STATUS)

    original_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield lambda: signal.signal(signal.SIGTERM, handle_sigterm)
    except SystemExit as error:
        terminated |= error.code == signal.SIGTERM  # from Ray's handler, during `ray.init`
        raise
    finally:
        signal.signal(signal.SIGTERM, original_handler or signal.SIG_DFL)
        if terminated:
            sys.exit(_SIGTERM_EXIT_STATUS)  # a blocking Ray call replaces the handler's exit status


@contextmanager
def _configure_ray_data(verbose: bool) -> Iterator[None]:
    """Hide Ray Data's progress bars and make it raise a worker's original exception.

    Importing Ray Data is slow, so environment variables configure it if it has not been imported yet.
    """
    if ray_data := sys.modules.get("ray.data"):
        context = ray_data.DataContext.get_current()
        with (
            override_attribute(context, "enable_progress_bars", verbose),
            override_attribute(context, "raise_original_map_exception", True),
        ):
            yield
        return
    try:
        with override_environment(
            RAY_DATA_DISABLE_PROGRESS_BARS=str(int(not verbose)), RAY_DATA_RAISE_ORIGINAL_MAP_EXCEPTION="1"
        ):
            yield
    finally:
        if ray_data := sys.modules.get("ray.data"):  # imported in the block: restore Ray's defaults
            context = ray_data.DataContext.get_current()
            context.enable_progress_bars, context.raise_original_map_exception = True, False
