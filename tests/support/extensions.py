"""An embedding, a metric and a collector, written by following docs/architecture.md."""

from typing import Any

import numpy as np

from kdnn._kernels.collectors import radius
from kdnn._kernels.compiler.decorators import MethodTuple, jit_methods
from kdnn._kernels.distance import metrics
from kdnn._kernels.simd.memory import load
from kdnn._kernels.simd.vector import absolute, reduce_sum, where
from kdnn._learning.embeddings import Embedding


class HellingerEmbedding(Embedding):
    kind = "hellinger"
    preserves_rows = False

    def map_rows(self, rows, workers=None):
        return np.sqrt(rows)

    def to_distances(self, mapped_distances):
        return mapped_distances / 2

    def to_mapped_radii(self, radii):
        return radii * 2


@jit_methods
class SumOfCubes(MethodTuple):
    periods: Any

    supports_filters = False
    measure_offsets = metrics.Manhattan.measure_offsets
    measure_points = metrics.measure_points
    measure_min_boxes = metrics.measure_min_boxes
    measure_max_boxes = metrics.measure_max_boxes
    to_distance = to_merge_key = metrics.Manhattan.to_distance
    reduce_radius = metrics.Manhattan.reduce_radius
    get_degree = metrics.Manhattan.get_degree

    def accumulate_axis(self, total, axis_distance):
        return total + absolute(axis_distance * axis_distance * axis_distance)


@jit_methods
class IdSumCollector(MethodTuple):
    bounds: radius.RadiusBounds
    counts: np.ndarray

    get_scratch_size = radius.get_header_size
    initialize_scratch = radius.initialize_scratch
    get_bound = radius.get_fixed_bound
    try_copy_result = radius.decline_copy
    create_state = radius.CountCollector.create_state
    prefetch_output = radius.CountCollector.prefetch_output
    finish_query = radius.CountCollector.finish_query

    def add_subtrees(self, state, context, node, min_reduced, hits):
        return state, hits

    def add_leaf(self, state, context, leaf, reduced):
        id_sum = reduce_sum(where(reduced <= state.bound, load(context.tree.get_ids(leaf), 0), 0))
        return radius.RadiusState(state.size + id_sum, state.bound, state.id_bound)
