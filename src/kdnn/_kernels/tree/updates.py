"""Insert and remove points in place.

A point goes to the nearest child at each level. When its leaf is full, the lowest ancestor with free lanes rebuilds
its full child as several, so all leaves stay at one depth. When no ancestor can, the insert stops, and the caller
rebuilds the tree. The tree is valid whenever a kernel returns.
"""

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_function, jit_methods, kernel
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import (
    allocate,
    allocate_on_stack,
    cast_pointer,
    free,
    get_item_size,
    get_pointer,
    load,
    prefetch,
)
from kdnn._kernels.simd.vector import (
    ALL_LANES,
    WIDTH,
    count_bits,
    find_lowest_bit,
    from_bits,
    full_like,
    maximum,
    reduce_min,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import CHILD, COUNT, INF, MAX_HEIGHT, MIN_ID, NO_ID, ROOT, STACK_SIZE, TreeArrays
from kdnn._kernels.tree.packing import clear_child_entry, fill_leaf, read_leaf, update_child_entry
from kdnn._kernels.tree.partition import Part, Partitioner, get_first_child, partition_part
from kdnn._kernels.tree.split_keys import (
    MAX_KEY_COLUMNS,
    NO_POSITION,
    KeySource,
    get_buffer_size,
    get_column_stride,
    load_keys,
)
from kdnn._kernels.tree.value_range import count_unsafe_in_buffer, is_in_safe_range

# The lanes that a tree with reserved capacity fills when it is built.
INITIAL_FILL = 12
NOT_FOUND = -1
# Indices of a tree's counters.
ID_COUNT, POINT_COUNT, UNSAFE_COUNT, REMOVED_COUNT, FIRST_RECENT_ID, FREE_LEAF_COUNT, FREE_NODE_COUNT = range(7)
COUNTER_COUNT = 7

# A larger subtree is not rebuilt in place, as that cannot be interrupted.
_MAX_REBUILT_VALUES = 1 << 24
_MAX_LEVEL_COUNT = MAX_HEIGHT + 2
_PREFETCH_DISTANCE = 8


@jit_methods
class UpdateTables(MethodTuple):
    """What updates need beyond the tree. In `parent_slots` and `free_lists`, the nodes follow the leaves."""

    counters: np.ndarray
    old_ids: np.ndarray  # ascending: the ids below counters[FIRST_RECENT_ID] that were live when the tables were made
    leaf_of_id: np.ndarray  # the leaf, or NOT_FOUND, of each old id and then of every recent one
    parent_slots: np.ndarray  # the child slot that describes each leaf and node
    free_lists: np.ndarray  # two stacks: unused leaves, and unused nodes
    leaf_capacity: int

    def find_id_entry(self, point_id: int) -> int:
        """Return the index of `point_id` in `leaf_of_id`, or NOT_FOUND."""
        if point_id >= self.counters[FIRST_RECENT_ID]:
            return self.old_ids.size + point_id - self.counters[FIRST_RECENT_ID]
        low, high = 0, self.old_ids.size
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if self.old_ids[middle] < point_id else (low, middle)
        return low if low < self.old_ids.size and self.old_ids[low] == point_id else NOT_FOUND

    def get_free_list_location(self, height: int) -> tuple[int, int]:
        """Return where leaves (height 0) or nodes start in the tables, and the counter of their free list."""
        return (self.leaf_capacity, FREE_NODE_COUNT) if height else (0, FREE_LEAF_COUNT)

    def pop_free(self, height: int) -> int:
        offset, counter = self.get_free_list_location(height)
        self.counters[counter] -= 1
        return self.free_lists[offset + self.counters[counter]]

    def push_free(self, node: int, height: int) -> None:
        offset, counter = self.get_free_list_location(height)
        self.free_lists[offset + self.counters[counter]] = node
        self.counters[counter] += 1

    def register_child(self, tree: TreeArrays, node: int, lane: int, child: int, height: int) -> None:
        """Record the parent of a child of some height and, for a leaf, the ids that it holds."""
        self.parent_slots[self.get_free_list_location(height)[0] + child] = node * WIDTH + lane
        for index in range(0 if height else tree.get_leaf_size(child)):
            self.leaf_of_id[self.find_id_entry(tree.get_ids(child)[index])] = child


@kernel
def register_children(tree: TreeArrays, tables: UpdateTables, first_node: int, stop_node: int, height: int) -> None:
    """Enter the children of a range of nodes of one height in new tables."""
    for node in range(first_node, stop_node):
        links = tree.get_links(node)
        for lane in range(WIDTH):
            if links[COUNT + lane]:
                tables.register_child(tree, node, lane, links[CHILD + lane], height - 1)


@inline_function
def _select_child(tree: TreeArrays, node: int, point: Pointer) -> int:
    """Return the lane whose box grows least; among equals, the one with the fewest points."""
    boxes = tree.get_boxes(node)
    growth = full_like(load(boxes, 0), 0)
    for axis in range(tree.dimension_count):
        low, high = load(boxes, 2 * axis * WIDTH), load(boxes, (2 * axis + 1) * WIDTH)
        growth += maximum(maximum(low - point[axis], point[axis] - high), 0.0)
    min_growth = reduce_min(growth)
    tied_lanes = to_bits(growth == min_growth)
    if tied_lanes & (tied_lanes - 1) or min_growth == INF:
        counts = load(tree.get_links(node), COUNT)
        counts = where(from_bits(tied_lanes & to_bits(counts > 0)), counts, NO_ID)
        tied_lanes = to_bits(counts == reduce_min(counts))
    return find_lowest_bit(tied_lanes)


@inline_function
def _extract_subtree(
    tree: TreeArrays, tables: UpdateTables, node: int, height: int, points: Pointer, ids: Pointer
) -> None:
    """Copy a subtree's points out, and free its leaves and nodes."""
    stack = allocate_on_stack(np.int64, STACK_SIZE)
    stack[0] = node * WIDTH + height
    stack_size, row = 1, 0
    while stack_size:
        stack_size -= 1
        node, height = divmod(stack[stack_size], WIDTH)
        tables.push_free(node, height)
        if height == 0:
            row += read_leaf(tree, node, get_pointer(points, row * tree.dimension_count), get_pointer(ids, row))
            continue
        for lane in range(WIDTH):
            if tree.get_links(node)[COUNT + lane]:
                stack[stack_size] = tree.get_links(node)[CHILD + lane] * WIDTH + height - 1
                stack_size += 1


@inline_function
def _attach_child(tree: TreeArrays, tables: UpdateTables, node: int, lane: int, child: int, height: int) -> None:
    update_child_entry(tree, node, lane, child, height == 0)
    tables.register_child(tree, node, lane, child, height)


@inline_function
def _sort_rows(tree: TreeArrays, points: Pointer, level_sizes: Pointer, root: Part, buffers: Pointer) -> Pointer:
    size, dimension_count = root.stop, tree.dimension_count
    buffer_size = get_buffer_size(size, dimension_count)
    source = KeySource(points, dimension_count, get_column_stride(size))
    for row in range(size):
        cast_pointer(buffers, np.int32)[row] = row
    load_keys(source, buffers, size, 0, dimension_count if dimension_count <= MAX_KEY_COLUMNS else 0, NO_POSITION)
    partitioner = Partitioner(source, level_sizes, buffers, get_pointer(buffers, buffer_size))
    partition_part(partitioner, root, True, 0)
    return cast_pointer(partitioner.second_buffer, np.int32)


@jit_function
def _rebuild_subtree(
    tree: TreeArrays, tables: UpdateTables, slot: int, height: int, point: Pointer, point_id: int
) -> bool:
    """Rebuild the child in `slot`, with one more point, as one or more children. Return False if they do not fit."""
    node, lane = divmod(slot, WIDTH)
    dimension_count, links = tree.dimension_count, tree.get_links(node)
    level_sizes = allocate_on_stack(np.int64, _MAX_LEVEL_COUNT)
    size = level_sizes[0] = links[COUNT + lane] + 1
    node_count = 0
    for level in range(1, height + 2):
        level_sizes[level] = (level_sizes[level - 1] + INITIAL_FILL - 1) // INITIAL_FILL
        node_count += level_sizes[level] * (level > 1)
    free_lanes = ~tree.get_child_lanes(node) & ALL_LANES | 1 << lane
    if level_sizes[height + 1] > count_bits(free_lanes) or size * dimension_count > _MAX_REBUILT_VALUES:
        return False
    if level_sizes[1] > tables.counters[FREE_LEAF_COUNT] or node_count > tables.counters[FREE_NODE_COUNT]:
        return False
    # Everything is allocated before anything changes.
    root = Part(height + 1, 0, level_sizes[height + 1], 0, size, 0, 0)
    points = allocate(tree.coordinates.dtype, size * dimension_count)
    ids = allocate(np.int64, size)
    buffers = allocate(np.float32, 2 * get_buffer_size(size, dimension_count))
    _extract_subtree(tree, tables, links[CHILD + lane], height, points, ids)
    for axis in range(dimension_count):
        points[(size - 1) * dimension_count + axis] = point[axis]
    ids[size - 1] = point_id
    rows = _sort_rows(tree, points, level_sizes, root, buffers)
    children = cast_pointer(buffers, np.int32)
    for index in range(level_sizes[1]):
        children[index] = tables.pop_free(0)
        start, stop = get_first_child(level_sizes, 1, index), get_first_child(level_sizes, 1, index + 1)
        fill_leaf(tree, children[index], points, ids, get_pointer(rows, start), stop - start, True)
    for level in range(2, height + 2):
        for index in range(level_sizes[level]):
            parent = tables.pop_free(1)
            start, stop = get_first_child(level_sizes, level, index), get_first_child(level_sizes, level, index + 1)
            for child_lane in range(stop - start):
                _attach_child(tree, tables, parent, child_lane, children[start + child_lane], level - 2)
            for child_lane in range(stop - start, WIDTH):
                clear_child_entry(tree, parent, child_lane)
            children[index] = parent
    clear_child_entry(tree, node, lane)
    for index in range(level_sizes[height + 1]):
        _attach_child(tree, tables, node, find_lowest_bit(free_lanes), children[index], height)
        free_lanes &= free_lanes - 1
    free(points)
    free(ids)
    free(buffers)
    return True


@inline_function
def _find_paths(tree: TreeArrays, points: Pointer, point_count: int, paths: Pointer) -> None:
    """Write the child slots from the root to a leaf for some points. Descending together overlaps cache misses."""
    for depth in range(tree.height):
        for index in range(point_count):
            path = get_pointer(paths, index * MAX_HEIGHT)
            node = tree.get_links(path[depth - 1] >> 4)[CHILD + (path[depth - 1] & 15)] if depth else ROOT
            lane = _select_child(tree, node, get_pointer(points, index * tree.dimension_count))
            path[depth] = node * WIDTH + lane
            child = tree.get_links(node)[CHILD + lane]
            if depth + 1 < tree.height:
                tree.prefetch_node(child)
                tree.prefetch_links(child, COUNT)
            else:
                tree.prefetch_leaf(child)
                tree.prefetch_ids(child)


@inline_function
def _insert_point(tree: TreeArrays, tables: UpdateTables, path: Pointer, point: Pointer, point_id: int) -> int:
    """Return the number of slots on `path` that remain valid, or NOT_FOUND if the point does not fit."""
    depth = tree.height
    leaf = tree.get_links(path[depth - 1] >> 4)[CHILD + (path[depth - 1] & 15)]
    size = tree.get_links(path[depth - 1] >> 4)[COUNT + (path[depth - 1] & 15)]
    if size < WIDTH:
        tree.get_ids(leaf)[size] = point_id
        tables.leaf_of_id[tables.find_id_entry(point_id)] = leaf
        for axis in range(tree.dimension_count):
            tree.get_leaf(leaf)[axis * WIDTH + size] = point[axis]
    else:
        depth -= 1
        while not _rebuild_subtree(tree, tables, path[depth], tree.height - 1 - depth, point, point_id):
            depth -= 1
            if depth < 0:
                return NOT_FOUND
    for ancestor_depth in range(depth):
        node, lane = divmod(path[ancestor_depth], WIDTH)
        tree.get_links(node)[COUNT + lane] += 1
        for axis in range(tree.dimension_count):
            box = get_pointer(tree.get_boxes(node), 2 * axis * WIDTH + lane)
            box[0], box[WIDTH] = min(box[0], point[axis]), max(box[WIDTH], point[axis])
    return depth


@inline_function
def _can_insert(tree: TreeArrays, tables: UpdateTables, point: Pointer) -> bool:
    is_rounded = False
    for axis in range(tree.dimension_count if get_item_size(tree.coordinates) == 4 else 0):
        is_rounded |= np.float32(point[axis]) != point[axis]
    has_entry = tables.find_id_entry(tables.counters[ID_COUNT]) < tables.leaf_of_id.size
    return has_entry and not is_rounded and tables.counters[POINT_COUNT] > 0


@kernel
def insert_points(tree: TreeArrays, tables: UpdateTables, points: np.ndarray) -> int:
    """Give float64 rows the next ids, until one needs a larger or a float64 tree. Return the number inserted."""
    counters, dimension_count = tables.counters, tree.dimension_count
    paths = allocate_on_stack(np.int64, STACK_SIZE)
    paths_start = paths_stop = 0
    for row in range(points.shape[0]):
        point = get_pointer(points, row * dimension_count)
        if not _can_insert(tree, tables, point):
            return row
        if row == paths_stop:
            paths_start, paths_stop = row, min(row + _PREFETCH_DISTANCE, points.shape[0])
            _find_paths(tree, point, paths_stop - row, paths)
        path = get_pointer(paths, (row - paths_start) * MAX_HEIGHT)
        valid_depth = _insert_point(tree, tables, path, point, counters[ID_COUNT])
        if valid_depth == NOT_FOUND:
            return row
        for later_row in range(row + 1, paths_stop if valid_depth < tree.height else 0):
            later_path = get_pointer(paths, (later_row - paths_start) * MAX_HEIGHT)
            if later_path[valid_depth] == path[valid_depth]:
                _find_paths(tree, get_pointer(points, later_row * dimension_count), 1, later_path)
        counters[ID_COUNT] += 1
        counters[POINT_COUNT] += 1
        counters[UNSAFE_COUNT] += (
            count_unsafe_in_buffer(point, dimension_count) if get_item_size(tree.coordinates) == 8 else 0
        )
    return points.shape[0]


@inline_function
def _find_leaf(tables: UpdateTables, point_id: int) -> int:
    entry = tables.find_id_entry(point_id) if point_id < tables.counters[ID_COUNT] else NOT_FOUND
    return NOT_FOUND if entry == NOT_FOUND else int(tables.leaf_of_id[entry])


@inline_function
def _find_lane(tree: TreeArrays, leaf: int, point_id: int) -> int:
    return find_lowest_bit(to_bits(load(tree.get_ids(leaf), 0) == point_id))


@kernel
def find_points(tree: TreeArrays, tables: UpdateTables, ids: np.ndarray, points: np.ndarray, leaves: np.ndarray) -> int:
    """Write the float64 coordinates and the leaf of each id. Return the index of the first unknown id, or NOT_FOUND."""
    for index in range(ids.size):
        leaves[index] = _find_leaf(tables, ids[index])
        if leaves[index] == NOT_FOUND:
            return index
    for index in range(ids.size):
        tree.prefetch_leaf(leaves[min(index + _PREFETCH_DISTANCE, ids.size - 1)])
        tree.prefetch_ids(leaves[min(index + _PREFETCH_DISTANCE, ids.size - 1)])
        point = get_pointer(tree.get_leaf(leaves[index]), _find_lane(tree, leaves[index], ids[index]))
        for axis in range(tree.dimension_count):
            get_pointer(points, index * tree.dimension_count)[axis] = point[axis * WIDTH]
    return NOT_FOUND


@inline_function
def _remove_from_leaf(tree: TreeArrays, tables: UpdateTables, leaf: int, point_id: int) -> None:
    """The leaf's last point takes the free lane."""
    coordinates, ids = tree.get_leaf(leaf), tree.get_ids(leaf)
    lane, last_lane = _find_lane(tree, leaf, point_id), tree.get_leaf_size(leaf) - 1
    ids[lane] = ids[last_lane]
    ids[last_lane] = NO_ID
    for axis in range(tree.dimension_count):
        tables.counters[UNSAFE_COUNT] -= not is_in_safe_range(abs(np.float64(coordinates[axis * WIDTH + lane])))
        coordinates[axis * WIDTH + lane] = coordinates[axis * WIDTH + last_lane]
        coordinates[axis * WIDTH + last_lane] = INF
    tables.leaf_of_id[tables.find_id_entry(point_id)] = NOT_FOUND


@kernel
def remove_points(tree: TreeArrays, tables: UpdateTables, ids: np.ndarray, changed_nodes: np.ndarray) -> None:
    """Remove distinct, live ids, and then update each changed leaf and node once, level by level.

    `changed_nodes` is int32 scratch space with one entry for each id. Nothing is allocated, so this cannot fail.
    """
    changed_count = 0
    for index in range(ids.size):
        prefetched_leaf = _find_leaf(tables, ids[min(index + _PREFETCH_DISTANCE, ids.size - 1)])
        tree.prefetch_leaf(prefetched_leaf)
        tree.prefetch_ids(prefetched_leaf)
        prefetch(tables.parent_slots, prefetched_leaf)
        leaf = _find_leaf(tables, ids[index])
        _remove_from_leaf(tree, tables, leaf, ids[index])
        changed_count = _mark_changed(tables, leaf, 0, changed_nodes, changed_count)
    for height in range(tree.height):
        offset, parent_count = tables.get_free_list_location(height)[0], 0
        for index in range(changed_count):
            prefetched_node = ~tables.parent_slots[offset + changed_nodes[min(index + 4, changed_count - 1)]] >> 4
            tree.prefetch_node(prefetched_node)
            tree.prefetch_links(prefetched_node, COUNT)
            tree.prefetch_links(prefetched_node, MIN_ID)
            child = int(changed_nodes[index])
            slot = tables.parent_slots[offset + child] = ~tables.parent_slots[offset + child]
            node, lane = divmod(slot, WIDTH)
            update_child_entry(tree, node, lane, child, height == 0)
            if tree.get_links(node)[COUNT + lane] == 0:
                tables.push_free(child, height)
            if height + 1 < tree.height:
                parent_count = _mark_changed(tables, node, height + 1, changed_nodes, parent_count)
        changed_count = parent_count
    tables.counters[POINT_COUNT] -= ids.size
    tables.counters[REMOVED_COUNT] += ids.size


@inline_function
def _mark_changed(tables: UpdateTables, node: int, height: int, changed_nodes: np.ndarray, changed_count: int) -> int:
    """Append a leaf or node unless it is listed already, which its complemented parent slot shows."""
    slot = get_pointer(tables.parent_slots, tables.get_free_list_location(height)[0] + node)
    is_new = slot[0] >= 0
    if is_new:
        slot[0] = ~slot[0]
        changed_nodes[changed_count] = node
    return changed_count + is_new
