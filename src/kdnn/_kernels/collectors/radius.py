"""Collectors that count or list the points within a radius: implementations of `protocols.RangeCollector`."""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.parallel.atomics import fetch_add
from kdnn._kernels.protocols import Metric, Pointer, Vector
from kdnn._kernels.simd.memory import cast_pointer, compress_store, copy_values, get_pointer, load, prefetch, store
from kdnn._kernels.simd.sorting import MAX_RANK_SORT_SIZE, sort_by_id, sort_distinct_integers, sort_pairs
from kdnn._kernels.simd.vector import WIDTH, count_bits, from_bits, reduce_sum, to_bits, where
from kdnn._kernels.tree.layout import COUNT, MIN_ID, NO_ID

# Measuring the far corners of the boxes pays only where the radius reaches this many children.
MIN_HITS_FOR_SUBTREES = 6

# Words at the start of the scratch buffer.
_SHARED_BOUND, _BLOCK_START, _BLOCK_STOP, _HEADER_SIZE = 0, 1, 2, 8


class RadiusState(NamedTuple):
    size: int
    bound: float
    id_bound: int


@jit_methods
class RadiusBounds(MethodTuple):
    radius: float  # of every query, unless `radii` is not empty
    radii: np.ndarray  # by row, or empty
    id_bounds: np.ndarray  # by row: only greater ids count; empty for none

    def get_radius(self, row: int) -> float:
        return get_pointer(self.radii, 0)[row] if self.radii.size else self.radius

    def create_state(self, context: Any, row: int) -> RadiusState:
        """`initialize_scratch` has reduced the shared radius."""
        bound = (
            context.metric.reduce_radius(self.get_radius(row)) if self.radii.size else context.scratch[_SHARED_BOUND]
        )
        return RadiusState(0, bound, get_pointer(self.id_bounds, 0)[row] if self.id_bounds.size else -1)


def initialize_scratch(self: Any, metric: Metric, scratch: Pointer) -> None:
    scratch[_SHARED_BOUND] = metric.reduce_radius(self.bounds.radius)
    cast_pointer(scratch, np.int64)[_BLOCK_START] = cast_pointer(scratch, np.int64)[_BLOCK_STOP] = 0


def get_header_size(self: Any) -> int:
    return _HEADER_SIZE


def get_fixed_bound(self: Any, state: Any) -> tuple[float, int]:
    return state.bound, NO_ID


def decline_copy(self: Any, row: int, source_row: int) -> bool:
    return False


def _create_state(self: Any, context: Any, row: int, position: int) -> RadiusState:
    return self.bounds.create_state(context, row)


@inline_function
def _mask_hits(state: RadiusState, context: Any, leaf: int, reduced: Vector) -> int:
    hits = to_bits(reduced <= state.bound)
    return hits & to_bits(load(context.tree.get_ids(leaf), 0) > state.id_bound) if state.id_bound >= 0 else hits


@inline_function
def _count_subtrees(state: RadiusState, context: Any, node: int, hits: int) -> tuple[RadiusState, int]:
    if count_bits(hits) < MIN_HITS_FOR_SUBTREES:
        return state, hits
    links = context.tree.get_links(node)
    inside = (
        hits
        & to_bits(context.measure_max_children(node) <= state.bound)
        & to_bits(load(links, MIN_ID) > state.id_bound)
    )
    size = state.size + reduce_sum(where(from_bits(inside), load(links, COUNT), 0))
    return RadiusState(size, state.bound, state.id_bound), hits ^ inside


@jit_methods
class CountCollector(MethodTuple):
    bounds: RadiusBounds
    counts: np.ndarray  # by row

    get_scratch_size = get_header_size
    initialize_scratch = initialize_scratch
    create_state = _create_state
    get_bound = get_fixed_bound
    try_copy_result = decline_copy

    def prefetch_output(self, row: int) -> None:
        prefetch(self.counts, row)

    def add_subtrees(self, state: RadiusState, context: Any, node: int, min_reduced: Vector, hits: int) -> Any:
        return _count_subtrees(state, context, node, hits)

    def add_leaf(self, state: RadiusState, context: Any, leaf: int, reduced: Vector) -> RadiusState:
        return RadiusState(
            state.size + count_bits(_mask_hits(state, context, leaf, reduced)), state.bound, state.id_bound
        )

    def finish_query(self, state: RadiusState, context: Any, row: int) -> None:
        self.counts[row] = state.size


