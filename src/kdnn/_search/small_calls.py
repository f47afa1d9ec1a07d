"""Run a batch that is too small to plan, with any arguments, as one kernel call.

The kernel checks and wraps the queries itself. Each function returns None if the call needs the general path: for an
error message, for an extreme coordinate, or for its size. Building named tuples is most of the remaining cost, so
they are built from plain tuples.
"""

import numpy as np

from kdnn._kernels.collectors.nearest import NeighborOutput
from kdnn._kernels.collectors.radius import CountCollector, ListCollector
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.protocols import Metric
from kdnn._kernels.traversal.queries import QueryArrays
from kdnn._kernels.traversal.single_query import UNSAFE_QUERY, search_queries
from kdnn._neighborhoods import Neighborhoods
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.engines.selection import is_too_small_to_plan
from kdnn._search.engines.traversal import create_nearest_collector, create_nearest_traversal
from kdnn._search.query_batch import NO_FLOAT32_ROWS, NO_FLOAT64_ROWS, NO_FLOATS, NO_MASK, RANGE_TRAVERSAL, make_bounds
from kdnn._tree.construction import ALL_ROWS
from kdnn._tree.index import Index

_MAX_RESULT_SIZE = 1 << 16
_MAX_SERIAL_QUERY_COUNT = 16
_MIN_BUFFER_SIZE, _ENTRIES_PER_QUERY = 2048, 128
_make_tuple = tuple.__new__


def _try_search(
    index: Index, values: np.ndarray, metric: Metric, traversal: object, collector: object, threads: Threads
) -> bool:
    query_count, column_count = values.shape
    if values.itemsize == 4:
        queries = _make_tuple(QueryArrays, (values, NO_FLOAT64_ROWS, ALL_ROWS, query_count, column_count, True))
    else:
        queries = _make_tuple(QueryArrays, (NO_FLOAT32_ROWS, values, ALL_ROWS, query_count, column_count, True))
    return (
        search_queries(threads, query_count, index.tree, metric, traversal, collector, NO_MASK, queries, 1)
        < UNSAFE_QUERY
    )


def try_search_nearest(
    index: Index, values: np.ndarray, k: int, p: float, eps: float, max_distance: float, workers: int | None
) -> tuple[np.ndarray, np.ndarray] | None:
    query_count = len(values)
    if k * query_count > _MAX_RESULT_SIZE or not is_too_small_to_plan(index, query_count, k) or index.has_unsafe_values:
        return None
    distances, ids, metric = np.empty((query_count, k)), np.empty((query_count, k), np.int64), index.get_metric(p)
    output = _make_tuple(NeighborOutput, (distances, ids, k, max_distance, index.id_count, True))
    threads = get_threads(workers if query_count > _MAX_SERIAL_QUERY_COUNT else 1)
    traversal = create_nearest_traversal(index, metric, query_count, eps)
    if not _try_search(index, values, metric, traversal, create_nearest_collector(index, output, k), threads):
        return None
    return distances, ids


def try_count_in_radius(
    index: Index, values: np.ndarray, radii: float | np.ndarray, p: float, workers: int | None
) -> np.ndarray | None:
    query_count = len(values)
    if not is_too_small_to_plan(index, query_count, 0) or index.has_unsafe_values:
        return None
    counts, threads = (
        np.empty(query_count, np.int64),
        get_threads(workers if query_count > _MAX_SERIAL_QUERY_COUNT else 1),
    )
    collector = _make_tuple(CountCollector, (make_bounds(radii), counts))
    return counts if _try_search(index, values, index.get_metric(p), RANGE_TRAVERSAL, collector, threads) else None


def try_search_radius(
    index: Index,
    values: np.ndarray,
    radii: float | np.ndarray,
    metric: Metric,
    has_distances: bool,
    is_sorted_by_distance: bool,
) -> Neighborhoods | None:
    """On one thread, the collector appends the lists in order, so their starts and its cursor are the CSR offsets."""
    query_count = len(values)
    if not is_too_small_to_plan(index, query_count, 0) or index.has_unsafe_values:
        return None
    size = _MIN_BUFFER_SIZE + _ENTRIES_PER_QUERY * query_count
    offsets, ids = np.zeros(query_count + 1, np.int64), np.empty(size, np.int64)
    distances, counts = np.empty(size) if has_distances else NO_FLOATS, np.empty(query_count, np.int64)
    fields = (
        make_bounds(radii),
        counts,
        offsets,
        ids,
        distances,
        offsets[query_count:],
        0,
        _MIN_BUFFER_SIZE,
        is_sorted_by_distance,
        index.id_count < 2**31,
    )
    is_done = _try_search(index, values, metric, RANGE_TRAVERSAL, _make_tuple(ListCollector, fields), get_threads(1))
    item_count = offsets.item(query_count)
    if not is_done or item_count > size:
        return None
    return Neighborhoods(offsets, ids[:item_count].copy(), distances[:item_count].copy() if has_distances else None)
