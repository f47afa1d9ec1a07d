"""Move points into leaves and out again, and describe each child in its parent."""

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function, kernel
from kdnn._kernels.parallel.tasks import CONTROL_SIZE, Threads, initialize_control, is_cancelled, parallel_kernel
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import allocate_on_stack, gather, get_pointer, load, load_first, prefetch, store
from kdnn._kernels.simd.vector import WIDTH, convert, lane_indices, reduce_max, reduce_min, reduce_sum, where
from kdnn._kernels.tree.layout import CHILD, COUNT, INF, MIN_ID, NO_ID, TreeArrays
from kdnn._kernels.tree.partition import get_first_child

_PREFETCH_DISTANCE = 2 * WIDTH
# Source arrays of fewer values stay in the cache, and need no prefetch.
_MIN_PREFETCHED_VALUES = 1 << 17


@inline_function
def fill_leaf(
    tree: TreeArrays, leaf: int, points: Pointer, ids: Pointer, rows: Pointer, size: int, has_ids: bool
) -> None:
    """Make a leaf hold `size` rows of `points`. Without `has_ids`, each point's id is its row index."""
    padded_rows = allocate_on_stack(np.int32, WIDTH)
    is_used = lane_indices() < size
    store(padded_rows, 0, load_first(rows, 0, size, rows[0]))
    leaf_ids = gather(ids, padded_rows, 1) if has_ids else convert(load(padded_rows, 0), np.int64)
    store(tree.get_ids(leaf), 0, where(is_used, leaf_ids, NO_ID))
    for axis in range(tree.dimension_count):
        column = gather(get_pointer(points, axis), padded_rows, tree.dimension_count)
        store(tree.get_leaf(leaf), axis * WIDTH, where(is_used, column, INF))


@inline_function
def read_leaf(tree: TreeArrays, leaf: int, points: Pointer, ids: Pointer) -> int:
    """Copy a leaf's points to consecutive rows, and return their number."""
    size, coordinates = tree.get_leaf_size(leaf), tree.get_leaf(leaf)
    for lane in range(size):
        ids[lane] = tree.get_ids(leaf)[lane]
        for axis in range(tree.dimension_count):
            points[lane * tree.dimension_count + axis] = coordinates[axis * WIDTH + lane]
    return size


@inline_function
def clear_child_entry(tree: TreeArrays, node: int, lane: int) -> None:
    links, box = get_pointer(tree.get_links(node), lane), get_pointer(tree.get_boxes(node), lane)
    links[CHILD] = links[COUNT] = 0
    links[MIN_ID] = NO_ID
    for axis in range(tree.dimension_count):
        box[2 * axis * WIDTH], box[(2 * axis + 1) * WIDTH] = INF, -INF


@jit_function
def update_child_entry(tree: TreeArrays, node: int, lane: int, child: int, is_leaf: bool) -> None:
    """Point a node's lane at `child`, and compute its count, minimum id and tight box from the child's contents."""
    links, box = get_pointer(tree.get_links(node), lane), get_pointer(tree.get_boxes(node), lane)
    links[CHILD] = child
    if is_leaf:
        links[COUNT] = tree.get_leaf_size(child)
        links[MIN_ID] = reduce_min(load(tree.get_ids(child), 0))
        lows = highs = tree.get_leaf(child)
        stride = WIDTH
    else:
        links[COUNT] = reduce_sum(load(tree.get_links(child), COUNT))
        links[MIN_ID] = reduce_min(load(tree.get_links(child), MIN_ID))
        lows, highs = tree.get_boxes(child), get_pointer(tree.get_boxes(child), WIDTH)
        stride = 2 * WIDTH
    for axis in range(tree.dimension_count):
        high = load(highs, axis * stride)
        box[2 * axis * WIDTH] = reduce_min(load(lows, axis * stride))
        box[(2 * axis + 1) * WIDTH] = reduce_max(where(high < INF, high, -INF))


