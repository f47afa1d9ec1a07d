"""Create Python objects in bulk. Through `zip` and `tolist`, a set of pairs takes twice as long."""

from typing import Any

import numpy as np

from kdnn._kernels.compiler.decorators import codegen, intrinsic, kernel, types
from kdnn._kernels.simd.memory import get_pointer


def _define_api_function(name: str, result_bits: int) -> Any:
    """Every argument is an int64 or the address of an object. A `result_bits` of 0 is void."""

    def call_api(*argument_types: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result_type = {0: codegen.VOID, 32: codegen.I32, 64: codegen.I64}[result_bits]
            result = codegen.emit_call(builder, name, result_type, arguments)
            return builder.sext(result, codegen.I64) if result_bits else codegen.I64(0)

        return types.int64(*[types.int64] * len(argument_types)), emit_code

    return intrinsic(call_api)


_acquire_gil, _release_gil = (
    _define_api_function("PyGILState_Ensure", 32),
    _define_api_function("PyGILState_Release", 0),
)
_create_integer, _create_tuple = (
    _define_api_function("PyLong_FromLongLong", 64),
    _define_api_function("PyTuple_New", 64),
)
_set_tuple_item, _add_to_set = _define_api_function("PyTuple_SetItem", 32), _define_api_function("PySet_Add", 32)
_add_reference, _drop_reference = _define_api_function("Py_IncRef", 0), _define_api_function("Py_DecRef", 0)
_exclude_from_collection = _define_api_function("PyObject_GC_UnTrack", 0)


@kernel
def add_pairs_to_set(set_address: int, pairs: np.ndarray, integer_cache: np.ndarray) -> None:
    """Add a tuple for each row. A failure leaves Python's exception set.

    `integer_cache` is zeros. It holds one reference for each id below its length, so that pairs share their ints.
    """
    gil_state = _acquire_gil()
    for row in range(pairs.shape[0]):
        pair = _create_tuple(2)
        is_valid = pair != 0
        for column in range(2 if is_valid else 0):
            value = get_pointer(pairs, 2 * row)[column]
            if value < integer_cache.size:
                integer = integer_cache[value] = integer_cache[value] or _create_integer(value)
                _add_reference(integer)
            else:
                integer = _create_integer(value)
            is_valid &= integer != 0
            _set_tuple_item(pair, column, integer)
        if is_valid:
            # A tuple of ints cannot be part of a cycle.
            _exclude_from_collection(pair)
            is_valid = _add_to_set(set_address, pair) == 0
        _drop_reference(pair)
        if not is_valid:
            break
    for value in range(integer_cache.size):
        _drop_reference(integer_cache[value])
    _release_gil(gil_state)
