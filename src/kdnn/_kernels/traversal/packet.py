"""The packet traversal: 16 nearby queries traverse the tree together, one in each lane.

It runs in float32, on coordinates relative to one of the queries and scaled by a power of two. Each point that may
matter to some lane becomes a *candidate*, with one key per lane: its approximate distance, with the candidate's index
in the low bits. Keeping the smallest keys then takes only a minimum and a maximum per rank. `reranking` measures the
candidates exactly. Queries for which this fails are marked for the depth-first traversal.
"""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.distance.axis_distance import compute_interval_distance, wrap_difference
from kdnn._kernels.parallel.tasks import is_cancelled, parallel_kernel
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.elementary import get_exponent, make_power_of_two
from kdnn._kernels.simd.memory import allocate, allocate_on_stack, free, get_item_size, get_pointer, load, store
from kdnn._kernels.simd.vector import (
    ALL_LANES,
    WIDTH,
    absolute,
    convert,
    from_bits,
    full,
    full_like,
    lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reinterpret,
    to_bits,
    where,
)
from kdnn._kernels.traversal.queries import QueryArrays
from kdnn._kernels.traversal.reranking import Candidates, Reranker
from kdnn._kernels.traversal.single_query import COLUMNS_BETWEEN_POLLS
from kdnn._kernels.tree.layout import CHILD, INF, MAX_HEIGHT, ROOT, STACK_SIZE, TreeArrays

_NO_KEY = 2**31 - 1
_MAX_CUTOFF = 1e37
# A float32 origin of at most this magnitude is finite.
_MAX_ORIGIN = 1e38
# The packets that skip the attempt after one overflowed its candidates, as the cause is usually local.
_BACKOFF_PACKET_COUNT = 2


@inline_function
def _get_finite_period(periods: Any, axis: int) -> float:
    if periods is None:
        return 0.0
    return periods[axis] if periods[axis] < INF else 0.0


