"""Checks that the cluster has, or can scale up to, the resources that a job needs."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray

from ray_persona.errors import InputError, RunError
from ray_persona.runtime.ray_patches import fetch_autoscaler_state

Bundle = dict[str, float]

# Applies while the autoscaler ignores a request. A node that is starting has no timeout.
_AUTOSCALER_IDLE_TIMEOUT_SECONDS = 180
_TOLERANCE = 1e-6  # for sums of fractional GPUs

_logger = logging.getLogger(__name__)


def count_available_workers(*, gpu: bool) -> int:
    """Count one worker per GPU, or per CPU except the one that Ray Data's tasks need."""
    resources = ray.cluster_resources()
    return max(1, int(resources.get("GPU", 0) if gpu else resources.get("CPU", 0) - 1))


def require_capacity(workers: int, *, cpus: float = 1, gpus: float = 0, spare_cpus: int = 0) -> None:
    """Block until the nodes can run `workers` workers and `spare_cpus` one-CPU tasks at the same time.

    Each worker needs `cpus` and `gpus`. Raises InputError if no autoscaler can supply what is missing.
    """
    worker_bundle = {name: float(amount) for name, amount in [("CPU", cpus), ("GPU", gpus)] if amount}
    bundles = [worker_bundle] * workers + [{"CPU": 1.0}] * spare_cpus
    if can_place_bundles(bundles, [node["Resources"] for node in ray.nodes() if node["Alive"]]):
        return
    available = _format_resources(ray.cluster_resources()) or "no CPU or GPU yet"
    shortage = f"The job needs {_format_bundles(bundles)}, and the cluster has {available}"
    remedy = "Add nodes, or request fewer --workers" + (", or omit --gpu." if gpus else ".")
    if fetch_autoscaler_state() is None:
        raise InputError(f"{shortage}. {remedy}")
    if not _wait_for_scale_up(bundles, shortage):
        raise InputError(f"{shortage}. Its autoscaler's node types and limits cannot supply that. {remedy}")


def can_place_bundles(bundles: list[Bundle], nodes: list[Bundle]) -> bool:
    """Return whether first-fit packing places every bundle.

    First fit is exact for identical workers followed by one-CPU tasks.
    """
    free_resources = [dict(node) for node in nodes]
    for bundle in bundles:
        for free in free_resources:
            if all(free.get(name, 0) + _TOLERANCE >= amount for name, amount in bundle.items()):
                free.update({name: free[name] - amount for name, amount in bundle.items()})
                break
        else:
            return False
    return True


def _wait_for_scale_up(bundles: list[Bundle], shortage: str) -> bool:
    """Request `bundles` and wait for the nodes. Return False if the autoscaler finds the request infeasible.

    Only the autoscaler knows its node types, so feasibility cannot be checked beforehand.
    """
    group = ray.util.placement_group(bundles)
    logged_messages: set[str] = set()
    last_active_time = time.monotonic()
    try:
        while not group.wait(1):
            state: Any = fetch_autoscaler_state()
            if any(group.id.hex() in request.details for request in state.infeasible_gang_resource_requests):
                return False
            if state.pending_instance_requests or state.pending_instances or state.failed_instance_requests:
                last_active_time = time.monotonic()
            elif time.monotonic() - last_active_time > _AUTOSCALER_IDLE_TIMEOUT_SECONDS:
                raise RunError(
                    f"{shortage}. Its autoscaler has started no node in {_AUTOSCALER_IDLE_TIMEOUT_SECONDS} "
                    "seconds. Run `ray status` on the head node."
                )
            for message in _format_wait_messages(state, shortage):
                if message not in logged_messages:
                    logged_messages.add(message)
                    _logger.warning(message)
        return True
    finally:
        ray.util.remove_placement_group(group)


def _format_wait_messages(state: Any, shortage: str) -> list[str]:
    return [f"{shortage}. Waiting for the autoscaler."] + [
        f"A node of type {failure.ray_node_type_name} did not start: {failure.reason} Still waiting."
        for failure in state.failed_instance_requests
    ]


def _format_bundles(bundles: list[Bundle]) -> str:
    counts = Counter(map(_format_resources, bundles))
    return " and ".join(f"{count} x ({resources})" for resources, count in counts.items())


def _format_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{resources[name]:g} {name}" for name in ("CPU", "GPU") if resources.get(name))