@jit_methods
class ListCollector(MethodTuple):
    """Writes each query's sorted list at `starts[row]`, and its length to `counts[row]`.

    With a `cursor`, the lists are appended in the order that they finish, and `starts` is an output. If one does not
    fit, the cursor ends above `ids.size`, and the counts are still right.
    """

    bounds: RadiusBounds
    counts: np.ndarray
    starts: np.ndarray
    ids: np.ndarray
    distances: np.ndarray  # empty if they are not requested
    cursor: np.ndarray  # one int64, or empty
    block_length: int  # the space that a thread reserves at a time, so that threads rarely contend for the cursor
    max_list_length: int
    is_sorted_by_distance: bool  # otherwise by id
    has_int32_ids: bool

    initialize_scratch = initialize_scratch
    create_state = _create_state
    get_bound = get_fixed_bound
    try_copy_result = decline_copy

    def get_scratch_size(self) -> int:
        return _HEADER_SIZE + 2 * (self.max_list_length + WIDTH)

    def get_buffers(self, context: Any) -> tuple[Pointer, Pointer]:
        reduced = get_pointer(context.scratch, _HEADER_SIZE)
        return reduced, cast_pointer(get_pointer(reduced, self.max_list_length + WIDTH), np.int64)

    def prefetch_output(self, row: int) -> None:
        prefetch(self.counts, row)
        prefetch(self.starts, row)

    def add_subtrees(self, state: RadiusState, context: Any, node: int, min_reduced: Vector, hits: int) -> Any:
        return _count_subtrees(state, context, node, hits) if state.size > self.max_list_length else (state, hits)

    def add_leaf(self, state: RadiusState, context: Any, leaf: int, reduced: Vector) -> RadiusState:
        reduced_buffer, id_buffer = self.get_buffers(context)
        hits, end = _mask_hits(state, context, leaf, reduced), min(state.size, self.max_list_length)
        if self.distances.size:
            compress_store(reduced_buffer, end, reduced, hits)
        compress_store(id_buffer, end, load(context.tree.get_ids(leaf), 0), hits)
        return RadiusState(state.size + count_bits(hits), state.bound, state.id_bound)

    def reserve_space(self, context: Any, size: int) -> int:
        words = cast_pointer(context.scratch, np.int64)
        if words[_BLOCK_START] + size >= words[_BLOCK_STOP]:
            length = max(size, self.block_length) if size <= self.max_list_length else size + self.ids.size
            words[_BLOCK_START] = fetch_add(get_pointer(self.cursor, 0), 0, length)
            words[_BLOCK_STOP] = words[_BLOCK_START] + (length if size <= self.max_list_length else 0)
        words[_BLOCK_START] += size
        return words[_BLOCK_START] - size

    def finish_query(self, state: RadiusState, context: Any, row: int) -> None:
        reduced, ids = self.get_buffers(context)
        size = self.counts[row] = state.size
        if self.cursor.size:
            self.starts[row] = self.reserve_space(context, size)
        start = self.starts[row]
        if size > self.max_list_length or start + size > self.ids.size:
            return
        if self.is_sorted_by_distance:
            sort_pairs(reduced, ids, size, np.float64, np.int64)
        elif self.has_int32_ids and size <= MAX_RANK_SORT_SIZE and not self.distances.size:
            sort_distinct_integers(ids, size)
        else:
            sort_by_id(ids, reduced, size)
        copy_values(ids, get_pointer(self.ids, start), size)
        if self.distances.size:
            for index in range(0, size, WIDTH):
                store(reduced, index, context.metric.to_distance(load(reduced, index)))
            copy_values(reduced, get_pointer(self.distances, start), size)
