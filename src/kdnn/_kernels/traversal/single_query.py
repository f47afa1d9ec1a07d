"""Traversals for one query at a time, with a node's 16 boxes or a leaf's 16 points in the lanes."""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.parallel.tasks import is_cancelled, parallel_kernel
from kdnn._kernels.protocols import Collector, Metric, NearestCollector, Pointer, RangeCollector, Traversal, Vector
from kdnn._kernels.simd.memory import allocate, allocate_on_stack, cast_pointer, free, get_pointer, load, store
from kdnn._kernels.simd.vector import WIDTH, find_lowest_bit, from_bits, lane_indices, reduce_min, to_bits, where
from kdnn._kernels.traversal.queries import QueryArrays, QueryContext
from kdnn._kernels.tree.layout import (
    CHILD,
    INF,
    LINKS_PER_NODE,
    MAX_HEIGHT,
    MIN_ID,
    NO_ID,
    ROOT,
    STACK_SIZE,
    TreeArrays,
)

ALL_LEAVES = -1
# Added to the result of `search_queries` if an unchecked query is not safe. The results are then incomplete.
UNSAFE_QUERY = 1 << 52
# A task checks for cancellation after it has read about this many leaf columns.
COLUMNS_BETWEEN_POLLS = 1 << 17

_PREFETCH_DISTANCE = 4


def _get_no_scratch_size(self: Any, tree: TreeArrays) -> int:
    return 0


@inline_function
def _select_child(tree: TreeArrays, node: int, child_distances: Vector, bound: tuple[float, int]) -> int:
    """Return the lane of the nearest child, or -1 if it cannot precede `bound`.

    Ties go to the lowest minimum id, both among children and against the bound. Otherwise a search would visit
    every copy of a repeated point.
    """
    min_distance = reduce_min(child_distances)
    if min_distance > bound[0]:
        return -1
    tied_lanes = to_bits(child_distances == min_distance)
    if min_distance == bound[0] or tied_lanes & (tied_lanes - 1):
        min_ids = where(from_bits(tied_lanes), load(tree.get_links(node), MIN_ID), NO_ID)
        min_id = reduce_min(min_ids)
        if min_distance == bound[0] and min_id >= bound[1]:
            return -1
        tied_lanes = to_bits(min_ids == min_id)
    return find_lowest_bit(tied_lanes)


@inline_function
def _prefetch_children(tree: TreeArrays, node: int, child_distances: Vector, bound: float, are_leaves: bool) -> None:
    """Start to fetch the children within `bound`, so that their cache misses overlap."""
    hits = to_bits(child_distances <= bound)
    while hits:
        child = tree.get_links(node)[CHILD + find_lowest_bit(hits)]
        hits &= hits - 1
        if are_leaves:
            tree.prefetch_leaf(child)
        else:
            tree.prefetch_node(child)


@jit_methods
class DepthFirstTraversal(MethodTuple):
    """Nearest child first."""

    approximation_factor: float  # multiplies the reduced distance of each child; above 1 is approximate
    is_cache_cold: bool
    max_leaf_count: int  # ends a query early, with an incomplete result; for probes

    get_scratch_size = _get_no_scratch_size

    def visit_leaves(
        self, context: QueryContext, collector: NearestCollector[Any], state: Any, position: int, scratch: Pointer
    ) -> tuple[Any, int]:
        tree = context.tree
        distance_stack = allocate_on_stack(np.float64, STACK_SIZE)
        node_stack = allocate_on_stack(np.int64, MAX_HEIGHT)
        should_prefetch = self.is_cache_cold and tree.height > 1
        node = ROOT
        depth = leaf_count = 0
        child_distances = context.measure_min_children(node) * self.approximation_factor
        while leaf_count < self.max_leaf_count:
            lane = _select_child(tree, node, child_distances, collector.get_bound(state))
            if lane < 0:
                if depth == 0:
                    break
                depth -= 1
                node, child_distances = node_stack[depth], load(distance_stack, depth * WIDTH)
                continue
            child_distances = where(lane_indices() == lane, INF, child_distances)
            child = tree.get_links(node)[CHILD + lane]
            if depth + 1 == tree.height:
                state = context.visit_leaf(collector, state, child)
                leaf_count += 1
                if leaf_count == 1 and should_prefetch:
                    bound = collector.get_bound(state)[0]
                    _prefetch_children(tree, node, child_distances, bound, True)
                    _prefetch_children(
                        tree, node_stack[depth - 1], load(distance_stack, (depth - 1) * WIDTH), bound, False
                    )
            else:
                store(distance_stack, depth * WIDTH, child_distances)
                node_stack[depth] = node
                node = child
                depth += 1
                child_distances = context.measure_min_children(node) * self.approximation_factor
                if leaf_count and should_prefetch:
                    _prefetch_children(
                        tree, node, child_distances, collector.get_bound(state)[0], depth + 1 == tree.height
                    )
        return state, leaf_count


