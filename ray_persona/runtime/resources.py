"""The CPUs and memory that this process may use, and what the embedded Ray takes of them."""

import os
import sys
from pathlib import Path

import psutil

_GIB = 2**30
_MEMORY_PER_WORKER = _GIB
_RESERVED_MEMORY = 2 * _GIB  # for the driver and Ray's own processes
_OBJECT_STORE_PER_CPU = _GIB // 4
_MACOS_MAX_OBJECT_STORE = 2 * _GIB  # Ray refuses to start with more
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_cpu_workers() -> int:
    """Count the workers that fit: one per usable core, as far as the memory allows."""
    max_by_memory = (_get_memory_limit() - _RESERVED_MEMORY) // _MEMORY_PER_WORKER
    return max(1, min(_get_cpu_limit(), max_by_memory))


def compute_object_store_size(cpu_count: int) -> int:
    """Compute the object store's size in bytes for a node with `cpu_count` logical CPUs."""
    size = min(cpu_count * _OBJECT_STORE_PER_CPU, _get_memory_limit() // 5)
    return min(size, _MACOS_MAX_OBJECT_STORE) if sys.platform == "darwin" else size


def _get_cpu_limit() -> int:
    cpu_count = os.process_cpu_count() or 1
    match _read_cgroup_limits("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cpu_count, quota // period)
    return cpu_count


def _get_memory_limit() -> int:
    limits = _read_cgroup_limits("memory.max", "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def _read_cgroup_limits(*file_names: str) -> list[int]:
    """Read the integers in a container's cgroup v2 or v1 files. An unset limit is `max` or -1."""
    paths = [_CGROUP_ROOT / file_name for file_name in file_names]
    fields = [field for path in paths if path.exists() for field in path.read_text().split()]
    return [int(field) for field in fields if field.isdigit()]