@jit_methods
class _Packet(MethodTuple):
    tree: TreeArrays
    metric: Any
    mask: np.ndarray
    k: int
    candidates: Candidates
    origin: Pointer  # [axis]: the first query, rounded to the points' type
    queries: Pointer  # [axis, lane], approximate
    extent: Pointer  # [axis, low or high] of the approximate queries
    boxes: Pointer  # [depth, axis, low or high, lane], approximate
    points: Pointer  # [axis, lane] of the current leaf, approximate

    def to_scaled_float32(self, values: Vector, axis: int, scale: float) -> Vector:
        return convert((values - self.origin[axis]) * scale, np.float32)

    def find_scale(self, exact_queries: Pointer) -> float:
        """Set the origin. Return a scale that makes the packet about 2**10 wide, or 0 if its queries are equal."""
        spreads = full(0.0)
        for axis in range(self.tree.dimension_count):
            first = exact_queries[axis * WIDTH]
            spreads = maximum(absolute(load(exact_queries, axis * WIDTH) - first), spreads)
            self.origin[axis] = (
                min(max(first, -_MAX_ORIGIN), _MAX_ORIGIN) if get_item_size(self.tree.coordinates) == 4 else first
            )
        spread = reduce_max(spreads)
        # In a float32 tree, a difference that overflows before scaling must be beyond _MAX_CUTOFF after it too.
        if get_item_size(self.tree.coordinates) == 4:
            min_exponent, max_exponent = -60 * (self.metric.get_degree() - 1), 100
        else:
            min_exponent, max_exponent = -400, 400
        return make_power_of_two(min(max(10 - get_exponent(spread), min_exponent), max_exponent)) if spread else 0.0

    def load_queries(self, exact_queries: Pointer, scale: float) -> Vector:
        """Return each query's reduced distance from the origin, on which its rounding errors depend."""
        origin_distances = full(np.float32(0))
        for axis in range(self.tree.dimension_count):
            values = self.to_scaled_float32(load(exact_queries, axis * WIDTH), axis, scale)
            store(self.queries, axis * WIDTH, values)
            self.extent[2 * axis], self.extent[2 * axis + 1] = reduce_min(values), reduce_max(values)
            axis_distances = absolute(values) + _get_finite_period(self.metric.periods, axis) * scale
            origin_distances = self.metric.accumulate_approximately(origin_distances, axis_distances)
        return origin_distances

    def compute_cutoff(self, reduced: Vector, origin_distances: Vector) -> Vector:
        return minimum(self.metric.compute_cutoff(reduced, origin_distances, self.tree.dimension_count), _MAX_CUTOFF)

    def enter_node(self, node: int, depth: int, scale: float) -> Vector:
        """Return a key for each child: its distance from the packet's box, with its lane in the low bits."""
        totals = full(np.float32(0))
        exact_boxes = self.tree.get_boxes(node)
        boxes = get_pointer(self.boxes, depth * self.tree.dimension_count * 2 * WIDTH)
        for axis in range(self.tree.dimension_count):
            low = self.to_scaled_float32(load(exact_boxes, 2 * axis * WIDTH), axis, scale)
            high = self.to_scaled_float32(load(exact_boxes, (2 * axis + 1) * WIDTH), axis, scale)
            store(boxes, 2 * axis * WIDTH, low)
            store(boxes, (2 * axis + 1) * WIDTH, high)
            start, end = self.extent[2 * axis], self.extent[2 * axis + 1]
            axis_distances = compute_interval_distance(low, high, start, end, self.metric.periods, axis, scale)
            totals = self.metric.accumulate_approximately(totals, axis_distances)
        return (reinterpret(totals, np.int32) & -WIDTH) | lane_indices()

    def measure_child(self, depth: int, lane: int, scale: float) -> Vector:
        totals = full(np.float32(0))
        box = get_pointer(self.boxes, depth * self.tree.dimension_count * 2 * WIDTH + lane)
        for axis in range(self.tree.dimension_count):
            values = load(self.queries, axis * WIDTH)
            low, high = box[2 * axis * WIDTH], box[(2 * axis + 1) * WIDTH]
            axis_distances = compute_interval_distance(low, high, values, values, self.metric.periods, axis, scale)
            totals = self.metric.accumulate_approximately(totals, axis_distances)
        return totals

    def accumulate_axis(self, totals: Vector, values: Vector, coordinate: float, axis: int, scale: float) -> Vector:
        differences = wrap_difference(values - coordinate, self.metric.periods, axis, scale)
        return self.metric.accumulate_approximately(totals, differences)

    def append_candidate(self, count: int, reduced: Vector, cutoff: Vector, point_slot: int) -> int:
        store(self.candidates.keys, count * WIDTH, reinterpret(reduced, np.int32))
        self.candidates.point_slots[count] = point_slot
        return count + (to_bits(reduced <= cutoff) != 0)

    def visit_leaf(self, leaf: int, count: int, cutoff: Vector, scale: float) -> int:
        """Append the leaf's points that are within some lane's cutoff, and return the new number of candidates."""
        tree = self.tree
        tree.prefetch_ids(leaf)
        for axis in range(tree.dimension_count):
            store(
                self.points, axis * WIDTH, self.to_scaled_float32(load(tree.get_leaf(leaf), axis * WIDTH), axis, scale)
            )
        if self.mask.size:
            store(self.points, 0, where(from_bits(tree.get_unmasked_lanes(leaf, self.mask)), load(self.points, 0), INF))
        for lane in range(0, WIDTH, 4):
            first = second = third = fourth = full(np.float32(0))
            for axis in range(tree.dimension_count):
                values, points = load(self.queries, axis * WIDTH), get_pointer(self.points, axis * WIDTH + lane)
                first = self.accumulate_axis(first, values, points[0], axis, scale)
                second = self.accumulate_axis(second, values, points[1], axis, scale)
                third = self.accumulate_axis(third, values, points[2], axis, scale)
                fourth = self.accumulate_axis(fourth, values, points[3], axis, scale)
            count = self.append_candidate(count, first, cutoff, leaf * WIDTH + lane)
            count = self.append_candidate(count, second, cutoff, leaf * WIDTH + lane + 1)
            count = self.append_candidate(count, third, cutoff, leaf * WIDTH + lane + 2)
            count = self.append_candidate(count, fourth, cutoff, leaf * WIDTH + lane + 3)
        return count

    def finish_key(self, index: int, count: int) -> Vector:
        """Put a candidate's index in its keys, and return them; past `count`, return keys that rank last."""
        keys = (load(self.candidates.keys, index * WIDTH) & ~self.candidates.index_mask) | index
        store(self.candidates.keys, index * WIDTH, keys)
        return maximum(keys, 0 if index < count else _NO_KEY)

    def rank_candidates(self, start: int, count: int) -> None:
        """Pass new candidates down the ranks, four at a time. Each rank keeps the smallest key that it sees."""
        for index in range(start, count, 4):
            first, second = self.finish_key(index, count), self.finish_key(index + 1, count)
            third, fourth = self.finish_key(index + 2, count), self.finish_key(index + 3, count)
            for rank in range(self.k + 1):
                kept = load(self.candidates.smallest_keys, rank * WIDTH)
                kept, first = minimum(kept, first), maximum(kept, first)
                kept, second = minimum(kept, second), maximum(kept, second)
                kept, third = minimum(kept, third), maximum(kept, third)
                kept, fourth = minimum(kept, fourth), maximum(kept, fourth)
                store(self.candidates.smallest_keys, rank * WIDTH, kept)

    def traverse_tree(self, origin_distances: Vector, cutoff: Vector, scale: float, max_leaf_count: int) -> Any:
        """Return the number of candidates (-1 if a limit was reached), the final cutoff and the number of leaves."""
        tree, candidates = self.tree, self.candidates
        key_stack, node_stack = allocate_on_stack(np.int32, STACK_SIZE), allocate_on_stack(np.int64, MAX_HEIGHT)
        for rank in range(self.k + 1):
            store(candidates.smallest_keys, rank * WIDTH, full(np.int32(_NO_KEY)))
        node = ROOT
        depth = count = leaf_count = 0
        child_keys = self.enter_node(node, depth, scale)
        max_key = reinterpret(reduce_max(cutoff), np.int32)
        while True:
            key = reduce_min(child_keys)
            if key & -WIDTH > max_key:
                if depth == 0:
                    return count, cutoff, leaf_count
                depth -= 1
                node, child_keys = node_stack[depth], load(key_stack, depth * WIDTH)
                continue
            child_keys = where(child_keys == key, _NO_KEY, child_keys)
            if not to_bits(self.measure_child(depth, key & (WIDTH - 1), scale) <= cutoff):
                continue
            child = tree.get_links(node)[CHILD + (key & (WIDTH - 1))]
            if depth + 1 < tree.height:
                store(key_stack, depth * WIDTH, child_keys)
                node_stack[depth] = node
                node = child
                depth += 1
                child_keys = self.enter_node(node, depth, scale)
                continue
            if count + 2 * WIDTH > candidates.index_mask or leaf_count == max_leaf_count:
                return -1, cutoff, leaf_count
            tree.prefetch_leaf(tree.get_links(node)[CHILD + (reduce_min(child_keys) & (WIDTH - 1))])
            previous_count = count
            count = self.visit_leaf(child, count, cutoff, scale)
            leaf_count += 1
            self.rank_candidates(previous_count, count)
            kth_keys = load(candidates.smallest_keys, (self.k - 1) * WIDTH) | candidates.index_mask
            cutoff = minimum(self.compute_cutoff(reinterpret(kth_keys, np.float32), origin_distances), cutoff)
            max_key = reinterpret(reduce_max(cutoff), np.int32)