@jit_methods
class _NodeQueue(MethodTuple):
    """A min-heap of the nodes entered so far, each keyed by its nearest unvisited child."""

    child_distances: Pointer  # [entry, lane]
    nodes: Pointer  # [entry]: node * MAX_HEIGHT + depth
    keys: Pointer  # [heap position]
    entries: Pointer  # [heap position]

    def replace_head(self, size: int, key: float, entry: int) -> None:
        hole = 0
        while 2 * hole + 1 < size:
            child = 2 * hole + 1
            child += child + 1 < size and self.keys[child + 1] < self.keys[child]
            if self.keys[child] >= key:
                break
            self.keys[hole], self.entries[hole] = self.keys[child], self.entries[child]
            hole = child
        self.keys[hole], self.entries[hole] = key, entry

    def push_node(self, size: int, node: int, depth: int, child_distances: Vector) -> None:
        store(self.child_distances, size * WIDTH, child_distances)
        self.nodes[size] = node * MAX_HEIGHT + depth
        key = reduce_min(child_distances)
        hole = size
        while hole and self.keys[(hole - 1) >> 1] >= key:
            parent = (hole - 1) >> 1
            self.keys[hole], self.entries[hole] = self.keys[parent], self.entries[parent]
            hole = parent
        self.keys[hole], self.entries[hole] = key, size


@jit_methods
class BestFirstTraversal(MethodTuple):
    """Best bin first: always the nearest child of any node entered so far, until `max_leaf_count` were visited."""

    approximation_factor: float
    max_leaf_count: int
    is_truncated: np.ndarray  # by position: whether the limit ended the search

    def get_scratch_size(self, tree: TreeArrays) -> int:
        return tree.links.size // LINKS_PER_NODE * (WIDTH + 3)

    def visit_leaves(
        self, context: QueryContext, collector: NearestCollector[Any], state: Any, position: int, scratch: Pointer
    ) -> tuple[Any, int]:
        tree = context.tree
        capacity = tree.links.size // LINKS_PER_NODE
        queue = _NodeQueue(
            child_distances=scratch,
            nodes=cast_pointer(get_pointer(scratch, capacity * WIDTH), np.int64),
            keys=get_pointer(scratch, capacity * (WIDTH + 1)),
            entries=cast_pointer(get_pointer(scratch, capacity * (WIDTH + 2)), np.int64),
        )
        queue.push_node(0, ROOT, 0, context.measure_min_children(ROOT) * self.approximation_factor)
        queue_size, leaf_count = 1, 0
        self.is_truncated[position] = False
        while queue.keys[0] <= collector.get_bound(state)[0]:
            if leaf_count >= self.max_leaf_count and collector.is_full(state):
                self.is_truncated[position] = True
                break
            entry = queue.entries[0]
            node, depth = divmod(queue.nodes[entry], MAX_HEIGHT)
            child_distances = load(queue.child_distances, entry * WIDTH)
            lane = _select_child(tree, node, child_distances, collector.get_bound(state))
            child_distances = where(lane_indices() == lane, INF, child_distances)
            store(queue.child_distances, entry * WIDTH, child_distances)
            queue.replace_head(queue_size, reduce_min(child_distances) if lane >= 0 else INF, entry)
            if lane < 0:
                continue
            child = tree.get_links(node)[CHILD + lane]
            if depth + 1 == tree.height:
                state = context.visit_leaf(collector, state, child)
                leaf_count += 1
            else:
                queue.push_node(
                    queue_size, child, depth + 1, context.measure_min_children(child) * self.approximation_factor
                )
                queue_size += 1
        return state, leaf_count


