"""Search for one query through a function pointer, which is how users' compiled code calls the kernels.

`bind_search` fills a *slot*: the address of `function(slot + 8, request, 0, 0)`, and then the bound tree and metric.
A *request* is an array of 64-bit words. The function returns the number of points found, or a negative status.
"""

import numpy as np

from kdnn._kernels.collectors.nearest import (
    BufferedTopKCollector,
    NeighborOutput,
    SortedTopKCollector,
    compute_buffer_capacity,
)
from kdnn._kernels.collectors.radius import ListCollector, RadiusBounds
from kdnn._kernels.compiler.decorators import inline_function, kernel
from kdnn._kernels.distance.axis_distance import wrap_point
from kdnn._kernels.distance.metrics import Minkowski
from kdnn._kernels.parallel.atomics import bind_function, compare_exchange, get_byte_size
from kdnn._kernels.protocols import Collector, Metric, Pointer, Traversal
from kdnn._kernels.simd.memory import (
    allocate,
    allocate_on_stack,
    cast_pointer,
    copy_values,
    free,
    get_pointer,
    view_as_array,
)
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.traversal.queries import QueryContext
from kdnn._kernels.traversal.single_query import DepthFirstTraversal, RangeTraversal
from kdnn._kernels.tree.layout import TreeArrays
from kdnn._kernels.tree.value_range import count_unsafe_in_buffer

SLOT_SIZE = 64
# The words of a request. MAX_DISTANCE is inclusive, and it and P are floats. CAPACITY is k for a k-NN search.
QUERY, DISTANCES, IDS, CAPACITY, MAX_DISTANCE, P, IS_RADIUS_SEARCH, REQUEST_SIZE = range(8)
# The status of a query outside the safe range, if the slot accepts only safe ones.
NEEDS_WIDE_METRIC = -2

_NO_LIMIT = 2**62
# Buffers for up to about 1,000 neighbors are on the stack.
_STACK_WORDS = 2304


@inline_function
def _run_query(context: QueryContext, traversal: Traversal, collector: Collector[object]) -> None:
    collector.initialize_scratch(context.metric, context.scratch)
    state = traversal.visit_leaves(context, collector, collector.create_state(context, 0, 0), 0, context.scratch)[0]
    collector.finish_query(state, context, 0)


@inline_function
def _run_request(request: Pointer, tree: TreeArrays, metric: Metric, id_count: int, requires_safe_query: bool) -> int:
    column_count, capacity = tree.dimension_count, request[CAPACITY]
    max_distance, buffer_capacity = (
        cast_pointer(request, np.float64)[MAX_DISTANCE],
        compute_buffer_capacity(capacity, id_count),
    )
    distances = view_as_array(cast_pointer(request[DISTANCES], np.float64), capacity)
    ids = view_as_array(cast_pointer(request[IDS], np.int64), capacity)
    list_length = min(capacity, id_count)
    word_count = column_count + 2 * (list_length + 2 * WIDTH if request[IS_RADIUS_SEARCH] else buffer_capacity + WIDTH)
    query = allocate_on_stack(np.float64, _STACK_WORDS)
    if word_count > _STACK_WORDS:
        query = allocate(np.float64, word_count)
    copy_values(cast_pointer(request[QUERY], np.float64), query, column_count)
    wrap_point(query, metric.periods, column_count)
    no_mask, result = view_as_array(cast_pointer(query, np.bool_), 0), capacity
    context = QueryContext(tree, metric, no_mask, query, get_pointer(query, column_count))
    if requires_safe_query and count_unsafe_in_buffer(query, column_count):
        result = NEEDS_WIDE_METRIC
    elif request[IS_RADIUS_SEARCH]:
        words = allocate_on_stack(np.int64, 2)
        words[1] = 0
        no_integers, starts = view_as_array(words, 0), view_as_array(get_pointer(words, 1), 1)
        bounds = RadiusBounds(max_distance, view_as_array(query, 0), no_integers)
        collector = ListCollector(
            bounds, view_as_array(words, 1), starts, ids, distances, no_integers, 0, list_length, True, False
        )
        _run_query(context, RangeTraversal(_NO_LIMIT), collector)
        result = words[0]
    else:
        output, traversal = (
            NeighborOutput(distances, ids, capacity, max_distance, id_count, True),
            DepthFirstTraversal(1.0, False, _NO_LIMIT),
        )
        if capacity <= WIDTH:
            _run_query(context, traversal, SortedTopKCollector(output))
        else:
            _run_query(context, traversal, BufferedTopKCollector(output, buffer_capacity))
    if word_count > _STACK_WORDS:
        free(query)
    return result


@inline_function
def _search_with_metric(
    request: int,
    unused: int,
    other_unused: int,
    tree: TreeArrays,
    metric: Metric,
    id_count: int,
    requires_safe_query: bool,
) -> int:
    return _run_request(cast_pointer(request, np.int64), tree, metric, id_count, requires_safe_query)


@inline_function
def _search_with_requested_p(
    request: int, unused: int, other_unused: int, tree: TreeArrays, metric: Metric, id_count: int
) -> int:
    p = cast_pointer(request, np.float64)[P]
    return _run_request(cast_pointer(request, np.int64), tree, Minkowski(metric.periods, p), id_count, False)


@inline_function
def _fill_slot(slot: np.ndarray, addresses: tuple[int, int], byte_count: int) -> None:
    copy_values(cast_pointer(addresses[1], np.int64), get_pointer(slot, 1), byte_count // 8)
    # Another thread may be waiting to call this slot, so its address comes last.
    compare_exchange(get_pointer(slot, 0), 0, 0, addresses[0])


@kernel
def bind_search(slot: np.ndarray, tree: TreeArrays, metric: Metric, id_count: int, requires_safe_query: bool) -> None:
    arguments = tree, metric, id_count, requires_safe_query
    _fill_slot(slot, bind_function(_search_with_metric, arguments), get_byte_size(arguments))


@kernel
def bind_minkowski_search(slot: np.ndarray, tree: TreeArrays, metric: Metric, id_count: int) -> None:
    """Only the periods of `metric` are used."""
    arguments = tree, metric, id_count
    _fill_slot(slot, bind_function(_search_with_requested_p, arguments), get_byte_size(arguments))