@parallel_kernel
def search_packets(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    metric: Metric,
    output: Any,
    mask: np.ndarray,
    queries: QueryArrays,
    max_leaf_count: int,
    needs_fallback: np.ndarray,
) -> int:
    """An item is a packet: an even share of the positions, of at most WIDTH, as `partition_rows` makes its leaves.

    Return the number of leaves visited. `needs_fallback` is set at the positions whose results are not valid.
    """
    dimension_count, k = tree.dimension_count, output.k
    packet_count = (queries.position_count + WIDTH - 1) // WIDTH
    capacity = 1024 if k <= 24 and dimension_count <= 4 else 4096
    float64_buffer = allocate(np.float64, (dimension_count + k + 1) * WIDTH)
    float32_buffer = allocate(np.float32, (3 + 2 * tree.height) * dimension_count * WIDTH)
    int32_buffer = allocate(np.int32, (capacity + k + 1) * WIDTH)
    int64_buffer = allocate(np.int64, capacity + (k + 1) * WIDTH)
    origin = allocate(tree.coordinates.dtype, dimension_count)
    candidates = Candidates(
        keys=int32_buffer,
        point_slots=int64_buffer,
        smallest_keys=get_pointer(int32_buffer, capacity * WIDTH),
        index_mask=capacity - 1,
    )
    packet = _Packet(
        tree=tree,
        metric=metric,
        mask=mask,
        k=k,
        candidates=candidates,
        origin=origin,
        queries=float32_buffer,
        extent=get_pointer(float32_buffer, dimension_count * WIDTH),
        points=get_pointer(float32_buffer, 2 * dimension_count * WIDTH),
        boxes=get_pointer(float32_buffer, 3 * dimension_count * WIDTH),
    )
    reranker = Reranker(
        tree=tree,
        metric=metric,
        output=output,
        max_reduced=output.get_max_reduced(metric),
        candidates=candidates,
        queries=float64_buffer,
        reduced=get_pointer(float64_buffer, dimension_count * WIDTH),
        ids=get_pointer(int64_buffer, capacity),
    )
    candidates.point_slots[0] = 0
    rows = allocate_on_stack(np.int32, WIDTH)
    leaf_count = polled_leaf_count = backoff_count = 0
    for index in range(start, stop):
        position = index * queries.position_count // packet_count
        size = (index + 1) * queries.position_count // packet_count - position
        failed_lanes = ALL_LANES
        if backoff_count:
            backoff_count -= 1
        else:
            for lane in range(WIDTH):
                rows[lane] = queries.get_row(position + min(lane, size - 1))
                output.prefetch_row(rows[lane])
                queries.prefetch_query(queries.get_row(position + WIDTH + lane))
            for axis in range(dimension_count):
                store(reranker.queries, axis * WIDTH, queries.gather_column(rows, axis))
            scale = packet.find_scale(reranker.queries)
            origin_distances = packet.load_queries(reranker.queries, scale)
            # Equal queries are faster one at a time, and very distant ones would overflow.
            if scale and to_bits(origin_distances < 1e30) == ALL_LANES:
                bound = max(reranker.max_reduced, 0.0) * scale * (scale if metric.get_degree() == 2 else 1.0)
                cutoff = packet.compute_cutoff(full_like(origin_distances, min(bound, _MAX_CUTOFF)), origin_distances)
                count, cutoff, visited_count = packet.traverse_tree(origin_distances, cutoff, scale, max_leaf_count)
                leaf_count += visited_count
                if count >= 0:
                    reranker.rerank_candidates(count, cutoff)
                    reranker.write_rows(rows, size)
                    # Where the cutoff never fell, a distance may have overflowed unnoticed.
                    failed_lanes = to_bits(cutoff >= _MAX_CUTOFF)
                else:
                    backoff_count = _BACKOFF_PACKET_COUNT * (visited_count < max_leaf_count)
        for lane in range(size if failed_lanes else 0):
            needs_fallback[position + lane] = failed_lanes >> lane & 1
        if (leaf_count - polled_leaf_count) * dimension_count * 4 > COLUMNS_BETWEEN_POLLS:
            polled_leaf_count = leaf_count
            if is_cancelled(control):
                break
    free(origin)
    free(float64_buffer)
    free(float32_buffer)
    free(int32_buffer)
    free(int64_buffer)
    return leaf_count
