"""The scan's filter: list, for each query, the only leaves that can hold a point within its bound.

A block of leaves and the queries are centered, scaled by a power of two and rounded to float32. Let N be the sum of
a point's and a query's reduced distances from the center, u = 2**-24, and d the number of axes. The value s that a
tile computes is within 4(d + 8)uN of the exact reduced distance:

- for p=2, s = |q|^2 + |x|^2 - 2 q.x. The three sums err by at most 3(d + 1)uN together, and rounding the
  coordinates by at most 5uN;
- for p=1, s = 2 sum(max(q, x)) - sum(q) - sum(x), which takes two instructions per axis, not three. It errs as above;
- for p=inf, s comes from direct differences, and errs by at most (d + 3)uN.

On x86, q.x is summed exactly from 16-bit integers, and the margin grows by the error of rounding to those. The rest
of the margin covers the arithmetic on the bounds and the rounding of the exact distance. A leaf is dropped only when
the lower bound of each of its points exceeds the query's radius or its k-th smallest upper bound.
"""

import math
from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.parallel.tasks import coarse_parallel_kernel, is_cancelled
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.dot_product import (
    HAS_INT16_PRODUCTS,
    QUANTIZED_NORM,
    add_pair_products,
    compute_quantization_margin,
    round_to_int16,
)
from kdnn._kernels.simd.elementary import get_exponent, make_power_of_two
from kdnn._kernels.simd.memory import (
    WIDE_WIDTH,
    allocate,
    allocate_on_stack,
    cast_pointer,
    free,
    get_pointer,
    load,
    load_first,
    load_wide,
    store,
)
from kdnn._kernels.simd.vector import (
    ALL_LANES,
    WIDTH,
    absolute,
    convert,
    find_lowest_bit,
    from_bits,
    full,
    full_like,
    maximum,
    multiply_add,
    reduce_min,
    reduce_sum,
    reinterpret,
    square_root,
    to_bits,
    where,
)
from kdnn._kernels.traversal.candidate_leaves import CandidateLeaves
from kdnn._kernels.traversal.queries import QueryArrays
from kdnn._kernels.tree.layout import INF, TreeArrays

LEAVES_PER_BLOCK = 64
# Beyond this many axes the margin would no longer be small compared with N.
MAX_FILTERED_AXES = 2**16

_TILE_ROWS = 6
_TILE_LEAVES = WIDE_WIDTH // WIDTH
_TILE_SIZE = _TILE_ROWS * WIDE_WIDTH
_UNDERFLOW_MARGIN = 1e-30
# Points and queries with a larger reduced distance from the center could overflow, and pass the filter unmeasured.
_MAX_NORM = 1e30
_CENTER_GROUP_COUNT = 3


@inline_function
def _get_median(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))


