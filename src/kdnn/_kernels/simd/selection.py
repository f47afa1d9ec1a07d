"""Find the float32 key of a given rank."""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import HALF_WIDTH, allocate_on_stack, compress_store, get_pointer, load, load_half
from kdnn._kernels.simd.sorting import count_smaller
from kdnn._kernels.simd.vector import (
    WIDTH,
    count_bits,
    full,
    lane_indices,
    maximum,
    reduce_max,
    to_bits,
    where,
)

_GOLDEN_RATIO_BITS = 0x9E3779B9
# Ranks on either side of the target, in a sample of WIDTH keys, that one pass keeps.
_BRACKET_RADIUS = 3


class Pivot(NamedTuple):
    key: float
    smaller_count: int
    equal_count: int


@inline_function
def get_sample_position(index: int, size: int) -> int:
    """Return one of a sequence of well spread positions below `size`. A fixed stride would alias with a grid."""
    return (((index + 1) * _GOLDEN_RATIO_BITS & 0xFFFFFFFF) * size) >> 32


@inline_function
def _load_padded(keys: Pointer, start: int, size: int) -> Vector:
    return where(lane_indices() < size - start, load(keys, start), np.inf)


@inline_function
def _select_by_counting(keys: Pointer, size: int, rank: int) -> Pivot:
    """Compare all pairs of up to two vectors of keys, which has no branch to mispredict."""
    first, second = _load_padded(keys, 0, size), _load_padded(keys, WIDTH, size)
    first_ranks = second_ranks = full(np.int32(0))
    for index in range(size):
        first_ranks = where(first > keys[index], first_ranks + 1, first_ranks)
        second_ranks = where(second > keys[index], second_ranks + 1, second_ranks)
    key = reduce_max(maximum(where(first_ranks <= rank, first, -np.inf), where(second_ranks <= rank, second, -np.inf)))
    smaller_count = count_bits(to_bits(first < key)) + count_bits(to_bits(second < key))
    return Pivot(key, smaller_count, count_bits(to_bits(first == key)) + count_bits(to_bits(second == key)))


@inline_function
def _get_head(size: int) -> tuple[int, int]:
    """Return the length and the lane bits of the partial vector that a pass takes first.

    With the partial vector first, a pass over HALF_WIDTH or more keys writes nothing past `size` entries of its output.
    """
    length = ((size - 1) & (HALF_WIDTH - 1)) + 1
    return length, (1 << length) - 1


@inline_function
def extract_range(keys: Pointer, size: int, low: float, high: float, output: Pointer) -> tuple[int, int]:
    """Copy the keys in [`low`, `high`]. Return the number of keys below `low`, and the number copied."""
    start = smaller_count = output_size = 0
    length, lanes = _get_head(size)
    while start < size:
        vector = load_half(keys, start)
        smaller = to_bits(vector < low) & lanes
        selected = to_bits(vector <= high) & lanes & ~smaller
        compress_store(output, output_size, vector, selected)
        smaller_count += count_bits(smaller)
        output_size += count_bits(selected)
        start += length
        length, lanes = HALF_WIDTH, 2**HALF_WIDTH - 1
    return smaller_count, output_size


@inline_function
def _extract_side(keys: Pointer, size: int, bound: float, is_below: bool, output: Pointer) -> int:
    """Copy the keys that are strictly below or above `bound`, and return their number."""
    start = output_size = 0
    length, lanes = _get_head(size)
    while start < size:
        vector = load_half(keys, start)
        selected = (to_bits(vector < bound) if is_below else to_bits(vector > bound)) & lanes
        compress_store(output, output_size, vector, selected)
        output_size += count_bits(selected)
        start += length
        length, lanes = HALF_WIDTH, 2**HALF_WIDTH - 1
    return output_size


@jit_function
def select_key(keys: Pointer, size: int, rank: int, scratch: Pointer, scratch_stride: int) -> Pivot:
    """Return the key at `rank` in ascending order. The keys must be finite.

    `keys` must be readable for two vectors past `size`. `scratch` holds two buffers of `size` keys, `scratch_stride`
    apart, which must be as readable.
    """
    sample = allocate_on_stack(np.float32, WIDTH)
    skipped_count = scratch_offset = 0
    radius = _BRACKET_RADIUS
    while size > 2 * WIDTH:
        for index in range(WIDTH):
            sample[index] = keys[get_sample_position(index, size)]
        sample_keys = load(sample, 0)
        sample_ranks = count_smaller(sample_keys, sample, WIDTH)
        center = np.int64(np.float32(WIDTH * rank) / np.float32(size))
        low = reduce_max(where(sample_ranks <= center - radius, sample_keys, -np.inf))
        high: Any = reduce_max(where(sample_ranks <= center + radius, sample_keys, -np.inf))
        high = high if center + radius < WIDTH else np.float32(np.inf)
        output = get_pointer(scratch, scratch_offset)
        smaller_count, output_size = extract_range(keys, size, low, high, output)
        if not smaller_count <= rank < smaller_count + output_size:
            is_below = rank < smaller_count
            smaller_count = 0 if is_below else smaller_count + output_size
            output_size = _extract_side(keys, size, low if is_below else high, is_below, output)
        elif low == high:
            return Pivot(low, skipped_count + smaller_count, output_size)
        # Few distinct keys can fill the whole bracket. A bracket of one key always makes progress.
        radius = 0 if 4 * output_size > 3 * size else _BRACKET_RADIUS
        keys, size = output, output_size
        rank -= smaller_count
        skipped_count += smaller_count
        scratch_offset = scratch_stride - scratch_offset
    pivot = _select_by_counting(keys, size, rank)
    return Pivot(pivot.key, skipped_count + pivot.smaller_count, pivot.equal_count)
