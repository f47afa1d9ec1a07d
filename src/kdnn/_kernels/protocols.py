"""The interfaces of a search, which is a traversal applied to a metric and a collector.

Each implementation is a named tuple with `jit_methods`, so a kernel is compiled once for each combination of classes.
A *reduced distance* is any value that ascends with the distance and is cheaper, such as its square.
"""

from typing import Any, ClassVar, Protocol

type Vector = Any
type Pointer = Any


class Offsets(Protocol):
    """The per-axis distances from one query to 16 points or boxes."""

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        """Return one distance in each lane, with either sign."""


class Metric(Protocol):
    # Whether it accumulates axis by axis, and has the methods that the float32 filters call.
    supports_filters: ClassVar[bool]

    @property
    def periods(self) -> Any:
        """None, or an array with each axis's period, which is inf on an open axis."""

    def get_degree(self) -> int:
        """Return n if the reduced distance is the distance to the power n, and otherwise 0."""

    def measure_points(self, leaf: Pointer, query: Pointer, dimension_count: int, bound: float) -> Vector:
        """Return the reduced distances of a leaf's points. One above `bound` may be any value above it."""

    def measure_min_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        """Return a lower bound of the reduced distances in each of a node's boxes."""

    def measure_max_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        """Return an upper bound of the reduced distances in each of a node's boxes."""

    def to_distance(self, reduced: Vector) -> Vector: ...

    def to_merge_key(self, reduced: Vector) -> Vector:
        """Return a value from which `_search.nearest.decode_merge_keys` gets both the distance and the order."""

    def reduce_radius(self, radius: float) -> float:
        """Return the largest reduced distance whose distance is at most `radius`, or -inf if there is none."""


class Collector[State](Protocol):
    """Builds the result of each query. Each step returns the new state, which keeps that in registers.

    `context` is a `QueryContext`. `row` indexes the queries and the results.
    """

    def get_scratch_size(self) -> int:
        """Return the length of the float64 buffer `context.scratch`, of which each thread has one."""

    def initialize_scratch(self, metric: Metric, scratch: Pointer) -> None: ...

    def prefetch_output(self, row: int) -> None:
        """Start to fetch what `finish_query` writes. Sorted queries write all over the result."""

    def try_copy_result(self, row: int, source_row: int) -> bool:
        """Copy the result of an equal query, or return False."""

    def create_state(self, context: Any, row: int, position: int) -> State: ...

    def get_bound(self, state: State) -> tuple[float, int]:
        """Return the (reduced distance, id) that a point must precede to change the result."""

    def add_leaf(self, state: State, context: Any, leaf: int, reduced: Vector) -> State: ...

    def finish_query(self, state: State, context: Any, row: int) -> None: ...


class NearestCollector[State](Collector[State], Protocol):
    """A collector whose bound shrinks, for the depth-first and best-first traversals."""

    def is_full(self, state: State) -> bool: ...


class RangeCollector[State](Collector[State], Protocol):
    """A collector whose bound is fixed, for the range traversal."""

    def add_subtrees(self, state: State, context: Any, node: int, min_reduced: Vector, hits: int) -> tuple[State, int]:
        """Account for any children in the bit mask `hits` without a visit. Return the bits of the others."""


class Traversal(Protocol):
    def get_scratch_size(self, tree: Any) -> int:
        """Return the length of the float64 buffer that `visit_leaves` gets."""

    def visit_leaves[State](
        self, context: Any, collector: Any, state: State, position: int, scratch: Pointer
    ) -> tuple[State, int]:
        """Pass the collector every leaf that can change its result. Return its state and the number of leaves."""
