"""Find the cores and memory that this process may use, within a container's or batch job's limits.

Those limits are Linux control groups. psutil ignores them, and Dask and joblib miss those of a
parent group, which is where Slurm sets them.
"""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

lazy import psutil

_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MIN_CHECKED_BYTES = 2**26  # smaller allocations are assumed to fit
_MEMORY_FILES = (  # the limit, the usage, and the prefix of the entries of memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # above it, the kernel throttles the group
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
)
_PAGE_CACHE_ENTRIES = ("active_file", "inactive_file")  # the kernel reclaims both at the limit
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


def _read_text(path: Path) -> str:
    """Return the contents of a file, or an empty string if it is unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_tokens(path: Path) -> list[str]:
    return _read_text(path).split()


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's group and its ancestors, which may not exist."""
    for line in _read_text(_CGROUP_FILE).splitlines():  # a name may contain spaces
        match line.split(":", 2):
            case [_, controllers, name] if not controllers or controller in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                for ancestor in (group, *group.parents):
                    yield _CGROUP_ROOT / controllers / ancestor


@cache  # every fit calls this, and reading the files takes longer than a Gaussian fit
def _read_cpu_quotas() -> tuple[int, ...]:
    """Return each group's CPU quota, in cores, rounded up."""
    quotas = []
    for group in _iterate_cgroups("cpu"):
        version_1 = _read_tokens(group / "cpu.cfs_quota_us") + _read_tokens(
            group / "cpu.cfs_period_us"
        )
        match _read_tokens(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no limit is "max" or -1
                quotas.append(math.ceil(int(quota) / int(period)))
    return tuple(quotas)


def _iterate_thread_limits() -> Iterator[int]:
    """Yield the thread counts that the environment sets, ignoring invalid values."""
    for name in _THREAD_VARIABLES:
        value = os.environ.get(name, "").partition(",")[0].strip()  # "4,2" sets nested levels
        if value.isdecimal() and int(value):
            yield int(value)


def count_available_cores() -> int:
    """Return the number of cores that the affinity, CPU quotas and environment variables allow."""
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas(), *_iterate_thread_limits()])


def get_available_memory() -> int:
    """Return the number of bytes that the process can still allocate."""
    available_bytes = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):  # ulimit -v, which some batch systems set
        process = psutil.Process()
        if (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            available_bytes = min(available_bytes, address_limit - process.memory_info().vms)
    for group in _iterate_cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _read_tokens(group / limit_file) + _read_tokens(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    tokens = _read_tokens(group / "memory.stat")
                    entries = dict(zip(tokens[::2], tokens[1::2], strict=True))
                    cached = sum(int(entries.get(prefix + name, 0)) for name in _PAGE_CACHE_ENTRIES)
                    available_bytes = min(available_bytes, int(limit) - int(usage) + cached)
    return max(available_bytes, 0)


def has_memory_for(byte_count: int) -> bool:
    """Return whether allocating ``byte_count`` bytes leaves a fifth of the available memory."""
    return byte_count < _MIN_CHECKED_BYTES or byte_count < 0.8 * get_available_memory()
