"""Worker counts and the object store's size, with the machine and the platform faked."""

from types import SimpleNamespace

import pytest
from ray._private.ray_constants import MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT

from ray_persona.runtime import resources

GIB = 2**30


@pytest.fixture(autouse=True)
def fake_machine(monkeypatch, tmp_path):
    """Fake 16 cores and 64 GiB, with `tmp_path` as the cgroup root."""
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources.os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 16),  # macOS
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 16),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"memory.max": f"{8 * GIB}\n"}, 6),
        ({"memory.max": f"{GIB}\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"memory/memory.limit_in_bytes": "9223372036854771712\n"}, 16),
        ({"memory/memory.limit_in_bytes": f"{5 * GIB}\n"}, 3),
    ],
)
def test_worker_count_respects_container_limits(cgroup_files, expected, tmp_path):
    for name, content in cgroup_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert resources.count_cpu_workers() == expected


@pytest.mark.parametrize(
    ("platform", "cpu_count", "expected"),
    [
        ("linux", 12, 3 * GIB),
        ("linux", 100, 64 * GIB // 5),
        ("darwin", 4, GIB),
        ("darwin", 12, MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT),
    ],
)
def test_object_store_size(platform, cpu_count, expected, monkeypatch):
    monkeypatch.setattr(resources, "sys", SimpleNamespace(platform=platform))
    assert resources.compute_object_store_size(cpu_count) == expected
