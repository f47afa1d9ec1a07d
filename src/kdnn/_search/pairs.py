"""Searches whose queries are the points of a tree."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kdnn import _validation
from kdnn._kernels.pair_sorting import sort_pair_keys
from kdnn._kernels.protocols import Metric
from kdnn._kernels.traversal.self_join import PairOutput, find_pairs
from kdnn._neighborhoods import Neighborhoods
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.query_batch import NO_LIMIT, NO_MASK, wrap_into_box
from kdnn._search.radius import (
    OutputOptions,
    RadiusOptions,
    RadiusQuery,
    require_result_memory,
    search_radius,
)
from kdnn._tree.index import Index, compute_ranks
from kdnn._tree.locking import LockedIndex
from kdnn._utils.memory import fits_in_memory, get_available_memory
from kdnn._utils.ranges import iterate_slices

_PAIRS_PER_BATCH = 1 << 19
_FIRST_SLICE_LENGTH, _SLICE_GROWTH_FACTOR = 1 << 10, 4
_MAX_CACHED_POINT_COUNT = 127
# Sorting the self-join's pairs takes a step for each id ever issued.
_MAX_IDS_PER_POINT = 16
_MAX_JOINED_AXES, _MIN_SCANNED_POINT_COUNT, _MIN_POINTS_PER_THREAD = 8, 512, 256
# The self-join's buffer has a default size for small trees, and otherwise a multiple of an estimate from a sample.
_DEFAULT_PAIRS_PER_POINT, _MIN_SAMPLED_POINT_COUNT, _SAMPLE_STEP, _BUFFER_RATIO = 64, 2048, 37, 1.5
# A smaller tree counts all its pairs within a second, so it needs no limit at which to stop early.
_MIN_LIMITED_POINT_COUNT = 1 << 15


class PointSnapshot(NamedTuple):
    """A copy of a tree's live points, so that a search of two trees never locks both."""

    coordinates: np.ndarray
    ids: np.ndarray
    id_count: int
    periods: np.ndarray | None
    is_in_leaf_order: bool  # otherwise it has a row for each id, in order


def take_snapshot(index: Index, workers: int | None, mask: Any = None) -> PointSnapshot:
    if mask is None and index.point_count == index.id_count <= _MAX_CACHED_POINT_COUNT:
        return PointSnapshot(
            index.get_data(), index.get_cached_array(Index.list_ids), index.id_count, index.periods, False
        )
    points, ids = index.read_points(get_threads(workers))
    if mask is not None:
        is_kept = _validation.as_mask(mask, index.id_count)[ids]
        points, ids = points[is_kept], ids[is_kept]
    return PointSnapshot(points, ids, index.id_count, index.periods, True)


def match_periods(index: Index, periods: np.ndarray | None, workers: int | None) -> Index:
    """Return the index in the box of `periods`. As in SciPy, the tree whose method was called decides that box."""
    if index.periods is periods or not index.point_count or np.array_equal(index.periods, periods):  # type: ignore[arg-type]
        return index
    threads = get_threads(workers)
    points, ids = index.read_points(threads)
    points = points if periods is None else wrap_into_box(points, periods, threads)
    return Index.build(points, periods, threads, ids, index.id_count)


def search_snapshot(
    index: Index, snapshot: PointSnapshot, radius: float, output: OutputOptions, options: RadiusOptions
) -> tuple[Neighborhoods, int]:
    """Return a list for each id of `snapshot`, and the number of ids that `index` has issued."""
    index = match_periods(index, snapshot.periods, options.workers)
    if not snapshot.is_in_leaf_order:
        return search_radius(index, snapshot.coordinates, radius, output, options), index.id_count
    query = RadiusQuery.for_points(index, snapshot.coordinates, radius, options, is_sorted=True)
    lists = query.list_points(output, compute_ranks(snapshot.ids, snapshot.id_count))
    neighborhoods = lists.to_neighborhoods(output.has_distances, query.threads)
    if len(snapshot.ids) < snapshot.id_count:
        # A removed id gets an empty list.
        neighborhoods.offsets = lists.offsets[np.searchsorted(np.sort(snapshot.ids), np.arange(snapshot.id_count + 1))]
    return neighborhoods, index.id_count


def _list_leaves(index: Index) -> np.ndarray:
    return index.list_leaves()[0]


