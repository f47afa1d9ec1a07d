"""The gradient of a soft leave-one-out loss with respect to piecewise linear maps of the columns.

A value is given by its position among its column's knots: the index of the knot below it, plus the fraction of the
way to the next. Rows of mapped points are padded with zeros to a multiple of WIDTH.
"""

import numpy as np

from kdnn._kernels.compiler.decorators import kernel
from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.simd.elementary import compute_exp2
from kdnn._kernels.simd.memory import allocate, free, get_pointer, load, store
from kdnn._kernels.simd.vector import WIDTH, absolute, full, full_like, maximum, reduce_sum, where

_LOG2_E = 1.4426950408889634
# Added to the probability of the true class, which bounds the influence of a row that no neighbor explains.
_PROBABILITY_OFFSET = 0.1


@parallel_kernel
def interpolate_rows(
    start: int,
    stop: int,
    control: int,
    rows: np.ndarray,
    knots: np.ndarray,
    knot_values: np.ndarray,
    output: np.ndarray,
) -> int:
    """Map each column by its row of ascending `knots` and of `knot_values`. A map is constant beyond its knots."""
    column_count, knot_count = knots.shape
    for row in range(start, stop):
        for column in range(column_count):
            value, column_knots = get_pointer(rows, row * column_count)[column], get_pointer(knots, column * knot_count)
            value = min(max(value, column_knots[0]), column_knots[knot_count - 1])
            knot = 0
            for index in range(1, knot_count - 1):
                knot += value > column_knots[index]
            low, high = column_knots[knot] * 0.5, column_knots[knot + 1] * 0.5
            fraction = (value * 0.5 - low) / (high - low) if high > low else 0.0
            values = get_pointer(knot_values, column * knot_count + knot)
            get_pointer(output, row * column_count)[column] = values[0] + fraction * (values[1] - values[0])
    return 0


@kernel
def interpolate_positions(positions: np.ndarray, rows: np.ndarray, knot_values: np.ndarray, points: np.ndarray) -> None:
    """Write `points[rows]`. `knot_values` has a row for each column."""
    column_count, knot_count = knot_values.shape
    for row in rows:
        source, target = get_pointer(positions, row * column_count), get_pointer(points, row * points.shape[1])
        for column in range(column_count):
            knot = np.int32(source[column])
            values = get_pointer(knot_values, column * knot_count + knot)
            target[column] = values[0] + (source[column] - np.float32(knot)) * (values[1] - values[0])


@kernel
def reduce_to_knots(positions: np.ndarray, rows: np.ndarray, gradients: np.ndarray, knot_gradients: np.ndarray) -> None:
    """Add the transpose of `interpolate_positions` applied to `gradients[rows]`, and set those to zero."""
    column_count, knot_count = knot_gradients.shape
    for row in rows:
        source, gradient = get_pointer(positions, row * column_count), get_pointer(gradients, row * gradients.shape[1])
        for column in range(column_count):
            knot = np.int32(source[column])
            target = get_pointer(knot_gradients, column * knot_count + knot)
            upper_part = (source[column] - np.float32(knot)) * gradient[column]
            target[0] += gradient[column] - upper_part
            target[1] += upper_part
            gradient[column] = 0


@kernel
def add_point_gradients(
    points: np.ndarray,
    query_rows: np.ndarray,
    candidate_rows: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    is_classification: bool,
    is_squared: bool,
    gradients: np.ndarray,
) -> None:
    """Each query is predicted from its candidates, weighted by exp(-distance) or exp(-distance²).

    The loss is the negative log probability of the true class, or the squared error.
    """
    width, candidate_count = points.shape[1], candidate_rows.shape[1]
    weights = allocate(np.float64, 2 * candidate_count + 2 * WIDTH)
    values = get_pointer(weights, candidate_count + WIDTH)
    for index in range(query_rows.size):
        row, candidates = query_rows[index], get_pointer(candidate_rows, index * candidate_count)
        min_distance = np.inf
        for rank in range(candidate_count):
            sums = full(np.float32(0))
            for axis in range(0, width, WIDTH):
                differences = load(points, row * width + axis) - load(points, candidates[rank] * width + axis)
                sums += differences * differences if is_squared else absolute(differences)
            weights[rank] = reduce_sum(sums)
            min_distance = min(min_distance, weights[rank])
            target = targets[candidates[rank]]
            values[rank] = (1.0 if target == targets[row] else 0.0) if is_classification else target
        for rank in range(0, candidate_count, WIDTH):
            store(weights, rank, compute_exp2(maximum((min_distance - load(weights, rank)) * _LOG2_E, -60.0)))
        total = total_weight = 0.0
        for rank in range(candidate_count):
            weights[rank] *= sample_weight[candidates[rank]]
            total += weights[rank] * values[rank]
            total_weight += weights[rank]
        estimate = total / total_weight
        slope = -1 / (estimate + _PROBABILITY_OFFSET) if is_classification else 2 * (estimate - targets[row])
        for rank in range(candidate_count):
            factor = np.float32(slope * sample_weight[row] * weights[rank] / total_weight * (estimate - values[rank]))
            for axis in range(0, width if abs(factor) > 1e-6 else 0, WIDTH):
                query_offset, offset = row * width + axis, candidates[rank] * width + axis
                differences = load(points, query_offset) - load(points, offset)
                steps = differences * (factor + factor)
                if not is_squared:
                    factors, zeros = full_like(steps, factor), full_like(steps, 0.0)
                    steps = where(differences > 0.0, factors, zeros) - where(differences < 0.0, factors, zeros)
                store(gradients, query_offset, load(gradients, query_offset) + steps)
                store(gradients, offset, load(gradients, offset) - steps)
    free(weights)