@jit_methods
class ScanWorkspace(MethodTuple):
    """One thread's buffers. Queries are indexed from 0, which is the position `first_position`."""

    tree: TreeArrays
    metric: Any
    candidates: CandidateLeaves
    first_position: int
    margin: float
    center: Pointer  # [axis]
    center_sums: Pointer  # [group, axis]
    row: Pointer  # [axis]
    queries: Pointer  # [query // _TILE_ROWS, step, query % _TILE_ROWS], approximate
    query_norms: Pointer
    query_terms: Pointer  # each query's term of the lower bound; -inf beyond _MAX_NORM
    query_units: Pointer  # the value of 1 in each query's integers
    thresholds: Pointer  # by query: what a tile's value must not exceed
    tile: Pointer  # [axis, WIDE_WIDTH], approximate
    point_norms: Pointer
    point_units: Pointer
    point_terms: Pointer  # each point's term of the lower bound; inf if it is absent, -inf beyond _MAX_NORM

    def is_squared(self) -> bool:
        return self.metric.get_degree() == 2

    def is_quantized(self) -> bool:
        return HAS_INT16_PRODUCTS and self.is_squared()

    def count_steps(self) -> int:
        return (self.tree.dimension_count + 1) >> 1 if self.is_quantized() else self.tree.dimension_count

    def find_center(self, leaves: Pointer, leaf_count: int) -> float:
        """Center on the median of three means of the leaves' first points, which one outlier cannot move.

        Return a scale that brings the points of a typical leaf near 1.
        """
        tree, dimension_count = self.tree, self.tree.dimension_count
        group_size = (leaf_count + _CENTER_GROUP_COUNT - 1) // _CENTER_GROUP_COUNT
        for group in range(_CENTER_GROUP_COUNT):
            sums = get_pointer(self.center_sums, group * dimension_count)
            for axis in range(dimension_count):
                sums[axis] = 0.0
            for index in range(group, group_size * _CENTER_GROUP_COUNT, _CENTER_GROUP_COUNT):
                for axis in range(dimension_count):
                    sums[axis] += tree.get_leaf(leaves[index % leaf_count])[axis * WIDTH] * (1 / group_size)
        sums = self.center_sums
        spreads = full(0.0)
        for axis in range(dimension_count):
            self.center[axis] = _get_median(sums[axis], sums[dimension_count + axis], sums[2 * dimension_count + axis])
            column = convert(load(tree.get_leaf(leaves[0]), axis * WIDTH), np.float64)
            spreads = maximum(absolute(column - self.center[axis]), spreads)
        for axis in range(dimension_count, dimension_count + WIDTH):
            self.center[axis] = 0.0
        spread = reduce_min(where(spreads > 0.0, spreads, INF))
        return make_power_of_two(-min(max(get_exponent(spread), -400), 400)) if spread < INF else 1.0

    def compute_term(self, norm: Vector, coordinate_sum: Vector) -> Vector:
        """Return the part of the lower bound that depends on only one point or query."""
        term = norm * ((1.0 if self.is_squared() else 0.0) - self.margin)
        return term - coordinate_sum if self.metric.is_manhattan() else term

    def update_threshold(self, query: int, reduced_scale: float) -> None:
        bound, norm = self.candidates.bounds[self.first_position + query], self.query_norms[query]
        threshold = bound * reduced_scale * (1 + 2.0**-22) - self.query_terms[query]
        self.thresholds[query] = -INF if bound < 0 else min(threshold, 1e38) if norm < _MAX_NORM else 1e38

    def load_query(self, query: int, queries: QueryArrays, row_index: int, scale: float) -> None:
        dimension_count, row = self.tree.dimension_count, self.row
        totals = sums = full(np.float32(0))
        for axis in range(0, dimension_count, WIDTH):
            offset, count = row_index * dimension_count + axis, dimension_count - axis
            if queries.float32_values.size:
                exact = convert(load_first(queries.float32_values, offset, count, 0), np.float64)
            else:
                exact = load_first(queries.float64_values, offset, count, 0)
            values = convert((exact - load(self.center, axis)) * scale, np.float32)
            totals = self.metric.accumulate_approximately(totals, values)
            sums += values
            store(row, axis, values * -2.0 if self.is_squared() else values)
        # Summing the lanes overstates the norm for p=inf, which only widens the bounds.
        norm = self.query_norms[query] = reduce_sum(convert(totals, np.float64))
        term = self.compute_term(norm, reduce_sum(convert(sums, np.float64)))
        self.query_terms[query] = term - _UNDERFLOW_MARGIN if norm < _MAX_NORM else -INF
        length = math.sqrt(norm + _UNDERFLOW_MARGIN)
        self.query_units[query] = length / QUANTIZED_NORM * 2 if norm < _MAX_NORM else 0.0
        for axis in range(0, dimension_count if self.is_quantized() else 0, WIDTH):
            integers = round_to_int16(load(row, axis) * (QUANTIZED_NORM / 2 / length))
            store(cast_pointer(row, np.int16), axis, convert(integers, np.int16))
        target = get_pointer(self.queries, (query - query % _TILE_ROWS) * self.count_steps() + query % _TILE_ROWS)
        kept_bits = -1 if norm < _MAX_NORM else 0
        for step in range(self.count_steps()):
            cast_pointer(target, np.int32)[step * _TILE_ROWS] = cast_pointer(row, np.int32)[step] & kept_bits

    def load_leaf(self, tile_leaf: int, leaf: int, present_lanes: int, scale: float) -> None:
        tile, dimension_count = get_pointer(self.tile, tile_leaf * WIDTH), self.tree.dimension_count
        norms = sums = full(np.float32(0))
        for axis in range(dimension_count):
            exact = convert(load(self.tree.get_leaf(leaf), axis * WIDTH), np.float64)
            values = convert((exact - self.center[axis]) * scale, np.float32)
            store(tile, axis * WIDE_WIDTH, where(absolute(values) < 1e15, values, 0.0))
            sums += values
            norms = self.metric.accumulate_approximately(norms, where(absolute(values) < 1e15, values, INF))
        store(self.point_norms, tile_leaf * WIDTH, norms)
        terms = where(norms < _MAX_NORM, self.compute_term(norms, sums), -INF)
        store(self.point_terms, tile_leaf * WIDTH, where(from_bits(present_lanes), terms, INF))
        if self.is_quantized():
            lengths = square_root(norms + _UNDERFLOW_MARGIN)
            store(self.point_units, tile_leaf * WIDTH, where(norms < _MAX_NORM, lengths / QUANTIZED_NORM, 0.0))
            store(tile, dimension_count * WIDE_WIDTH, full(np.float32(0)))
            factors = where(norms < _MAX_NORM, QUANTIZED_NORM / lengths, 0.0)
            for step in range(self.count_steps()):
                low = round_to_int16(load(tile, 2 * step * WIDE_WIDTH) * factors)
                high = round_to_int16(load(tile, (2 * step + 1) * WIDE_WIDTH) * factors)
                store(tile, step * WIDE_WIDTH, reinterpret(low | high << 16, np.float32))

    def accumulate_step(self, totals: Vector, points: Vector, query_value: float) -> Vector:
        if self.is_quantized():
            return add_pair_products(points, query_value, totals)
        if self.is_squared():
            return multiply_add(points, query_value, totals)
        if self.metric.is_manhattan():
            return totals + maximum(points, query_value)
        return self.metric.accumulate_approximately(totals, points - query_value)

    def check_row(self, totals: Vector, first_query: int, row: int, values: Pointer) -> int:
        """Return the row's bit, and store its values, if it has a hit."""
        terms = load_wide(self.point_terms, 0)
        if self.is_quantized():
            products = convert(reinterpret(totals, np.int32), np.float32) * load_wide(self.point_units, 0)
            terms = multiply_add(products, self.query_units[first_query + row], terms)
        else:
            terms += totals * 2.0 if self.metric.is_manhattan() else totals
        if not to_bits(terms <= self.thresholds[first_query + row]):
            return 0
        store(values, row * WIDE_WIDTH, terms)
        return 1 << row

    def measure_tile(self, first_query: int, values: Pointer) -> int:
        """Measure _TILE_ROWS queries against the tile, and return the bits of those with a hit."""
        row0 = row1 = row2 = row3 = row4 = row5 = full_like(load_wide(self.point_terms, 0), 0)
        for step in range(self.count_steps()):
            points = load_wide(self.tile, step * WIDE_WIDTH)
            queries = get_pointer(self.queries, first_query * self.count_steps() + step * _TILE_ROWS)
            row0 = self.accumulate_step(row0, points, queries[0])
            row1 = self.accumulate_step(row1, points, queries[1])
            row2 = self.accumulate_step(row2, points, queries[2])
            row3 = self.accumulate_step(row3, points, queries[3])
            row4 = self.accumulate_step(row4, points, queries[4])
            row5 = self.accumulate_step(row5, points, queries[5])
        hits = self.check_row(row0, first_query, 0, values) | self.check_row(row1, first_query, 1, values)
        hits |= self.check_row(row2, first_query, 2, values) | self.check_row(row3, first_query, 3, values)
        return hits | self.check_row(row4, first_query, 4, values) | self.check_row(row5, first_query, 5, values)

    def record_hits(self, query: int, values: Pointer, leaves: Pointer, reduced_scale: float) -> None:
        """List the leaves in which a query had hits, and tighten its bound by them."""
        candidates, position = self.candidates, self.first_position + query
        norm, inverse_scale = self.query_norms[query], 1 / reduced_scale
        query_term = self.query_terms[query]
        hits = to_bits(load_wide(values, 0) <= self.thresholds[query])
        while hits:
            tile_leaf = find_lowest_bit(hits) // WIDTH
            hits &= ~(ALL_LANES << tile_leaf * WIDTH)
            leaf_values = load(values, tile_leaf * WIDTH)
            candidates.append_leaf(position, leaves[tile_leaf], (reduce_min(leaf_values) + query_term) * inverse_scale)
            if candidates.k and norm < _MAX_NORM:
                norms = convert(load(self.point_norms, tile_leaf * WIDTH), np.float64) + norm
                errors = norms * (2 * self.margin) + 2 * _UNDERFLOW_MARGIN
                upper_bounds = (convert(leaf_values, np.float64) + query_term + errors) * inverse_scale
                lanes = to_bits(upper_bounds < candidates.bounds[position]) & to_bits(leaf_values > -INF)
                candidates.tighten_bound(position, upper_bounds, lanes)
        self.update_threshold(query, reduced_scale)

    def filter_block(
        self, queries: QueryArrays, query_count: int, mask: np.ndarray, leaves: Pointer, leaf_count: int
    ) -> None:
        values = allocate_on_stack(np.float32, _TILE_SIZE)
        scale = self.find_center(leaves, leaf_count)
        reduced_scale = scale * scale if self.is_squared() else scale
        # Copies of the last query fill the last tile. No value is at most their threshold, which is NaN.
        for query in range((query_count + _TILE_ROWS - 1) // _TILE_ROWS * _TILE_ROWS):
            self.load_query(query, queries, queries.get_row(self.first_position + min(query, query_count - 1)), scale)
            self.thresholds[query] = np.nan
            if query < query_count:
                self.update_threshold(query, reduced_scale)
        for first_leaf in range(0, leaf_count, _TILE_LEAVES):
            for tile_leaf in range(_TILE_LEAVES):
                leaf = leaves[min(first_leaf + tile_leaf, leaf_count - 1)]
                lanes = self.tree.get_unmasked_lanes(leaf, mask) if mask.size else self.tree.get_point_lanes(leaf)
                self.load_leaf(tile_leaf, leaf, lanes if first_leaf + tile_leaf < leaf_count else 0, scale)
            for first_query in range(0, query_count, _TILE_ROWS):
                hits = self.measure_tile(first_query, values)
                while hits:
                    row = find_lowest_bit(hits)
                    hits &= hits - 1
                    row_values = get_pointer(values, row * WIDE_WIDTH)
                    self.record_hits(first_query + row, row_values, get_pointer(leaves, first_leaf), reduced_scale)


@coarse_parallel_kernel
def filter_leaves(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    metric: Metric,
    candidates: CandidateLeaves,
    bounds: Any,
    mask: np.ndarray,
    queries: QueryArrays,
    positions_per_item: int,
    leaves: np.ndarray,
) -> int:
    """`bounds` is a `RadiusBounds`. Each item converts all `leaves` again, so items should be long."""
    dimension_count, first_position = tree.dimension_count, start * positions_per_item
    query_count = min(stop * positions_per_item, queries.position_count) - first_position
    padded_count, padded_dimension = query_count + _TILE_ROWS, dimension_count + WIDTH
    float64_buffer = allocate(np.float64, 4 * padded_dimension + 2 * padded_count)
    tile_size = (dimension_count + 4) * WIDE_WIDTH
    float32_buffer = allocate(np.float32, tile_size + padded_dimension + padded_count * (dimension_count + 2))
    approximate_queries = get_pointer(float32_buffer, tile_size + padded_dimension)
    margin = 4 * (dimension_count + 8) * 2.0**-24
    if HAS_INT16_PRODUCTS and metric.get_degree() == 2:
        margin += compute_quantization_margin(dimension_count)
    workspace = ScanWorkspace(
        tree=tree,
        metric=metric,
        candidates=candidates,
        first_position=first_position,
        margin=margin,
        center=float64_buffer,
        center_sums=get_pointer(float64_buffer, padded_dimension),
        query_norms=get_pointer(float64_buffer, 4 * padded_dimension),
        query_terms=get_pointer(float64_buffer, 4 * padded_dimension + padded_count),
        tile=float32_buffer,
        point_norms=get_pointer(float32_buffer, (dimension_count + 1) * WIDE_WIDTH),
        point_units=get_pointer(float32_buffer, (dimension_count + 2) * WIDE_WIDTH),
        point_terms=get_pointer(float32_buffer, (dimension_count + 3) * WIDE_WIDTH),
        row=get_pointer(float32_buffer, tile_size),
        queries=approximate_queries,
        thresholds=get_pointer(approximate_queries, padded_count * dimension_count),
        query_units=get_pointer(approximate_queries, padded_count * (dimension_count + 1)),
    )
    for position in range(first_position, first_position + query_count):
        candidates.initialize_query(position, metric.reduce_radius(bounds.get_radius(queries.get_row(position))))
    for first_leaf in range(0, leaves.size, LEAVES_PER_BLOCK):
        if not is_cancelled(control):
            block_size = min(LEAVES_PER_BLOCK, leaves.size - first_leaf)
            workspace.filter_block(queries, query_count, mask, get_pointer(leaves, first_leaf), block_size)
    for position in range(first_position, first_position + query_count):
        candidates.prune_leaves(position)
    free(float64_buffer)
    free(float32_buffer)
    return 0
