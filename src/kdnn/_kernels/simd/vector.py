"""Portable SIMD values: LLVM vectors, lowered for the target's instruction set.

Arithmetic and comparison operators work lane by lane, and a scalar operand is converted to the vector's type. In the
emitters, `c`, `b`, `s` and `a` are Numba's context, builder, signature and argument values.
"""

from typing import Any

from kdnn._kernels.compiler.decorators import codegen, intrinsic, ir, types

WIDTH = 16
ALL_LANES = 2**WIDTH - 1


def _define_selection(symbol: str) -> Any:
    def select_lanes(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, codegen.VectorType) else right

        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            x = codegen.emit_broadcast(context, builder, arguments[0], left, vector)
            y = codegen.emit_broadcast(context, builder, arguments[1], right, vector)
            return builder.select(codegen.emit_comparison(builder, symbol, x, y, vector.dtype), x, y)

        return vector(left, right), emit_code

    return intrinsic(select_lanes)


# Where either operand is NaN, the result is the second.
minimum, maximum = _define_selection("<"), _define_selection(">")


def _define_float_function(name: str) -> Any:
    def apply_function(x: Any) -> Any:
        return x(x), lambda c, b, s, a: codegen.emit_call(b, f"llvm.{name}.{x.llvm_suffix}", a[0].type, a)

    return intrinsic(apply_function)


absolute, square_root = _define_float_function("fabs"), _define_float_function("sqrt")


def _define_reduction(float_name: str, integer_name: str) -> Any:
    def reduce_lanes(x: Any) -> Any:
        name, flags = (float_name, ("nnan", "nsz")) if codegen.is_float(x.dtype) else (integer_name, ())
        name = f"llvm.vector.reduce.{name}.{x.llvm_suffix}"
        return x.dtype(x), lambda c, b, s, a: codegen.emit_call(b, name, a[0].type.element, a, fastmath=flags)

    return intrinsic(reduce_lanes)


# No lane may be NaN.
reduce_min, reduce_max = _define_reduction("fmin", "smin"), _define_reduction("fmax", "smax")


@intrinsic
def reduce_sum(x: Any) -> Any:
    """Add the upper half of the lanes to the lower half until one is left, so every processor rounds alike."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add, total = builder.fadd if codegen.is_float(x.dtype) else builder.add, arguments[0]
        while (half := total.type.count // 2) > 0:
            total = add(codegen.emit_slice(builder, total, 0, half), codegen.emit_slice(builder, total, half, half))
        return builder.extract_element(total, codegen.I32(0))

    return x.dtype(x), emit_code


@intrinsic
def full(value: Any) -> Any:
    vector = codegen.VectorType(types.unliteral(value), WIDTH)
    return vector(vector.dtype), lambda c, b, s, a: codegen.emit_broadcast(c, b, a[0], vector.dtype, vector)


@intrinsic
def full_like(template: Any, value: Any) -> Any:
    return template(template, value), lambda c, b, s, a: codegen.emit_broadcast(c, b, a[1], value, template)


@intrinsic
def lane_indices() -> Any:
    return codegen.VectorType(types.int32, WIDTH)(), lambda c, b, s, a: codegen.make_constant(range(WIDTH))


@intrinsic
def where(mask: Any, if_true: Any, if_false: Any) -> Any:
    vector = if_true if isinstance(if_true, codegen.VectorType) else if_false
    return vector(mask, if_true, if_false), lambda c, b, s, a: b.select(
        a[0], codegen.emit_broadcast(c, b, a[1], if_true, vector), codegen.emit_broadcast(c, b, a[2], if_false, vector)
    )


@intrinsic
def convert(x: Any, dtype: Any) -> Any:
    """Convert each lane to `dtype`. Floats are rounded to nearest, and cannot become integers."""
    vector = codegen.VectorType(dtype.dtype, x.width)
    is_wider = vector.dtype.bitwidth > x.dtype.bitwidth
    if codegen.is_float(x.dtype):
        instruction = "fpext" if is_wider else "fptrunc"
    else:
        instruction = "sitofp" if codegen.is_float(vector.dtype) else "sext" if is_wider else "trunc"
    return vector(x, dtype), lambda c, b, s, a: getattr(b, instruction)(a[0], c.get_value_type(vector))


@intrinsic
def reinterpret(x: Any, dtype: Any) -> Any:
    """Return the bits of a vector or a scalar as another type of the same size."""
    result = codegen.VectorType(dtype.dtype, x.width) if isinstance(x, codegen.VectorType) else dtype.dtype
    return result(x, dtype), lambda c, b, s, a: b.bitcast(a[0], c.get_value_type(result))


@intrinsic
def to_bits(mask: Any) -> Any:
    """Return a mask as an integer whose lowest bit is lane 0."""
    return types.int64(mask), lambda c, b, s, a: b.zext(b.bitcast(a[0], ir.IntType(mask.width)), codegen.I64)


@intrinsic
def from_bits(mask_bits: Any) -> Any:
    return codegen.VectorType(types.boolean, WIDTH)(types.int64), lambda c, b, s, a: codegen.emit_mask(b, a[0], WIDTH)


@intrinsic
def count_bits(integer: Any) -> Any:
    return types.int64(types.int64), lambda c, b, s, a: b.ctpop(a[0])


@intrinsic
def find_lowest_bit(integer: Any) -> Any:
    return types.int64(types.int64), lambda c, b, s, a: b.cttz(a[0], ir.IntType(1)(0))


@intrinsic
def shift_up(x: Any, first: Any) -> Any:
    """Move lane i to lane i + 1, and put `first` in lane 0."""
    order = codegen.make_constant([x.width, *range(x.width - 1)])
    return x(x, first), lambda c, b, s, a: b.shuffle_vector(a[0], codegen.emit_broadcast(c, b, a[1], first, x), order)


@intrinsic
def get_lane(x: Any, index: Any) -> Any:
    return x.dtype(x, types.int32), lambda c, b, s, a: b.extract_element(a[0], a[1])


@intrinsic
def multiply_add(x: Any, y: Any, addend: Any) -> Any:
    """Return x * y + addend, fused if the processor can. For filters only: exact distances are never fused."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factor = codegen.emit_broadcast(context, builder, arguments[1], y, x)
        return builder.fadd(builder.fmul(arguments[0], factor, flags=["contract"]), arguments[2], flags=["contract"])

    return x(x, y, addend), emit_code
