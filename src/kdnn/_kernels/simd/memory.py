"""Raw memory for kernels: pointers, scratch buffers, and vector loads and stores. Offsets count elements."""

from typing import Any

from kdnn._kernels.compiler.cpu_features import HAS_AVX2, HAS_AVX512
from kdnn._kernels.compiler.decorators import codegen, inline_function, intrinsic, ir, types
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.vector import WIDTH

CACHE_LINE_BYTES = 64
# The scan keeps six vectors of this many float32 sums in registers.
WIDE_WIDTH = 64 if HAS_AVX512 else WIDTH
# The lanes that `permute` can rearrange with one instruction.
HALF_WIDTH = 8


def _emit_vector_address(context: Any, builder: Any, source_type: Any, arguments: Any, vector: Any) -> Any:
    element = codegen.emit_element_address(context, builder, source_type, arguments[0], arguments[1])
    return builder.bitcast(element, context.get_value_type(vector).as_pointer())


@intrinsic
def get_pointer(source: Any, offset: Any) -> Any:
    """Return the address of an element of a contiguous array, or advance a pointer. Indexing it is unchecked."""
    signature = types.CPointer(source.dtype)(source, types.intp)
    return signature, lambda c, b, s, a: codegen.emit_element_address(c, b, source, a[0], a[1])


@intrinsic
def cast_pointer(source: Any, dtype: Any) -> Any:
    """Return a pointer or an integer address as a pointer to `dtype`."""
    result = types.CPointer(dtype.dtype)
    instruction = "inttoptr" if isinstance(source, types.Integer) else "bitcast"
    return result(source, dtype), lambda c, b, s, a: getattr(b, instruction)(a[0], c.get_value_type(result))


@intrinsic
def view_as_array(source: Any, size: Any) -> Any:
    """Return a flat array of `size` items at a pointer."""
    array_type = types.Array(source.dtype, 1, "C")

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        item_size = context.get_abi_sizeof(context.get_data_type(source.dtype))
        layout = {"shape": [arguments[1]], "strides": [codegen.I64(item_size)], "itemsize": item_size}
        context.populate_array(array, data=arguments[0], meminfo=None, **layout)
        return array._getvalue()

    return array_type(source, types.intp), emit_code


