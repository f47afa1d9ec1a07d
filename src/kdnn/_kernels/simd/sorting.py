"""Sort pairs, such as (reduced distance, id), that are stored in two buffers. No two pairs may be equal."""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import allocate, allocate_on_stack, copy_values, free, get_pointer, load, store
from kdnn._kernels.simd.vector import (
    WIDTH,
    convert,
    count_bits,
    full,
    lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    where,
)

MAX_RANK_SORT_SIZE = 8 * WIDTH

_MAX_RUN_SIZE = 3 * WIDTH
_MAX_BITMAP_WORDS_PER_KEY = 8


@inline_function
def is_before(key: Vector, tiebreak: Vector, other_key: Vector, other_tiebreak: Vector) -> Vector:
    """Compare pairs lexicographically, as vectors or as scalars."""
    return (key < other_key) | ((key == other_key) & (tiebreak < other_tiebreak))


@inline_function
def count_smaller(vector: Vector, keys: Pointer, key_count: int) -> Vector:
    """Return, for each lane, the number of `keys` below it."""
    counts = full(np.int32(0))
    for index in range(key_count):
        counts = where(vector > keys[index], counts + 1, counts)
    return counts


@inline_function
def _assign_buckets_by_value(values: Pointer, size: int, buckets: Pointer, bucket_count: int) -> bool:
    """Divide the range of `values` evenly among the buckets. Return False if all values are equal."""
    lows = highs = full(values[0])
    for index in range(0, size, WIDTH):
        vector = where(lane_indices() < size - index, load(values, index), values[0])
        lows, highs = minimum(lows, vector), maximum(highs, vector)
    low, high = reduce_min(lows), reduce_max(highs)
    if not high - low > 0:
        return False
    # The inverse of a tiny range would overflow.
    prescale = 1.0 if high - low > 1e-290 else 2.0**200
    scale = (bucket_count - 0.5) / ((high - low) * prescale)
    for index in range(size):
        buckets[index] = np.int32((values[index] - low) * prescale * scale)
    return True


@inline_function
def _assign_buckets(keys: Pointer, tiebreaks: Pointer, size: int, buckets: Pointer, bucket_count: int) -> None:
    if not _assign_buckets_by_value(keys, size, buckets, bucket_count):
        _assign_buckets_by_value(tiebreaks, size, buckets, bucket_count)


