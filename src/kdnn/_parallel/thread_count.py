"""How many threads a call may use."""

import functools
import math
import operator
import os
from typing import Any

from kdnn._kernels.parallel.scheduler import MAX_THREADS
from kdnn._utils import cgroups


@functools.cache
def count_usable_cores() -> int:
    """Return the cores within this process's affinity and its container's quota, as of the first call."""
    return math.ceil(min(os.process_cpu_count() or 1, cgroups.read_cpu_limit(), MAX_THREADS))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=count_usable_cores.cache_clear)


def check_workers(workers: Any) -> int | None:
    """Return a positive count, -1 for every usable core, or None for the default."""
    if workers is None:
        return None
    try:
        count = operator.index(workers)
    except TypeError:
        raise TypeError(f"workers must be an integer or None, not {workers!r}.") from None
    if count < 1 and count != -1:
        raise ValueError(f"workers must be positive, or -1 for every core, not {count}.")
    # SciPy raises the same error.
    if count == -1 and os.cpu_count() is None:
        raise NotImplementedError("Cannot determine the number of cores. Pass a number as workers.")
    return count


def resolve_thread_count(workers: int | None) -> int:
    if workers is not None:
        return count_usable_cores() if workers == -1 else min(workers, MAX_THREADS)
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(count_usable_cores(), int(limit)) if limit.isdecimal() and int(limit) else count_usable_cores()
