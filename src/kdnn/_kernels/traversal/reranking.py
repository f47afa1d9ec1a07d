"""The exact half of the packet traversal: measure each lane's candidates in float64, and write its neighbors.

Candidates are measured in the order of their keys, until the keys pass the cutoff that the metric proves safe.
"""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.distance.axis_distance import wrap_difference
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import allocate_on_stack, gather, get_pointer, load, store
from kdnn._kernels.simd.vector import WIDTH, convert, full, reinterpret, to_bits, where
from kdnn._kernels.tree.layout import INF, NO_ID, TreeArrays


class Candidates(NamedTuple):
    keys: Pointer  # [candidate, lane]
    point_slots: Pointer  # [candidate]
    smallest_keys: Pointer  # [rank, lane]: the k + 1 smallest keys
    index_mask: int  # the low bits of a key; one less than the capacity


@jit_methods
class _GatheredOffsets(MethodTuple):
    """From each lane's query to that lane's own point."""

    coordinates: Pointer
    offsets: Pointer
    queries: Pointer

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        points = convert(gather(get_pointer(self.coordinates, axis * WIDTH), self.offsets, 1), np.float64)
        return wrap_difference(points - load(self.queries, axis * WIDTH), periods, axis, 1.0)


@jit_methods
class _BroadcastOffsets(MethodTuple):
    """From each lane's query to one point."""

    point: Pointer
    queries: Pointer

    def get_axis_distances(self, periods: Any, axis: int) -> Vector:
        return wrap_difference(self.point[axis * WIDTH] - load(self.queries, axis * WIDTH), periods, axis, 1.0)


@inline_function
def _get_coordinate_offset(point_slot: Vector, dimension_count: int) -> Vector:
    return (point_slot & -WIDTH) * dimension_count + (point_slot & (WIDTH - 1))


@inline_function
def _is_nearer(reduced: Vector, ids: Vector, other_reduced: Vector, other_ids: Vector) -> Vector:
    """`is_before` for distances of 0 or more, whose bits are in their order. AVX2 is slow to combine masks."""
    distance_bits = reinterpret(reduced, np.int64)
    return where(ids < other_ids, distance_bits - 1, distance_bits) < reinterpret(other_reduced, np.int64)


@jit_methods
class Reranker(MethodTuple):
    tree: TreeArrays
    metric: Any
    output: Any
    max_reduced: float
    candidates: Candidates
    queries: Pointer  # [axis, lane]
    reduced: Pointer  # [rank, lane]
    ids: Pointer  # [rank, lane]

    def measure_lanes(self, offsets: Any, ids: Vector, is_active: Vector) -> tuple[Vector, Vector]:
        reduced = self.metric.measure_offsets(offsets, self.tree.dimension_count, INF)
        is_active &= reduced <= self.max_reduced
        return where(is_active, reduced, INF), where(is_active, ids, NO_ID)

    def measure_rank(self, keys: Vector, is_active: Vector) -> tuple[Vector, Vector]:
        """Return the reduced distance and the id of each active lane's own candidate."""
        indices = allocate_on_stack(np.int32, WIDTH)
        point_slots, offsets = allocate_on_stack(np.int64, WIDTH), allocate_on_stack(np.int64, WIDTH)
        store(indices, 0, where(is_active, keys & self.candidates.index_mask, 0))
        slots = gather(self.candidates.point_slots, indices, 1)
        store(point_slots, 0, slots)
        store(offsets, 0, _get_coordinate_offset(slots, self.tree.dimension_count))
        gathered = _GatheredOffsets(get_pointer(self.tree.coordinates, 0), offsets, self.queries)
        return self.measure_lanes(gathered, gather(self.tree.ids, point_slots, 1), is_active)

    def measure_candidate(self, index: int, is_active: Vector) -> tuple[Vector, Vector]:
        slot = self.candidates.point_slots[index]
        point = get_pointer(self.tree.coordinates, _get_coordinate_offset(slot, self.tree.dimension_count))
        return self.measure_lanes(
            _BroadcastOffsets(point, self.queries), full(get_pointer(self.tree.ids, 0)[slot]), is_active
        )

    def insert_sorted_neighbor(self, rank: int, reduced: Vector, ids: Vector) -> None:
        """Insert into each lane's list, from `rank` toward the front. The approximate order is nearly right."""
        while rank:
            previous, previous_ids = load(self.reduced, (rank - 1) * WIDTH), load(self.ids, (rank - 1) * WIDTH)
            should_swap = _is_nearer(reduced, ids, previous, previous_ids)
            if not to_bits(should_swap):
                break
            store(self.reduced, rank * WIDTH, where(should_swap, previous, reduced))
            store(self.ids, rank * WIDTH, where(should_swap, previous_ids, ids))
            reduced, ids = where(should_swap, reduced, previous), where(should_swap, ids, previous_ids)
            rank -= 1
        store(self.reduced, rank * WIDTH, reduced)
        store(self.ids, rank * WIDTH, ids)

    def rerank_candidates(self, count: int, cutoff: Vector) -> None:
        """Fill the exact lists from the k smallest keys, and then from any others within `cutoff`."""
        candidates, k = self.candidates, self.output.k
        max_keys = reinterpret(cutoff, np.int32) | candidates.index_mask
        for rank in range(k):
            keys = load(candidates.smallest_keys, rank * WIDTH)
            self.insert_sorted_neighbor(rank, *self.measure_rank(keys, keys <= max_keys))
        if not to_bits(load(candidates.smallest_keys, k * WIDTH) <= max_keys):
            return
        kth_keys = load(candidates.smallest_keys, (k - 1) * WIDTH)
        tied_count = 0
        for index in range(count):
            keys = load(candidates.keys, index * WIDTH)
            store(candidates.keys, tied_count * WIDTH, keys)
            candidates.point_slots[tied_count] = candidates.point_slots[index]
            tied_count += to_bits((keys > kth_keys) & (keys <= max_keys)) != 0
        for index in range(tied_count):
            self.insert_sorted_neighbor(
                k, *self.measure_candidate(index, load(candidates.keys, index * WIDTH) > kth_keys)
            )

    def write_rows(self, rows: Pointer, row_count: int) -> None:
        k = self.output.k
        for rank in range(k):
            reduced, ids = load(self.reduced, rank * WIDTH), load(self.ids, rank * WIDTH)
            distances, ids = self.output.to_output_values(self.metric, reduced, ids)
            store(self.reduced, rank * WIDTH, distances)
            store(self.ids, rank * WIDTH, ids)
        for lane in range(row_count):
            row_distances = get_pointer(self.output.distances, rows[lane] * k)
            row_ids = get_pointer(self.output.ids, rows[lane] * k)
            for rank in range(k):
                row_distances[rank], row_ids[rank] = self.reduced[rank * WIDTH + lane], self.ids[rank * WIDTH + lane]