@jit_methods
class RangeTraversal(MethodTuple):
    """Every child within a fixed bound, in any order."""

    max_leaf_count: int  # ends a query early, with an incomplete result; for probes

    get_scratch_size = _get_no_scratch_size

    def visit_leaves(
        self, context: QueryContext, collector: RangeCollector[Any], state: Any, position: int, scratch: Pointer
    ) -> tuple[Any, int]:
        tree, bound = context.tree, collector.get_bound(state)[0]
        stack = allocate_on_stack(np.int64, STACK_SIZE)
        stack[0] = ROOT * WIDTH + tree.height
        stack_size, leaf_count = 1, 0
        while stack_size and leaf_count < self.max_leaf_count:
            stack_size -= 1
            node, height = stack[stack_size] >> 4, stack[stack_size] & (WIDTH - 1)
            min_reduced = context.measure_min_children(node)
            hits = to_bits(min_reduced <= bound)
            if not context.mask.size:
                state, hits = collector.add_subtrees(state, context, node, min_reduced, hits)
            while hits:
                child = tree.get_links(node)[CHILD + find_lowest_bit(hits)]
                hits &= hits - 1
                if height == 1:
                    state = context.visit_leaf(collector, state, child)
                    leaf_count += 1
                else:
                    stack[stack_size] = child * WIDTH + height - 1
                    stack_size += 1
        return state, leaf_count


@jit_methods
class LeafListTraversal(MethodTuple):
    """The second half of the scan: the leaves that its filter listed for each position."""

    all_leaves: np.ndarray
    leaf_lists: np.ndarray  # [position, entry]
    lengths: np.ndarray  # by position; ALL_LEAVES for `all_leaves`

    get_scratch_size = _get_no_scratch_size

    def visit_leaves(
        self, context: QueryContext, collector: Collector[Any], state: Any, position: int, scratch: Pointer
    ) -> tuple[Any, int]:
        leaves, leaf_count = get_pointer(self.leaf_lists, position * self.leaf_lists.shape[1]), self.lengths[position]
        if leaf_count == ALL_LEAVES:
            leaves, leaf_count = get_pointer(self.all_leaves, 0), self.all_leaves.size
        for index in range(leaf_count):
            state = context.visit_leaf(collector, state, leaves[index])
        return state, leaf_count


@inline_function
def _are_equal(values: Pointer, other_values: Pointer, size: int) -> bool:
    index = 0
    while index < size and values[index] == other_values[index]:
        index += 1
    return index == size


@parallel_kernel
def search_queries(
    start: int,
    stop: int,
    control: int,
    tree: TreeArrays,
    metric: Metric,
    traversal: Traversal,
    collector: Collector[Any],
    mask: np.ndarray,
    queries: QueryArrays,
    positions_per_item: int,
) -> int:
    """Search for each query in turn, and return the number of leaves visited."""
    column_count = queries.column_count
    traversal_size = traversal.get_scratch_size(tree)
    traversal_scratch = allocate(np.float64, traversal_size + collector.get_scratch_size() + 2 * column_count)
    scratch = get_pointer(traversal_scratch, traversal_size)
    query_buffers = get_pointer(scratch, collector.get_scratch_size())
    collector.initialize_scratch(metric, scratch)
    leaf_count = polled_leaf_count = 0
    previous_row, previous_query = -1, query_buffers
    for position in range(start * positions_per_item, min(stop * positions_per_item, queries.position_count)):
        if queries.rows.size:
            prefetch_row = queries.get_row(position + _PREFETCH_DISTANCE)
            queries.prefetch_query(prefetch_row)
            collector.prefetch_output(prefetch_row)
        row = queries.get_row(position)
        query = get_pointer(query_buffers, (position & 1) * column_count)
        if not queries.is_unchecked:
            query = queries.load_query(row, query)
        elif not queries.try_load_unchecked(row, metric.periods, query):
            leaf_count = UNSAFE_QUERY
            break
        is_repeated = previous_row >= 0 and _are_equal(query, previous_query, column_count)
        if not (is_repeated and collector.try_copy_result(row, previous_row)):
            context = QueryContext(tree, metric, mask, query, scratch)
            state = collector.create_state(context, row, position)
            state, visited_count = traversal.visit_leaves(context, collector, state, position, traversal_scratch)
            collector.finish_query(state, context, row)
            leaf_count += visited_count
        previous_row, previous_query = row, query
        if (leaf_count - polled_leaf_count) * column_count > COLUMNS_BETWEEN_POLLS:
            polled_leaf_count = leaf_count
            if is_cancelled(control):
                break
    free(traversal_scratch)
    return leaf_count
