"""Triton functions for the distances of the exactness contract.

A *key* is an int64 that orders as the distance does: the bits of the float64 sum of squares, sum or maximum. Under
WIDE_EUCLIDEAN, a sum that underflows or overflows is replaced by the scaled distance, in a range of its own.
"""

import triton
import triton.language as tl

EUCLIDEAN, MANHATTAN, CHEBYSHEV, WIDE_EUCLIDEAN = (tl.constexpr(index) for index in range(4))

# Constants are given by their bits, since Triton rounds a float literal to float32.
INF_BITS = tl.constexpr(2047 << 52)
_MIN_PLAIN_SUM_BITS, _MIN_PLAIN_DISTANCE_BITS = tl.constexpr((1023 - 1000) << 52), tl.constexpr((1023 - 500) << 52)
_MIN_HUGE_DISTANCE_BITS = tl.constexpr((1023 + 512) << 52)
_SCALE_BITS, _INVERSE_SCALE_BITS = tl.constexpr((1023 + 600) << 52), tl.constexpr((1023 - 600) << 52)
_TINY_OFFSET, _PLAIN_OFFSET = tl.constexpr(1600 << 52), tl.constexpr(1024 << 52)


@triton.jit
def to_bits(values):
    return values.to(tl.int64, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def compute_point_differences(points, positions, query, D: tl.constexpr):
    """The arithmetic has the type of `query`, a tuple of one vector for each axis."""
    differences = ()
    for axis in tl.static_range(D):
        differences = differences + (tl.load(points + positions * D + axis).to(query[0].dtype) - query[axis],)
    return differences


@triton.jit
def compute_box_differences(boxes, nodes, query, D: tl.constexpr):
    box, differences = boxes + nodes.to(tl.int64) * (2 * D), ()
    for axis in tl.static_range(D):
        below = tl.load(box + axis).to(query[0].dtype) - query[axis]
        above = tl.load(box + D + axis).to(query[0].dtype) + query[axis]
        differences = differences + (tl.maximum(tl.maximum(below, above), 0.0),)
    return differences


@triton.jit
def accumulate_axes(differences, METRIC: tl.constexpr):
    total = tl.zeros_like(differences[0])
    for axis in tl.static_range(len(differences)):
        if METRIC == MANHATTAN:
            total += tl.abs(differences[axis])
        elif METRIC == CHEBYSHEV:
            total = tl.maximum(total, tl.abs(differences[axis]))
        else:
            total += differences[axis] * differences[axis]
    return total


@triton.jit
def compute_key(differences, METRIC: tl.constexpr):
    key = to_bits(accumulate_axes(differences, METRIC))
    if METRIC == WIDE_EUCLIDEAN:
        is_tiny, ones = key < _MIN_PLAIN_SUM_BITS, tl.full(key.shape, 1, tl.int64)
        scale = from_bits(tl.where(is_tiny, ones * _SCALE_BITS, ones * _INVERSE_SCALE_BITS))
        scaled_differences = ()
        for axis in tl.static_range(len(differences)):
            scaled_differences = scaled_differences + (differences[axis] * scale,)
        bits = to_bits(tl.sqrt(accumulate_axes(scaled_differences, METRIC)) / scale)
        tiny_key = tl.minimum(bits, _MIN_PLAIN_DISTANCE_BITS - 1) - _TINY_OFFSET
        other_key = tl.where(key < INF_BITS, key - _PLAIN_OFFSET, tl.maximum(bits, _MIN_HUGE_DISTANCE_BITS))
        key = tl.where(is_tiny, tiny_key, other_key)
    return key


@triton.jit
def to_distance(key, METRIC: tl.constexpr):
    distance = from_bits(key)
    if METRIC == EUCLIDEAN:
        distance = tl.sqrt(distance)
    elif METRIC == WIDE_EUCLIDEAN:
        plain = tl.sqrt(from_bits(tl.minimum(key, INF_BITS - _PLAIN_OFFSET) + _PLAIN_OFFSET))
        distance = tl.where(key < _MIN_HUGE_DISTANCE_BITS, plain, distance)
        distance = tl.where(key < _MIN_PLAIN_SUM_BITS - _PLAIN_OFFSET, from_bits(key + _TINY_OFFSET), distance)
    return distance


@triton.jit
def compute_key_bound(radius, METRIC: tl.constexpr):
    """Return a key that is at least that of every distance up to `radius`, which is finite."""
    return compute_key((from_bits(tl.minimum(to_bits(tl.abs(radius)) + 4, INF_BITS - 1)),), METRIC)
