"""Checks that every node of the cluster sees the same files as the driver."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import NodeDiedError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_persona.errors import InputError
from ray_persona.storage.location import Location

type _TypeAndSize = tuple[int, int | None]


def require_visible(*locations: Location) -> None:
    """Raise InputError unless every node finds these files and directories, the files with the same size."""
    for hostname, location in _find_mismatches(locations):
        raise _build_visibility_error(hostname, location)


def require_shared(directory: Location) -> None:
    """Raise InputError unless every node sees what the driver writes to `directory`, which need not exist."""
    if not _list_other_nodes():
        return
    marker = directory / f".visible.{uuid.uuid4().hex}.partial"
    marker.write_bytes(b"")
    try:
        for hostname, _ in _find_mismatches((marker,)):
            raise _build_visibility_error(hostname, directory)
    finally:
        marker.delete()


def _list_other_nodes() -> list[dict[str, Any]]:
    driver_node_id = ray.get_runtime_context().get_node_id()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != driver_node_id]


def _find_mismatches(locations: tuple[Location, ...]) -> Iterator[tuple[str, Location]]:
    """Yield a hostname and a location wherever a node's view differs from the driver's."""
    nodes = _list_other_nodes()
    if not nodes:
        return
    stat_task = ray.remote(_stat_locations)
    object_refs = [
        stat_task.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(locations)
        for node in nodes
    ]
    driver_stats = _stat_locations(locations)
    for node, object_ref in zip(nodes, object_refs, strict=True):
        try:
            node_stats = ray.get(object_ref)
        except TaskUnschedulableError, WorkerCrashedError, NodeDiedError:
            continue  # the node has left the cluster
        for location, expected, actual in zip(locations, driver_stats, node_stats, strict=True):
            if actual != expected:
                yield node["NodeManagerHostname"], location


def _stat_locations(locations: tuple[Location, ...]) -> list[_TypeAndSize | None]:
    return [_stat_location(location) for location in locations]


def _stat_location(location: Location) -> _TypeAndSize | None:
    try:
        info = replace(location, retries=False).get_info()  # an unreachable endpoint is the answer
    except OSError:
        return None
    return int(info.type), info.size


def _build_visibility_error(hostname: str, location: Location) -> InputError:
    remedy = (
        "Use object storage such as s3://, or a disk that every node mounts at the same path."
        if location.is_local
        else "Give every node access to that storage."
    )
    return InputError(f"The node {hostname} cannot see {location}. {remedy}")
