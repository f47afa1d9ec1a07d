"""The queries of a kernel, and what a traversal and a collector know about the current one."""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.distance.axis_distance import wrap_point
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import gather, get_pointer, prefetch
from kdnn._kernels.simd.vector import convert, from_bits, where
from kdnn._kernels.tree.layout import CHILD, INF, TreeArrays
from kdnn._kernels.tree.value_range import count_unsafe_in_buffer, is_in_safe_range


@jit_methods
class QueryArrays(MethodTuple):
    """Queries of either float type, in one of two arrays so that both share each kernel variant."""

    float32_values: np.ndarray  # [row, column], or empty
    float64_values: np.ndarray  # [row, column], or empty
    rows: np.ndarray  # the int32 row at each position; empty for all rows in order
    position_count: int
    column_count: int
    is_unchecked: bool  # whether they may be infinite, NaN, outside the safe range or outside the periodic box

    def get_row(self, position: int) -> int:
        """Positions past the end give the last row, for prefetching."""
        position = min(position, self.position_count - 1)
        return np.int64(get_pointer(self.rows, 0)[position]) if self.rows.size else position  # type: ignore[return-value]

    def prefetch_query(self, row: int) -> None:
        if self.float32_values.size:
            prefetch(self.float32_values, row * self.column_count)
            prefetch(self.float32_values, (row + 1) * self.column_count - 1)
        else:
            prefetch(self.float64_values, row * self.column_count)
            prefetch(self.float64_values, (row + 1) * self.column_count - 1)

    def load_query(self, row: int, buffer: Pointer) -> Pointer:
        """Return a float64 pointer to the query, which is `buffer` if it had to be converted."""
        if not self.float32_values.size:
            return get_pointer(self.float64_values, row * self.column_count)
        for column in range(self.column_count):
            buffer[column] = get_pointer(self.float32_values, row * self.column_count)[column]
        return buffer

    def try_load_unchecked(self, row: int, periods: Any, buffer: Pointer) -> bool:
        """Copy the query to `buffer` and wrap it. Return False if it is outside the safe range before or after."""
        query, is_safe = self.load_query(row, buffer), True
        for column in range(self.column_count):
            buffer[column] = query[column]
            is_safe &= is_in_safe_range(abs(query[column]))
        if periods is not None:
            wrap_point(buffer, periods, self.column_count)
            is_safe &= count_unsafe_in_buffer(buffer, self.column_count) == 0
        return is_safe

    def gather_column(self, rows: Pointer, column: int) -> Vector:
        if self.float32_values.size:
            return convert(gather(get_pointer(self.float32_values, column), rows, self.column_count), np.float64)
        return gather(get_pointer(self.float64_values, column), rows, self.column_count)


@jit_methods
class QueryContext(MethodTuple):
    tree: TreeArrays
    metric: Any
    mask: np.ndarray  # by id; empty for none
    query: Pointer
    scratch: Pointer  # the collector's

    def visit_leaf(self, collector: Any, state: Any, leaf: int) -> Any:
        tree = self.tree
        tree.prefetch_ids(leaf)
        bound = collector.get_bound(state)[0]
        reduced = self.metric.measure_points(tree.get_leaf(leaf), self.query, tree.dimension_count, bound)
        if self.mask.size:
            reduced = where(from_bits(tree.get_unmasked_lanes(leaf, self.mask)), reduced, INF)
        return collector.add_leaf(state, self, leaf, reduced)

    def measure_min_children(self, node: int) -> Vector:
        self.tree.prefetch_links(node, CHILD)
        return self.metric.measure_min_boxes(self.tree.get_boxes(node), self.query, self.tree.dimension_count)

    def measure_max_children(self, node: int) -> Vector:
        return self.metric.measure_max_boxes(self.tree.get_boxes(node), self.query, self.tree.dimension_count)
