"""Sort the keys of `self_join` into ascending rows: into buckets of lower ids, by lower id, and then each id's list."""

from typing import NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, kernel
from kdnn._kernels.parallel.tasks import CONTROL_SIZE, Threads, initialize_control, is_cancelled
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.elementary import get_exponent
from kdnn._kernels.simd.memory import allocate, allocate_on_stack, cast_pointer, free, get_pointer, load, store
from kdnn._kernels.simd.sorting import MAX_RANK_SORT_SIZE, count_smaller, sort_by_id
from kdnn._kernels.simd.vector import WIDTH

# A bucket of 2**14 keys stays in the cache.
_BUCKET_SIZE_BITS, _MAX_BUCKET_BITS = 14, 10
_MAX_SLICE_COUNT = 64


class _Layout(NamedTuple):
    id_bits: int
    bucket_shift: int  # a key's bucket is key >> bucket_shift
    bucket_count: int
    slice_count: int


@inline_function
def _distribute_slices(
    start: int,
    stop: int,
    control: int,
    keys: np.ndarray,
    pairs: np.ndarray,
    layout: _Layout,
    table: Pointer,
    is_counting: bool,
) -> int:
    """Count each slice's keys by bucket into its row of `table`, or move them to the positions in that row."""
    for slice_index in range(start, stop):
        first = slice_index * keys.size // layout.slice_count
        size = (slice_index + 1) * keys.size // layout.slice_count - first
        slice_keys, cursors = get_pointer(keys, first), get_pointer(table, slice_index * layout.bucket_count)
        for bucket in range(layout.bucket_count if is_counting else 0):
            cursors[bucket] = 0
        for index in range(size):
            key = slice_keys[index]
            position = cursors[key >> layout.bucket_shift]
            cursors[key >> layout.bucket_shift] = position + 1
            if not is_counting:
                get_pointer(pairs, 0)[position] = key
    return 0


@inline_function
def _write_sorted_rows(lower_id: int, higher_ids: Pointer, size: int, rows: Pointer) -> None:
    if size > MAX_RANK_SORT_SIZE:
        values = allocate(np.int64, 2 * size + WIDTH)
        for index in range(size):
            values[index] = higher_ids[index]
        sort_by_id(values, cast_pointer(get_pointer(values, size + WIDTH), np.float64), size)
        for index in range(size):
            rows[2 * index], rows[2 * index + 1] = lower_id, values[index]
        free(values)
        return
    ranks = allocate_on_stack(np.int32, MAX_RANK_SORT_SIZE)
    for start in range(0, size, WIDTH):
        store(ranks, start, count_smaller(load(higher_ids, start), higher_ids, size))
    for index in range(size):
        rows[2 * index], rows[2 * ranks[index] + 1] = lower_id, higher_ids[index]


@inline_function
def _sort_buckets(
    start: int, stop: int, control: int, keys: np.ndarray, pairs: np.ndarray, layout: _Layout, bucket_starts: Pointer
) -> int:
    """With several buckets, the keys of each are in the first half of its own rows of `pairs`."""
    id_bits, list_count = layout.id_bits, 1 << (layout.bucket_shift - layout.id_bits)
    list_ends = allocate(np.int64, list_count + 1)
    for bucket in range(start, stop):
        size, rows = bucket_starts[bucket + 1] - bucket_starts[bucket], get_pointer(pairs, 2 * bucket_starts[bucket])
        bucket_keys = rows if layout.bucket_count > 1 else get_pointer(keys, 0)
        higher_ids = allocate(np.int32, size)
        for index in range(list_count + 1):
            list_ends[index] = 0
        for index in range(size):
            list_ends[(bucket_keys[index] >> id_bits & (list_count - 1)) + 1] += 1
        for index in range(list_count):
            list_ends[index + 1] += list_ends[index]
        for index in range(size):
            cursor = get_pointer(list_ends, bucket_keys[index] >> id_bits & (list_count - 1))
            higher_ids[cursor[0]] = bucket_keys[index] & ((1 << id_bits) - 1)
            cursor[0] += 1
        list_start = 0
        for index in range(list_count):
            list_ids, list_rows = get_pointer(higher_ids, list_start), get_pointer(rows, 2 * list_start)
            _write_sorted_rows(bucket * list_count + index, list_ids, list_ends[index] - list_start, list_rows)
            list_start = list_ends[index]
        free(higher_ids)
    free(list_ends)
    return 0


@kernel
def sort_pair_keys(threads: Threads, keys: np.ndarray, id_bits: int, pairs: np.ndarray) -> None:
    """Write the keys as ascending rows of `pairs`. The time includes one step for each id below 2**id_bits."""
    control = initialize_control(allocate_on_stack(np.int64, CONTROL_SIZE))
    bucket_bits = min(max(get_exponent(keys.size + 1.0) + 1 - _BUCKET_SIZE_BITS, 0), _MAX_BUCKET_BITS, id_bits)
    bucket_count = 1 << bucket_bits
    slice_count = min(bucket_count, _MAX_SLICE_COUNT, 4 * threads.max_count - 3)
    layout = _Layout(id_bits, 2 * id_bits - bucket_bits, bucket_count, slice_count)
    table = allocate(np.int64, (slice_count + 1) * bucket_count + 1)
    bucket_starts = get_pointer(table, slice_count * bucket_count)
    bucket_starts[0], bucket_starts[1] = 0, keys.size
    for step in range(2 if bucket_bits else 0):
        threads.run_task(control, slice_count, True, _distribute_slices, (keys, pairs, layout, table, step == 0))
        if is_cancelled(control):
            break
        for bucket in range(0 if step else bucket_count):
            position = 2 * bucket_starts[bucket]
            for index in range(bucket, slice_count * bucket_count, bucket_count):
                position, table[index] = position + table[index], position
            bucket_starts[bucket + 1] = position - bucket_starts[bucket]
    if not is_cancelled(control):
        threads.run_task(control, bucket_count, True, _sort_buckets, (keys, pairs, layout, bucket_starts))
    free(table)