def _join_leaves(
    index: Index, metric: Metric, radius: float, bytes_per_pair: int, options: RadiusOptions
) -> np.ndarray:
    leaves, point_count = index.get_cached_array(_list_leaves), index.point_count
    threads = get_threads(options.workers, point_count // _MIN_POINTS_PER_THREAD)
    mask = NO_MASK if options.mask is None else _validation.as_mask(options.mask, index.id_count)
    id_bits, max_count = index.id_count.bit_length(), NO_LIMIT

    def find_keys(leaves: np.ndarray, capacity: int) -> tuple[np.ndarray, int]:
        output = PairOutput(np.empty(capacity, np.int64), np.zeros(1, np.int64), id_bits, max_count)
        find_pairs(threads, len(leaves), index.tree, metric, radius, mask, leaves, output)
        return output.keys, output.cursor.item()

    capacity = _DEFAULT_PAIRS_PER_POINT * point_count
    if point_count >= _MIN_SAMPLED_POINT_COUNT:
        max_count = (
            int(get_available_memory() / bytes_per_pair) if point_count >= _MIN_LIMITED_POINT_COUNT else NO_LIMIT
        )
        sample = leaves[_SAMPLE_STEP // 2 :: _SAMPLE_STEP].copy()
        capacity = int(_BUFFER_RATIO * _SAMPLE_STEP * find_keys(sample, 0)[1]) + point_count
        capacity = capacity if fits_in_memory(capacity * bytes_per_pair) else 0
    keys, pair_count = find_keys(leaves, capacity)
    require_result_memory(pair_count, bytes_per_pair)
    # A count above `max_count` is incomplete, and can pass the check only if memory was freed in the meantime.
    while pair_count > min(len(keys), max_count):
        del keys
        max_count = NO_LIMIT
        keys, pair_count = find_keys(leaves, pair_count)
        require_result_memory(pair_count, bytes_per_pair)
    pairs = np.empty((pair_count, 2), np.int64)
    sort_pair_keys(threads, keys[:pair_count], id_bits, pairs)
    return pairs


def search_pairs(index: Index, radius: float, bytes_per_pair: int, options: RadiusOptions) -> np.ndarray:
    """`bytes_per_pair` is the memory of the caller's result."""
    metric = index.get_metric(options.p)
    # In many dimensions the boxes of two leaves nearly always overlap, and the scan is faster.
    has_useful_boxes = index.tree.dimension_count <= _MAX_JOINED_AXES or index.point_count < _MIN_SCANNED_POINT_COUNT
    has_dense_ids = index.id_count < min(_MAX_IDS_PER_POINT * index.point_count, 2**31)
    if metric.supports_filters and has_useful_boxes and has_dense_ids and not index.has_unsafe_values:
        return _join_leaves(index, metric, radius, bytes_per_pair + 8, options)
    points, ids, id_count, _, _ = take_snapshot(index, options.workers, options.mask)
    query = RadiusQuery.for_points(index, points, radius, options, is_sorted=True, id_bounds=ids)
    lists = query.list_points(OutputOptions(False, False, bytes_per_pair + 8), compute_ranks(ids, id_count))
    return lists.gather_values(lists.ids, query.threads, ids).reshape(-1, 2)


def iterate_pairs(locked_index: LockedIndex, radius: float, options: RadiusOptions) -> Iterator[np.ndarray]:
    """Invalid arguments raise at once, and the tree is free for other threads between batches."""
    version, snapshot = locked_index.read_shared(
        lambda index: (locked_index.version, take_snapshot(index, options.workers, options.mask))
    )
    order = np.argsort(snapshot.ids)
    points, ids = snapshot.coordinates[order], snapshot.ids[order]
    options = options._replace(mask=None if options.mask is None else np.array(options.mask))

    def create_query(index: Index, rows: slice) -> RadiusQuery:
        if locked_index.version != version:
            raise RuntimeError("The tree changed during iter_pairs. Finish the loop first, or iterate over a copy.")
        return RadiusQuery.for_points(index, points[rows], radius, options, id_bounds=ids[rows])

    def split_rows(index: Index, rows: slice) -> list[slice]:
        """Each slice has at most _PAIRS_PER_BATCH pairs beyond those of its first point."""
        batch_numbers = -(-np.cumsum(create_query(index, rows).count_points()) // _PAIRS_PER_BATCH)
        starts = (np.flatnonzero(np.diff(batch_numbers, prepend=0)) + rows.start).tolist()
        return list(map(slice, starts, [*starts[1:], rows.stop]))

    def list_pairs(index: Index, rows: slice) -> np.ndarray:
        query = create_query(index, rows)
        lists = query.list_points(OutputOptions(False, False, 24, 0))
        return lists.gather_values(lists.ids, query.threads, ids[rows]).reshape(-1, 2)

    # The slices grow, so that the first pairs come soon even where there are billions.
    return (
        locked_index.read_shared(list_pairs, rows)
        for counted_rows in iterate_slices(len(ids), _FIRST_SLICE_LENGTH, _SLICE_GROWTH_FACTOR)
        for rows in locked_index.read_shared(split_rows, counted_rows)
    )
