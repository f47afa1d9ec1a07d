"""Put row indices in k-d order, to build a tree or to sort queries in space.

The tree's shape is fixed beforehand by `level_sizes`: the number of points, then of leaves, then of nodes on each
level up. Each level divides the one below evenly. A split finds the key at the required rank, and moves the rows and
their keys from one buffer to the other. Equal keys are split by row index, so the result is the same for any threads.
"""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_function, jit_methods
from kdnn._kernels.parallel.tasks import is_cancelled
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import (
    HALF_WIDTH,
    allocate_on_stack,
    cast_pointer,
    copy_values,
    get_pointer,
    get_split_order,
    load,
    load_half,
    permute,
    store,
    store_masked,
)
from kdnn._kernels.simd.selection import Pivot, select_key
from kdnn._kernels.simd.vector import WIDTH, count_bits, find_lowest_bit, reinterpret, to_bits
from kdnn._kernels.tree.split_keys import MAX_KEY_COLUMNS, MIN_KEY, KeySource, select_split_keys

PART_WORDS = 7

_STACK_WORDS = 64 * PART_WORDS
_ROWS_BETWEEN_POLLS = 1 << 14
_HALF_LANES = 2**HALF_WIDTH - 1


class Part(NamedTuple):
    """The rows `start` to `stop` of a buffer, which belong to the nodes `first_node` to `stop_node` of one level."""

    level: int
    first_node: int
    stop_node: int
    start: int
    stop: int
    buffer_index: int
    is_descending: int  # whether the row indices descend; a split reverses the order of its right half


@inline_function
def get_first_child(level_sizes: Any, level: int, node: Any) -> Any:
    """Return the index, on the level below, of a node's first child. In Python, `node` may be an array."""
    return node * level_sizes[level - 1] // level_sizes[level]


@inline_function
def store_part(words: Pointer, index: int, part: Part) -> None:
    for field in range(PART_WORDS):
        words[index * PART_WORDS + field] = part[field]


@inline_function
def load_part(words: Pointer, index: int) -> Part:
    fields = get_pointer(words, index * PART_WORDS)
    return Part(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6])


@inline_function
def _get_next_key(key: float) -> float:
    """Return the smallest key above `key`. No key is subnormal."""
    key_bits = reinterpret(key, np.int32)
    return reinterpret(np.int32(key_bits + 1 if key > 0 else key_bits - 1), np.float32) if key else np.float32(MIN_KEY)  # type: ignore[return-value]


@inline_function
def _find_occurrence(keys: Pointer, position: int, key: float, skipped_count: int) -> int:
    """Return the position of the first `key` from `position` on that follows `skipped_count` others."""
    while True:
        equal_lanes = to_bits(load(keys, position) == key)
        if count_bits(equal_lanes) > skipped_count:
            for _ in range(skipped_count):
                equal_lanes &= equal_lanes - 1
            return position + find_lowest_bit(equal_lanes)
        skipped_count -= count_bits(equal_lanes)
        position += WIDTH


@inline_function
def _move_column(source: Pointer, offset: int, order: Vector, left_target: Pointer, right_target: Pointer) -> None:
    values = permute(load_half(source, offset), order)
    store(left_target, offset, values)
    store(right_target, offset, values)


@inline_function
def _move_lanes(
    partitioner: Any,
    source: Pointer,
    target: Pointer,
    left_lanes: int,
    size: int,
    left: int,
    right: int,
    has_space: bool,
) -> None:
    """Move up to one vector of rows. Without `has_space`, write only the lanes that belong on each side."""
    order, left_count, stride = get_split_order(left_lanes), count_bits(left_lanes), partitioner.source.stride
    left_target, right_target = get_pointer(target, left), get_pointer(target, right - HALF_WIDTH)
    for offset in range(0, partitioner.get_moved_column_count() * stride, stride):
        if has_space:
            _move_column(source, offset, order, left_target, right_target)
            continue
        values = permute(load_half(source, offset), order)
        if left_count:
            store_masked(left_target, offset, values, (1 << left_count) - 1)
        if left_count < size:
            store_masked(right_target, offset, values, _HALF_LANES & ~(_HALF_LANES >> (size - left_count)))


