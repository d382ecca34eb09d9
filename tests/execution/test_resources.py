"""Control groups, reproduced in a temporary directory with the layout of Linux."""

import os
from types import SimpleNamespace

import psutil
import pytest

from fastladder.execution import resources
from fastladder.execution.threads import resolve_thread_count

GB = 10**9
SYSTEMS = {  # the files, then the cores and bytes that they allow
    "no groups": ({}, 64, 100 * GB),
    "no limits": (
        {"self": "0::/", "cpu.max": "max 100000", "memory.max": "max", "memory.current": GB},
        64,
        100 * GB,
    ),
    "container": (
        {
            "self": "0::/",
            "cpu.max": "250000 100000",
            "memory.max": 4 * GB,
            "memory.current": 3 * GB,
            "memory.stat": f"anon {GB}\ninactive_file {2 * GB}",
        },
        3,
        3 * GB,
    ),
    "batch job, limited above its step": (
        {
            "self": "0::/slurm/job/step",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/cpu.max": "50000 100000",
            "slurm/job/memory.max": 2 * GB,
            "slurm/job/memory.current": GB,
            "slurm/other/memory.max": 1,
            "slurm/other/memory.current": 0,
        },
        1,
        GB,
    ),
    "memory.high below memory.max, and a space in the name": (
        {
            "self": "0::/my job",
            "my job/cpu.max": "200000 100000",
            "my job/memory.max": 8 * GB,
            "my job/memory.high": 2 * GB,
            "my job/memory.current": GB,
        },
        2,
        GB,
    ),
    "filled by the active page cache": (
        {
            "self": "0::/job",
            "job/memory.max": 8 * GB,
            "job/memory.high": "max",
            "job/memory.current": 8 * GB,
            "job/memory.stat": f"anon {GB}\nshmem {GB}\nactive_file {5 * GB}\ninactive_file {GB}",
        },
        64,
        6 * GB,
    ),
    "version 1, in a container that hides its path": (
        {
            "self": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:name=systemd:/",
            "cpu,cpuacct/cpu.cfs_quota_us": 400000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 8 * GB,
            "memory/memory.usage_in_bytes": 2 * GB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}\n"
            f"total_active_file {GB // 2}",
        },
        4,
        7.5 * GB,
    ),
    "version 1, no limits": (
        {
            "self": "4:memory:/\n1:cpu:/",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/memory.usage_in_bytes": GB,
        },
        64,
        100 * GB,
    ),
}


@pytest.fixture(autouse=True)
def clear_thread_variables(monkeypatch):
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"NUMBA_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "4", "NUMBA_NUM_THREADS": "6"}, 4),
        ({"OMP_NUM_THREADS": " 4,2"}, 4),
        ({"OMP_NUM_THREADS": "100"}, 8),
        *(({"OMP_NUM_THREADS": value}, 8) for value in ("", "0", "-1", "auto")),
    ],
)
def test_environment_limits_default_thread_count(monkeypatch, variables, expected):
    monkeypatch.setattr(resources, "_read_cpu_quotas", tuple)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve_thread_count(None) == expected
    assert resolve_thread_count(5) == 5


@pytest.mark.parametrize("system", SYSTEMS)
def test_control_groups_limit_cores_and_memory(system, tmp_path, monkeypatch):
    files, cores, memory = SYSTEMS[system]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "_CGROUP_FILE", tmp_path / "self")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_read_cpu_quotas", resources._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    assert resolve_thread_count(None) == cores
    assert resources.get_available_memory() == memory
    assert resources.has_memory_for(memory // 2)
    assert not resources.has_memory_for(memory)
