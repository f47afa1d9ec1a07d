"""Build the arrays of a tree, from points or from a known shape."""

import numpy as np

from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.simd.memory import CACHE_LINE_BYTES
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.tree.layout import LINKS_PER_NODE, TreeArrays
from kdnn._kernels.tree.packing import fill_tree
from kdnn._kernels.tree.parallel_partition import partition_rows
from kdnn._kernels.tree.split_keys import get_buffer_size
from kdnn._kernels.tree.updates import INITIAL_FILL
from kdnn._utils.memory import require_memory
from kdnn._utils.ranges import ceil_divide

ALL_ROWS = np.zeros(0, np.int32)
# As ids: each point's row index. As child starts: an even shape.
NO_INTEGERS = np.zeros(0, np.int64)

# The share of spare leaves and nodes in a tree with reserved capacity.
_RESERVE_SHARE = 0.4
# Aligning a smaller tree to cache lines takes longer than it saves.
_MIN_ALIGNED_BYTES = 1 << 13


def plan_levels(point_count: int, fill: int) -> list[int]:
    """Return the number of points, of leaves, and of nodes on each level up to the root."""
    level_sizes = [point_count, ceil_divide(point_count, fill)]
    while len(level_sizes) == 2 or level_sizes[-1] > 1:
        level_sizes.append(ceil_divide(level_sizes[-1], fill) or 1)
    return level_sizes


def _get_buffer_bytes(row_count: int, dimension_count: int) -> int:
    return 4 * get_buffer_size(row_count, dimension_count)


def sort_rows(
    points: np.ndarray,
    rows: np.ndarray,
    level_sizes: np.ndarray,
    threads: Threads,
    spare_bytes: np.ndarray | None = None,
) -> np.ndarray:
    """Return `rows`, or ALL_ROWS, in k-d order for a planned shape. `spare_bytes` may be overwritten."""
    row_count = len(rows) or len(points)
    byte_count = _get_buffer_bytes(row_count, points.shape[1])
    if spare_bytes is None or len(spare_bytes) < byte_count:
        spare_bytes = np.empty(byte_count, np.uint8)
    buffer = np.empty(byte_count, np.uint8)
    if row_count:
        partition_rows(threads, points, rows, level_sizes, spare_bytes, buffer)
    return buffer[: 4 * row_count].view(np.int32)


def _allocate_aligned(byte_count: int) -> np.ndarray:
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[offset : offset + byte_count]


def allocate_tree(
    leaf_capacity: int, node_capacity: int, dimension_count: int, height: int, dtype: np.dtype
) -> tuple[TreeArrays, np.ndarray]:
    """Return uninitialized arrays, and the bytes that they share."""
    column_bytes = dimension_count * WIDTH * dtype.itemsize
    ids_start = leaf_capacity * column_bytes
    boxes_start = ids_start + leaf_capacity * WIDTH * 8
    links_start = boxes_start + node_capacity * 2 * column_bytes
    byte_count = links_start + node_capacity * LINKS_PER_NODE * 8
    working_bytes = _get_buffer_bytes(leaf_capacity * WIDTH, dimension_count)
    require_memory(byte_count + working_bytes, "The tree", "Use kdnn.distributed.")
    memory = _allocate_aligned(byte_count) if byte_count >= _MIN_ALIGNED_BYTES else np.empty(byte_count, np.uint8)
    tree = TreeArrays(
        memory[:ids_start].view(dtype),
        memory[ids_start:boxes_start].view(np.int64),
        memory[boxes_start:links_start].view(dtype),
        memory[links_start:].view(np.int64),
        dimension_count,
        height,
    )
    return tree, memory


def build_tree(
    points: np.ndarray, ids: np.ndarray, reserve_capacity: bool, threads: Threads
) -> tuple[TreeArrays, list[int]]:
    """Return the tree and its level sizes. Neither depends on the number of threads."""
    level_sizes = plan_levels(len(points), INITIAL_FILL if reserve_capacity else WIDTH)
    leaf_capacity, node_capacity = level_sizes[1], sum(level_sizes[2:])
    if reserve_capacity:
        leaf_capacity = int(leaf_capacity * (1 + _RESERVE_SHARE)) + 2 * WIDTH
        node_capacity = int(node_capacity * (1 + _RESERVE_SHARE)) + 4
    tree, memory = allocate_tree(leaf_capacity, node_capacity, points.shape[1], len(level_sizes) - 2, points.dtype)
    size_array = np.array(level_sizes)
    rows = sort_rows(points, ALL_ROWS, size_array, threads, memory)
    fill_tree(threads, tree, points, ids, rows, size_array, NO_INTEGERS)
    return tree, level_sizes


def assemble_tree(
    points: np.ndarray, ids: np.ndarray, child_counts: list[np.ndarray], threads: Threads
) -> tuple[TreeArrays, list[int]]:
    """Return the tree of points in leaf order, given the size of each leaf and then of each node, level by level."""
    level_sizes = [len(points), *map(len, child_counts)]
    child_starts = np.concatenate(
        [np.cumulative_sum(counts, dtype=np.int64, include_initial=True) for counts in child_counts]
    )
    tree = allocate_tree(level_sizes[1], sum(level_sizes[2:]), points.shape[1], len(level_sizes) - 2, points.dtype)[0]
    fill_tree(threads, tree, points, ids, np.arange(len(points), dtype=np.int32), np.array(level_sizes), child_starts)
    return tree, level_sizes
