"""k-nearest-neighbor searches."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.collectors.nearest import NeighborOutput
from kdnn._kernels.distance.wide_euclidean import WideEuclidean
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.postprocess import drop_self_matches
from kdnn._kernels.simd.vector import WIDTH
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.engines.best_first import search_best_first
from kdnn._search.engines.protocol import Search
from kdnn._search.engines.selection import select_engine
from kdnn._search.engines.traversal import create_nearest_collector, create_nearest_traversal
from kdnn._search.query_batch import NO_LIMIT, QueryBatch, apply_mask, split_queries
from kdnn._tree.construction import NO_INTEGERS
from kdnn._tree.index import Index, check_coordinates, compute_ranks
from kdnn._utils.memory import MAX_UNCHECKED_BYTES, require_memory
from kdnn._utils.ranges import iterate_slices

# Distances and ids, each of shape (query count, k).
type NearestResult = tuple[np.ndarray, np.ndarray]

# Intermediate results hold about this many neighbors for each thread.
_NEIGHBORS_PER_STEP = 1 << 19
_MIN_SHARED_BLOCK_SIZE = 1 << 13


class NearestOptions(NamedTuple):
    p: float = 2.0
    eps: float = 0.0
    max_distance: float = math.inf  # inclusive
    mask: Any = None
    algorithm: str = "auto"
    max_leaves: int | None = None
    timeout: float | None = None
    workers: int | None = None
    return_true_distance: bool = True  # otherwise merge keys; see `decode_merge_keys`


def to_inclusive_bound(upper_bound: float) -> float:
    return upper_bound if upper_bound == math.inf else math.nextafter(upper_bound, 0) if upper_bound > 0 else -1.0


def decode_merge_keys(keys: np.ndarray, p: float) -> tuple[np.ndarray, np.ndarray]:
    """Return distances and tiebreaks. Results of several trees merge in the order of (distance, tiebreak, id)."""
    if p != 2:
        return keys, keys
    tiebreaks = np.maximum(keys, 0)
    return np.where(keys > 0, np.sqrt(tiebreaks), np.abs(keys)), tiebreaks


def allocate_result(query_count: int, k: int) -> NearestResult:
    if 16 * query_count * k > MAX_UNCHECKED_BYTES:
        subject = f"A result of {query_count:,} by {k:,} neighbors"
        require_memory(16 * query_count * k, subject, "Lower k, or pass fewer queries at a time.")
    elif query_count * k > _MIN_SHARED_BLOCK_SIZE:
        # glibc keeps one freed block for the next call, but would unmap two halves, whose pages then fault again.
        block = np.empty((2, query_count, k))
        return block[0], block[1].view(np.int64)
    return np.empty((query_count, k)), np.empty((query_count, k), np.int64)


def create_search(
    index: Index, batch: QueryBatch, output: NeighborOutput, mask: np.ndarray, eps: float, threads: Threads
) -> Search:
    traversal = create_nearest_traversal(index, batch.metric, batch.size, eps)
    return Search(index, batch, mask, threads, traversal, create_nearest_collector(index, output, output.k), output)


def _fill_result(
    index: Index,
    values: np.ndarray,
    result: NearestResult,
    mask: np.ndarray,
    options: NearestOptions,
    threads: Threads,
    is_sorted: bool = False,
) -> None:
    deadline = math.inf if options.timeout is None else time.perf_counter() + options.timeout
    distances, ids = result
    output = NeighborOutput(
        distances, ids, ids.shape[1], options.max_distance, index.id_count, options.return_true_distance
    )
    batches = split_queries(index, values, options.p, threads, is_sorted)
    for batch in batches:
        search = create_search(index, batch, output, mask, options.eps, threads)
        if options.max_leaves is None and options.timeout is None:
            select_engine(search, options.algorithm).run_search(search)
        else:
            search_best_first(search, min(options.max_leaves or NO_LIMIT, NO_LIMIT), deadline)
        # A point whose sum of squares overflowed was not found, which matters only if it left a row incomplete.
        if batch.may_overflow and len(rows := batch.rows[distances[batch.rows, -1] == math.inf]):
            batches.append(QueryBatch(batch.values, WideEuclidean(index.periods), rows, batch.is_sorted))


def search_nearest(index: Index, values: np.ndarray, k: int, options: NearestOptions) -> NearestResult:
    threads = get_threads(options.workers, len(values))
    result = allocate_result(len(values), k)
    index, mask = apply_mask(index, options.mask, len(values), threads)
    _fill_result(index, values, result, mask, options, threads)
    return result


def _count_rows_per_step(k: int, threads: Threads) -> int:
    return (_NEIGHBORS_PER_STEP * threads.max_count // k // WIDTH + 1) * WIDTH


def _clip_columns(columns: list[int], point_count: int) -> list[int]:
    """Every rank past the number of points is padding, as the first of them is."""
    return columns if max(columns) <= point_count else [min(column, point_count) for column in columns]


def search_ranks(index: Index, values: np.ndarray, columns: list[int], options: NearestOptions) -> NearestResult:
    """Return only some columns of the result, in memory that does not grow with the largest."""
    columns, threads = _clip_columns(columns, index.point_count), get_threads(options.workers, len(values))
    k = max(columns) + 1
    step = _count_rows_per_step(k, threads)
    if len(values) <= step:
        distances, ids = search_nearest(index, values, k, options)
        return distances.take(columns, axis=1), ids.take(columns, axis=1)
    check_coordinates(values, "x", threads)
    distances, ids = allocate_result(len(values), len(columns))
    index, mask = apply_mask(index, options.mask, len(values), threads)
    options = options._replace(timeout=options.timeout and options.timeout * step / len(values))
    buffer = allocate_result(step, k)
    for rows in iterate_slices(len(values), step):
        _fill_result(index, values[rows], buffer, mask, options, threads)
        distances[rows], ids[rows] = (array[: rows.stop - rows.start, columns] for array in buffer)
    return distances, ids


def remove_self_matches(result: NearestResult, query_ids: np.ndarray, workers: int | None) -> NearestResult:
    """Return lists of k + 1 neighbors as lists of k, without each query's own id."""
    output = allocate_result(len(query_ids), result[1].shape[1] - 1)
    if output[1].size:
        drop_self_matches(get_threads(workers), len(query_ids), *result, query_ids, NO_INTEGERS, *output)
    return output


def search_other_points(index: Index, k: int, columns: list[int] | None, options: NearestOptions) -> NearestResult:
    """Return each live point's nearest other points, in order of id. Leaf order is already k-d order."""
    threads = get_threads(options.workers)
    if columns is not None:
        columns = _clip_columns(columns, index.point_count)
        k = max(columns) + 1
    result = allocate_result(index.point_count, k if columns is None else len(columns))
    points, ids = index.read_points(threads)
    ranks = compute_ranks(ids, index.id_count)
    index, mask = apply_mask(index, options.mask, len(ids), threads)
    step = _count_rows_per_step(k + 1, threads)
    buffer = allocate_result(min(step, len(ids)), k + 1)
    for rows in iterate_slices(len(ids), step):
        _fill_result(index, points[rows], buffer, mask, options, threads, is_sorted=True)
        if columns is None:
            drop_self_matches(threads, rows.stop - rows.start, *buffer, ids[rows], ranks[rows], *result)
        else:
            for array, others in zip(result, remove_self_matches(buffer, ids[rows], options.workers), strict=True):
                array[ranks[rows]] = others[:, columns]
    return result
