"""The methods of a tree in compiled code. They check their arguments and call the kernels through function pointers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.extending import intrinsic, overload, overload_attribute, overload_method, register_jitable

from kdnn._kernels.traversal import foreign_call
from kdnn._kernels.traversal.foreign_call import NEEDS_WIDE_METRIC, REQUEST_SIZE, SLOT_SIZE
from kdnn.jit import _binding
from kdnn.jit._binding import CompiledCallError
from kdnn.jit._tree_type import KDTreeType

_I64 = ir.IntType(64)
_MAX_STACK_COLUMNS, _FIRST_CAPACITY = 1024, 64
_OUTPUT_TYPES = types.float64[::1], types.int64[::1]


@intrinsic(prefer_literal=True)
def _allocate_on_stack(typing_context: Any, size: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, _I64, size.literal_value)

    return types.CPointer(types.int64)(size), emit_code


@intrinsic
def _to_word(typing_context: Any, value: Any) -> Any:
    """Return the bits of a float, or the address of a pointer or of an array's data."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(value, types.Float):
            return builder.bitcast(arguments[0], _I64)
        is_array = isinstance(value, types.Array)
        return builder.ptrtoint(
            context.make_array(value)(context, builder, arguments[0]).data if is_array else arguments[0], _I64
        )

    return types.int64(value), emit_code


@intrinsic
def _to_pointer(typing_context: Any, address: Any) -> Any:
    return types.CPointer(types.int64)(types.int64), lambda c, b, s, a: b.inttoptr(a[0], _I64.as_pointer())


