"""Run a task over a range of items on the worker pool, and cancel it when a signal handler raises.

A task is `task(start, stop, control, *arguments) -> int`, and a run returns the sum of its results. `control` is the
address of the running thread's control block. A task that can run for more than a few milliseconds passes it to
`is_cancelled`, and returns early if that is True.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import Kernel, MethodTuple, inline_function, jit_function, jit_methods
from kdnn._kernels.parallel.atomics import (
    atomic_load,
    bind_function,
    call_function,
    fetch_add,
    read_clock,
    run_signal_handlers,
)
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import allocate_on_stack, cast_pointer, get_address, get_pointer, raise_memory_error

# Words of a control block. Workers point to the caller's flag, and have a poll time of 0: they never poll.
FLAG_ADDRESS, NEXT_POLL_TIME, FLAG, CONTROL_SIZE = range(4)
# Words of a job.
TASK, ARGUMENTS, ITEM_COUNT, THREAD_COUNT, IS_COARSE, JOB_SIZE = range(6)
# The word of the pool descriptor that holds the address of `scheduler.dispatch_job`.
DISPATCH_ADDRESS = 0
POLL_INTERVAL_NANOSECONDS = 20_000_000

_POLL_TIME_UNSET = 1


@inline_function
def initialize_control(words: Pointer) -> int:
    """Return the control block of a kernel's calling thread, in a buffer of CONTROL_SIZE words."""
    words[FLAG_ADDRESS] = get_address(get_pointer(words, FLAG))
    words[NEXT_POLL_TIME] = _POLL_TIME_UNSET
    words[FLAG] = 0
    return get_address(words)


@inline_function
def get_cancel_flag(control: int) -> Pointer:
    return cast_pointer(cast_pointer(control, np.int64)[FLAG_ADDRESS], np.int64)


@jit_function
def is_cancelled(control: int) -> bool:
    """On the calling thread, this also runs Python's signal handlers once per POLL_INTERVAL_NANOSECONDS."""
    words, flag = cast_pointer(control, np.int64), get_cancel_flag(control)
    if atomic_load(flag, 0):
        return True
    if words[NEXT_POLL_TIME] and read_clock() >= words[NEXT_POLL_TIME]:
        if words[NEXT_POLL_TIME] != _POLL_TIME_UNSET and run_signal_handlers():
            fetch_add(flag, 0, 1)
            return True
        words[NEXT_POLL_TIME] = read_clock() + POLL_INTERVAL_NANOSECONDS
    return False


@jit_methods
class Threads(MethodTuple):
    """The worker pool, and the most threads that a call may use, its own included."""

    descriptor: np.ndarray
    max_count: int

    def run_task(self, control: int, item_count: int, is_coarse: bool, task: Any, arguments: Any) -> int:
        """Return once every chunk has finished or was cancelled.

        Each item of a coarse task justifies a thread. Otherwise the scheduler times the first items to size chunks.
        """
        job = allocate_on_stack(np.int64, JOB_SIZE)
        job[TASK], job[ARGUMENTS] = bind_function(task, arguments)
        job[ITEM_COUNT] = item_count
        job[THREAD_COUNT] = self.max_count
        job[IS_COARSE] = is_coarse
        descriptor = get_pointer(self.descriptor, 0)
        total = call_function(descriptor[DISPATCH_ADDRESS], 0, get_address(descriptor), get_address(job), control)
        if total < 0:
            raise_memory_error()
        return total


def _create_parallel_kernel(task: Callable[..., int], is_coarse: bool) -> Any:
    inline_function(task)

    def run_kernel(threads: Threads, item_count: int, arguments: Any) -> int:
        control = initialize_control(allocate_on_stack(np.int64, CONTROL_SIZE))
        return threads.run_task(control, item_count, is_coarse, task, arguments)

    return Kernel(task, run_kernel, (Threads, int), 3)


def parallel_kernel(task: Callable[..., int]) -> Any:
    """Turn a task into the kernel `(threads, item_count, *arguments) -> int`."""
    return _create_parallel_kernel(task, False)


def coarse_parallel_kernel(task: Callable[..., int]) -> Any:
    """Like `parallel_kernel`, for items that each justify a thread."""
    return _create_parallel_kernel(task, True)
