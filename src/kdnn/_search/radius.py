"""Searches within a radius or a box.

A small result is listed in one pass, into a buffer of an estimated size. A large one is counted first, so that it is
allocated once, at its true size.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.collectors.radius import CountCollector, ListCollector, RadiusBounds
from kdnn._kernels.distance.metrics import BoxDistance
from kdnn._kernels.distance.wide_euclidean import MIN_HUGE_DISTANCE, WideEuclidean
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.postprocess import compute_offsets, gather_lists
from kdnn._kernels.traversal.single_query import RangeTraversal
from kdnn._kernels.tree.layout import MAX_FLOAT
from kdnn._neighborhoods import Neighborhoods
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import small_calls
from kdnn._search.engines.protocol import Engine, Search
from kdnn._search.engines.selection import select_engine
from kdnn._search.query_batch import NO_FLOATS, RANGE_TRAVERSAL, QueryBatch, apply_mask, make_bounds, split_queries
from kdnn._tree.construction import NO_INTEGERS
from kdnn._tree.index import Index
from kdnn._utils.memory import MAX_UNCHECKED_BYTES, require_memory
from kdnn._utils.ranges import iterate_slices

# The entries of the one-pass buffer: a minimum, then a multiple of the estimate and some more for each query.
_MIN_BUFFER_SIZE, _BUFFER_RATIO, _SPARE_ENTRIES_PER_QUERY = 4096, 2, 8
_MAX_BUFFERED_LIST_LENGTH, _BLOCK_LENGTH = 4096, 256
# Fewer queries get no estimate, and this many entries each.
_MIN_ESTIMATED_QUERY_COUNT, _DEFAULT_ENTRIES_PER_QUERY = 512, 128
_SAMPLE_SIZE, _SAMPLE_TRAVERSAL = 24, RangeTraversal(256)
_FIRST_COUNTED_SLICE_LENGTH, _SLICE_GROWTH_FACTOR = 4096, 8
_BOX_DISTANCE = BoxDistance()


class RadiusOptions(NamedTuple):
    p: float = 2.0
    mask: Any = None
    algorithm: str = "auto"
    workers: int | None = None


class OutputOptions(NamedTuple):
    has_distances: bool
    is_sorted_by_distance: bool  # otherwise by id
    bytes_per_item: int  # the memory that the caller's result takes for each point found
    max_buffer_size: float = 1 << 21  # the most entries to list in one pass


NEAREST_FIRST = OutputOptions(has_distances=True, is_sorted_by_distance=True, bytes_per_item=16)
BY_ID = NEAREST_FIRST._replace(is_sorted_by_distance=False)
IDS_ONLY = OutputOptions(has_distances=False, is_sorted_by_distance=False, bytes_per_item=8)


class UnorderedLists(NamedTuple):
    """The list of query i is at `starts[i]` in `ids` and `distances`, and belongs at `offsets[targets[i]]`."""

    counts: np.ndarray
    starts: np.ndarray
    ids: np.ndarray
    distances: np.ndarray  # empty unless they were requested
    targets: np.ndarray  # empty for the queries' own order
    offsets: np.ndarray
    is_in_order: bool  # whether every list is where it belongs already

    def gather_values(self, values: np.ndarray, threads: Threads, labels: np.ndarray = NO_INTEGERS) -> np.ndarray:
        """Return `ids` or `distances` in order. With `labels`, each value follows that of its query."""
        output = np.empty(self.offsets.item(-1) * (2 if len(labels) else 1), np.int64)
        words = values.view(np.int64)
        gather_lists(
            threads, len(self.counts), self.counts, self.starts, words, self.targets, self.offsets, labels, output
        )
        return output.view(values.dtype)

    def to_neighborhoods(self, has_distances: bool, threads: Threads) -> Neighborhoods:
        if self.is_in_order:
            return Neighborhoods(self.offsets, self.ids, self.distances if has_distances else None)
        distances = self.gather_values(self.distances, threads) if has_distances else None
        return Neighborhoods(self.offsets, self.gather_values(self.ids, threads), distances)


def split_radius_queries(
    index: Index, values: np.ndarray, radii: float | np.ndarray, p: float, threads: Threads, is_sorted: bool
) -> list[QueryBatch]:
    batches = split_queries(index, values, p, threads, is_sorted)
    for batch in batches:
        if batch.may_overflow and np.max(radii) >= MIN_HUGE_DISTANCE:
            batch.metric = WideEuclidean(index.periods)
    return batches


def require_result_memory(item_count: int, bytes_per_item: int) -> None:
    if item_count * bytes_per_item > MAX_UNCHECKED_BYTES:
        hint = "Use a smaller radius or fewer queries at a time, or iter_pairs or count_neighbors."
        require_memory(item_count * bytes_per_item, f"A result of at least {item_count:,} neighbors", hint)


class RadiusQuery:
    """One call's batches of queries, each with its engine."""

    __slots__ = ("bounds", "counts", "plans", "threads")

    def __init__(
        self,
        index: Index,
        batches: list[QueryBatch],
        bounds: RadiusBounds,
        mask: np.ndarray,
        algorithm: str,
        threads: Threads,
    ) -> None:
        self.bounds, self.threads = bounds, threads
        self.counts = np.empty(len(batches[0].values) if batches else 0, np.int64)
        self.plans: list[tuple[Search, Engine]] = []
        for batch in batches:
            search = Search(index, batch, mask, threads, RANGE_TRAVERSAL, CountCollector(bounds, self.counts))
            self.plans.append((search, select_engine(search, algorithm)))

    @classmethod
    def for_points(
        cls,
        index: Index,
        values: np.ndarray,
        radii: float | np.ndarray,
        options: RadiusOptions,
        is_sorted: bool = False,
        id_bounds: np.ndarray = NO_INTEGERS,
    ) -> RadiusQuery:
        threads = get_threads(options.workers, len(values))
        index, mask = apply_mask(index, options.mask, len(values), threads)
        batches = split_radius_queries(index, values, radii, options.p, threads, is_sorted)
        return cls(index, batches, make_bounds(radii, id_bounds), mask, options.algorithm, threads)

    def count_points(self) -> np.ndarray:
        for search, engine in self.plans:
            engine.run_search(search)
        return self.counts

    def _count_within_memory(self, output: OutputOptions) -> None:
        """Count in growing slices, so that a result that cannot fit in memory is rejected early."""
        item_count = 0
        for search, engine in self.plans:
            search.batch.sort_in_space(self.threads)
            for positions in iterate_slices(search.batch.size, _FIRST_COUNTED_SLICE_LENGTH, _SLICE_GROWTH_FACTOR):
                batch = search.batch.select_positions(positions)
                engine.run_search(dataclasses.replace(search, batch=batch))
                item_count += int(self.counts[batch.rows].sum())
                require_result_memory(item_count, output.bytes_per_item)

    def _estimate_buffer_size(self) -> int:
        if len(self.counts) < _MIN_ESTIMATED_QUERY_COUNT:
            return _MIN_BUFFER_SIZE + _DEFAULT_ENTRIES_PER_QUERY * len(self.counts)
        size = float(_MIN_BUFFER_SIZE)
        for search, _ in self.plans:
            sample = search.batch.select_sample(_SAMPLE_SIZE)
            search.run_traversal(_SAMPLE_TRAVERSAL, sample)
            mean_count = sum(self.counts[sample.rows].tolist()) / sample.size
            size += search.batch.size * (_BUFFER_RATIO * mean_count + _SPARE_ENTRIES_PER_QUERY)
        return int(size)

    def _write_lists(
        self, starts: np.ndarray, size: int, cursor: np.ndarray, max_list_length: int, output: OutputOptions
    ) -> tuple[np.ndarray, np.ndarray]:
        ids, distances = np.empty(size, np.int64), np.empty(size) if output.has_distances else NO_FLOATS
        block_length = _BLOCK_LENGTH if len(self.counts) >= _MIN_ESTIMATED_QUERY_COUNT else 0
        for search, engine in self.plans:
            search.collector = ListCollector(
                bounds=self.bounds,
                counts=self.counts,
                starts=starts,
                ids=ids,
                distances=distances,
                cursor=cursor,
                block_length=block_length,
                max_list_length=max_list_length,
                is_sorted_by_distance=output.is_sorted_by_distance,
                has_int32_ids=search.index.id_count < 2**31,
            )
            engine.run_search(search)
        return ids, distances

    def list_points(self, output: OutputOptions, targets: np.ndarray = NO_INTEGERS) -> UnorderedLists:
        """`targets` is a permutation that gives each query's row in the result."""
        counts, buffer_size = self.counts, self._estimate_buffer_size()
        is_listed = False
        if buffer_size <= output.max_buffer_size:
            starts, cursor = np.empty_like(counts), np.zeros(1, np.int64)
            ids, distances = self._write_lists(starts, buffer_size, cursor, _MAX_BUFFERED_LIST_LENGTH, output)
            is_listed = cursor.item() <= buffer_size
        else:
            self._count_within_memory(output)
        offsets = np.empty(len(counts) + 1, np.int64)
        item_count = compute_offsets(self.threads, counts, targets, offsets)
        require_result_memory(item_count, output.bytes_per_item)
        if not is_listed:
            ids = distances = NO_FLOATS
            starts = offsets[targets] if len(targets) else offsets
            ids, distances = self._write_lists(starts, item_count, NO_INTEGERS, int(counts.max()), output)
        return UnorderedLists(counts, starts, ids, distances, targets, offsets, not is_listed)