@intrinsic
def _call_address(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    """Call a C function of up to four integers, of which the last two are 0."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.inttoptr(arguments[0], ir.FunctionType(_I64, [_I64] * 4).as_pointer())
        return builder.call(function, [*arguments[1:], _I64(0), _I64(0)])

    return types.int64(types.int64, types.int64, types.int64), emit_code


@intrinsic
def _holds_gil(typing_context: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.IntType(32), []), "PyGILState_Check"
        )
        return builder.call(function, [])

    return types.int32(), emit_code


@register_jitable
def _raise_error(words: Any, code: int, detail: int, value: float) -> None:
    if not _holds_gil() and not words[_binding.ERROR]:
        words[_binding.ERROR], words[_binding.ERROR_DETAIL], words[_binding.ERROR_VALUE] = code, detail, _to_word(value)
    raise CompiledCallError(code, detail, value)


@register_jitable
def _call_slot(words: Any, slot: int, request: Any) -> int:
    slot_address = words[_binding.SLOTS] + 8 * SLOT_SIZE * slot
    if not _to_pointer(slot_address)[0]:
        _call_address(words[_binding.LOADER], words[_binding.PIN], slot)
    function = _to_pointer(slot_address)[0]
    return _call_address(function, slot_address + 8, _to_word(request)) if function else -1


@register_jitable
def _run_search(
    words: Any, x: Any, distances: Any, ids: Any, p: float, max_distance: float, is_radius_search: bool
) -> int:
    if len(x) != words[_binding.COLUMN_COUNT]:
        _raise_error(words, _binding.BAD_LENGTH, words[_binding.COLUMN_COUNT], float(len(x)))
    if len(distances) != len(ids):
        _raise_error(words, _binding.BAD_OUTPUT, len(distances), float(len(ids)))
    if not p >= 1:
        _raise_error(words, _binding.BAD_P, 0, p)
    query, request = _allocate_on_stack(_MAX_STACK_COLUMNS), _allocate_on_stack(REQUEST_SIZE)
    heap_query = np.empty(len(x), np.int64) if len(x) > _MAX_STACK_COLUMNS else ids
    if len(x) > _MAX_STACK_COLUMNS:
        query = _to_pointer(_to_word(heap_query))
    for column in range(len(x)):
        value = np.float64(x[column])
        if not math.isfinite(value):
            _raise_error(words, _binding.NOT_FINITE, column, value)
        if isinstance(x[column], np.int64) and np.int64(value) != x[column]:
            _raise_error(words, _binding.INEXACT_INTEGER, np.int64(x[column]), 0.0)
        query[column] = _to_word(value)
    request[foreign_call.QUERY], request[foreign_call.CAPACITY] = _to_word(query), len(ids)
    request[foreign_call.DISTANCES], request[foreign_call.IDS] = _to_word(distances), _to_word(ids)
    request[foreign_call.MAX_DISTANCE], request[foreign_call.P] = _to_word(max_distance), _to_word(p)
    request[foreign_call.IS_RADIUS_SEARCH] = is_radius_search
    slot = _binding.MANHATTAN if p == 1 else _binding.CHEBYSHEV if p == math.inf else _binding.MINKOWSKI
    result = _call_slot(words, words[_binding.EUCLIDEAN_SLOT] if p == 2 else slot, request)
    if result == NEEDS_WIDE_METRIC:
        result = _call_slot(words, _binding.WIDE_EUCLIDEAN, request)
    # This use also keeps `heap_query` alive during the search.
    if result < 0:
        _raise_error(words, _binding.FAILED, len(heap_query), 0.0)
    return result


@register_jitable
def _search_nearest(words: Any, x: Any, distances: Any, ids: Any, p: float, upper_bound: float) -> None:
    if not len(ids):
        _raise_error(words, _binding.BAD_K, 0, 0.0)
    if math.isnan(upper_bound):
        _raise_error(words, _binding.BAD_BOUND, 0, upper_bound)
    max_distance = upper_bound if upper_bound == math.inf else np.nextafter(upper_bound, 0) if upper_bound > 0 else -1.0
    _run_search(words, x, distances, ids, p, max_distance, False)


@register_jitable
def _search_radius(words: Any, x: Any, radius: float, distances: Any, ids: Any, p: float) -> int:
    if math.isnan(radius):
        _raise_error(words, _binding.BAD_RADIUS, 0, radius)
    return _run_search(words, x, distances, ids, p, radius, True)


def _check_types(x: Any, *outputs: Any) -> None:
    is_flat = isinstance(x, types.UniTuple | types.List) or (isinstance(x, types.Array) and x.ndim == 1)
    if not is_flat or not isinstance(x.dtype, types.Integer | types.Float):
        raise errors.TypingError(f"x must be one point, as a flat array or a tuple of real numbers, not {x}.")
    if outputs and outputs != _OUTPUT_TYPES:
        raise errors.TypingError(
            f"distances and ids must be contiguous, writable float64 and int64 arrays, not {outputs}."
        )


# Numba requires an implementation to repeat the parameters of its overload exactly, so neither has annotations.
# mypy: disable-error-code="no-untyped-def"


@overload_method(KDTreeType, "query")
def _overload_query(tree, x, k=1, eps=0, p=2, distance_upper_bound=math.inf) -> Callable[..., Any]:
    _check_types(x)

    def query_nearest(tree, x, k=1, eps=0, p=2, distance_upper_bound=math.inf):
        if k < 1:
            _raise_error(tree._words, _binding.BAD_K, np.int64(k), 0.0)
        if not eps >= 0:
            _raise_error(tree._words, _binding.BAD_EPS, 0, np.float64(eps))
        distances, ids = np.empty(k), np.empty(k, np.int64)
        _search_nearest(tree._words, x, distances, ids, np.float64(p), np.float64(distance_upper_bound))
        return distances, ids

    return query_nearest


@overload_method(KDTreeType, "query_into")
def _overload_query_into(tree, x, distances, ids, p=2, distance_upper_bound=math.inf) -> Callable[..., Any]:
    _check_types(x, distances, ids)

    def query_into(tree, x, distances, ids, p=2, distance_upper_bound=math.inf):
        _search_nearest(tree._words, x, distances, ids, np.float64(p), np.float64(distance_upper_bound))

    return query_into


@overload_method(KDTreeType, "query_within")
def _overload_query_within(tree, x, r, p=2) -> Callable[..., Any]:
    _check_types(x)

    def query_within(tree, x, r, p=2):
        count = _FIRST_CAPACITY
        while True:
            distances, ids = np.empty(count), np.empty(count, np.int64)
            count = _search_radius(tree._words, x, np.float64(r), distances, ids, np.float64(p))
            if count <= len(ids):
                return distances[:count], ids[:count]

    return query_within


@overload_method(KDTreeType, "query_within_into")
def _overload_query_within_into(tree, x, r, distances, ids, p=2) -> Callable[..., Any]:
    _check_types(x, distances, ids)
    return lambda tree, x, r, distances, ids, p=2: _search_radius(
        tree._words, x, np.float64(r), distances, ids, np.float64(p)
    )


@overload_attribute(KDTreeType, "n")
def _overload_id_count(tree) -> Callable[..., Any]:
    return lambda tree: tree._words[_binding.ID_COUNT]


@overload_attribute(KDTreeType, "m")
def _overload_column_count(tree) -> Callable[..., Any]:
    return lambda tree: tree._words[_binding.COLUMN_COUNT]


@overload(len)
def _overload_length(tree) -> Callable[..., Any] | None:
    return (lambda tree: tree._words[_binding.POINT_COUNT]) if isinstance(tree, KDTreeType) else None
