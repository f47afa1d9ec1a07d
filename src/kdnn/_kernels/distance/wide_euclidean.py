"""The Euclidean metric over the whole range of float64, for the few queries whose squares overflow or underflow.

Each pair is measured by the plain sum of squares if that is in [2**-1000, inf). Otherwise its axis distances are
first multiplied by 2**600 or 2**-600. The three ranges span more exponents than float64 has, so the reduced distance
is a key that also uses the negative numbers. In ascending order, with the key's bits in units of one exponent:

    distance below 2**-500    -(1600 - distance)
    sum below 1               -(1099 - sum)
    finite sum                sum - 1000
    distance from 2**512      distance - 488
"""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.distance import metrics
from kdnn._kernels.distance.metrics import MIN_PLAIN_DISTANCE, Euclidean
from kdnn._kernels.protocols import Offsets, Vector
from kdnn._kernels.simd.elementary import MANTISSA_BITS
from kdnn._kernels.simd.vector import (
    absolute,
    full,
    get_lane,
    maximum,
    minimum,
    reinterpret,
    square_root,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import INF, MAX_FLOAT

# The smallest distance whose square overflows.
MIN_HUGE_DISTANCE = 2.0**512

_MIN_PLAIN_SUM = MIN_PLAIN_DISTANCE**2
_MAX_TINY_DISTANCE = MIN_PLAIN_DISTANCE * (1 - 2.0**-53)
_SCALE = 2.0**600
_TINY_BITS, _SMALL_BITS, _LARGE_BITS, _HUGE_BITS = (each << MANTISSA_BITS for each in (1600, 1099, 1000, 488))
_MIN_SMALL_KEY, _MIN_HUGE_KEY = -(2.0**53), 2.0**24


@inline_function
def _mirror_bits(values: Vector, origin_bits: int) -> Vector:
    return reinterpret(origin_bits - reinterpret(absolute(values), np.int64), np.float64)


@inline_function
def _shift_bits(values: Vector, offset_bits: int) -> Vector:
    return reinterpret(reinterpret(values, np.int64) + offset_bits, np.float64)


@inline_function
def _encode_keys(plain_sums: Vector, distances: Vector) -> Vector:
    """`distances` matter only where `plain_sums` is out of range."""
    tiny_keys = 0.0 - _mirror_bits(minimum(distances, _MAX_TINY_DISTANCE), _TINY_BITS)
    huge_keys = where(distances < INF, _shift_bits(maximum(distances, MIN_HUGE_DISTANCE), -_HUGE_BITS), INF)
    keys = where(plain_sums < 1.0, 0.0 - _mirror_bits(plain_sums, _SMALL_BITS), _shift_bits(plain_sums, -_LARGE_BITS))
    return where(plain_sums < _MIN_PLAIN_SUM, tiny_keys, where(plain_sums < INF, keys, huge_keys))


@jit_methods
class WideEuclidean(MethodTuple):
    periods: Any

    supports_filters = False
    measure_points = metrics.measure_points
    measure_min_boxes = metrics.measure_min_boxes
    measure_max_boxes = metrics.measure_max_boxes

    def get_degree(self) -> int:
        return 0

    def measure_offsets(self, offsets: Offsets, dimension_count: int, bound: float) -> Vector:
        plain_sums = Euclidean(self.periods).measure_offsets(offsets, dimension_count, INF)
        scales = where(plain_sums < 1.0, full(_SCALE), 1 / _SCALE)
        scaled_sums = full(0.0)
        for axis in range(dimension_count if to_bits((plain_sums < _MIN_PLAIN_SUM) | (plain_sums == INF)) else 0):
            scaled = offsets.get_axis_distances(self.periods, axis) * scales
            scaled_sums += scaled * scaled
        return _encode_keys(plain_sums, square_root(scaled_sums) / scales)

    def to_merge_key(self, reduced: Vector) -> Vector:
        """Return the plain sum, or the negated distance where the sum is out of range."""
        plain_sums = where(reduced < 0.0, _mirror_bits(reduced, _SMALL_BITS), _shift_bits(reduced, _LARGE_BITS))
        distances = where(reduced < 0.0, _mirror_bits(reduced, _TINY_BITS), _shift_bits(reduced, _HUGE_BITS))
        return where((reduced >= _MIN_SMALL_KEY) & (reduced < _MIN_HUGE_KEY), plain_sums, 0.0 - distances)

    def to_distance(self, reduced: Vector) -> Vector:
        merge_keys = self.to_merge_key(reduced)
        return where(merge_keys > 0.0, square_root(merge_keys), absolute(merge_keys))

    def reduce_radius(self, radius: float) -> float:
        plain_sum = Euclidean(self.periods).reduce_radius(radius) if radius < MIN_HUGE_DISTANCE else INF
        return get_lane(_encode_keys(full(plain_sum), full(min(radius, MAX_FLOAT))), 0) if radius >= 0 else -INF
