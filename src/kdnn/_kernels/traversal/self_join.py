"""All pairs of a tree's points within a radius, from one traversal for each leaf instead of each point.

A pair is found once, from the leaf with the lower index, and is stored as one key: lower id << id_bits | higher id.
"""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.distance.axis_distance import compute_interval_distance
from kdnn._kernels.parallel.atomics import atomic_load, fetch_add
from kdnn._kernels.parallel.tasks import is_cancelled, parallel_kernel
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.memory import allocate, allocate_on_stack, copy_values, free, get_pointer, load
from kdnn._kernels.simd.vector import (
    WIDTH,
    convert,
    find_lowest_bit,
    reduce_max,
    reduce_min,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import CHILD, INF, ROOT, STACK_SIZE, TreeArrays, load_box_sides

# Each thread collects this many keys before it reserves space in the output.
_BLOCK_LENGTH = 1024
_BLOCK_CAPACITY = _BLOCK_LENGTH + (WIDTH + 1) * WIDTH
_LEAVES_BETWEEN_POLLS = 1 << 12


@jit_methods
class _BoxToBoxes(MethodTuple):
    boxes: Pointer
    extent: Pointer  # [axis, low or high]

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        low, high = load_box_sides(self.boxes, axis)
        return compute_interval_distance(
            low, high, self.extent[2 * axis], self.extent[2 * axis + 1], periods, axis, 1.0
        )


@jit_methods
class _PointsToBox(MethodTuple):
    leaf: Pointer
    box: Pointer  # one lane of a node's boxes

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        points = convert(load(self.leaf, axis * WIDTH), np.float64)
        low, high = self.box[2 * axis * WIDTH], self.box[(2 * axis + 1) * WIDTH]
        return compute_interval_distance(low, high, points, points, periods, axis, 1.0)


@jit_methods
class PairOutput(MethodTuple):
    keys: np.ndarray  # in any order; what does not fit is only counted
    cursor: np.ndarray  # one int64: the number of pairs
    id_bits: int
    max_count: int  # the search stops early once it has counted more

    def append_block(self, block: Pointer, size: int) -> None:
        start = fetch_add(get_pointer(self.cursor, 0), 0, size)
        if start + size <= self.keys.size:
            copy_values(block, get_pointer(self.keys, start), size)


@jit_methods
class _LeafJoin(MethodTuple):
    tree: TreeArrays
    metric: Any
    bound: float
    mask: np.ndarray
    output: PairOutput
    points: Pointer  # [lane, axis] of the current leaf, float64
    extent: Pointer
    block: Pointer

    def get_lanes(self, leaf: int) -> int:
        return self.tree.get_unmasked_lanes(leaf, self.mask) if self.mask.size else self.tree.get_point_lanes(leaf)

    def load_leaf(self, leaf: int) -> None:
        dimension_count, coordinates = self.tree.dimension_count, self.tree.get_leaf(leaf)
        for axis in range(dimension_count):
            column = load(coordinates, axis * WIDTH)
            self.extent[2 * axis] = reduce_min(column)
            self.extent[2 * axis + 1] = reduce_max(where(column < INF, column, -INF))
            for lane in range(WIDTH):
                self.points[lane * dimension_count + axis] = coordinates[axis * WIDTH + lane]

    def join_leaves(self, leaf: int, lanes: int, other_leaf: int, block_size: int) -> int:
        """Append the pairs of some lanes of the current leaf with another leaf. Return the new size of the block."""
        tree = self.tree
        other_lanes = self.get_lanes(other_leaf)
        # Bit 16 i + j is set if lane i of this leaf and lane j of the other are a pair.
        hit_words = allocate_on_stack(np.int64, 4)
        hit_words[0] = hit_words[1] = hit_words[2] = hit_words[3] = 0
        while lanes:
            lane = find_lowest_bit(lanes)
            lanes &= lanes - 1
            point = get_pointer(self.points, lane * tree.dimension_count)
            reduced = self.metric.measure_points(tree.get_leaf(other_leaf), point, tree.dimension_count, INF)
            hits = to_bits(reduced <= self.bound) & other_lanes & (-2 << lane if other_leaf == leaf else -1)
            hit_words[lane >> 2] |= hits << WIDTH * (lane & 3)
        word_bits = 0
        for word in range(4):
            word_bits |= (hit_words[word] != 0) << word
        while word_bits:
            word = find_lowest_bit(word_bits)
            word_bits &= word_bits - 1
            hits, ids = np.uint64(hit_words[word]), get_pointer(tree.get_ids(leaf), 4 * word)
            while hits:
                bit = find_lowest_bit(hits)
                hits &= hits - np.uint64(1)
                point_id, other_id = ids[bit >> 4], tree.get_ids(other_leaf)[bit & (WIDTH - 1)]
                self.block[block_size] = min(point_id, other_id) << self.output.id_bits | max(point_id, other_id)
                block_size += 1
        if block_size < _BLOCK_LENGTH:
            return block_size
        self.output.append_block(self.block, block_size)
        return 0

    def join_with_tree(self, leaf: int, block_size: int) -> tuple[int, int]:
        """Return the new size of the block, and the number of leaves visited."""
        tree, current_lanes = self.tree, self.get_lanes(leaf)
        stack = allocate_on_stack(np.int64, STACK_SIZE)
        stack[0] = ROOT * WIDTH + tree.height
        stack_size, leaf_count = 1, 0
        self.load_leaf(leaf)
        while stack_size:
            stack_size -= 1
            node, height = stack[stack_size] >> 4, stack[stack_size] & (WIDTH - 1)
            boxes, links = tree.get_boxes(node), tree.get_links(node)
            hits = to_bits(
                self.metric.measure_offsets(_BoxToBoxes(boxes, self.extent), tree.dimension_count, INF) <= self.bound
            )
            hits &= to_bits(load(links, CHILD) >= leaf) if height == 1 else -1
            while hits:
                lane = find_lowest_bit(hits)
                hits &= hits - 1
                if height > 1:
                    stack[stack_size] = links[CHILD + lane] * WIDTH + height - 1
                    stack_size += 1
                    continue
                offsets = _PointsToBox(tree.get_leaf(leaf), get_pointer(boxes, lane))
                lanes = current_lanes & to_bits(
                    self.metric.measure_offsets(offsets, tree.dimension_count, INF) <= self.bound
                )
                block_size = self.join_leaves(leaf, lanes, links[CHILD + lane], block_size)
                leaf_count += 1
        return block_size, leaf_count


@parallel_kernel
def find_pairs(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    metric: Metric,
    radius: float,
    mask: np.ndarray,
    leaves: np.ndarray,
    output: PairOutput,
) -> int:
    """An item is an entry of `leaves`. The metric must have `supports_filters`."""
    buffer = allocate(np.float64, (WIDTH + 2) * tree.dimension_count)
    join = _LeafJoin(
        tree=tree,
        metric=metric,
        bound=metric.reduce_radius(radius),
        mask=mask,
        output=output,
        points=buffer,
        extent=get_pointer(buffer, WIDTH * tree.dimension_count),
        block=allocate_on_stack(np.int64, _BLOCK_CAPACITY),
    )
    block_size = unpolled_count = 0
    for index in range(start, stop):
        if (unpolled_count > _LEAVES_BETWEEN_POLLS or index == start) and (
            atomic_load(get_pointer(output.cursor, 0), 0) > output.max_count or is_cancelled(control)
        ):
            break
        block_size, leaf_count = join.join_with_tree(leaves[index], block_size)
        unpolled_count = leaf_count + unpolled_count * (unpolled_count <= _LEAVES_BETWEEN_POLLS)
    output.append_block(join.block, block_size)
    free(buffer)
    return 0
