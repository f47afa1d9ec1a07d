"""The engines that traverse the tree: one query at a time, or in packets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kdnn._kernels.collectors.nearest import (
    BufferedTopKCollector,
    NeighborOutput,
    SortedTopKCollector,
    compute_buffer_capacity,
)
from kdnn._kernels.protocols import Metric
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.traversal.packet import search_packets
from kdnn._kernels.traversal.single_query import DepthFirstTraversal
from kdnn._search.engines.cost_model import compute_packet_cost, compute_traversal_cost
from kdnn._search.engines.protocol import Search
from kdnn._search.query_batch import NO_LIMIT, QueryBatch
from kdnn._tree.index import Index
from kdnn._utils.ranges import ceil_divide

MIN_PACKET_QUERY_COUNT = 8 * WIDTH

_MIN_SORTED_QUERY_COUNT = 512
_MAX_PACKET_AXES, _MAX_PACKET_K = 64, 128
_MAX_PROBE_QUERIES, _MAX_PROBE_PACKETS = 12, 6
# A probe takes at most one query or packet from each so many, and ends each at this multiple of the cost to beat.
_PROBE_SPACING, _PROBE_BUDGET_RATIO = 24, 2
# Leaf reads likely miss the CPU cache if the coordinates are larger than this and the queries are sparser than that.
_CACHE_BYTES, _MIN_POINTS_PER_COLD_QUERY, _MAX_PREFETCHED_AXES = 1 << 21, 8, 4
_EXACT_TRAVERSALS = DepthFirstTraversal(1.0, False, NO_LIMIT), DepthFirstTraversal(1.0, True, NO_LIMIT)


def create_nearest_traversal(index: Index, metric: Metric, query_count: int, eps: float) -> DepthFirstTraversal:
    tree = index.tree
    is_cache_cold = (
        tree.coordinates.nbytes > _CACHE_BYTES
        and query_count * _MIN_POINTS_PER_COLD_QUERY < index.point_count
        and tree.dimension_count <= _MAX_PREFETCHED_AXES
    )
    if not eps:
        return _EXACT_TRAVERSALS[is_cache_cold]
    return DepthFirstTraversal(min(1 + eps, 1e100) ** metric.get_degree(), is_cache_cold, NO_LIMIT)


def create_nearest_collector(index: Index, output: NeighborOutput, k: int) -> Any:
    if k <= WIDTH:
        return tuple.__new__(SortedTopKCollector, (output,))
    return BufferedTopKCollector(output, compute_buffer_capacity(k, index.point_count))


def _compute_leaf_budget(compute_cost: Callable[[float], float], cost_to_beat: float) -> int:
    leaf_cost = compute_cost(1) - compute_cost(0)
    return int(min(_PROBE_BUDGET_RATIO * cost_to_beat / leaf_cost + 1, NO_LIMIT))


def _get_probe_size(item_count: int, max_size: int) -> int:
    return min(item_count // _PROBE_SPACING + 1, max_size)


class TraversalEngine:
    def is_supported(self, search: Search) -> bool:
        return True

    def estimate_cost(self, search: Search, cost_to_beat: float) -> float:
        def compute_cost(leaf_count: float) -> float:
            return compute_traversal_cost(search.index.tree.dimension_count, search.k, leaf_count)

        sample = search.batch.select_sample(_get_probe_size(search.batch.size, _MAX_PROBE_QUERIES))
        traversal = search.traversal._replace(max_leaf_count=_compute_leaf_budget(compute_cost, cost_to_beat))
        return compute_cost(search.run_traversal(traversal, sample) / sample.size)

    def run_search(self, search: Search) -> None:
        if search.batch.size >= _MIN_SORTED_QUERY_COUNT:
            search.batch.sort_in_space(search.threads)
        search.run_traversal(search.traversal, search.batch)


def run_packets(search: Search, batch: QueryBatch, max_leaf_count: int) -> tuple[int, np.ndarray]:
    """Return the number of leaves visited, and the positions that need the depth-first traversal."""
    needs_fallback = np.zeros(batch.size, np.bool_)
    leaf_count = search_packets(
        search.threads,
        ceil_divide(batch.size, WIDTH),
        search.index.tree,
        batch.metric,
        search.output,
        search.mask,
        batch.to_arrays(),
        max_leaf_count,
        needs_fallback,
    )
    return leaf_count, needs_fallback.nonzero()[0]


class PacketEngine:
    def is_supported(self, search: Search) -> bool:
        index, batch = search.index, search.batch
        return (
            0 < search.k <= min(_MAX_PACKET_K, index.point_count)
            and index.tree.dimension_count <= _MAX_PACKET_AXES
            and batch.size >= MIN_PACKET_QUERY_COUNT
            and batch.metric.supports_filters
        )

    def estimate_cost(self, search: Search, cost_to_beat: float) -> float:
        def compute_cost(packet_leaf_count: float) -> float:
            is_squared = search.batch.metric.get_degree() == 2
            return compute_packet_cost(search.index.tree.dimension_count, search.k, packet_leaf_count, is_squared)

        if compute_cost(0) > cost_to_beat:
            return compute_cost(0)
        search.batch.sort_in_space(search.threads)
        query_count, packet_count = search.batch.size, ceil_divide(search.batch.size, WIDTH)
        sample_size = _get_probe_size(packet_count, _MAX_PROBE_PACKETS)
        starts = (2 * np.arange(sample_size) + 1) * packet_count // (2 * sample_size) * query_count // packet_count
        sample = search.batch.select_positions((starts[:, None] + np.arange(WIDTH)).ravel().clip(max=query_count - 1))
        leaf_count, failed_positions = run_packets(search, sample, _compute_leaf_budget(compute_cost, cost_to_beat))
        return compute_cost(leaf_count / sample_size) + cost_to_beat * len(failed_positions) / sample.size

    def run_search(self, search: Search) -> None:
        search.batch.sort_in_space(search.threads)
        failed_positions = run_packets(search, search.batch, NO_LIMIT)[1]
        if len(failed_positions):
            search.run_traversal(search.traversal, search.batch.select_positions(failed_positions))
