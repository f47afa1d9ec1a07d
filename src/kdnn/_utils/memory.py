"""Reject an allocation that cannot fit in memory, before the system kills the process for it."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from kdnn._utils import cgroups

# Smaller allocations are not checked, as a check takes about 0.3 ms.
MAX_UNCHECKED_BYTES = 1 << 25


def get_available_memory() -> float:
    """Return the bytes available under the limits of the system, the container and the process."""
    import psutil

    available = min(psutil.virtual_memory().available, cgroups.read_available_memory())
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, usage_name in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available = min(available, limit - getattr(process.memory_info(), usage_name))
    return max(available, 0)


def fits_in_memory(byte_count: float) -> bool:
    return byte_count <= MAX_UNCHECKED_BYTES or byte_count <= get_available_memory()


def require_memory(byte_count: float, subject: str, hint: str) -> None:
    if not fits_in_memory(byte_count):
        available = get_available_memory()
        raise MemoryError(f"{subject} needs {byte_count / 1e9:,.2f} GB, and {available / 1e9:,.2f} GB is free. {hint}")


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For code that creates many objects and no cycles, which the collector would traverse again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
