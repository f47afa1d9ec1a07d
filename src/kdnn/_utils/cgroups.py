"""The CPU and memory limits of a Linux container. `joblib.cpu_count` reads the first, but takes 0.1 s to import."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP_FILE, _MOUNT_POINT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the files of the limit and the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _iterate_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, whose limits apply too. Some of the paths may not exist."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (_MOUNT_POINT / (controllers and controller) / each for each in (path, *path.parents))


def read_cpu_limit() -> float:
    """Return the quota in cores, or inf."""
    limit = math.inf
    for directory in _iterate_directories("cpu"):
        for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
            # An unlimited quota is "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                limit = min(limit, quota / period) if quota > 0 else limit
    return limit


def read_available_memory() -> float:
    """Return the bytes that this process can still use, counting the page cache as free, or inf."""
    available = math.inf
    for directory in _iterate_directories("memory"):
        for limit_name, usage_name, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit, usage = (int((directory / name).read_text()) for name in (limit_name, usage_name))
                statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                cache = int(statistics[f"{prefix}inactive_file"]) + int(statistics[f"{prefix}active_file"])
                available = min(available, limit - usage + cache)
    return available
