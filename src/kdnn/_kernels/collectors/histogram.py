"""The collector of `count_neighbors`: the total weight of the pairs in each of several shells."""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.collectors.radius import MIN_HITS_FOR_SUBTREES, decline_copy, get_fixed_bound
from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.memory import allocate_on_stack, get_pointer, load, store
from kdnn._kernels.simd.vector import (
    WIDTH,
    convert,
    count_bits,
    find_lowest_bit,
    from_bits,
    full,
    reduce_max,
    reduce_min,
    reduce_sum,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import COUNT, INF

# A leaf that spans more shells than this adds its points one by one.
_MAX_VECTOR_SHELLS = 6


@jit_methods
class TreeWeights(MethodTuple):
    """The weight of each point slot, and the total weight in each child slot. Both are empty for weights of 1."""

    point_weights: np.ndarray
    child_weights: np.ndarray

    def load_point_weights(self, leaf: int) -> Vector:
        return load(self.point_weights, leaf * WIDTH) if self.point_weights.size else full(1.0)

    def load_child_weights(self, tree: Any, node: int) -> Vector:
        if self.child_weights.size:
            return load(self.child_weights, node * WIDTH)
        return convert(convert(load(tree.get_links(node), COUNT), np.int32), np.float64)


class HistogramState(NamedTuple):
    bound: float
    query_weight: float
    totals: Pointer


@jit_methods
class HistogramCollector(MethodTuple):
    """Adds each pair's weight to the shell of the smallest radius that holds it.

    Each block of positions has its own totals, so their rounding does not depend on the threads. The scratch buffer
    holds the reduced radii.
    """

    radii: np.ndarray  # ascending
    totals: np.ndarray  # [block, shell]
    positions_per_block: int
    query_weights: np.ndarray  # by row; empty for weights of 1
    weights: TreeWeights

    get_bound = get_fixed_bound
    try_copy_result = decline_copy

    def get_scratch_size(self) -> int:
        return self.radii.size

    def initialize_scratch(self, metric: Metric, scratch: Pointer) -> None:
        for shell in range(self.radii.size):
            scratch[shell] = metric.reduce_radius(self.radii[shell])

    def prefetch_output(self, row: int) -> None:
        pass

    def create_state(self, context: Any, row: int, position: int) -> HistogramState:
        return HistogramState(
            bound=context.scratch[self.radii.size - 1],
            query_weight=get_pointer(self.query_weights, 0)[row] if self.query_weights.size else 1.0,
            totals=get_pointer(self.totals, position // self.positions_per_block * self.radii.size),
        )

    def find_shell(self, context: Any, reduced: float) -> int:
        first, size = 0, self.radii.size
        while size > 1:
            first += (size >> 1) * (context.scratch[first + (size >> 1) - 1] < reduced)
            size -= size >> 1
        return first

    def add_lanes(
        self, state: HistogramState, context: Any, low: Vector, high: Vector, weights: Vector, hits: int
    ) -> int:
        """Add the lanes of `hits` whose range [`low`, `high`] is within one shell. Return the bits of the others."""
        first_shell = self.find_shell(context, reduce_min(where(from_bits(hits), low, INF)))
        last_shell = self.find_shell(context, reduce_max(where(from_bits(hits), high, -INF)))
        remaining_lanes = hits
        if last_shell - first_shell < _MAX_VECTOR_SHELLS:
            for shell in range(first_shell, last_shell + 1):
                inside = hits & to_bits(high <= context.scratch[shell])
                hits &= to_bits(low > context.scratch[shell])
                state.totals[shell] += state.query_weight * reduce_sum(where(from_bits(inside), weights, 0.0))
                remaining_lanes ^= inside
            return remaining_lanes
        buffer = allocate_on_stack(np.float64, 48)
        store(buffer, 0, low)
        store(buffer, WIDTH, high)
        store(buffer, 2 * WIDTH, weights)
        while hits:
            lane = find_lowest_bit(hits)
            hits &= hits - 1
            shell = self.find_shell(context, buffer[lane])
            if buffer[WIDTH + lane] <= context.scratch[shell]:
                state.totals[shell] += state.query_weight * buffer[2 * WIDTH + lane]
                remaining_lanes ^= 1 << lane
        return remaining_lanes

    def add_subtrees(self, state: HistogramState, context: Any, node: int, min_reduced: Vector, hits: int) -> Any:
        if count_bits(hits) < MIN_HITS_FOR_SUBTREES:
            return state, hits
        max_reduced = context.measure_max_children(node)
        inside = hits & to_bits(max_reduced <= state.bound)
        if inside:
            weights = self.weights.load_child_weights(context.tree, node)
            hits ^= inside ^ self.add_lanes(state, context, min_reduced, max_reduced, weights, inside)
        return state, hits

    def add_leaf(self, state: HistogramState, context: Any, leaf: int, reduced: Vector) -> HistogramState:
        is_hit = reduced <= state.bound
        if self.radii.size == 1:
            state.totals[0] += state.query_weight * reduce_sum(
                where(is_hit, self.weights.load_point_weights(leaf), 0.0)
            )
        elif to_bits(is_hit):
            self.add_lanes(state, context, reduced, reduced, self.weights.load_point_weights(leaf), to_bits(is_hit))
        return state

    def finish_query(self, state: HistogramState, context: Any, row: int) -> None:
        pass