def count_in_radius(
    index: Index, values: np.ndarray, radii: float | np.ndarray, options: RadiusOptions, is_sorted: bool = False
) -> np.ndarray:
    if options.mask is None and options.algorithm != "scan":
        counts = small_calls.try_count_in_radius(index, values, radii, options.p, options.workers)
        if counts is not None:
            return counts
    return RadiusQuery.for_points(index, values, radii, options, is_sorted).count_points()


def search_radius(
    index: Index, values: np.ndarray, radii: float | np.ndarray, output: OutputOptions, options: RadiusOptions
) -> Neighborhoods:
    if options.mask is None and options.algorithm != "scan":
        metric = index.get_metric(options.p)
        neighborhoods = small_calls.try_search_radius(
            index, values, radii, metric, output.has_distances, output.is_sorted_by_distance
        )
        if neighborhoods is not None:
            return neighborhoods
    query = RadiusQuery.for_points(index, values, radii, options)
    return query.list_points(output).to_neighborhoods(output.has_distances, query.threads)


def search_boxes(index: Index, corners: np.ndarray, options: RadiusOptions) -> Neighborhoods:
    """Each row of `corners` is a box's low and then its high corner, and may hold infinities."""
    if options.mask is None and (
        neighborhoods := small_calls.try_search_radius(index, corners, 0.0, _BOX_DISTANCE, False, False)
    ):
        return neighborhoods
    threads = get_threads(options.workers, len(corners))
    index, mask = apply_mask(index, options.mask, len(corners), threads)
    batches = (
        [QueryBatch(np.minimum(np.maximum(corners, -MAX_FLOAT), MAX_FLOAT), _BOX_DISTANCE)] if len(corners) else []
    )
    query = RadiusQuery(index, batches, make_bounds(0.0), mask, "tree", threads)
    return query.list_points(IDS_ONLY).to_neighborhoods(False, threads)
