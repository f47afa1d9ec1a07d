"""Partition on several threads: the largest parts in slices, the next levels part by part, then whole subtrees."""

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function, kernel
from kdnn._kernels.parallel.tasks import CONTROL_SIZE, Threads, initialize_control, is_cancelled
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import (
    allocate,
    allocate_on_stack,
    cast_pointer,
    copy_values,
    free,
    get_pointer,
    store,
)
from kdnn._kernels.simd.selection import Pivot, extract_range, get_sample_position, select_key
from kdnn._kernels.simd.vector import WIDTH, lane_indices
from kdnn._kernels.tree.partition import (
    PART_WORDS,
    Part,
    Partitioner,
    load_part,
    partition_part,
    store_part,
)
from kdnn._kernels.tree.split_keys import MAX_KEY_COLUMNS, KeySource, get_column_stride

_SLICE_LENGTH = 4096
_SLICE_STRIDE = _SLICE_LENGTH + WIDTH
_MIN_SLICED_SIZE = 8 * _SLICE_LENGTH
_MIN_ROWS_PER_TASK = 1024
_TASKS_PER_THREAD = 4
# The bracket spans four standard deviations of the sample's rank on either side of the target.
_SAMPLE_SIZE, _BRACKET_RADIUS = 2048, 90
# Words of a slice: its keys below the bracket and in it, then its counts for the pivot, and its output positions.
_BELOW_COUNT, _BRACKET_SIZE, _SMALLER_COUNT, _EQUAL_COUNT, _LEFT, _LEFT_STOP, _RIGHT, _SLICE_WORDS = range(8)


@inline_function
def _count_slices(size: int) -> int:
    return (size + _SLICE_LENGTH - 1) // _SLICE_LENGTH


@inline_function
def _load_slices(
    start: int, stop: int, control: int, partitioner: Partitioner, input_rows: np.ndarray, frame: Pointer
) -> int:
    """Fill the first buffer. `frame` holds the scale of the keys, then each axis's origin."""
    source = partitioner.source
    for offset in range(start * _SLICE_LENGTH, stop * _SLICE_LENGTH, _SLICE_LENGTH):
        size = min(partitioner.level_sizes[0] - offset, _SLICE_LENGTH)
        part = get_pointer(partitioner.first_buffer, offset)
        rows = cast_pointer(part, np.int32)
        if input_rows.size:
            copy_values(get_pointer(input_rows, offset), rows, size)
        else:
            for index in range(0, size, WIDTH):
                store(rows, index, lane_indices() + (offset + index))
        for axis in range(source.dimension_count if source.dimension_count <= MAX_KEY_COLUMNS else 0):
            source.load_key_column(
                rows, size, axis, frame[axis + 1], frame[0], get_pointer(part, (axis + 1) * source.stride)
            )
    return 0


@inline_function
def _extract_brackets(
    start: int, stop: int, control: int, keys: Pointer, size: int, bracket: Pointer, output: Pointer, slices: Pointer
) -> int:
    for index in range(start, stop):
        words, offset = get_pointer(slices, index * _SLICE_WORDS), index * _SLICE_LENGTH
        words[_BELOW_COUNT], words[_BRACKET_SIZE] = extract_range(
            get_pointer(keys, offset),
            min(size - offset, _SLICE_LENGTH),
            bracket[0],
            bracket[1],
            get_pointer(output, index * _SLICE_STRIDE),
        )
    return 0


@inline_function
def _scatter_slices(
    start: int,
    stop: int,
    control: int,
    partitioner: Partitioner,
    part: Part,
    keys: Pointer,
    key: float,
    slices: Pointer,
) -> int:
    for index in range(start, stop):
        words, offset = get_pointer(slices, index * _SLICE_WORDS), index * _SLICE_LENGTH
        slice_stop = min(part.start + offset + _SLICE_LENGTH, part.stop)
        piece = Part(0, 0, 0, part.start + offset, slice_stop, part.buffer_index, part.is_descending)
        pivot = Pivot(key, words[_SMALLER_COUNT], words[_EQUAL_COUNT])
        partitioner.scatter_rows(
            piece, get_pointer(keys, offset), pivot, words[_LEFT], words[_LEFT_STOP], words[_RIGHT], True
        )
    return 0


@inline_function
def _plan_slices(part: Part, rank: int, pivot: Pivot, bracket_keys: Pointer, slices: Pointer, scratch: Pointer) -> None:
    """Give each slice the output positions that one pass over the whole part would reach."""
    quota = rank - pivot.smaller_count
    quota = pivot.equal_count - quota if part.is_descending else quota
    left, right = part.start, part.stop
    for index in range(_count_slices(part.stop - part.start)):
        words = get_pointer(slices, index * _SLICE_WORDS)
        smaller_count, equal_count = extract_range(
            get_pointer(bracket_keys, index * _SLICE_STRIDE), words[_BRACKET_SIZE], pivot.key, pivot.key, scratch
        )
        early_count = min(quota, equal_count)
        quota -= early_count
        words[_SMALLER_COUNT] = words[_BELOW_COUNT] + smaller_count
        words[_EQUAL_COUNT] = equal_count
        left_count = words[_SMALLER_COUNT] + (equal_count - early_count if part.is_descending else early_count)
        words[_LEFT], words[_LEFT_STOP], words[_RIGHT] = left, left + left_count, right
        left += left_count
        right -= _SLICE_LENGTH - left_count


