"""The entry point of `ray-persona serve`: validates the options, binds the port, and starts Ray."""

import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Callable

from ray_persona.errors import InputError
from ray_persona.runtime.overrides import override_environment
from ray_persona.runtime.serve.gate import get_api_key
from ray_persona.runtime.serve.options import API_KEY_VARIABLE, ListenOptions, ServeOptions
from ray_persona.runtime.serve.release import ModelRelease
from ray_persona.runtime.session import RayOptions, start_session

# Serve reads these on import. The files in deploy/ set the same values.
SERVE_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # inference already runs on its own thread
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "1",
}

_DEFAULT_GPU_FRACTION = 0.25  # one GPU holds a replica of each pool, and their successors during a rollout


def run_server(
    options: ServeOptions,
    listen_options: ListenOptions,
    ray_options: RayOptions,
    on_ready: Callable[[str], None],
) -> None:
    """Serve until a signal arrives. Call `on_ready` with the URL once the models are loaded."""
    release = ModelRelease.from_options(options)
    if options.gpu_share or ray_options.gpu:
        options = options.model_copy(update={"gpu_share": options.gpu_share or _DEFAULT_GPU_FRACTION})
        ray_options = ray_options.model_copy(update={"gpu": True})
    environment = {name: os.environ.get(name, value) for name, value in SERVE_ENVIRONMENT.items()}
    with (
        _create_listener(
            listen_options, allow_remote=bool(get_api_key()) or options.allow_no_key
        ) as listener,
        override_environment(**environment),
        start_session(ray_options) as session,
    ):
        from ray_persona.runtime.serve.server import StandaloneServer

        # A filter instead of a level, because importing any Ray library reconfigures Ray's loggers.
        logging.getLogger("ray.serve").addFilter(lambda _: ray_options.verbose)
        max_replicas = options.max_replicas or max(session.workers, options.min_replicas)
        options = options.model_copy(update={"max_replicas": max_replicas})
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        StandaloneServer(release, options, is_embedded=session.embedded).run(listener, lambda: on_ready(url))


def _create_listener(options: ListenOptions, *, allow_remote: bool) -> socket.socket:
    """Bind a listening socket, preferring IPv4. A non-loopback host requires `allow_remote`."""
    try:
        addresses = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise InputError(
            f"--host {options.host} is not an IP address or a resolvable name. Use one such as 127.0.0.1."
        ) from None
    family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    if not allow_remote and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"--host {options.host} accepts connections from other machines, and there is no API key. "
            f"Set {API_KEY_VARIABLE}, or add --allow-no-key if access to the port is otherwise restricted."
        )
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {options.port} is in use. Stop the process that uses it, or change --port."
            ) from None
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"Cannot listen on {options.host}:{options.port}: {cause}. Change --host or --port."
        ) from None