@intrinsic
def get_item_size(source: Any) -> Any:
    """Return the bytes per element of an array or a pointer as a constant, which `itemsize` is not."""
    return types.int64(source), lambda c, b, s, a: codegen.I64(source.dtype.bitwidth // 8)


@intrinsic
def get_address(source: Any) -> Any:
    return types.int64(source), lambda c, b, s, a: b.ptrtoint(a[0], codegen.I64)


@intrinsic
def allocate_on_stack(dtype: Any, size: Any) -> Any:
    """Return an uninitialized buffer. `size` must be a literal or a global constant."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(context.get_data_type(dtype.dtype), size=size.literal_value)
        buffer.align = CACHE_LINE_BYTES
        return buffer

    return (types.CPointer(dtype.dtype)(dtype, size), emit_code) if isinstance(size, types.IntegerLiteral) else None


def _emit_origin_address(builder: Any, aligned: Any) -> Any:
    """The address that malloc returned is stored just before the aligned buffer."""
    return builder.gep(builder.bitcast(aligned, codegen.BYTE_POINTER.as_pointer()), [codegen.I64(-1)])


@intrinsic
def allocate(dtype: Any, size: Any) -> Any:
    """Return an aligned, uninitialized buffer with two vectors of padding after its end. Pass it to `free`."""
    result, int64 = types.CPointer(dtype.dtype), codegen.I64

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_count = builder.mul(builder.add(arguments[1], int64(2 * WIDTH)), int64(dtype.dtype.bitwidth // 8))
        byte_count = builder.add(byte_count, int64(CACHE_LINE_BYTES))
        origin = codegen.emit_call(builder, "PyMem_RawMalloc", codegen.BYTE_POINTER, [byte_count])
        with builder.if_then(builder.icmp_unsigned("==", origin, origin.type(None)), likely=False):
            context.call_conv.return_exc(builder)
        misalignment = builder.and_(builder.ptrtoint(origin, int64), int64(CACHE_LINE_BYTES - 1))
        aligned = builder.gep(origin, [builder.sub(int64(CACHE_LINE_BYTES), misalignment)])
        builder.store(origin, _emit_origin_address(builder, aligned))
        return builder.bitcast(aligned, context.get_value_type(result))

    return result(dtype, types.intp), emit_code


@intrinsic
def free(buffer: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        origin = builder.load(_emit_origin_address(builder, arguments[0]))
        codegen.emit_call(builder, "PyMem_RawFree", codegen.VOID, [origin])

    return types.void(buffer), emit_code


@intrinsic
def raise_memory_error() -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        with builder.if_then(ir.IntType(1)(1)):
            context.call_conv.return_exc(builder)

    return types.void(), emit_code


def _define_load(width: int) -> Any:
    def load_vector(source: Any, offset: Any) -> Any:
        vector = codegen.VectorType(source.dtype, width)
        signature = vector(source, types.intp)
        return signature, lambda c, b, s, a: b.load(_emit_vector_address(c, b, source, a, vector), align=1)

    return intrinsic(load_vector)


load, load_half, load_wide = _define_load(WIDTH), _define_load(HALF_WIDTH), _define_load(WIDE_WIDTH)


@intrinsic
def store(target: Any, offset: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_vector_address(context, builder, target, arguments, vector), align=1)

    return (types.void(target, types.intp, vector), emit_code) if vector.dtype == target.dtype else None


def _emit_prefix_mask(context: Any, builder: Any, count: Any, width: int) -> Any:
    count = builder.select(builder.icmp_signed("<", count, codegen.I64(width)), count, codegen.I64(width))
    counts = codegen.emit_broadcast(context, builder, count, types.int64, codegen.VectorType(types.int32, width))
    return builder.icmp_signed("<", codegen.make_constant(range(width)), counts)


@intrinsic
def load_first(source: Any, offset: Any, count: Any, fill_value: Any) -> Any:
    """Read only the first `count` lanes. The others become `fill_value`."""
    vector = codegen.VectorType(source.dtype, WIDTH)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_vector_address(context, builder, source, arguments, vector)
        filler = codegen.emit_broadcast(context, builder, arguments[3], fill_value, vector)
        operands = [address, codegen.I32(1), _emit_prefix_mask(context, builder, arguments[2], WIDTH), filler]
        return codegen.emit_call(builder, f"llvm.masked.load.{vector.llvm_suffix}.p0", filler.type, operands)

    return vector(source, types.intp, types.intp, fill_value), emit_code


@intrinsic
def store_masked(target: Any, offset: Any, vector: Any, mask_bits: Any) -> Any:
    """Write only the lanes whose bits are set. Without AVX-512, AMD processors take ten times as long as `store`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_vector_address(context, builder, target, arguments, vector)
        operands = [arguments[2], address, codegen.I32(1), codegen.emit_mask(builder, arguments[3], vector.width)]
        codegen.emit_call(builder, f"llvm.masked.store.{vector.llvm_suffix}.p0", codegen.VOID, operands)

    return (types.void(target, types.intp, vector, types.int64), emit_code) if vector.dtype == target.dtype else None


@inline_function
def copy_values(source: Pointer, target: Pointer, count: int) -> None:
    """Copy exactly `count` values between buffers that do not overlap."""
    if count < WIDTH:
        for index in range(count):
            target[index] = source[index]
    else:
        for index in range(0, count - WIDTH, WIDTH):
            store(target, index, load(source, index))
        store(target, count - WIDTH, load(source, count - WIDTH))


def _emit_table_lookup(context: Any, builder: Any, name: str, orders: list[list[int]], mask_bits: Any) -> Any:
    """Return row `mask_bits` of a constant table whose rows are permutations of HALF_WIDTH 32-bit words."""
    rows = [int.from_bytes(bytes(order).ljust(HALF_WIDTH, b"\0"), "little") for order in orders]
    table = context.insert_unique_const(builder.module, name, ir.Constant(ir.ArrayType(codegen.I64, len(rows)), rows))
    row = builder.load(builder.gep(table, [codegen.I64(0), mask_bits]))
    return builder.zext(builder.bitcast(row, ir.VectorType(codegen.I8, 8)), ir.VectorType(codegen.I32, 8))


def _emit_permutation(builder: Any, vector: Any, order: Any) -> Any:
    words = builder.bitcast(vector, order.type)
    if HAS_AVX2:
        return builder.bitcast(
            codegen.emit_call(builder, "llvm.x86.avx2.permd", order.type, [words, order]), vector.type
        )
    result = words
    for lane in map(codegen.I32, range(HALF_WIDTH)):
        result = builder.insert_element(
            result, builder.extract_element(words, builder.extract_element(order, lane)), lane
        )
    return builder.bitcast(result, vector.type)


@intrinsic
def get_split_order(mask_bits: Any) -> Any:
    """Return the `permute` order that puts the selected lanes first, and then the others in reverse order."""
    lanes = range(HALF_WIDTH)
    orders = [
        [lane for lane in lanes if mask >> lane & 1] + [lane for lane in reversed(lanes) if not mask >> lane & 1]
        for mask in range(2**HALF_WIDTH)
    ]
    signature = codegen.VectorType(types.int32, HALF_WIDTH)(types.int64)
    return signature, lambda c, b, s, a: _emit_table_lookup(c, b, "split_orders", orders, a[0])


@intrinsic
def permute(vector: Any, order: Any) -> Any:
    """Return `vector[order]`, for HALF_WIDTH lanes of 32 bits."""
    return vector(vector, order), lambda c, b, s, a: _emit_permutation(b, a[0], a[1])


@intrinsic
def compress_store(target: Any, offset: Any, vector: Any, mask_bits: Any) -> Any:
    """Write the selected lanes contiguously. Up to one vector of memory after them is overwritten."""
    # One register at a time: LLVM 22 splits a wider compress into a store that it wrongly assumes to be aligned.
    width = min((512 if HAS_AVX512 else 256 if HAS_AVX2 else 0) // vector.dtype.bitwidth or 1, vector.width)
    register_type = codegen.VectorType(vector.dtype, width)

    def emit_compress(context: Any, builder: Any, register: Any, selected: Any) -> Any:
        if HAS_AVX512:
            operands = [register, codegen.emit_mask(builder, selected, width), ir.Constant(register.type, None)]
            name = f"llvm.experimental.vector.compress.{register_type.llvm_suffix}"
            return codegen.emit_call(builder, name, register.type, operands)
        orders = [[word for word in range(8) if mask >> (word * width // 8) & 1] for mask in range(2**width)]
        return _emit_permutation(builder, register, _emit_table_lookup(context, builder, "compress", orders, selected))

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        position = arguments[1]
        for start in range(0, vector.width, width):
            register = codegen.emit_slice(builder, arguments[2], start, width)
            selected = builder.and_(builder.lshr(arguments[3], codegen.I64(start)), codegen.I64(2**width - 1))
            address = _emit_vector_address(context, builder, target, (arguments[0], position), register_type)
            builder.store(
                emit_compress(context, builder, register, selected) if HAS_AVX2 else register, address, align=1
            )
            position = builder.add(position, builder.ctpop(selected))

    return (types.void(target, types.intp, vector, types.int64), emit_code) if vector.dtype == target.dtype else None


@intrinsic
def gather(source: Any, indices: Any, stride: Any) -> Any:
    """Return `source[indices[i] * stride]` in each lane i. Scalar loads beat most processors' gather instructions."""
    vector = codegen.VectorType(source.dtype, WIDTH)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector), ir.Undefined)
        for lane in range(WIDTH):
            index = builder.sext(builder.load(builder.gep(arguments[1], [codegen.I64(lane)])), codegen.I64)
            offset = builder.mul(index, arguments[2])
            address = codegen.emit_element_address(context, builder, source, arguments[0], offset)
            result = builder.insert_element(result, builder.load(address), codegen.I32(lane))
        return result

    return vector(source, indices, types.intp), emit_code


@intrinsic
def prefetch(source: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = codegen.emit_element_address(context, builder, source, arguments[0], arguments[1])
        operands = [builder.bitcast(address, codegen.BYTE_POINTER), *map(codegen.I32, (0, 3, 1))]
        codegen.emit_call(builder, "llvm.prefetch.p0", codegen.VOID, operands)

    return types.void(source, types.intp), emit_code
