"""Run the application of deploy/ behind Ray Serve's HTTP proxy, or an empty endpoint if no model is given.

python -m benchmarks.serve_proxy PORT REPLICAS [MODEL...]
"""

import logging
import os
import signal
import sys

from ray_persona.runtime.serve.command import SERVE_ENVIRONMENT
from ray_persona.runtime.session import RayOptions, start_session

_PROXY_MIDDLEWARE = "ray_persona.runtime.serve.gate.proxy_middleware"


async def respond_ok() -> str:
    """Respond without doing any work."""
    return "ok"


def run_server(port: int, replica_count: int, models: list[str]) -> None:
    """Serve on the loopback address until a signal arrives."""
    os.environ.update(SERVE_ENVIRONMENT)
    if models:
        os.environ["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"] = _PROXY_MIDDLEWARE
    with start_session(RayOptions(workers=2 * replica_count)):
        from ray import serve

        from ray_persona.runtime.serve.application import build

        logging.getLogger("ray.serve").setLevel("WARNING")
        logging_config = {"enable_access_log": False, "log_level": "WARNING"}
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=logging_config)
        if models:
            scaling = {
                "min_replicas": replica_count,
                "max_replicas": replica_count,
                "max_profile_replicas": 1,
            }
            serve.run(build({"model": models, "allow_no_key": True, **scaling}))
        else:
            deployment = serve.deployment(
                respond_ok, max_ongoing_requests=1000, logging_config=logging_config
            )
            serve.run(deployment.bind())
        signal.pause()


if __name__ == "__main__":
    run_server(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
