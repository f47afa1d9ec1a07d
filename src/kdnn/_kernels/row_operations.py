"""Arithmetic on rows whose rounding must not depend on the rest of the batch, as that of a matrix product does."""

import math

import numpy as np

from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.simd.memory import (
    allocate,
    allocate_on_stack,
    cast_pointer,
    free,
    get_pointer,
    load,
    load_first,
    store,
    store_masked,
)
from kdnn._kernels.simd.vector import WIDTH, absolute, convert, full, maximum, reduce_max

_SUM_COUNT = 8
# The constants of SplitMix64.
_GOLDEN_RATIO, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@parallel_kernel
def normalize_rows(start: int, stop: int, control: int, rows: np.ndarray, output: np.ndarray) -> int:
    """Scale each row to unit length, and return the number of zero rows, which stay zero."""
    column_count, zero_count = rows.shape[1], 0
    scaled, sums = allocate(np.float64, column_count + WIDTH), allocate_on_stack(np.float64, _SUM_COUNT)
    for row in range(start, stop):
        source, target = get_pointer(rows, row * column_count), get_pointer(output, row * column_count)
        magnitudes = full(0.0)
        for column in range(0, column_count, WIDTH):
            values = convert(load_first(source, column, column_count - column, 0.0), np.float64)
            magnitudes = maximum(absolute(values), magnitudes)
        max_magnitude = reduce_max(magnitudes)
        zero_count += max_magnitude == 0
        # Dividing by the largest magnitude first keeps the squares from overflowing.
        divisor = max_magnitude if max_magnitude else 1.0
        for column in range(0, column_count, WIDTH):
            store(scaled, column, convert(load_first(source, column, column_count - column, 0.0), np.float64) / divisor)
        for lane in range(_SUM_COUNT):
            sums[lane] = 0.0
        remainder_start = column_count - column_count % _SUM_COUNT
        for column in range(0, remainder_start, _SUM_COUNT):
            for lane in range(_SUM_COUNT):
                sums[lane] += scaled[column + lane] * scaled[column + lane]
        total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))
        for column in range(remainder_start, column_count):
            total += scaled[column] * scaled[column]
        norm = max(math.sqrt(total), 1.0)
        for column in range(0, column_count, WIDTH):
            mask = (1 << min(column_count - column, WIDTH)) - 1
            store_masked(target, column, convert(load(scaled, column) / norm, output.dtype), mask)
    free(scaled)
    return zero_count


@parallel_kernel
def multiply_rows(start: int, stop: int, control: int, rows: np.ndarray, matrix: np.ndarray, output: np.ndarray) -> int:
    """Add `rows @ matrix` to `output`, summing in the order of the columns of `rows`."""
    for row in range(start, stop):
        target = get_pointer(output, row * matrix.shape[1])
        for column in range(rows.shape[1]):
            value, factors = rows[row, column], get_pointer(matrix, column * matrix.shape[1])
            for axis in range(0, matrix.shape[1], WIDTH):
                count = min(matrix.shape[1] - axis, WIDTH)
                sums = load_first(target, axis, count, 0.0) + load_first(factors, axis, count, 0.0) * value
                store_masked(target, axis, sums, (1 << count) - 1)
    return 0


@parallel_kernel
def compute_nan_euclidean(
    start: int, stop: int, control: int, queries: np.ndarray, points: np.ndarray, distances: np.ndarray
) -> int:
    """Write the distance over the columns where neither value is NaN, scaled up to all columns, or else NaN."""
    column_count = points.shape[1]
    for row in range(start, stop):
        query = get_pointer(queries, row * column_count)
        for point_index in range(points.shape[0]):
            point, total, present_count = get_pointer(points, point_index * column_count), 0.0, 0.0
            for column in range(column_count):
                square = (query[column] - point[column]) * (query[column] - point[column])
                total += square if square >= 0 else 0.0
                present_count += 1.0 if square >= 0 else 0.0
            distances[row, point_index] = math.sqrt(total / present_count * column_count)
    return 0


@parallel_kernel
def hash_rows(start: int, stop: int, control: int, rows: np.ndarray, hashes: np.ndarray) -> int:
    """Mix each row of float64 values into its entry of `hashes`. Rows that compare equal get equal hashes."""
    value = allocate_on_stack(np.float64, 1)
    for row in range(start, stop):
        state = np.uint64(hashes[row])
        for column in range(rows.shape[1]):
            # Adding zero turns -0.0 into 0.0, and NaN has many bit patterns.
            value[0] = math.inf if math.isnan(rows[row, column]) else rows[row, column] + 0.0
            state = (state ^ cast_pointer(value, np.uint64)[0]) + np.uint64(_GOLDEN_RATIO)
            state = (state ^ (state >> np.uint64(30))) * np.uint64(_FIRST_MULTIPLIER)
            state = (state ^ (state >> np.uint64(27))) * np.uint64(_SECOND_MULTIPLIER)
            state ^= state >> np.uint64(31)
        hashes[row] = state
    return 0
