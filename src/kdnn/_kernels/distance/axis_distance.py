"""What a metric accumulates: on each axis, the distances from a query to 16 points or boxes.

The distance to a box is rounded exactly as those to its points are, and rounding is monotone, so bounds hold exactly.
`periods` is None, or holds each axis's period, with inf on an open axis.
"""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import get_pointer, load
from kdnn._kernels.simd.vector import WIDTH, absolute, convert, maximum, minimum
from kdnn._kernels.tree.layout import INF, load_box_sides


@inline_function
def wrap_difference(difference: Vector, periods: Any, axis: int, scale: float) -> Vector:
    """Return the shorter way around a periodic axis, whose period is multiplied by `scale`. The sign is arbitrary."""
    if periods is None:
        return difference
    distance = absolute(difference)
    return minimum(absolute(periods[axis] * scale - distance), distance)


@inline_function
def compute_interval_distance(
    low: Vector, high: Vector, start: Vector, end: Vector, periods: Any, axis: int, scale: float
) -> Vector:
    """Return the minimum distance between [`low`, `high`] and [`start`, `end`]."""
    distance = maximum(low - end, start - high)
    if periods is not None:
        distance = minimum(periods[axis] * scale - maximum(high - start, end - low), distance)
    return maximum(distance, 0.0)


@inline_function
def _compute_max_distance(low: Vector, high: Vector, coordinate: float, periods: Any, axis: int) -> Vector:
    distance = maximum(high - coordinate, coordinate - low)
    if periods is not None:
        distance = minimum(periods[axis] - maximum(maximum(low - coordinate, coordinate - high), 0.0), distance)
    return distance


@inline_function
def wrap_point(point: Pointer, periods: Any, dimension_count: int) -> None:
    """Move a finite float64 point into [0, period) on each periodic axis, as `numpy.mod` does."""
    if periods is not None:
        for axis in range(dimension_count):
            if periods[axis] < INF and not 0 <= point[axis] < periods[axis]:
                wrapped = point[axis] % periods[axis]
                # A tiny negative coordinate rounds up to the period itself.
                point[axis] = wrapped if wrapped < periods[axis] else 0.0


@parallel_kernel
def wrap_points(start: int, stop: int, control: int, points: np.ndarray, periods: np.ndarray) -> int:
    for row in range(start, stop):
        wrap_point(get_pointer(points, row * periods.size), periods, periods.size)
    return 0


@jit_methods
class PointOffsets(MethodTuple):
    leaf: Pointer
    query: Pointer

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        return wrap_difference(
            convert(load(self.leaf, axis * WIDTH), np.float64) - self.query[axis], periods, axis, 1.0
        )


@jit_methods
class MinBoxOffsets(MethodTuple):
    boxes: Pointer
    query: Pointer

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        low, high = load_box_sides(self.boxes, axis)
        return compute_interval_distance(low, high, self.query[axis], self.query[axis], periods, axis, 1.0)


@jit_methods
class MaxBoxOffsets(MethodTuple):
    boxes: Pointer
    query: Pointer

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        low, high = load_box_sides(self.boxes, axis)
        return _compute_max_distance(low, high, self.query[axis], periods, axis)
