"""Implementations of `protocols.Metric`.

Those with `supports_filters` also have `accumulate_approximately` and `compute_cutoff`, for the float32 filters.
"""

import math
from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.distance.axis_distance import MaxBoxOffsets, MinBoxOffsets, PointOffsets
from kdnn._kernels.protocols import Offsets, Pointer, Vector
from kdnn._kernels.simd.elementary import compute_power
from kdnn._kernels.simd.memory import load
from kdnn._kernels.simd.vector import (
    WIDTH,
    absolute,
    convert,
    from_bits,
    full,
    maximum,
    multiply_add,
    reinterpret,
    square_root,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import INF, MAX_FLOAT, load_box_sides

# Below this Euclidean distance, a sum of squares may have lost digits to underflow.
MIN_PLAIN_DISTANCE = 2.0**-500

_AXES_BETWEEN_CHECKS = 32


def _accumulate_offsets(self: Any, offsets: Offsets, dimension_count: int, bound: float) -> Vector:
    """Accumulate axis by axis in order, as the exactness contract requires. Stop once every lane exceeds `bound`."""
    total = full(0.0)
    axis = 0
    while True:
        stop = min(axis + _AXES_BETWEEN_CHECKS, dimension_count)
        while axis < stop:
            total = self.accumulate_axis(total, offsets.get_axis_distances(self.periods, axis))
            axis += 1
        if axis == dimension_count or not to_bits(total <= bound):
            return total


def measure_points(self: Any, leaf: Pointer, query: Pointer, dimension_count: int, bound: float) -> Vector:
    return self.measure_offsets(PointOffsets(leaf, query), dimension_count, bound)


def measure_min_boxes(self: Any, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
    return self.measure_offsets(MinBoxOffsets(boxes, query), dimension_count, INF)


def measure_max_boxes(self: Any, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
    return self.measure_offsets(MaxBoxOffsets(boxes, query), dimension_count, INF)


def _get_identity_root(self: Any, reduced: Vector) -> Vector:
    return reduced


def _get_linear_degree(self: Any) -> int:
    return 1


def _is_not_manhattan(self: Any) -> bool:
    return False


def _clamp_radius(self: Any, radius: float) -> float:
    return min(radius, MAX_FLOAT) if radius >= 0 else -INF


def _add_magnitude(self: Any, total: Vector, axis_distance: Vector) -> Vector:
    return total + absolute(axis_distance)


def _keep_maximum(self: Any, total: Vector, axis_distance: Vector) -> Vector:
    return maximum(absolute(axis_distance), total)


def _compute_linear_cutoff(self: Any, reduced: Vector, origin_distance: Vector, dimension_count: int) -> Vector:
    return reduced * (1 + (dimension_count + 8) * 2.0**-22) + origin_distance * 2.0**-20 + 1e-35


@inline_function
def _step_float(value: float, ulp_count: int) -> float:
    return reinterpret(reinterpret(value, np.int64) + ulp_count, np.float64)


@jit_methods
class Euclidean(MethodTuple):
    """The plain sum of squares. `_search.query_batch` gives `WideEuclidean` the queries for which that fails."""

    periods: Any

    supports_filters = True
    measure_offsets = _accumulate_offsets
    measure_points = measure_points
    measure_min_boxes = measure_min_boxes
    measure_max_boxes = measure_max_boxes
    to_merge_key = _get_identity_root
    is_manhattan = _is_not_manhattan

    def accumulate_axis(self, total: Vector, axis_distance: Vector) -> Vector:
        return total + axis_distance * axis_distance

    def accumulate_approximately(self, total: Vector, axis_distance: Vector) -> Vector:
        return multiply_add(axis_distance, axis_distance, total)

    def get_degree(self) -> int:
        return 2

    def to_distance(self, reduced: Vector) -> Vector:
        return square_root(reduced)

    def reduce_radius(self, radius: float) -> float:
        if radius < MIN_PLAIN_DISTANCE:
            return 0.0 if radius >= 0 else -INF
        # The square is normal, and within two ulps of the result.
        reduced = min(radius * radius, MAX_FLOAT)
        while math.sqrt(reduced) > radius:
            reduced = _step_float(reduced, -1)
        while reduced < MAX_FLOAT and math.sqrt(_step_float(reduced, 1)) <= radius:
            reduced = _step_float(reduced, 1)
        return reduced

    def compute_cutoff(self, reduced: Vector, origin_distance: Vector, dimension_count: int) -> Vector:
        """Return the most that float32 can measure for a point that is no farther than one measured as `reduced`.

        Rounding the query and a point moves their distance D by at most u(D + 2|q|), where u = 2**-24 and |q|**2 is
        `origin_distance`. That counts once for each point, and (D + 4u|q|)**2 <= D**2 (1 + 2**-12) + 2**-31 |q|**2.
        The constant covers underflow.
        """
        return reduced * (1 + 2.0**-11 + (dimension_count + 8) * 2.0**-22) + origin_distance * 2.0**-29 + 1e-33


@jit_methods
class Manhattan(MethodTuple):
    periods: Any

    supports_filters = True
    measure_offsets = _accumulate_offsets
    measure_points = measure_points
    measure_min_boxes = measure_min_boxes
    measure_max_boxes = measure_max_boxes
    accumulate_axis = accumulate_approximately = _add_magnitude
    get_degree = _get_linear_degree
    to_distance = to_merge_key = _get_identity_root
    reduce_radius = _clamp_radius
    compute_cutoff = _compute_linear_cutoff

    def is_manhattan(self) -> bool:
        return True


@jit_methods
class Chebyshev(MethodTuple):
    periods: Any

    supports_filters = True
    measure_offsets = _accumulate_offsets
    measure_points = measure_points
    measure_min_boxes = measure_min_boxes
    measure_max_boxes = measure_max_boxes
    accumulate_axis = accumulate_approximately = _keep_maximum
    is_manhattan = _is_not_manhattan
    get_degree = _get_linear_degree
    to_distance = to_merge_key = _get_identity_root
    reduce_radius = _clamp_radius
    compute_cutoff = _compute_linear_cutoff


@jit_methods
class Minkowski(MethodTuple):
    """m * (sum of (|axis distance| / m)**p)**(1 / p), with m the largest axis distance, which cannot overflow."""

    periods: Any
    p: float

    supports_filters = False
    measure_points = measure_points
    get_degree = _get_linear_degree
    to_distance = to_merge_key = _get_identity_root
    reduce_radius = _clamp_radius

    def measure_offsets(self, offsets: Offsets, dimension_count: int, bound: float) -> Vector:
        largest = Chebyshev(self.periods).measure_offsets(offsets, dimension_count, INF)
        if not to_bits(largest <= bound):
            return largest
        total = full(0.0)
        for axis in range(dimension_count):
            total += compute_power(absolute(offsets.get_axis_distances(self.periods, axis)) / largest, self.p)
        factor = maximum(compute_power(total, 1 / self.p), 1.0)
        return where((largest > 0) & (largest < INF), largest * factor, largest)

    def measure_min_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        # Rounding makes this form only nearly monotone, so the bound is lowered a little. Where every point of a box
        # has the same axis distances it is exact, and must stay so, or ties would not prune.
        near, far = MinBoxOffsets(boxes, query), MaxBoxOffsets(boxes, query)
        exact_lanes = -1
        for axis in range(dimension_count):
            exact_lanes &= to_bits(
                near.get_axis_distances(self.periods, axis) == far.get_axis_distances(self.periods, axis)
            )
        reduced = self.measure_offsets(near, dimension_count, INF)
        lowered = reduced * (1 - (dimension_count + 16) * 2.0**-49) - 1e-322
        largest = Chebyshev(self.periods).measure_offsets(near, dimension_count, INF)
        return where(from_bits(exact_lanes), reduced, maximum(lowered, largest))

    def measure_max_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        reduced = self.measure_offsets(MaxBoxOffsets(boxes, query), dimension_count, INF)
        return where(reduced > 0, reduced * (1 + (dimension_count + 16) * 2.0**-49) + 1e-322, 0.0)


@inline_function
def _measure_outside(low: Vector, high: Vector, corners: Pointer, dimension_count: int, axis: int) -> Vector:
    return maximum(low - corners[dimension_count + axis], corners[axis] - high)


@jit_methods
class BoxDistance(MethodTuple):
    """How far a point is outside a box. The query is the box's low corner and then its high corner."""

    periods: Any = None

    supports_filters = False
    get_degree = _get_linear_degree
    to_distance = to_merge_key = _get_identity_root
    reduce_radius = _clamp_radius

    def measure_points(self, leaf: Pointer, query: Pointer, dimension_count: int, bound: float) -> Vector:
        total = full(0.0)
        for axis in range(dimension_count):
            coordinates = convert(load(leaf, axis * WIDTH), np.float64)
            total = maximum(_measure_outside(coordinates, coordinates, query, dimension_count, axis), total)
        return total

    def measure_min_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        total = full(0.0)
        for axis in range(dimension_count):
            low, high = load_box_sides(boxes, axis)
            total = maximum(_measure_outside(low, high, query, dimension_count, axis), total)
        return total

    def measure_max_boxes(self, boxes: Pointer, query: Pointer, dimension_count: int) -> Vector:
        total = full(0.0)
        for axis in range(dimension_count):
            low, high = load_box_sides(boxes, axis)
            total = maximum(_measure_outside(high, low, query, dimension_count, axis), total)
        return total
