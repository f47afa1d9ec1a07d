"""The collector of kernel density estimates."""

import math
from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.collectors.histogram import TreeWeights
from kdnn._kernels.collectors.radius import RadiusBounds, get_fixed_bound, get_header_size, initialize_scratch
from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.protocols import Vector
from kdnn._kernels.simd.elementary import compute_arcsine, compute_exp2, compute_sine
from kdnn._kernels.simd.memory import get_pointer, prefetch
from kdnn._kernels.simd.vector import from_bits, full, minimum, reduce_sum, to_bits, where

KERNEL_NAMES = ("gaussian", "exponential", "tophat", "epanechnikov", "linear", "cosine")

_GAUSSIAN, _EXPONENTIAL, _TOPHAT, _EPANECHNIKOV, _LINEAR = range(5)
_LOG2_E = 1 / math.log(2)


class DensityState(NamedTuple):
    bound: float
    reference_distance: float
    absolute_tolerance: float
    totals: Vector  # the estimate so far, summed lane by lane
    lower_bound: float  # of the final sum
    error_bound: float  # of the subtrees in `totals`


@jit_methods
class DensityCollector(MethodTuple):
    """Sums weight * kernel(distance) / kernel(reference distance) over the points within each query's radius.

    The reference is the distance of the nearest point for the two kernels with infinite support, which keeps their
    sums from underflowing, and 0 for the others. A subtree counts at the mean of its kernel's bounds if the error of
    that is within its share, by weight, of the tolerance.
    """

    bounds: RadiusBounds
    sums: np.ndarray  # by row
    reference_distances: np.ndarray  # by row
    absolute_tolerances: np.ndarray  # by row, in the unit of `sums`
    relative_tolerance: float
    weights: TreeWeights
    total_weight: float
    kernel_index: int
    bandwidth: float
    is_great_circle: bool  # whether the metric measures chords of the unit sphere, to be converted to angles

    get_scratch_size = get_header_size
    initialize_scratch = initialize_scratch
    get_bound = get_fixed_bound

    def prefetch_output(self, row: int) -> None:
        prefetch(self.sums, row)

    def try_copy_result(self, row: int, source_row: int) -> bool:
        self.sums[row] = self.sums[source_row]
        return True

    def create_state(self, context: Any, row: int, position: int) -> DensityState:
        return DensityState(
            bound=self.bounds.create_state(context, row).bound,
            reference_distance=get_pointer(self.reference_distances, 0)[row],
            absolute_tolerance=get_pointer(self.absolute_tolerances, 0)[row],
            totals=full(0.0),
            lower_bound=0.0,
            error_bound=0.0,
        )

    def evaluate_kernel(self, state: DensityState, context: Any, reduced: Vector) -> Vector:
        inverse_bandwidth = 1 / self.bandwidth
        reference = state.reference_distance * inverse_bandwidth
        if self.kernel_index == _GAUSSIAN and context.metric.get_degree() == 2 and not self.is_great_circle:
            squares = reduced * inverse_bandwidth * inverse_bandwidth
            return compute_exp2(minimum((reference * reference - squares) * (_LOG2_E / 2), 0.0))
        distances = context.metric.to_distance(reduced)
        if self.is_great_circle:
            distances = compute_arcsine(minimum(distances * 0.5, 1.0)) * 2.0
        scaled = distances * inverse_bandwidth
        if self.kernel_index <= _EXPONENTIAL:
            factor = (reference + scaled) * (_LOG2_E / 2) if self.kernel_index == _GAUSSIAN else full(_LOG2_E)
            return compute_exp2(minimum((reference - scaled) * factor, 0.0))
        if self.kernel_index == _TOPHAT:
            values = full(1.0)
        elif self.kernel_index == _EPANECHNIKOV:
            values = (1.0 - scaled) * (1.0 + scaled)
        elif self.kernel_index == _LINEAR:
            values = 1.0 - scaled
        else:
            values = compute_sine((1.0 - scaled) * (math.pi / 2))
        return where(distances < self.bandwidth, values, 0.0)

    def add_subtrees(self, state: DensityState, context: Any, node: int, min_reduced: Vector, hits: int) -> Any:
        if not hits & (hits - 1):
            return state, hits
        weights = where(from_bits(hits), self.weights.load_child_weights(context.tree, node), 0.0)
        highs = where(from_bits(hits), self.evaluate_kernel(state, context, min_reduced), 0.0)
        lows = where(from_bits(hits), self.evaluate_kernel(state, context, context.measure_max_children(node)), 0.0)
        lower_bound = max(state.lower_bound, reduce_sum(state.totals + lows * weights) - state.error_bound)
        tolerance = (state.absolute_tolerance + self.relative_tolerance * lower_bound) / self.total_weight
        errors = (highs - lows) * 0.5
        accepted = hits & to_bits(errors <= tolerance)
        weights = where(from_bits(accepted), weights, 0.0)
        return DensityState(
            bound=state.bound,
            reference_distance=state.reference_distance,
            absolute_tolerance=state.absolute_tolerance,
            totals=state.totals + (lows + errors) * weights,
            lower_bound=lower_bound,
            error_bound=state.error_bound + reduce_sum(errors * weights),
        ), hits ^ accepted

    def add_leaf(self, state: DensityState, context: Any, leaf: int, reduced: Vector) -> DensityState:
        values = self.evaluate_kernel(state, context, reduced) * self.weights.load_point_weights(leaf)
        return DensityState(
            bound=state.bound,
            reference_distance=state.reference_distance,
            absolute_tolerance=state.absolute_tolerance,
            totals=state.totals + where(reduced <= state.bound, values, 0.0),
            lower_bound=state.lower_bound,
            error_bound=state.error_bound,
        )

    def finish_query(self, state: DensityState, context: Any, row: int) -> None:
        self.sums[row] = reduce_sum(state.totals)
