"""The vector type, and helpers that intrinsics use to emit LLVM IR."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

I8, I32, I64, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.VoidType()
BYTE_POINTER = I8.as_pointer()
allocate_stack_slot = cgutils.alloca_once_value


class VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"vector({dtype} x {width})")

    @property
    def llvm_suffix(self) -> str:
        """The type as it appears in the names of LLVM's intrinsics."""
        return f"v{self.width}{'f' if is_float(self.dtype) else 'i'}{self.dtype.bitwidth}"


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


def is_float(dtype: Any) -> bool:
    return isinstance(dtype, types.Float)


def make_constant(values: Iterable[int], element_type: Any = I32) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(element_type, len(values)), values)


def emit_broadcast(context: Any, builder: Any, value: Any, source_type: Any, target_type: VectorType) -> Any:
    """Broadcast a scalar. A vector passes through."""
    if isinstance(source_type, VectorType):
        return value
    undefined = ir.Constant(context.get_value_type(target_type), ir.Undefined)
    first = builder.insert_element(undefined, context.cast(builder, value, source_type, target_type.dtype), I32(0))
    return builder.shuffle_vector(first, undefined, make_constant([0] * target_type.width))


def emit_call(builder: Any, name: str, return_type: Any, arguments: Any, **options: Any) -> Any:
    prototype = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments, **options)


def emit_mask(builder: Any, mask_bits: Any, width: int) -> Any:
    return builder.bitcast(builder.trunc(mask_bits, ir.IntType(width)), ir.VectorType(ir.IntType(1), width))


def emit_slice(builder: Any, vector: Any, start: int, length: int) -> Any:
    return builder.shuffle_vector(vector, vector, make_constant(range(start, start + length)))


def emit_comparison(builder: Any, symbol: str, left: Any, right: Any, dtype: Any) -> Any:
    return (builder.fcmp_ordered if is_float(dtype) else builder.icmp_signed)(symbol, left, right)


def emit_element_address(context: Any, builder: Any, source_type: Any, source: Any, offset: Any) -> Any:
    """`source` is a pointer or a C-contiguous array."""
    if isinstance(source_type, types.Array):
        source = context.make_array(source_type)(context, builder, source).data
    return builder.gep(source, [offset])


def _define_operator(operation: Any, emit_operation: Callable[..., Any], is_comparison: bool = False) -> None:
    @type_callable(operation)
    def get_typer(context: Any) -> Any:
        def infer_result(left: Any, right: Any) -> Any:
            vector = left if isinstance(left, VectorType) else right
            if not isinstance(vector, VectorType):
                return None
            return VectorType(types.boolean, vector.width) if is_comparison else vector

        return infer_result

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = next(each for each in signature.args if isinstance(each, VectorType))
        operands = zip(arguments, signature.args, strict=True)
        return emit_operation(builder, *(emit_broadcast(context, builder, *each, vector) for each in operands), vector)

    for operand_types in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(operation, *operand_types)(emit_code)


def _define_arithmetic(name: str, float_instruction: str, integer_instruction: str) -> None:
    def emit_operation(builder: Any, left: Any, right: Any, vector: VectorType) -> Any:
        return getattr(builder, float_instruction if is_float(vector.dtype) else integer_instruction)(left, right)

    _define_operator(getattr(operator, f"__{name}__"), emit_operation)
    _define_operator(getattr(operator, f"__i{name}__"), emit_operation)


def _define_comparison(operation: Any, symbol: str) -> None:
    _define_operator(operation, lambda b, left, right, v: emit_comparison(b, symbol, left, right, v.dtype), True)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", "")
_define_arithmetic("and", "", "and_")
_define_arithmetic("or", "", "or_")
_define_arithmetic("xor", "", "xor")
_define_arithmetic("lshift", "", "shl")
_define_arithmetic("rshift", "", "ashr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
