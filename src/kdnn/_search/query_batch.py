"""Check and wrap a call's queries, and divide them by the metric that each needs."""

import numpy as np

from kdnn import _validation
from kdnn._kernels.collectors.radius import CountCollector, RadiusBounds
from kdnn._kernels.distance.axis_distance import wrap_points
from kdnn._kernels.distance.metrics import MIN_PLAIN_DISTANCE, Chebyshev
from kdnn._kernels.distance.wide_euclidean import WideEuclidean
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.protocols import Metric
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.traversal.queries import QueryArrays
from kdnn._kernels.traversal.single_query import RangeTraversal, search_queries
from kdnn._kernels.tree.value_range import MIN_SAFE_MAGNITUDE
from kdnn._tree.construction import ALL_ROWS, NO_INTEGERS, sort_rows
from kdnn._tree.index import Index, check_coordinates
from kdnn._utils.ranges import ceil_divide, iterate_slices

NO_MASK, NO_FLOATS = np.zeros(0, np.bool_), np.zeros(0)
NO_LIMIT = 2**62
RANGE_TRAVERSAL = RangeTraversal(NO_LIMIT)

NO_FLOAT32_ROWS, NO_FLOAT64_ROWS = np.zeros((0, 0), np.float32), np.zeros((0, 0))
_VALUES_PER_STEP = 1 << 18
# A mask that keeps at most 1 in this many points is applied by building a tree of them, if there are enough queries.
_MIN_MASK_RATIO, _MAX_POINTS_PER_QUERY, _MAX_KEPT_PER_QUERY, _MAX_MASKED_VALUES = 4, 4096, 32, 1 << 25


class QueryBatch:
    """Some rows of a call's queries, all under one metric."""

    __slots__ = ("is_sorted", "may_overflow", "metric", "rows", "size", "values")

    def __init__(
        self,
        values: np.ndarray,
        metric: Metric,
        rows: np.ndarray = ALL_ROWS,
        is_sorted: bool = False,
        may_overflow: bool = False,
    ) -> None:
        self.values = values
        self.metric = metric
        self.rows = rows
        self.size = len(rows) or len(values)
        self.is_sorted = is_sorted
        self.may_overflow = may_overflow  # whether a sum of squares under `metric` could be inf

    def to_arrays(self) -> QueryArrays:
        values = self.values
        if values.itemsize == 4:
            return QueryArrays(values, NO_FLOAT64_ROWS, self.rows, self.size, values.shape[1], False)
        return QueryArrays(NO_FLOAT32_ROWS, values, self.rows, self.size, values.shape[1], False)

    def select_positions(self, positions: np.ndarray | slice) -> QueryBatch:
        """`positions` must not be empty."""
        if len(self.rows):
            rows = np.ascontiguousarray(self.rows[positions])
        elif isinstance(positions, slice):
            rows = np.arange(*positions.indices(self.size), dtype=np.int32)
        else:
            rows = positions.astype(np.int32)
        return QueryBatch(self.values, self.metric, rows, self.is_sorted, self.may_overflow)

    def select_sample(self, size: int) -> QueryBatch:
        """Return `size` evenly spaced queries, or all if there are fewer."""
        step = max(self.size // size, 1)
        return self.select_positions(slice(step // 2, step * size, step))

    def sort_in_space(self, threads: Threads) -> None:
        """Consecutive queries then share leaves, cache lines and branch history."""
        if not self.is_sorted:
            self.rows = sort_rows(self.values, self.rows, np.array([self.size, ceil_divide(self.size, WIDTH)]), threads)
            self.is_sorted = True


def make_bounds(radii: float | np.ndarray, id_bounds: np.ndarray = NO_INTEGERS) -> RadiusBounds:
    return tuple.__new__(
        RadiusBounds, (radii, NO_FLOATS, id_bounds) if type(radii) is float else (0.0, radii, id_bounds)
    )


def wrap_into_box(values: np.ndarray, periods: np.ndarray, threads: Threads) -> np.ndarray:
    wrapped = values.astype(np.float64)
    wrap_points(threads, len(wrapped), wrapped, periods)
    return wrapped


def _find_underflowing_rows(index: Index, values: np.ndarray, threads: Threads) -> np.ndarray:
    """Return a mask of the queries that differ from some point by less than MIN_PLAIN_DISTANCE, but not by 0."""
    has_small_value = np.empty(len(values), np.bool_)
    for rows in iterate_slices(len(values), _VALUES_PER_STEP // values.shape[1] + 1):
        has_small_value[rows] = np.abs(values[rows]).min(axis=1) < np.float64(MIN_SAFE_MAGNITUDE)
    counts = np.zeros((2, len(values)), np.int64)
    if has_small_value.any():
        batch = QueryBatch(values, Chebyshev(index.periods), np.flatnonzero(has_small_value).astype(np.int32))
        for radius, radius_counts in zip((MIN_PLAIN_DISTANCE, 0.0), counts, strict=True):
            collector = CountCollector(RadiusBounds(radius, NO_FLOATS, NO_INTEGERS), radius_counts)
            search_queries(
                threads, batch.size, index.tree, batch.metric, RANGE_TRAVERSAL, collector, NO_MASK, batch.to_arrays(), 1
            )
    return counts[0] != counts[1]


def split_queries(
    index: Index, values: np.ndarray, p: float, threads: Threads, is_sorted: bool = False
) -> list[QueryBatch]:
    """Return nonempty batches that cover the rows of `values`. `is_sorted` says that those are in k-d order."""
    unsafe_count = check_coordinates(values, "x", threads)
    if index.periods is not None:
        values = wrap_into_box(values, index.periods, threads)
        unsafe_count = check_coordinates(values, "x", threads)
    if not len(values):
        return []
    if p != 2 or not (unsafe_count or index.has_unsafe_values):
        return [QueryBatch(values, index.get_metric(p), ALL_ROWS, is_sorted)]
    needs_scaling = _find_underflowing_rows(index, values, threads)
    groups = (index.get_metric(p), ~needs_scaling, True), (WideEuclidean(index.periods), needs_scaling, False)
    return [
        QueryBatch(values, metric, np.flatnonzero(is_member).astype(np.int32), is_sorted, may_overflow)
        for metric, is_member, may_overflow in groups
        if is_member.any()
    ]


def apply_mask(index: Index, mask: object, query_count: int, threads: Threads) -> tuple[Index, np.ndarray]:
    """Return the index to search and its checked mask. For many queries and few points kept, that is a new index."""
    if mask is None:
        return index, NO_MASK
    flags, point_count = _validation.as_mask(mask, index.id_count), index.point_count
    if (
        query_count * _MAX_POINTS_PER_QUERY < point_count
        or point_count * index.tree.dimension_count > _MAX_MASKED_VALUES
    ):
        return index, flags
    kept_count = np.count_nonzero(flags)
    if kept_count * _MIN_MASK_RATIO > point_count or kept_count > query_count * _MAX_KEPT_PER_QUERY:
        return index, flags
    points, ids = index.read_points(threads)
    return index.rebuild(points[flags[ids]], ids[flags[ids]], threads), NO_MASK
