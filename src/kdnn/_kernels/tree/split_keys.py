"""The float32 keys by which rows are partitioned, and the choice of the axis to split.

Keys only decide the shape of the tree. Searches rely on the boxes alone, so rounding a key never changes a result.
"""

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_function, jit_methods
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.elementary import get_exponent, make_power_of_two
from kdnn._kernels.simd.memory import (
    allocate_on_stack,
    cast_pointer,
    gather,
    get_item_size,
    get_pointer,
    load,
    load_first,
    store,
)
from kdnn._kernels.simd.selection import get_sample_position
from kdnn._kernels.simd.sorting import count_smaller
from kdnn._kernels.simd.vector import (
    WIDTH,
    absolute,
    convert,
    find_lowest_bit,
    full,
    full_like,
    lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    to_bits,
    where,
)

# With up to this many axes, each has a key column that moves with the rows. With more, one column is loaded per split.
MAX_KEY_COLUMNS = 6
NO_POSITION = -1

MIN_KEY, _MAX_KEY = 2.0**-126, 1e35
_MAX_SAMPLED_VECTORS = 8
_SCALE_SAMPLE_SIZE = 8
_MIN_RELOADED_SIZE = 4 * WIDTH


@inline_function
def count_key_columns(dimension_count: int) -> int:
    return dimension_count if dimension_count <= MAX_KEY_COLUMNS else 1


@inline_function
def get_column_stride(row_count: int) -> int:
    """Leave room for vectors that run past the last row. Columns a multiple of 4 KiB apart would alias in the cache."""
    return (row_count + 3 * WIDTH) // (2 * WIDTH) * (2 * WIDTH) + 3 * WIDTH


@inline_function
def get_buffer_size(row_count: int, dimension_count: int) -> int:
    """Return the float32 length of one of the two partition buffers."""
    return (count_key_columns(dimension_count) + 1) * get_column_stride(row_count)


