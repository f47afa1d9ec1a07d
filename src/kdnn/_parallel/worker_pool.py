"""The process's one worker pool. Its threads are native, start on first need, and are kept; see `scheduler`."""

import functools
import os

import numpy as np

from kdnn._kernels.compiler.loader import make_immortal
from kdnn._kernels.parallel.scheduler import DESCRIPTOR_SIZE, WORKER_COUNT, initialize_pool
from kdnn._kernels.parallel.tasks import DISPATCH_ADDRESS, Threads
from kdnn._parallel.thread_count import resolve_thread_count

_descriptor = make_immortal(np.zeros(DESCRIPTOR_SIZE, np.int64))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _descriptor[DISPATCH_ADDRESS + 1 :].fill(0))


@functools.cache
def _create_threads(thread_count: int) -> Threads:
    initialize_pool(_descriptor)
    return Threads(_descriptor, thread_count)


def get_threads(workers: int | None, item_count: int = 2) -> Threads:
    """Return the pool for a checked `workers` argument. One item skips the lookup of the default count."""
    return _create_threads(resolve_thread_count(workers) if item_count > 1 and workers != 1 else 1)


def count_started_workers() -> int:
    return _descriptor.item(WORKER_COUNT)
