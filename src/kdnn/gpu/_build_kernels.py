"""Triton kernels that sort points along a Hilbert curve and put a binary tree of boxes over them.

Points are `[row, axis]`. A box is `[low, negated high]` by axis, so that one minimum merges two boxes. Node i has the
children 2i and 2i + 1, and the leaves are the nodes from `first_leaf` on.
"""

import triton
import triton.language as tl

NO_ID = tl.constexpr(2**31 - 1)
INF = tl.constexpr(float("inf"))
# After the box, a row of statistics has the smallest magnitude above 0, and the negated largest, which is inf for NaN.
STATISTIC_COUNT = 2


@triton.jit
def _reduce_minimum(targets, values, segments, is_one_segment):
    if is_one_segment:
        tl.atomic_min(targets + tl.max(segments), tl.min(values), sem="relaxed")
    else:
        tl.atomic_min(targets + segments, values, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def compute_statistics(points, segment_ids, statistics, count, D: tl.constexpr, BLOCK: tl.constexpr):
    """Reduce `statistics[segment]`, which start as inf. `segment_ids` ascend, or are None for one segment."""
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count - 1)
    offsets = tl.zeros([BLOCK], tl.int64)
    if segment_ids is not None:
        offsets = tl.load(segment_ids + rows) * (2 * D + 2)
    is_one_segment = tl.min(offsets) == tl.max(offsets)
    min_magnitudes, max_magnitudes = tl.full([BLOCK], INF, tl.float64), tl.zeros([BLOCK], tl.float64)
    for axis in range(D):
        values = tl.load(points + rows * D + axis).to(tl.float64)
        magnitudes = tl.where(values == values, tl.abs(values), INF)
        min_magnitudes = tl.minimum(min_magnitudes, tl.where(magnitudes > 0, magnitudes, INF))
        max_magnitudes = tl.maximum(max_magnitudes, magnitudes)
        _reduce_minimum(statistics + axis, values, offsets, is_one_segment)
        _reduce_minimum(statistics + D + axis, -values, offsets, is_one_segment)
    _reduce_minimum(statistics + 2 * D, min_magnitudes, offsets, is_one_segment)
    _reduce_minimum(statistics + 2 * D + 1, -max_magnitudes, offsets, is_one_segment)


@triton.jit(do_not_specialize=["count"])
def compute_hilbert_keys(
    points, segment_ids, statistics, keys, count, D: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
):
    """Write each point's position on a Hilbert curve through the cube around its segment, with BITS for each axis."""
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count - 1)
    boxes = statistics + tl.zeros([BLOCK], tl.int64)
    if segment_ids is not None:
        boxes += tl.load(segment_ids + rows) * (2 * D + 2)
    # Halves keep the differences finite.
    half_side = tl.zeros([BLOCK], tl.float64)
    for axis in range(D):
        half_side = tl.maximum(half_side, -tl.load(boxes + D + axis) * 0.5 - tl.load(boxes + axis) * 0.5)
    cells = ()
    for axis in tl.static_range(D):
        half_offset = tl.load(points + rows * D + axis).to(tl.float64) * 0.5 - tl.load(boxes + axis) * 0.5
        cells = cells + ((tl.where(half_side > 0, half_offset / half_side, 0.0) * ((1 << BITS) - 1)).to(tl.int32),)
    # Skilling's transform, one bit of every axis at a time, followed by Gray decoding.
    key = tl.zeros([BLOCK], tl.int64)
    for step in range(BITS):
        bit = BITS - 1 - step
        first, other_cells, lower_bits = cells[0], (), (1 << bit) - 1
        for axis in tl.static_range(D):
            is_set = (cells[axis] >> bit) & 1
            key = key * 2 + is_set
            first = first ^ (is_set * lower_bits)
            if axis > 0:
                swapped = (first ^ cells[axis]) & ((1 - is_set) * lower_bits)
                first = first ^ swapped
                other_cells = other_cells + (cells[axis] ^ swapped,)
        cells = (first,) + other_cells
    for shift in tl.static_range(6):
        key = key ^ (key >> (1 << shift))
    tl.store(keys + rows, key)


@triton.jit(do_not_specialize=["count"])
def mark_crowded_cells(points, order, keys, is_crowded, count, D: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr):
    """Mark positions in a run of more than RUN equal sorted `keys` whose point differs from the next of that run."""
    positions = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count - 1)
    key = tl.load(keys + positions)
    is_in_run = tl.load(keys + positions + RUN, mask=positions + RUN < count, other=-1) == key
    is_in_run |= tl.load(keys + positions - RUN, mask=positions >= RUN, other=-1) == key
    is_in_run &= tl.load(keys + positions + 1, mask=positions + 1 < count, other=-1) == key
    rows = tl.load(order + positions, mask=is_in_run, other=0)
    next_rows = tl.load(order + positions + 1, mask=is_in_run, other=0)
    differs = key < 0
    for axis in tl.static_range(D):
        differs |= tl.load(points + rows * D + axis) != tl.load(points + next_rows * D + axis)
    tl.store(is_crowded + positions, differs)


@triton.jit(do_not_specialize=["count", "first_leaf"])
def pack_leaves(
    source, order, points, ids, boxes, min_ids, count, first_leaf,
    D: tl.constexpr, LEAF_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Gather the points in order, padded to whole leaves with inf, and write each leaf's box and smallest id."""
    leaves = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), first_leaf - 1)
    positions = leaves[:, None] * LEAF_SIZE + tl.arange(0, LEAF_SIZE)[None, :]
    is_point, is_stored = positions < count, leaves[:, None] * LEAF_SIZE <= count
    rows = tl.load(order + positions, mask=is_point, other=NO_ID)
    tl.store(ids + positions, rows.to(tl.int32), mask=is_stored)
    tl.store(min_ids + first_leaf + leaves, tl.min(rows, 1).to(tl.int32))
    for axis in range(D):
        values = tl.load(source + rows * D + axis, mask=is_point, other=INF)
        tl.store(points + positions * D + axis, values, mask=is_stored)
        tl.store(boxes + (first_leaf + leaves) * (2 * D) + axis, tl.min(values, 1))
        tl.store(boxes + (first_leaf + leaves) * (2 * D) + D + axis, tl.min(tl.where(is_point, -values, INF), 1))


@triton.jit(do_not_specialize=["first_child"])
def merge_levels(boxes, min_ids, first_child, D: tl.constexpr, LEVEL_COUNT: tl.constexpr):
    """Fill LEVEL_COUNT levels above the one that starts at node `first_child`. Each program has one subtree."""
    lanes = tl.arange(0, 1 << (LEVEL_COUNT - 1))
    for level in range(1, LEVEL_COUNT + 1):
        first_node, width = first_child >> level, 1 << (LEVEL_COUNT - level)
        nodes = first_node + tl.program_id(0).to(tl.int64) * width + lanes
        is_node = (lanes < width) & (nodes < 2 * first_node)
        left_ids, right_ids = tl.load(min_ids + 2 * nodes, mask=is_node), tl.load(min_ids + 2 * nodes + 1, mask=is_node)
        tl.store(min_ids + nodes, tl.minimum(left_ids, right_ids), mask=is_node)
        for side in tl.static_range(2 * D):
            left = tl.load(boxes + nodes * (4 * D) + side, mask=is_node)
            right = tl.load(boxes + nodes * (4 * D) + 2 * D + side, mask=is_node)
            tl.store(boxes + nodes * (2 * D) + side, tl.minimum(left, right), mask=is_node)
        tl.debug_barrier()
