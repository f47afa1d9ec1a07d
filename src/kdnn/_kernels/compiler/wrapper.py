"""Generate the C function through which Python calls a variant.

It follows the METH_FASTCALL convention, and `self` is a tuple: the callable for arguments of other kinds, then the
types of `signatures.iterate_checked_types`. Unlike Numba's wrapper, it needs no runtime library, and it checks kinds.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import types

from kdnn._kernels.compiler.codegen import BYTE_POINTER, I8, I32, I64, VOID, emit_call
from kdnn._kernels.compiler.signatures import Kind, import_definition

_SCALAR_TYPES = {"int": types.int64, "float": types.float64, "bool": types.boolean, "none": types.none}
# Byte offsets in PyObject, PyTupleObject, and NumPy 2's PyArrayObject and PyArray_Descr.
_HEADER = object.__basicsize__
_TYPE, _TUPLE_ITEMS = _HEADER - 8, tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _DESCRIPTOR, _FLAGS = (_HEADER + offset for offset in (0, 8, 16, 40, 48))
_DTYPE_KIND, _BYTE_ORDER, _ITEM_SIZE = (_HEADER + offset for offset in (8, 10, 24))
_CONTIGUOUS_AND_ALIGNED = 0x101
_SWAPPED_BYTE_ORDER = ">" if sys.byteorder == "little" else "<"


def to_numba_type(kind: Kind) -> Any:
    if kind[0] == "array":
        return types.Array(from_dtype(np.dtype(kind[1])), kind[2], "C")
    if kind[0] == "tuple":
        return types.NamedTuple(tuple(map(to_numba_type, kind[2:])), import_definition(kind[1]))
    return _SCALAR_TYPES[kind[0]]


class _WrapperBuilder:
    def __init__(self, context: Any, function: ir.Function) -> None:
        self.context, self.function = context, function
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.mismatch_block = function.append_basic_block()
        self.checked_type_count = 0

    def load_field(self, pointer: Any, offset: int, field_type: Any = BYTE_POINTER) -> Any:
        return self.builder.load(
            self.builder.bitcast(self.builder.gep(pointer, [I64(offset)]), field_type.as_pointer())
        )

    def load_item(self, tuple_object: Any, index: int) -> Any:
        return self.load_field(tuple_object, _TUPLE_ITEMS + 8 * index)

    def require_match(self, actual: Any, expected: Any, symbol: str = "==") -> None:
        next_block = self.function.append_basic_block()
        self.builder.cbranch(self.builder.icmp_unsigned(symbol, actual, expected), next_block, self.mismatch_block)
        self.builder.position_at_end(next_block)

    def check_kind(self, kind: Kind, value: Any) -> None:
        if kind[0] in ("int", "float", "bool"):
            return
        self.checked_type_count += 1
        self.require_match(
            self.load_field(value, _TYPE), self.load_item(self.function.args[0], self.checked_type_count)
        )
        if kind[0] == "tuple":
            for index, field in enumerate(kind[2:]):
                self.check_kind(field, self.load_item(value, index))
        elif kind[0] == "array":
            dtype, descriptor = np.dtype(kind[1]), self.load_field(value, _DESCRIPTOR)
            self.require_match(self.load_field(descriptor, _ITEM_SIZE, I64), I64(dtype.itemsize))
            self.require_match(self.load_field(descriptor, _DTYPE_KIND, I8), I8(ord(dtype.kind)))
            self.require_match(self.load_field(descriptor, _BYTE_ORDER, I8), I8(ord(_SWAPPED_BYTE_ORDER)), "!=")
            self.require_match(self.load_field(value, _NDIM, I32), I32(kind[2]))
            flags = self.builder.and_(self.load_field(value, _FLAGS, I32), I32(_CONTIGUOUS_AND_ALIGNED))
            self.require_match(flags, I32(_CONTIGUOUS_AND_ALIGNED))

    def unbox_array(self, kind: Kind, value: Any) -> Any:
        builder, item_size = self.builder, np.dtype(kind[1]).itemsize
        array = self.context.make_array(to_numba_type(kind))(self.context, builder)
        shape = [self.load_field(self.load_field(value, _SHAPE), 8 * axis, I64) for axis in range(kind[2])]
        strides = [I64(item_size)]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], length))
        data = builder.bitcast(self.load_field(value, _DATA), array.data.type)
        self.context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
        return array._getvalue()

    def unbox_value(self, kind: Kind, value: Any) -> Any:
        builder = self.builder
        match kind[0]:
            case "int":
                return emit_call(builder, "PyLong_AsLongLong", I64, [value])
            case "float":
                return emit_call(builder, "PyFloat_AsDouble", ir.DoubleType(), [value])
            case "bool":
                return builder.icmp_signed(">", emit_call(builder, "PyObject_IsTrue", I32, [value]), I32(0))
            case "array":
                return self.unbox_array(kind, value)
            case "tuple":
                fields = [self.unbox_value(field, self.load_item(value, i)) for i, field in enumerate(kind[2:])]
                return self.context.make_tuple(builder, to_numba_type(kind), fields)
        return self.context.get_dummy_value()

    def return_if_error_is_set(self) -> None:
        error = emit_call(self.builder, "PyErr_Occurred", BYTE_POINTER, [])
        with self.builder.if_then(self.builder.icmp_unsigned("!=", error, BYTE_POINTER(None)), likely=False):
            self.builder.ret(BYTE_POINTER(None))

    def box_result(self, result: Any, result_type: Any) -> Any:
        builder = self.builder
        if isinstance(result_type, types.Float):
            return emit_call(builder, "PyFloat_FromDouble", BYTE_POINTER, [result])
        is_none = result_type == types.none
        integer = I64(0) if is_none else self.context.cast(builder, result, result_type, types.int64)
        return emit_call(builder, "PyLong_FromLongLong", BYTE_POINTER, [integer])


def emit_wrapper(module: Any, symbol: str, compiled: Any, kinds: tuple[Kind, ...], packed_start: int | None) -> None:
    """The arguments from `packed_start` on reach the compiled function as one tuple. A result of None becomes 0."""
    context, argument_types = compiled.target_context, compiled.signature.args
    function = ir.Function(module, ir.FunctionType(BYTE_POINTER, [BYTE_POINTER, BYTE_POINTER, I64]), symbol)
    wrapper = _WrapperBuilder(context, function)
    builder, (bound_tuple, argument_array, argument_count) = wrapper.builder, function.args
    with builder.goto_block(wrapper.mismatch_block):
        fallback_arguments = [wrapper.load_item(bound_tuple, 0), argument_array, argument_count, BYTE_POINTER(None)]
        builder.ret(emit_call(builder, "PyObject_Vectorcall", BYTE_POINTER, fallback_arguments))
    wrapper.require_match(argument_count, I64(len(kinds)))
    objects = [wrapper.load_field(argument_array, 8 * index) for index in range(len(kinds))]
    for kind, value in zip(kinds, objects, strict=True):
        wrapper.check_kind(kind, value)
    values = list(map(wrapper.unbox_value, kinds, objects))
    if packed_start is not None:
        values[packed_start:] = [context.make_tuple(builder, argument_types[-1], values[packed_start:])]
    wrapper.return_if_error_is_set()
    thread_state = emit_call(builder, "PyEval_SaveThread", BYTE_POINTER, [])
    status, result = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    emit_call(builder, "PyEval_RestoreThread", VOID, [thread_state])
    # A signal handler may have raised. The only exception that kernels themselves raise is MemoryError.
    wrapper.return_if_error_is_set()
    with builder.if_then(status.is_error, likely=False):
        builder.ret(emit_call(builder, "PyErr_NoMemory", BYTE_POINTER, []))
    builder.ret(wrapper.box_result(result, compiled.signature.return_type))