@jit_function
def _split_in_slices(threads: Threads, control: int, partitioner: Partitioner, part: Part, rank: int) -> None:
    """A sample brackets the pivot, so that the serial selection sees only about a tenth of the keys."""
    size, keys = part.stop - part.start, partitioner.get_part_keys(part)
    slice_count = _count_slices(size)
    stride = slice_count * _SLICE_STRIDE + 2 * WIDTH
    slices = allocate(np.int64, slice_count * _SLICE_WORDS)
    bracket_keys = allocate(np.float32, 4 * stride)
    candidates, scratch = get_pointer(bracket_keys, stride), get_pointer(bracket_keys, 2 * stride)
    bracket = allocate_on_stack(np.float32, 2)
    for index in range(_SAMPLE_SIZE):
        candidates[index] = keys[get_sample_position(index, size)]
    for side in range(2):
        sample_rank = min(max(rank * _SAMPLE_SIZE // size + (2 * side - 1) * _BRACKET_RADIUS, 0), _SAMPLE_SIZE - 1)
        bracket[side] = select_key(candidates, _SAMPLE_SIZE, sample_rank, scratch, stride).key
    while True:
        threads.run_task(control, slice_count, False, _extract_brackets, (keys, size, bracket, bracket_keys, slices))
        if is_cancelled(control):
            break
        below_count = candidate_count = 0
        for index in range(slice_count):
            words, piece = get_pointer(slices, index * _SLICE_WORDS), get_pointer(bracket_keys, index * _SLICE_STRIDE)
            copy_values(piece, get_pointer(candidates, candidate_count), words[_BRACKET_SIZE])
            below_count += words[_BELOW_COUNT]
            candidate_count += words[_BRACKET_SIZE]
        if below_count <= rank < below_count + candidate_count:
            pivot = select_key(candidates, candidate_count, rank - below_count, scratch, stride)
            _plan_slices(part, rank - below_count, pivot, bracket_keys, slices, scratch)
            threads.run_task(control, slice_count, False, _scatter_slices, (partitioner, part, keys, pivot.key, slices))
            break
        bracket[0], bracket[1] = -np.inf, np.inf
    free(slices)
    free(bracket_keys)


@inline_function
def _partition_parts(
    start: int, stop: int, control: int, partitioner: Partitioner, parts: Pointer, is_recursive: bool
) -> int:
    for index in range(start, stop):
        partition_part(partitioner, load_part(parts, index), is_recursive, control)
    return 0


@inline_function
def _load_buffer(threads: Threads, control: int, partitioner: Partitioner, input_rows: np.ndarray) -> None:
    source, row_count = partitioner.source, partitioner.level_sizes[0]
    sample_rows, frame = allocate_on_stack(np.int32, 64), allocate_on_stack(np.float64, WIDTH)
    if source.is_float64() and source.dimension_count <= MAX_KEY_COLUMNS:
        for index in range(64):
            position = get_sample_position(index, row_count)
            sample_rows[index] = input_rows[position] if input_rows.size else position
        frame[0] = source.find_scale(sample_rows, 64, 0, source.dimension_count)
        for axis in range(source.dimension_count):
            frame[axis + 1] = source.find_origin(sample_rows, 64, axis)
    threads.run_task(control, _count_slices(row_count), False, _load_slices, (partitioner, input_rows, frame))


@kernel
def partition_rows(
    threads: Threads,
    points: np.ndarray,
    input_rows: np.ndarray,
    level_sizes: np.ndarray,
    first_buffer: np.ndarray,
    second_buffer: np.ndarray,
) -> None:
    """Write `input_rows`, or all rows if that is empty, to the start of `second_buffer` in k-d order.

    The buffers are bytes, enough for `get_buffer_size` float32 each.
    """
    control = initialize_control(allocate_on_stack(np.int64, CONTROL_SIZE))
    row_count, top_level = level_sizes[0], level_sizes.size - 1
    partitioner = Partitioner(
        source=KeySource(get_pointer(points, 0), points.shape[1], get_column_stride(row_count)),
        level_sizes=get_pointer(level_sizes, 0),
        first_buffer=cast_pointer(get_pointer(first_buffer, 0), np.float32),
        second_buffer=cast_pointer(get_pointer(second_buffer, 0), np.float32),
    )
    _load_buffer(threads, control, partitioner, input_rows)
    max_part_count = min(_TASKS_PER_THREAD * threads.max_count, row_count // _MIN_ROWS_PER_TASK)
    max_part_count = max_part_count if threads.max_count > 1 else 1
    # The parts form a binary heap, whose root has the index 1.
    parts = allocate(np.int64, (2 * max_part_count + 2) * PART_WORDS)
    store_part(parts, 1, Part(top_level, 0, level_sizes[top_level], 0, row_count, 0, 0))
    part_count = 1
    while not is_cancelled(control):
        is_recursive = 2 * part_count > max_part_count
        is_sliced = not is_recursive and part_count < threads.max_count and row_count >= part_count * _MIN_SLICED_SIZE
        for index in range(part_count, part_count if is_recursive else 2 * part_count):
            left, right = partitioner.halve_part(load_part(parts, index))
            store_part(parts, 2 * index, left)
            store_part(parts, 2 * index + 1, right)
            if is_sliced:
                _split_in_slices(threads, control, partitioner, load_part(parts, index), left.stop - left.start)
        if not is_sliced:
            level_parts = get_pointer(parts, part_count * PART_WORDS)
            threads.run_task(control, part_count, True, _partition_parts, (partitioner, level_parts, is_recursive))
        if is_recursive:
            break
        part_count *= 2
    free(parts)
