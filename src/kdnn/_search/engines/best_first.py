"""The approximate best-bin-first search, under a limit of leaves or of time."""

import math
import time

import numpy as np

from kdnn._kernels.traversal.single_query import BestFirstTraversal
from kdnn._search.engines.protocol import Search
from kdnn._search.query_batch import QueryBatch
from kdnn._utils.ranges import iterate_slices

_GROWTH_FACTOR = 8
# A round with a deadline reads the clock between this many groups of queries.
_GROUPS_PER_ROUND = 32


def _run_round(search: Search, batch: QueryBatch, max_leaf_count: int, deadline: float) -> np.ndarray:
    """Return the positions whose results may not be exact yet."""
    is_truncated = np.ones(batch.size, np.bool_)
    group_size = batch.size if deadline == math.inf else max(batch.size // _GROUPS_PER_ROUND, search.threads.max_count)
    for positions in iterate_slices(batch.size, group_size):
        if time.perf_counter() < deadline:
            traversal = BestFirstTraversal(
                search.traversal.approximation_factor, max_leaf_count, is_truncated[positions]
            )
            search.run_traversal(traversal, batch.select_positions(positions))
    return np.flatnonzero(is_truncated)


def search_best_first(search: Search, max_leaf_count: int, deadline: float) -> None:
    """Under a deadline, every query first gets a quick result, and then rounds of more leaves while time remains."""
    search.batch.sort_in_space(search.threads)
    batch, round_deadline = search.batch, math.inf
    leaf_count = max_leaf_count if deadline == math.inf else 1
    while True:
        start_time = time.perf_counter()
        truncated_positions = _run_round(search, batch, leaf_count, round_deadline)
        end_time = time.perf_counter()
        if not len(truncated_positions) or leaf_count == max_leaf_count:
            return
        budget_ratio = (deadline - end_time) / max(end_time - start_time, 1e-6) * batch.size / len(truncated_positions)
        # One last round that uses all the remaining time gains more than two small ones.
        next_leaf_count = int(leaf_count * (_GROWTH_FACTOR if budget_ratio > 3 * _GROWTH_FACTOR else budget_ratio))
        if next_leaf_count <= leaf_count:
            return
        batch = batch.select_positions(truncated_positions)
        leaf_count, round_deadline = min(next_leaf_count, max_leaf_count), deadline
