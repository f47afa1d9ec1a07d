"""Insert and remove points: in place where that is cheaper, and otherwise by building a new index."""

from typing import Protocol

import numpy as np

from kdnn import _validation
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.tree import updates as kernels
from kdnn._kernels.tree.layout import LINKS_PER_NODE
from kdnn._kernels.tree.updates import NOT_FOUND, UpdateTables
from kdnn._parallel.worker_pool import get_threads
from kdnn._tree.index import Index, check_coordinates
from kdnn._utils.ranges import iterate_slices

# A point costs several times more to change in place than to build.
_INCREMENTAL_COST_RATIO = 6
_MAX_ALWAYS_INCREMENTAL = 64
# Update kernels cannot be interrupted, so each call gets at most this many values or nodes.
_VALUES_PER_CALL, _NODES_PER_CALL = 1 << 19, 1 << 14
_MIN_SPARE_IDS = 1024


class Update(Protocol):
    def apply_to(self, index: Index) -> Index:
        """Return the updated index: `index` itself, changed in place, or a new one."""

    def undo_changes(self, index: Index) -> Index:
        """After `apply_to(index)` raised or its result was lost, return an index of the earlier points."""


def _create_tables(index: Index) -> UpdateTables:
    """The index has had no update, so its leaves and nodes are still numbered without gaps."""
    tree, counters, level_sizes = index.tree, index.counters, index.level_sizes
    leaf_capacity, node_capacity = len(tree.ids) // WIDTH, len(tree.links) // LINKS_PER_NODE
    # Recent ids are looked up directly. Older ones may be few among many, so they are listed.
    first_recent_id = max(index.id_count - index.point_count * 3 // 2, 0)
    ids = tree.ids[: level_sizes[1] * WIDTH]
    old_ids = np.sort(ids[ids < first_recent_id])
    entry_count = len(old_ids) + index.id_count - first_recent_id + max(index.point_count, _MIN_SPARE_IDS)
    counters[kernels.FIRST_RECENT_ID] = first_recent_id
    counters[kernels.FREE_LEAF_COUNT] = leaf_capacity - level_sizes[1]
    counters[kernels.FREE_NODE_COUNT] = node_capacity - sum(level_sizes[2:])
    tables = UpdateTables(
        counters=counters,
        old_ids=old_ids,
        leaf_of_id=np.full(entry_count, NOT_FOUND, np.int32),
        parent_slots=np.empty(leaf_capacity + node_capacity, np.int64),
        free_lists=np.concatenate([np.arange(size, dtype=np.int32)[::-1] for size in (leaf_capacity, node_capacity)]),
        leaf_capacity=leaf_capacity,
    )
    first_node = 0
    for height in range(tree.height, 0, -1):
        for nodes in iterate_slices(level_sizes[height + 1], _NODES_PER_CALL):
            kernels.register_children(tree, tables, first_node + nodes.start, first_node + nodes.stop, height)
        first_node += level_sizes[height + 1]
    if index.has_reserve:
        # Load the kernel that undoes an insert now, so that undoing cannot be what fails.
        kernels.remove_points(tree, tables, old_ids[:0], tables.leaf_of_id[:0])
    return tables


def _get_tables(index: Index) -> UpdateTables:
    if index.update_tables is None:
        index.update_tables = _create_tables(index)
    return index.update_tables


def _is_cheaper_incrementally(index: Index, count: int) -> bool:
    """Compiled user code may be reading a pinned index, which must then stay as it is."""
    return (count <= _MAX_ALWAYS_INCREMENTAL or count * _INCREMENTAL_COST_RATIO < index.point_count) and not index.pins


def _count_rows_per_call(index: Index) -> int:
    return _VALUES_PER_CALL // index.tree.dimension_count + 1


def find_points(index: Index, ids: np.ndarray) -> np.ndarray:
    """Return the float64 coordinates of live ids."""
    points, leaves = np.empty((len(ids), index.tree.dimension_count)), np.empty_like(ids)
    for rows in iterate_slices(len(ids), _count_rows_per_call(index)):
        unknown = kernels.find_points(index.tree, _get_tables(index), ids[rows], points[rows], leaves[rows])
        if unknown != NOT_FOUND:
            raise KeyError(f"id {ids[rows][unknown]} is not in the tree: it was never issued, or has been removed.")
    return points


def _remove_incrementally(index: Index, ids: np.ndarray) -> None:
    scratch = np.empty(len(ids), np.int32)
    for rows in iterate_slices(len(ids), _count_rows_per_call(index)):
        kernels.remove_points(index.tree, _get_tables(index), ids[rows], scratch)


def _rebuild_with_points(
    index: Index, points: np.ndarray, ids: np.ndarray, id_count: int, workers: int | None
) -> Index:
    """Return a new index with reserved capacity, which also holds some float64 `points`."""
    threads, old_count = get_threads(workers), index.point_count
    all_points, all_ids = index.read_points(threads, len(points))
    with np.errstate(over="ignore", under="ignore"):
        if all_points.dtype == np.float32 and (points.astype(np.float32) != points).any():
            all_points[old_count:] = 0
            all_points = all_points.astype(np.float64)
    all_points[old_count:], all_ids[old_count:] = points, ids
    return Index.build(all_points, index.periods, threads, all_ids, id_count, reserve_capacity=True)


class Insertion:
    def __init__(self, points: np.ndarray, workers: int | None) -> None:
        self.points, self.workers = points.astype(np.float64, copy=False), workers
        self.first_id: int | None = None

    def apply_to(self, index: Index) -> Index:
        points, count = self.points, len(self.points)
        check_coordinates(points, "points", get_threads(self.workers, count))
        _validation.check_inside_box(points, index.periods, "points")
        _validation.check_row_count(index.point_count + count)
        self.first_id = first_id = index.id_count
        inserted_count = 0
        if index.has_reserve and _is_cheaper_incrementally(index, count):
            step, tables, stop = _count_rows_per_call(index), _get_tables(index), 0
            while inserted_count == stop < count:
                stop = min(stop + step, count)
                inserted_count += kernels.insert_points(index.tree, tables, points[inserted_count:stop])
        if inserted_count == count:
            return index
        ids = np.arange(first_id + inserted_count, first_id + count)
        return _rebuild_with_points(index, points[inserted_count:], ids, first_id + count, self.workers)

    def undo_changes(self, index: Index) -> Index:
        if self.first_id is not None and index.id_count > self.first_id:
            _remove_incrementally(index, np.arange(self.first_id, index.id_count))
            index.counters[kernels.ID_COUNT] = self.first_id
        return index


class Removal:
    def __init__(self, ids: np.ndarray, workers: int | None) -> None:
        self.ids, self.workers = ids, workers
        self.points = np.empty((0, 0))
        self.initial_count = 0

    def apply_to(self, index: Index) -> Index:
        ids = self.ids
        self.points, self.initial_count = find_points(index, ids), index.point_count
        if len(ids) > 1:
            sorted_ids = np.sort(ids)
            if (repeated_ids := sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]]).size:
                raise KeyError(f"id {repeated_ids[0]} is given twice. Pass each id once, with numpy.unique.")
        remaining_count = index.point_count - len(ids)
        # Once more points have left than remain, leaves are emptying and boxes overlap.
        needs_rebuild = index.counters.item(kernels.REMOVED_COUNT) + len(ids) > max(remaining_count, _MIN_SPARE_IDS)
        if remaining_count and not needs_rebuild and _is_cheaper_incrementally(index, len(ids)):
            _remove_incrementally(index, ids)
            return index
        threads = get_threads(self.workers)
        points, live_ids = index.read_points(threads)
        kept_rows = np.flatnonzero(np.isin(live_ids, ids, invert=True))
        return index.rebuild(points.take(kept_rows, axis=0), live_ids.take(kept_rows), threads, index.has_reserve)

    def undo_changes(self, index: Index) -> Index:
        removed_count = self.initial_count - index.point_count
        if removed_count <= 0:
            return index
        points, ids = self.points[:removed_count], self.ids[:removed_count]
        return _rebuild_with_points(index, points, ids, index.id_count, self.workers)


class Rebalancing:
    def __init__(self, workers: int | None) -> None:
        self.workers = workers

    def apply_to(self, index: Index) -> Index:
        threads = get_threads(self.workers)
        return index.rebuild(*index.read_points(threads), threads)

    def undo_changes(self, index: Index) -> Index:
        return index