@jit_function
def _rank_sort(keys: Pointer, tiebreaks: Pointer, size: int, sorted_keys: Pointer, sorted_tiebreaks: Pointer) -> None:
    """Copy up to MAX_RANK_SORT_SIZE pairs in order.

    Each pair gets a distinct int32 key and counts the smaller keys, which has no branch to mispredict. An insertion
    sort then corrects the few pairs that the int32 keys put out of order.
    """
    short_keys = allocate_on_stack(np.int32, MAX_RANK_SORT_SIZE)
    ranks = allocate_on_stack(np.int32, MAX_RANK_SORT_SIZE)
    _assign_buckets(keys, tiebreaks, size, short_keys, 2**30 // MAX_RANK_SORT_SIZE)
    for start in range(0, size, WIDTH):
        store(short_keys, start, load(short_keys, start) * MAX_RANK_SORT_SIZE + (lane_indices() + start))
    for start in range(0, size, WIDTH):
        store(ranks, start, count_smaller(load(short_keys, start), short_keys, size))
    for index in range(size):
        sorted_keys[ranks[index]] = keys[index]
        sorted_tiebreaks[ranks[index]] = tiebreaks[index]
    for index in range(1, size):
        key, tiebreak = sorted_keys[index], sorted_tiebreaks[index]
        hole = index
        while hole and is_before(key, tiebreak, sorted_keys[hole - 1], sorted_tiebreaks[hole - 1]):
            sorted_keys[hole], sorted_tiebreaks[hole] = sorted_keys[hole - 1], sorted_tiebreaks[hole - 1]
            hole -= 1
        sorted_keys[hole], sorted_tiebreaks[hole] = key, tiebreak


@jit_function
def _bucket_sort(keys: Pointer, tiebreaks: Pointer, total_size: int, key_type: Any, tiebreak_type: Any) -> None:
    """Distribute into buckets, sort runs of small buckets at once, and distribute each large bucket again."""
    key_buffer = allocate(key_type, total_size)
    tiebreak_buffer = allocate(tiebreak_type, total_size)
    buckets = allocate(np.int32, 2 * total_size)
    bucket_ends = get_pointer(buckets, total_size)
    stack = get_pointer(bucket_ends, total_size // 2)
    stack[0], stack[1] = 0, total_size
    stack_size = 2
    while stack_size:
        stack_size -= 2
        start, size = stack[stack_size], stack[stack_size + 1]
        range_keys, range_tiebreaks = get_pointer(keys, start), get_pointer(tiebreaks, start)
        bucket_count = size // 8
        _assign_buckets(range_keys, range_tiebreaks, size, buckets, bucket_count)
        for bucket in range(bucket_count + 1):
            bucket_ends[bucket] = 0
        for index in range(size):
            bucket_ends[buckets[index] + 1] += 1
        for bucket in range(bucket_count):
            bucket_ends[bucket + 1] += bucket_ends[bucket]
        for index in range(size):
            target = bucket_ends[buckets[index]]
            bucket_ends[buckets[index]] = target + 1
            key_buffer[target], tiebreak_buffer[target] = range_keys[index], range_tiebreaks[index]
        offset = 0
        for bucket in range(bucket_count):
            if bucket + 1 < bucket_count and bucket_ends[bucket + 1] - offset <= _MAX_RUN_SIZE:
                continue
            run_size = bucket_ends[bucket] - offset
            run_keys, run_tiebreaks = get_pointer(key_buffer, offset), get_pointer(tiebreak_buffer, offset)
            target_keys, target_tiebreaks = get_pointer(range_keys, offset), get_pointer(range_tiebreaks, offset)
            if run_size <= MAX_RANK_SORT_SIZE:
                _rank_sort(run_keys, run_tiebreaks, run_size, target_keys, target_tiebreaks)
            else:
                copy_values(run_keys, target_keys, run_size)
                copy_values(run_tiebreaks, target_tiebreaks, run_size)
                stack[stack_size], stack[stack_size + 1] = start + offset, run_size
                stack_size += 2
            offset += run_size
    free(key_buffer)
    free(tiebreak_buffer)
    free(buckets)


@inline_function
def sort_pairs(keys: Pointer, tiebreaks: Pointer, size: int, key_type: Any, tiebreak_type: Any) -> None:
    """Sort in place. Both buffers need one vector of padding after their end."""
    if size > MAX_RANK_SORT_SIZE:
        _bucket_sort(keys, tiebreaks, size, key_type, tiebreak_type)
    elif size > 1:
        key_buffer = allocate_on_stack(key_type, MAX_RANK_SORT_SIZE)
        tiebreak_buffer = allocate_on_stack(tiebreak_type, MAX_RANK_SORT_SIZE)
        for start in range(0, size, WIDTH):
            store(key_buffer, start, load(keys, start))
            store(tiebreak_buffer, start, load(tiebreaks, start))
        _rank_sort(key_buffer, tiebreak_buffer, size, keys, tiebreaks)


@inline_function
def sort_distinct_integers(values: Pointer, size: int) -> None:
    """Sort up to MAX_RANK_SORT_SIZE distinct int64 values that fit in int32. The buffer needs a vector of padding."""
    keys = allocate_on_stack(np.int32, MAX_RANK_SORT_SIZE)
    ranks = allocate_on_stack(np.int32, MAX_RANK_SORT_SIZE)
    for start in range(0, size, WIDTH):
        store(keys, start, convert(load(values, start), np.int32))
    for start in range(0, size, WIDTH):
        store(ranks, start, count_smaller(load(keys, start), keys, size))
    for index in range(size):
        values[ranks[index]] = keys[index]


@jit_function
def _try_bitmap_sort(keys: Pointer, values: Pointer, size: int) -> bool:
    """A key's rank is the number of bits below its own, in a bitmap of the keys. Return False if that is too sparse."""
    low = high = keys[0]
    for index in range(size):
        low, high = min(low, keys[index]), max(high, keys[index])
    word_count = ((high - low) >> 6) + 1
    if word_count > _MAX_BITMAP_WORDS_PER_KEY * size:
        return False
    # Each word of the bitmap is followed by the number of keys before it.
    words, value_buffer = allocate(np.int64, 2 * word_count + size), allocate(np.float64, size)
    offsets = get_pointer(words, 2 * word_count)
    for word in range(word_count):
        words[2 * word] = 0
    for index in range(size):
        offset = offsets[index] = keys[index] - low
        words[2 * (offset >> 6)] |= 1 << (offset & 63)
    rank = 0
    for word in range(word_count):
        words[2 * word + 1] = rank
        rank += count_bits(words[2 * word])
    copy_values(values, value_buffer, size)
    for index in range(size):
        entry = get_pointer(words, 2 * (offsets[index] >> 6))
        rank = entry[1] + count_bits(entry[0] & ~(-1 << (offsets[index] & 63)))
        keys[rank], values[rank] = low + offsets[index], value_buffer[index]
    free(words)
    free(value_buffer)
    return True


@inline_function
def sort_by_id(ids: Pointer, values: Pointer, size: int) -> None:
    """`sort_pairs` for distinct, nonnegative int64 ids with float64 values."""
    if size <= MAX_RANK_SORT_SIZE or not _try_bitmap_sort(ids, values, size):
        sort_pairs(ids, values, size, np.int64, np.float64)