@jit_methods
class KeySource(MethodTuple):
    """The points, and the layout of a buffer: a column of int32 row indices, then the key columns, `stride` apart."""

    points: Pointer
    dimension_count: int
    stride: int

    def is_float64(self) -> bool:
        return get_item_size(self.points) == 8

    def find_origin(self, rows: Pointer, size: int, axis: int) -> float:
        """Return the median of three coordinates, around which float32 keys are finest."""
        column, step = get_pointer(self.points, axis), self.dimension_count
        first, second = column[rows[size // 4] * step], column[rows[size // 2] * step]
        return max(min(first, second), min(max(first, second), column[rows[3 * size // 4] * step]))

    def find_scale(self, rows: Pointer, size: int, first_axis: int, axis_count: int) -> float:
        """Return a power of two that brings differences near 1. The smallest in a sample ignores outliers."""
        smallest = np.inf
        for index in range(_SCALE_SAMPLE_SIZE):
            point = get_pointer(self.points, rows[get_sample_position(2 * index, size)] * self.dimension_count)
            other = get_pointer(self.points, rows[get_sample_position(2 * index + 1, size)] * self.dimension_count)
            largest = 0.0
            for axis in range(first_axis, first_axis + axis_count):
                largest = max(largest, abs(point[axis] - other[axis]))
            smallest = min(smallest, largest) if largest > 0 else smallest
        return make_power_of_two(-min(max(get_exponent(smallest), -1000), 1000)) if smallest < np.inf else 1.0

    def load_key_column(self, rows: Pointer, size: int, axis: int, origin: float, scale: float, keys: Pointer) -> None:
        """Float32 coordinates are their own keys. Exactly `size` keys are written."""
        tail_rows = allocate_on_stack(np.int32, WIDTH)
        tail_keys = allocate_on_stack(np.float32, WIDTH)
        store(tail_rows, 0, load_first(rows, size & -WIDTH, size & (WIDTH - 1), rows[0]))
        for start in range(0, size, WIDTH):
            is_whole = start + WIDTH <= size
            indices = get_pointer(rows, start) if is_whole else tail_rows
            values = gather(get_pointer(self.points, axis), indices, self.dimension_count)
            vector = to_float32((values - origin) * scale) if self.is_float64() else to_float32(values)
            # A thread that flushes subnormals would compare them differently from one that does not.
            vector = where(absolute(vector) < MIN_KEY, 0.0, minimum(maximum(vector, -_MAX_KEY), _MAX_KEY))
            store(get_pointer(keys, start) if is_whole else tail_keys, 0, vector)
        for index in range(size & (WIDTH - 1)):
            keys[(size & -WIDTH) + index] = tail_keys[index]


@inline_function
def to_float32(values: Vector) -> Vector:
    return convert(values, np.float32)


@jit_function
def load_keys(
    source: KeySource, part: Pointer, size: int, first_axis: int, axis_count: int, origin_position: int
) -> None:
    """Fill the first `axis_count` key columns of the `size` rows at `part`, around one of those rows or NO_POSITION."""
    rows = cast_pointer(part, np.int32)
    scale = source.find_scale(rows, size, first_axis, axis_count) if source.is_float64() else 1.0
    for column in range(axis_count):
        if origin_position == NO_POSITION:
            origin = source.find_origin(rows, size, first_axis + column)
        else:
            origin = source.points[rows[origin_position] * source.dimension_count + first_axis + column]
        keys = get_pointer(part, (column + 1) * source.stride)
        source.load_key_column(rows, size, first_axis + column, origin, scale, keys)


@inline_function
def _find_widest_column(source: KeySource, part: Pointer, size: int) -> int:
    """Return the key column of greatest mean absolute deviation in a sample."""
    vector_count = min(size // WIDTH, _MAX_SAMPLED_VECTORS)
    step = (size - WIDTH) // max(vector_count - 1, 1) if size > _MAX_SAMPLED_VECTORS * WIDTH else WIDTH
    weight = np.float32(1) / np.float32(vector_count * WIDTH)
    widest_column = 0
    max_deviation = np.float32(0)
    for column in range(source.dimension_count):
        keys = get_pointer(part, (column + 1) * source.stride)
        totals = deviations = full(np.float32(0))
        for index in range(vector_count):
            totals += load(keys, index * step)
        mean = reduce_sum(totals) * weight
        for index in range(vector_count):
            deviations += absolute(load(keys, index * step) - mean)
        deviation = reduce_sum(deviations) * weight
        widest_column = column if deviation > max_deviation else widest_column
        max_deviation = max(max_deviation, deviation)
    return widest_column


@jit_function
def _find_widest_axis(source: KeySource, rows: Pointer, size: int) -> int:
    """Return the axis of greatest mean absolute deviation in a sample of rows."""
    dimension_count = source.dimension_count
    sample_size = (8 if size <= 4 * WIDTH else 16 if size <= 16 * WIDTH else 64) >> (dimension_count > 4 * WIDTH)
    offsets = allocate_on_stack(np.int64, 64)
    for index in range(sample_size):
        offsets[index] = rows[get_sample_position(index, size)] * dimension_count
    widest_axis, max_deviation = 0, -1.0
    for first_axis in range(0, dimension_count, WIDTH):
        columns, count = get_pointer(source.points, first_axis), dimension_count - first_axis
        origin = load_first(columns, offsets[0], count, 0)
        totals = deviations = full_like(origin, 0)
        for index in range(sample_size):
            totals += (load_first(columns, offsets[index], count, 0) - origin) * (1 / sample_size)
        for index in range(sample_size):
            deviations += absolute(load_first(columns, offsets[index], count, 0) - origin - totals)
        # Differences that overflow give NaN.
        deviations = where(lane_indices() < count, minimum(deviations, np.inf), -1.0)
        deviation = reduce_max(deviations)
        if deviation > max_deviation:
            widest_axis = first_axis + find_lowest_bit(to_bits(deviations == deviation))
            max_deviation = deviation
    return widest_axis


@inline_function
def _find_unresolved_row(source: KeySource, part: Pointer, size: int, column: int) -> int:
    """Return the position of a row near the median whose keys equal another's only by rounding, or NO_POSITION."""
    keys, sample = get_pointer(part, (column + 1) * source.stride), allocate_on_stack(np.float32, WIDTH)
    for index in range(WIDTH):
        sample[index] = keys[get_sample_position(index, size)]
    sample_keys = load(sample, 0)
    median = reduce_max(where(count_smaller(sample_keys, sample, WIDTH) <= WIDTH // 2, sample_keys, -np.inf))
    tied_lanes = to_bits(sample_keys == median)
    if not tied_lanes & (tied_lanes - 1):
        return NO_POSITION
    first = get_sample_position(find_lowest_bit(tied_lanes), size)
    second = get_sample_position(find_lowest_bit(tied_lanes & (tied_lanes - 1)), size)
    first_point = get_pointer(source.points, cast_pointer(part, np.int32)[first] * source.dimension_count)
    second_point = get_pointer(source.points, cast_pointer(part, np.int32)[second] * source.dimension_count)
    for axis in range(source.dimension_count):
        axis_keys = get_pointer(part, (axis + 1) * source.stride)
        if axis_keys[first] == axis_keys[second] and first_point[axis] != second_point[axis]:
            return first
    return NO_POSITION


@inline_function
def select_split_keys(source: KeySource, part: Pointer, size: int) -> Pointer:
    """Return the keys of the widest axis for the `size` rows at `part`, loading them if necessary."""
    column = 0
    if source.dimension_count > MAX_KEY_COLUMNS:
        load_keys(source, part, size, _find_widest_axis(source, cast_pointer(part, np.int32), size), 1, NO_POSITION)
    elif size >= WIDTH:
        for attempt in range(2):
            column = _find_widest_column(source, part, size)
            should_check = source.is_float64() and size > _MIN_RELOADED_SIZE and attempt == 0
            origin_position = _find_unresolved_row(source, part, size, column) if should_check else NO_POSITION
            if origin_position == NO_POSITION:
                break
            load_keys(source, part, size, 0, source.dimension_count, origin_position)
    return get_pointer(part, (column + 1) * source.stride)
