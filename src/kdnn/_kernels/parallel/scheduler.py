"""The worker pool: native threads that never take the GIL.

The caller publishes a job in the pool descriptor, and then it and the workers claim chunks of the job's items. The
caller runs every chunk that no worker claims, and waits for those that one did. A worker that is parked, or that
could not be started, therefore costs only time. All of this is native code, which no Python exception can interrupt.
"""

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function, kernel
from kdnn._kernels.parallel.atomics import (
    FAILED,
    atomic_load,
    bind_function,
    call_function,
    compare_exchange,
    create_semaphore,
    fetch_add,
    pause_processor,
    read_clock,
    release_semaphore,
    start_thread,
    wait_on_semaphore,
)
from kdnn._kernels.parallel.tasks import (
    ARGUMENTS,
    CONTROL_SIZE,
    DISPATCH_ADDRESS,
    FLAG_ADDRESS,
    IS_COARSE,
    ITEM_COUNT,
    NEXT_POLL_TIME,
    POLL_INTERVAL_NANOSECONDS,
    TASK,
    THREAD_COUNT,
    get_cancel_flag,
    is_cancelled,
)
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import allocate_on_stack, cast_pointer, get_address, get_pointer

MAX_THREADS = 256
# Words of the pool descriptor after DISPATCH_ADDRESS. Those that change with each chunk have their own cache lines.
_SELF_ADDRESS, _IS_BUSY, WORKER_COUNT, _LAST_WORKER_INDEX = range(1, 5)
_JOB, _FLAG_ADDRESS, _START, _CHUNK_LENGTH, _CHUNK_COUNT, _ACTIVE_THREAD_COUNT = range(16, 22)
_UNCLAIMED, _UNFINISHED, _TOTAL, _FAILURE_COUNT = 32, 48, 49, 50
# Then two words for each thread, the caller's first.
_SEMAPHORE, _IS_PARKED = 64, 65
DESCRIPTOR_SIZE = _SEMAPHORE + 2 * MAX_THREADS

# Spin iterations (about 100 µs) before an idle worker parks. Covers the Python between two kernels of one query.
_SPIN_LIMIT = 3000
_WORKERS_WOKEN_PER_CHUNK = 3
_FIRST_CHUNK_LENGTH, _CHUNKS_PER_THREAD = 4, 8
# In nanoseconds.
_MIN_MEASURED_TIME, _MIN_TIME_PER_THREAD = 6e3, 25e3
_MAX_PARALLEL_CHUNK_TIME, _MAX_SERIAL_CHUNK_TIME = 250e3, 2e6


@jit_function
def _try_run_chunk(pool: Pointer, worker_index: int, control: int) -> bool:
    """Return False if this thread has no chunk to claim."""
    unclaimed_count = atomic_load(pool, _UNCLAIMED)
    if not unclaimed_count or worker_index >= atomic_load(pool, _ACTIVE_THREAD_COUNT):
        return False
    # The job is read only after the claim, which keeps it published until this chunk is finished.
    if not compare_exchange(pool, _UNCLAIMED, unclaimed_count, unclaimed_count - 1):
        return True
    chunk = pool[_CHUNK_COUNT] - unclaimed_count
    first_woken = chunk * _WORKERS_WOKEN_PER_CHUNK + 1
    for other in range(first_woken, min(first_woken + _WORKERS_WOKEN_PER_CHUNK, pool[_ACTIVE_THREAD_COUNT])):
        if compare_exchange(pool, _IS_PARKED + 2 * other, 1, 0):
            release_semaphore(pool[_SEMAPHORE + 2 * other])
    cast_pointer(control, np.int64)[FLAG_ADDRESS] = pool[_FLAG_ADDRESS]
    if not is_cancelled(control):
        job = cast_pointer(pool[_JOB], np.int64)
        start = pool[_START] + chunk * pool[_CHUNK_LENGTH]
        result = call_function(
            job[TASK], job[ARGUMENTS], start, min(start + pool[_CHUNK_LENGTH], job[ITEM_COUNT]), control
        )
        if result < 0:
            fetch_add(pool, _FAILURE_COUNT, 1)
            fetch_add(get_cancel_flag(control), 0, 1)
        elif result:
            fetch_add(pool, _TOTAL, result)
    if fetch_add(pool, _UNFINISHED, -1) == 1:
        release_semaphore(pool[_SEMAPHORE])
    return True


@jit_function
def _run_worker_loop(unused_a: int, unused_b: int, unused_c: int, pool_address: int) -> int:
    pool = cast_pointer(pool_address, np.int64)
    worker_index = fetch_add(pool, _LAST_WORKER_INDEX, 1) + 1
    control = allocate_on_stack(np.int64, CONTROL_SIZE)
    control[NEXT_POLL_TIME] = 0
    semaphore = pool[_SEMAPHORE + 2 * worker_index] = create_semaphore()
    spin_count = 0
    while semaphore:
        spin_count = 0 if _try_run_chunk(pool, worker_index, get_address(control)) else spin_count + 1
        pause_processor()
        if spin_count == _SPIN_LIMIT:
            fetch_add(pool, _IS_PARKED + 2 * worker_index, 1)
            has_work = atomic_load(pool, _UNCLAIMED) > 0 and worker_index < atomic_load(pool, _ACTIVE_THREAD_COUNT)
            if not (has_work and compare_exchange(pool, _IS_PARKED + 2 * worker_index, 1, 0)):
                wait_on_semaphore(semaphore, -1)
            spin_count = 0
    return 0