@inline_function
def _get_child_start(level_sizes: np.ndarray, child_starts: np.ndarray, level: int, node: int) -> int:
    if not child_starts.size:
        return get_first_child(get_pointer(level_sizes, 0), level, node)
    for lower_level in range(1, level):
        node += level_sizes[lower_level] + 1
    return child_starts[node]


@inline_function
def _fill_nodes(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    points: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    level_sizes: np.ndarray,
    child_starts: np.ndarray,
    level: int,
) -> int:
    """Fill some nodes of one level. On level 2, fill their leaves first, while those are in the cache."""
    first_node = 0
    for higher_level in range(level + 1, level_sizes.size):
        first_node += level_sizes[higher_level]
    child_offset = first_node + level_sizes[level] if level > 2 else 0
    for node in range(start, stop):
        child = _get_child_start(level_sizes, child_starts, level, node)
        child_count = _get_child_start(level_sizes, child_starts, level, node + 1) - child
        row_start = _get_child_start(level_sizes, child_starts, 1, child) if level == 2 and child_count else 0
        for lane in range(child_count):
            if level == 2:
                size = _get_child_start(level_sizes, child_starts, 1, child + lane + 1) - row_start
                if points.size > _MIN_PREFETCHED_VALUES and row_start + _PREFETCH_DISTANCE + WIDTH <= rows.size:
                    for index in range(WIDTH):
                        prefetch(
                            points, get_pointer(rows, row_start)[_PREFETCH_DISTANCE + index] * tree.dimension_count
                        )
                leaf_rows = get_pointer(rows, row_start)
                fill_leaf(
                    tree, child + lane, get_pointer(points, 0), get_pointer(ids, 0), leaf_rows, size, ids.size > 0
                )
                row_start += size
            update_child_entry(tree, first_node + node, lane, child_offset + child + lane, level == 2)
        for lane in range(child_count, WIDTH):
            clear_child_entry(tree, first_node + node, lane)
    return 0


@kernel
def fill_tree(
    threads: Threads,
    tree: TreeArrays,
    points: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    level_sizes: np.ndarray,
    child_starts: np.ndarray,
) -> None:
    """Fill all leaves and nodes from `rows` in k-d order. Both are numbered from 0 without gaps, the root first.

    Empty `ids` stand for the row indices. `child_starts` is empty for an even shape. Otherwise it holds, for each
    level from the leaves up, the index of each node's first child and then the number of children on that level.
    """
    control = initialize_control(allocate_on_stack(np.int64, CONTROL_SIZE))
    for level in range(2, level_sizes.size):
        if not is_cancelled(control):
            arguments = tree, points, ids, rows, level_sizes, child_starts, level
            threads.run_task(control, level_sizes[level], False, _fill_nodes, arguments)


@kernel
def list_leaves(tree: TreeArrays, leaves: np.ndarray, row_starts: np.ndarray) -> int:
    """Write the leaves in depth-first order, and the number of points before each. Return the number of leaves."""
    nodes, lanes = allocate_on_stack(np.int64, WIDTH), allocate_on_stack(np.int64, WIDTH)
    nodes[0] = lanes[0] = 0
    depth = leaf_count = point_count = 0
    while depth >= 0:
        if lanes[depth] == WIDTH:
            depth -= 1
            continue
        links = get_pointer(tree.get_links(nodes[depth]), lanes[depth])
        lanes[depth] += 1
        if links[COUNT] and depth + 1 < tree.height:
            depth += 1
            nodes[depth], lanes[depth] = links[CHILD], 0
        elif links[COUNT]:
            leaves[leaf_count], row_starts[leaf_count] = links[CHILD], point_count
            leaf_count += 1
            point_count += links[COUNT]
    return leaf_count


@parallel_kernel
def read_leaves(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    leaves: np.ndarray,
    row_starts: np.ndarray,
    points: np.ndarray,
    ids: np.ndarray,
) -> int:
    for index in range(start, stop):
        row = row_starts[index]
        read_leaf(tree, leaves[index], get_pointer(points, row * tree.dimension_count), get_pointer(ids, row))
    return 0