@jit_methods
class Partitioner(MethodTuple):
    source: KeySource
    level_sizes: Pointer
    first_buffer: Pointer
    second_buffer: Pointer

    def get_buffer(self, buffer_index: int) -> Pointer:
        return self.second_buffer if buffer_index else self.first_buffer

    def halve_part(self, part: Part) -> tuple[Part, Part]:
        """Return the halves, as they are after a split. The left half is empty if `part` is one leaf."""
        level, first_node, stop_node = part.level, part.first_node, part.stop_node
        while level > 1 and stop_node - first_node == 1:
            first_node = get_first_child(self.level_sizes, level, first_node)
            stop_node = get_first_child(self.level_sizes, level, stop_node)
            level -= 1
        middle = middle_node = (first_node + stop_node) >> 1
        for lower_level in range(level, 0, -1):
            middle = get_first_child(self.level_sizes, lower_level, middle)
        left = Part(level, first_node, middle_node, part.start, middle, 1 - part.buffer_index, part.is_descending)
        right = Part(level, middle_node, stop_node, middle, part.stop, 1 - part.buffer_index, 1 - part.is_descending)
        return left, right

    def get_moved_column_count(self) -> int:
        return self.source.dimension_count + 1 if self.source.dimension_count <= MAX_KEY_COLUMNS else 1

    def move_vectors(
        self, part: Part, keys: Pointer, start: int, stop: int, threshold: float, left: int, right: int
    ) -> int:
        """Move whole vectors of rows, those with keys below `threshold` to the left. Return the number of those.

        Each vector is stored whole on both sides, so the lanes that belong to the other side overwrite free space.
        """
        source, stride = self.get_buffer(part.buffer_index), self.source.stride
        left_target = get_pointer(self.get_buffer(1 - part.buffer_index), left)
        right_target = get_pointer(self.get_buffer(1 - part.buffer_index), right - HALF_WIDTH)
        column_count, total_left_count = self.get_moved_column_count(), 0
        for position in range(start, stop, HALF_WIDTH):
            left_lanes = to_bits(load_half(keys, position) < threshold)
            order, rows = get_split_order(left_lanes), get_pointer(source, position)
            _move_column(rows, 0, order, left_target, right_target)
            if column_count > 1:
                _move_column(rows, stride, order, left_target, right_target)
            if column_count > 2:
                _move_column(rows, 2 * stride, order, left_target, right_target)
            if column_count > 3:
                _move_column(rows, 3 * stride, order, left_target, right_target)
                for column in range(4, column_count):
                    _move_column(rows, column * stride, order, left_target, right_target)
            left_count = count_bits(left_lanes)
            left_target = get_pointer(left_target, left_count)
            right_target = get_pointer(right_target, left_count - HALF_WIDTH)
            total_left_count += left_count
        return total_left_count

    def scatter_rows(
        self, part: Part, part_keys: Pointer, pivot: Pivot, left: int, left_stop: int, right: int, is_slice: bool
    ) -> None:
        """Move the rows of `part` to the other buffer: up from `left` to `left_stop`, and the rest down from `right`.

        `pivot` counts only the part's rows. A slice must not write outside its own two ranges; a whole part may write
        anywhere between `left` and `right`.
        """
        keys, position = get_pointer(part_keys, -part.start), part.start
        right_start = right - (part.stop - part.start - (left_stop - left))
        # Keys equal to the pivot go left before `boundary` if the row indices ascend, and from it on if they descend.
        early_count = left_stop - left - pivot.smaller_count
        early_count = pivot.equal_count - early_count if part.is_descending else early_count
        boundary = part.start if early_count == 0 else part.stop
        if 0 < early_count < pivot.equal_count:
            boundary = _find_occurrence(keys, part.start, pivot.key, early_count)
        while position < part.stop:
            if is_slice:
                free_count = min(left_stop - left, right - right_start)
            else:
                free_count = right - left - (HALF_WIDTH if (right - left) % HALF_WIDTH else 0)
            length = min(free_count, boundary - position if position < boundary else free_count) & -HALF_WIDTH
            if length > 0:
                threshold = _get_next_key(pivot.key) if (position < boundary) != bool(part.is_descending) else pivot.key
                left_count = self.move_vectors(part, keys, position, position + length, threshold, left, right)
            else:
                length, vector = min(part.stop - position, HALF_WIDTH), load_half(keys, position)
                early_lanes = (1 << min(max(boundary - position, 0), HALF_WIDTH)) - 1
                left_lanes = to_bits(vector < pivot.key) | to_bits(vector == pivot.key) & (
                    early_lanes ^ -part.is_descending
                )
                left_lanes &= (1 << length) - 1
                left_count = count_bits(left_lanes)
                source = get_pointer(self.get_buffer(part.buffer_index), position)
                has_space = not is_slice and free_count >= HALF_WIDTH
                _move_lanes(
                    self, source, self.get_buffer(1 - part.buffer_index), left_lanes, length, left, right, has_space
                )
            position += length
            left += left_count
            right -= length - left_count

    def get_part_keys(self, part: Part) -> Pointer:
        rows = get_pointer(self.get_buffer(part.buffer_index), part.start)
        return select_split_keys(self.source, rows, part.stop - part.start)


@jit_function
def partition_part(partitioner: Partitioner, part: Part, is_recursive: bool, control: int) -> None:
    """Split a part once, or down to its leaves, whose rows then end in the second buffer. `control` may be 0."""
    stack = allocate_on_stack(np.int64, _STACK_WORDS)
    stack_size = 0
    while True:
        left, right = partitioner.halve_part(part)
        size = part.stop - part.start
        if left.stop > left.start:
            if size >= _ROWS_BETWEEN_POLLS and control and is_cancelled(control):
                break
            keys = partitioner.get_part_keys(part)
            scratch = get_pointer(partitioner.get_buffer(1 - part.buffer_index), part.start)
            pivot = select_key(keys, size, left.stop - left.start, scratch, partitioner.source.stride)
            partitioner.scatter_rows(part, keys, pivot, part.start, left.stop, part.stop, False)
            if not is_recursive:
                break
            store_part(stack, stack_size, right)
            stack_size += 1
            part = left
            continue
        if part.buffer_index == 0:
            rows = cast_pointer(get_pointer(partitioner.first_buffer, part.start), np.int32)
            copy_values(rows, cast_pointer(get_pointer(partitioner.second_buffer, part.start), np.int32), size)
        if not stack_size:
            break
        stack_size -= 1
        part = load_part(stack, stack_size)