@inline_function
def _try_acquire_pool(pool: Pointer, thread_count: int) -> bool:
    """Also start any workers that are missing. While another caller has the pool, the cores are busy anyway."""
    if not compare_exchange(pool, _IS_BUSY, 0, 1):
        return False
    pool[_SEMAPHORE] = pool[_SEMAPHORE] or create_semaphore()
    pool[_SELF_ADDRESS] = get_address(pool)
    worker_loop = bind_function(_run_worker_loop, (get_address(pool),))[0]
    while pool[WORKER_COUNT] + 1 < thread_count and start_thread(
        worker_loop, get_address(get_pointer(pool, _SELF_ADDRESS))
    ):
        pool[WORKER_COUNT] += 1
    if not pool[_SEMAPHORE]:
        fetch_add(pool, _IS_BUSY, -1)
        return False
    return True


@inline_function
def _run_in_parallel(
    pool: Pointer, job: Pointer, control: int, start: int, chunk_length: int, thread_count: int
) -> int:
    """Run the items from `start` on, and release the pool."""
    chunk_count = (job[ITEM_COUNT] - start + chunk_length - 1) // chunk_length
    pool[_JOB] = get_address(job)
    pool[_FLAG_ADDRESS] = get_address(get_cancel_flag(control))
    pool[_START] = start
    pool[_CHUNK_LENGTH] = chunk_length
    pool[_CHUNK_COUNT] = pool[_UNFINISHED] = chunk_count
    pool[_TOTAL] = pool[_FAILURE_COUNT] = 0
    fetch_add(pool, _ACTIVE_THREAD_COUNT, thread_count - pool[_ACTIVE_THREAD_COUNT])
    fetch_add(pool, _UNCLAIMED, chunk_count)
    while _try_run_chunk(pool, 0, control):
        pass
    for _ in range(4 * _SPIN_LIMIT):
        if not atomic_load(pool, _UNFINISHED):
            break
        pause_processor()
    while not wait_on_semaphore(pool[_SEMAPHORE], POLL_INTERVAL_NANOSECONDS // 1000):
        is_cancelled(control)
    total = FAILED if pool[_FAILURE_COUNT] else pool[_TOTAL]
    fetch_add(pool, _IS_BUSY, -1)
    return total


@jit_function
def dispatch_job(pool_address: int, job_address: int, control: int) -> int:
    """Run chunks of growing length on this thread, until their time shows that the rest justifies more threads."""
    pool, job = cast_pointer(pool_address, np.int64), cast_pointer(job_address, np.int64)
    item_count = job[ITEM_COUNT]
    chunk_length = 1 if job[IS_COARSE] else _FIRST_CHUNK_LENGTH
    thread_count = min(job[THREAD_COUNT], item_count) if job[IS_COARSE] else 1
    parallel_chunk_length = 1
    start_time = read_clock() if item_count > chunk_length else 0
    position = total = 0
    while position < item_count:
        if thread_count > 1 and _try_acquire_pool(pool, thread_count):
            return total + _run_in_parallel(pool, job, control, position, parallel_chunk_length, thread_count)
        stop = min(position + chunk_length, item_count)
        result = call_function(job[TASK], job[ARGUMENTS], position, stop, control)
        if result < 0:
            return FAILED
        total += result
        position = stop
        if position == item_count or is_cancelled(control):
            break
        if not job[IS_COARSE]:
            elapsed_time = read_clock() - start_time + 1
            item_time = elapsed_time / position
            remaining_count = item_count - position
            chunk_length = min(4 * chunk_length, int(_MAX_SERIAL_CHUNK_TIME / item_time) + 1)
            if job[THREAD_COUNT] > 1:
                chunk_length = min(chunk_length, item_count // _CHUNKS_PER_THREAD + _FIRST_CHUNK_LENGTH)
            if elapsed_time > _MIN_MEASURED_TIME:
                useful_count = int(min(item_time / _MIN_TIME_PER_THREAD, 1.0) * remaining_count)
                thread_count = max(min(job[THREAD_COUNT], useful_count), 1)
                parallel_chunk_length = 1 + min(
                    remaining_count // (_CHUNKS_PER_THREAD * thread_count), int(_MAX_PARALLEL_CHUNK_TIME / item_time)
                )
        thread_count = min(thread_count, item_count - position)
    return total


@kernel
def initialize_pool(descriptor: np.ndarray) -> None:
    descriptor[DISPATCH_ADDRESS] = bind_function(dispatch_job, ())[0]
