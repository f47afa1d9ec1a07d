"""Collectors of the k nearest points: implementations of `protocols.NearestCollector`."""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_function, jit_methods
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.memory import (
    allocate_on_stack,
    cast_pointer,
    compress_store,
    copy_values,
    get_pointer,
    load,
    load_first,
    prefetch,
    store,
)
from kdnn._kernels.simd.sorting import is_before, sort_pairs
from kdnn._kernels.simd.vector import (
    WIDTH,
    count_bits,
    find_lowest_bit,
    full,
    get_lane,
    lane_indices,
    maximum,
    minimum,
    reduce_min,
    shift_up,
    to_bits,
    where,
)
from kdnn._kernels.tree.layout import INF, MAX_FLOAT, NO_ID

_TWO_VECTORS = 2 * WIDTH
_SAMPLE_SIZE, _MIN_SAMPLED_COUNT = 48, 100
# The scratch buffer starts with the reduced `max_distance`, in a cache line of its own.
_HEADER_SIZE = 8


@jit_methods
class NeighborOutput(MethodTuple):
    """The result: k neighbors in each row, padded with inf and `padding_id`."""

    distances: np.ndarray
    ids: np.ndarray
    k: int
    max_distance: float  # inclusive
    padding_id: int
    return_true_distance: bool  # otherwise merge keys

    def get_max_reduced(self, metric: Metric) -> float:
        return metric.reduce_radius(self.max_distance) if self.max_distance < INF else MAX_FLOAT

    def prefetch_row(self, row: int) -> None:
        for rank in range(0, min(self.k, 2 * WIDTH) + 7, 8):
            prefetch(self.distances, row * self.k + min(rank, self.k - 1))
            prefetch(self.ids, row * self.k + min(rank, self.k - 1))

    def to_output_values(self, metric: Metric, reduced: Vector, ids: Vector) -> tuple[Vector, Vector]:
        distances = metric.to_distance(reduced) if self.return_true_distance else metric.to_merge_key(reduced)
        return where(ids < NO_ID, distances, INF), where(ids < NO_ID, ids, self.padding_id)

    def write_neighbors(
        self, metric: Metric, row: int, rank: int, reduced: Vector, ids: Vector, first_lane: int
    ) -> None:
        """Write the lanes from `first_lane` on to the ranks from `rank` on, up to k."""
        distance_buffer, id_buffer = allocate_on_stack(np.float64, WIDTH), allocate_on_stack(np.int64, WIDTH)
        distances, ids = self.to_output_values(metric, reduced, ids)
        store(distance_buffer, 0, distances)
        store(id_buffer, 0, ids)
        offset = row * self.k + rank
        for index in range(min(self.k - rank, WIDTH)):
            get_pointer(self.distances, offset)[index] = distance_buffer[first_lane + index]
            get_pointer(self.ids, offset)[index] = id_buffer[first_lane + index]


def _initialize_scratch(self: Any, metric: Metric, scratch: Pointer) -> None:
    scratch[0] = self.output.get_max_reduced(metric)


def _prefetch_output(self: Any, row: int) -> None:
    self.output.prefetch_row(row)


def _copy_result(self: Any, row: int, source_row: int) -> bool:
    distances, ids, k = self.output.distances, self.output.ids, self.output.k
    copy_values(get_pointer(distances, source_row * k), get_pointer(distances, row * k), k)
    copy_values(get_pointer(ids, source_row * k), get_pointer(ids, row * k), k)
    return True


class SortedState(NamedTuple):
    """Ascending, in the top k lanes. The lanes below hold -inf."""

    reduced: Vector
    ids: Vector


@jit_methods
class SortedTopKCollector(MethodTuple):
    """For k up to WIDTH: an insertion sort in registers."""

    output: NeighborOutput

    initialize_scratch = _initialize_scratch
    prefetch_output = _prefetch_output
    try_copy_result = _copy_result

    def get_scratch_size(self) -> int:
        return _HEADER_SIZE

    def create_state(self, context: Any, row: int, position: int) -> SortedState:
        return SortedState(where(lane_indices() < WIDTH - self.output.k, -INF, full(context.scratch[0])), full(NO_ID))

    def get_bound(self, state: SortedState) -> tuple[float, int]:
        return get_lane(state.reduced, WIDTH - 1), get_lane(state.ids, WIDTH - 1)

    def is_full(self, state: SortedState) -> bool:
        return self.get_bound(state)[1] < NO_ID

    def add_leaf(self, state: SortedState, context: Any, leaf: int, reduced: Vector) -> SortedState:
        best, best_ids = state
        bound = self.get_bound(state)[0]
        hits = to_bits(reduced <= (min(bound, reduce_min(reduced)) if self.output.k == 1 else bound))
        buffer = allocate_on_stack(np.float64, WIDTH)
        store(buffer, 0, reduced)
        while hits:
            lane = find_lowest_bit(hits)
            hits &= hits - 1
            new, new_id = buffer[lane], context.tree.get_ids(leaf)[lane]
            previous, previous_ids = shift_up(best, -INF), shift_up(best_ids, 0)
            # Without a tie, no step depends on the ids of the step before.
            if to_bits(best == new):
                shifted_ids = where(is_before(new, new_id, previous, previous_ids), previous_ids, new_id)
                best_ids = where(is_before(new, new_id, best, best_ids), shifted_ids, best_ids)
            else:
                best_ids = where(best > new, where(previous > new, previous_ids, new_id), best_ids)
            best = minimum(maximum(previous, new), best)
        return SortedState(best, best_ids)

    def finish_query(self, state: SortedState, context: Any, row: int) -> None:
        self.output.write_neighbors(context.metric, row, 0, state.reduced, state.ids, WIDTH - self.output.k)


