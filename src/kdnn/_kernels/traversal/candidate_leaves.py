"""The output of the scan's filter: for each query, the leaves that may hold a point within its shrinking bound."""

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.protocols import Vector
from kdnn._kernels.simd.memory import allocate_on_stack, get_pointer, load, store
from kdnn._kernels.simd.vector import WIDTH, find_lowest_bit, maximum, minimum, shift_up
from kdnn._kernels.traversal.single_query import ALL_LEAVES
from kdnn._kernels.tree.layout import INF


@jit_methods
class CandidateLeaves(MethodTuple):
    """All arrays are indexed by position first. The filter initializes them."""

    k: int  # 0 where the bounds are fixed
    bounds: np.ndarray  # reduced distances
    upper_bounds: np.ndarray  # the k smallest: ascending in one vector if they fit, otherwise a max-heap
    leaf_lists: np.ndarray
    lower_bounds: np.ndarray  # of each listed leaf
    lengths: np.ndarray  # or ALL_LEAVES

    def initialize_query(self, position: int, bound: float) -> None:
        self.bounds[position] = bound
        self.lengths[position] = 0
        for index in range(self.upper_bounds.shape[1]):
            self.upper_bounds[position, index] = INF

    def tighten_bound(self, position: int, upper_bounds: Vector, hits: int) -> None:
        kept = get_pointer(self.upper_bounds, position * self.upper_bounds.shape[1])
        buffer = allocate_on_stack(np.float64, WIDTH)
        store(buffer, 0, upper_bounds)
        while hits:
            value = buffer[find_lowest_bit(hits)]
            hits &= hits - 1
            if self.k <= WIDTH:
                store(kept, 0, maximum(minimum(load(kept, 0), value), shift_up(load(kept, 0), -INF)))
            elif value < kept[0]:
                hole = 0
                while 2 * hole + 1 < self.k:
                    child = 2 * hole + 1
                    child += kept[min(child + 1, self.k - 1)] > kept[child]
                    if kept[child] <= value:
                        break
                    kept[hole] = kept[child]
                    hole = child
                kept[hole] = value
        self.bounds[position] = min(self.bounds[position], kept[self.k - 1 if self.k <= WIDTH else 0])

    def prune_leaves(self, position: int) -> None:
        offset, bound = position * self.leaf_lists.shape[1], self.bounds[position]
        leaves, lower_bounds = get_pointer(self.leaf_lists, offset), get_pointer(self.lower_bounds, offset)
        kept_count = 0
        for index in range(self.lengths[position]):
            leaves[kept_count], lower_bounds[kept_count] = leaves[index], lower_bounds[index]
            kept_count += lower_bounds[index] <= bound
        self.lengths[position] = min(kept_count, self.lengths[position])

    def append_leaf(self, position: int, leaf: int, lower_bound: float) -> None:
        capacity, length = self.leaf_lists.shape[1], get_pointer(self.lengths, position)
        if length[0] == capacity:
            self.prune_leaves(position)
            if length[0] > capacity - capacity // 4:
                length[0] = ALL_LEAVES
                self.bounds[position] = -INF
        if length[0] != ALL_LEAVES:
            get_pointer(self.leaf_lists, position * capacity)[length[0]] = leaf
            get_pointer(self.lower_bounds, position * capacity)[length[0]] = lower_bound
            length[0] += 1
