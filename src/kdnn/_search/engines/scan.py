"""The scan: filter all leaves approximately, then measure the few that are left."""

import math

import numpy as np

from kdnn._kernels.collectors.radius import RadiusBounds
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.traversal.candidate_leaves import CandidateLeaves
from kdnn._kernels.traversal.scan_filter import LEAVES_PER_BLOCK, MAX_FILTERED_AXES, filter_leaves
from kdnn._kernels.traversal.single_query import ALL_LEAVES, LeafListTraversal
from kdnn._search.engines import cost_model
from kdnn._search.engines.protocol import Search
from kdnn._search.query_batch import NO_FLOATS, QueryBatch
from kdnn._tree.construction import NO_INTEGERS
from kdnn._tree.index import Index
from kdnn._utils.ranges import ceil_divide, iterate_slices

_WORKING_BYTES_PER_THREAD = 1 << 25
# The filter is skipped for a k above this share of the points, as nearly every leaf would pass it.
_MAX_NEIGHBOR_SHARE = 1 / 8
# Spare entries in each query's list of leaves, beyond two for each neighbor.
_SPARE_NEAREST_ENTRIES, _SPARE_RADIUS_ENTRIES = 2 * LEAVES_PER_BLOCK, 6 * LEAVES_PER_BLOCK
# Fewer products than this do not repay another thread's conversion of the leaves.
_MIN_PRODUCTS_PER_THREAD = 1 << 21
_GOLDEN_RATIO = 0.6180339887498949


def _shuffle_leaves(index: Index) -> np.ndarray:
    """Return the leaves with their blocks in no order, and those of each block likewise.

    In the tree's own order the scan would approach each query gradually, and improve its bound at every step.
    """
    leaves = index.list_leaves()[0]
    positions = np.arange(len(leaves))
    blocks, runs = positions // LEAVES_PER_BLOCK, positions // 4
    block_keys = np.where(blocks < len(leaves) // LEAVES_PER_BLOCK, blocks * _GOLDEN_RATIO % 1, 1)
    return leaves[np.lexsort((runs * _GOLDEN_RATIO % 1, block_keys))]


def _filter_batch(
    search: Search, batch: QueryBatch, leaves: np.ndarray, capacity: int, group_size: int
) -> LeafListTraversal:
    candidates = CandidateLeaves(
        k=search.k,
        bounds=np.empty(batch.size),
        upper_bounds=np.empty((batch.size, max(search.k, WIDTH))),
        leaf_lists=np.empty((batch.size, capacity), np.int32),
        lower_bounds=np.empty((batch.size, capacity)),
        lengths=np.empty(batch.size, np.int64),
    )
    bounds = (
        RadiusBounds(search.output.max_distance, NO_FLOATS, NO_INTEGERS) if search.output else search.collector.bounds
    )
    filter_leaves(
        search.threads,
        ceil_divide(batch.size, group_size),
        search.index.tree,
        batch.metric,
        candidates,
        bounds,
        search.mask,
        batch.to_arrays(),
        group_size,
        leaves,
    )
    return LeafListTraversal(leaves, candidates.leaf_lists, candidates.lengths)


class ScanEngine:
    def is_supported(self, search: Search) -> bool:
        """If not, `run_search` measures every point."""
        index = search.index
        return (
            search.batch.metric.supports_filters
            and index.periods is None
            and index.tree.dimension_count <= MAX_FILTERED_AXES
            and search.k <= index.point_count * _MAX_NEIGHBOR_SHARE
        )

    def estimate_cost(self, search: Search, cost_to_beat: float) -> float:
        index, batch = search.index, search.batch
        is_squared = batch.metric.get_degree() == 2
        work = cost_model.count_scan_work(
            index.tree.dimension_count, search.k, index.estimate_leaf_count(), batch.size, is_squared
        )
        return math.sumprod(cost_model.COST_MODEL.scan, work)

    def run_search(self, search: Search) -> None:
        index, batch, k = search.index, search.batch, search.k
        leaves = index.get_cached_array(_shuffle_leaves)
        if not self.is_supported(search):
            lengths = np.full(batch.size, ALL_LEAVES)
            search.run_traversal(LeafListTraversal(leaves, np.zeros((0, 0), np.int32), lengths), batch)
            return
        capacity = min(2 * k + (_SPARE_NEAREST_ENTRIES if k else _SPARE_RADIUS_ENTRIES), 2 * len(leaves) + 8)
        bytes_per_query = 4 * index.tree.dimension_count + 12 * capacity + 8 * max(k, WIDTH)
        max_group_size = min(_WORKING_BYTES_PER_THREAD // bytes_per_query + 1, cost_model.MAX_SCAN_GROUP_SIZE)
        product_count = batch.size * index.point_count * index.tree.dimension_count
        thread_count = min(search.threads.max_count, product_count // _MIN_PRODUCTS_PER_THREAD + 1)
        round_count = ceil_divide(batch.size, max_group_size * thread_count)
        group_size = ceil_divide(batch.size, round_count * thread_count)
        for positions in iterate_slices(batch.size, group_size * thread_count):
            group = batch.select_positions(positions)
            search.run_traversal(_filter_batch(search, group, leaves, capacity, group_size), group)