class BufferedState(NamedTuple):
    size: int
    bound: float
    bound_id: int


@jit_methods
class BufferedTopKCollector(MethodTuple):
    """For any k: candidates collect unsorted in a buffer, which is pruned to about k when it is full."""

    output: NeighborOutput
    capacity: int

    initialize_scratch = _initialize_scratch
    prefetch_output = _prefetch_output
    try_copy_result = _copy_result

    def get_scratch_size(self) -> int:
        return _HEADER_SIZE + 2 * self.capacity

    def get_buffers(self, context: Any) -> tuple[Pointer, Pointer]:
        reduced = get_pointer(context.scratch, _HEADER_SIZE)
        return reduced, cast_pointer(get_pointer(reduced, self.capacity), np.int64)

    def create_state(self, context: Any, row: int, position: int) -> BufferedState:
        return BufferedState(0, context.scratch[0], NO_ID)

    def get_bound(self, state: BufferedState) -> tuple[float, int]:
        return state.bound, state.bound_id

    def is_full(self, state: BufferedState) -> bool:
        return state.size >= self.output.k

    def add_leaf(self, state: BufferedState, context: Any, leaf: int, reduced: Vector) -> BufferedState:
        reduced_buffer, id_buffer = self.get_buffers(context)
        ids = load(context.tree.get_ids(leaf), 0)
        hits = _mask_within_bound(reduced, ids, state.bound, state.bound_id)
        compress_store(reduced_buffer, state.size, reduced, hits)
        compress_store(id_buffer, state.size, ids, hits)
        size, k = state.size + count_bits(hits), self.output.k
        if size + _TWO_VECTORS > self.capacity or (size >= k + k // 4 and state.bound_id == NO_ID):
            return _prune_buffer(reduced_buffer, id_buffer, size, k)
        return BufferedState(size, state.bound, state.bound_id)

    def finish_query(self, state: BufferedState, context: Any, row: int) -> None:
        reduced, ids = self.get_buffers(context)
        size, k = state.size, self.output.k
        if size > _MIN_SAMPLED_COUNT and 4 * size > 5 * k:
            size = _prune_buffer(reduced, ids, size, k).size
        sort_pairs(reduced, ids, size, np.float64, np.int64)
        for rank in range(0, k, WIDTH):
            neighbors = load_first(reduced, rank, size - rank, 0), load_first(ids, rank, size - rank, NO_ID)
            self.output.write_neighbors(context.metric, row, rank, neighbors[0], neighbors[1], 0)


@inline_function
def _mask_within_bound(reduced: Vector, ids: Vector, bound: float, bound_id: int) -> int:
    """Return the bits of the lanes whose (reduced distance, id) is at most the bound."""
    hits, tied_lanes = to_bits(reduced <= bound), to_bits(reduced == bound)
    return hits & ~(tied_lanes & to_bits(ids > bound_id)) if tied_lanes else hits


@inline_function
def _mask_buffer(reduced: Pointer, ids: Pointer, start: int, size: int, bound: float, bound_id: int) -> int:
    hits = _mask_within_bound(load(reduced, start), load(ids, start), bound, bound_id)
    return hits & ((1 << min(size - start, WIDTH)) - 1)


@jit_function
def _prune_buffer(reduced: Pointer, ids: Pointer, size: int, k: int) -> BufferedState:
    """Keep the candidates up to one from a sample that is likely just past the k-th. Sort only if that fails."""
    if size > _MIN_SAMPLED_COUNT:
        sample, sample_ids = allocate_on_stack(np.float64, 64), allocate_on_stack(np.int64, 64)
        for index in range(_SAMPLE_SIZE):
            sample[index], sample_ids[index] = reduced[index * size // _SAMPLE_SIZE], ids[index * size // _SAMPLE_SIZE]
        sort_pairs(sample, sample_ids, _SAMPLE_SIZE, np.float64, np.int64)
        for rank in range(_SAMPLE_SIZE * k // size + 2, _SAMPLE_SIZE, 3):
            kept_count = 0
            for start in range(0, size, WIDTH):
                kept_count += count_bits(_mask_buffer(reduced, ids, start, size, sample[rank], sample_ids[rank]))
            if 2 * kept_count > k + size:
                break
            if kept_count >= k:
                kept_count = 0
                for start in range(0, size, WIDTH):
                    hits = _mask_buffer(reduced, ids, start, size, sample[rank], sample_ids[rank])
                    compress_store(reduced, kept_count, load(reduced, start), hits)
                    compress_store(ids, kept_count, load(ids, start), hits)
                    kept_count += count_bits(hits)
                return BufferedState(kept_count, sample[rank], sample_ids[rank])
    sort_pairs(reduced, ids, size, np.float64, np.int64)
    return BufferedState(k, reduced[k - 1], ids[k - 1])


@inline_function
def compute_buffer_capacity(k: int, point_count: int) -> int:
    return 2 * min(k, point_count) + 3 * _TWO_VECTORS
