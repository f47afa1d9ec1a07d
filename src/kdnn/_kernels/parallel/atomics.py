"""What threads need to cooperate without the GIL: atomic words, semaphores, a clock, and function pointers."""

from typing import Any

from kdnn._kernels.compiler.cpu_features import HAS_AVX2
from kdnn._kernels.compiler.decorators import codegen, intrinsic, ir, types

# What a call through `call_function` returns if the function raised MemoryError.
FAILED = -(1 << 62)

_MEMORY_ORDER = "seq_cst"


@intrinsic
def atomic_load(words: Any, index: Any) -> Any:
    return types.int64(words, types.intp), lambda c, b, s, a: b.load_atomic(b.gep(a[0], [a[1]]), _MEMORY_ORDER, 8)


@intrinsic
def fetch_add(words: Any, index: Any, amount: Any) -> Any:
    """Add `amount` atomically, and return the previous value."""
    signature = types.int64(words, types.intp, types.int64)
    return signature, lambda c, b, s, a: b.atomic_rmw("add", b.gep(a[0], [a[1]]), a[2], _MEMORY_ORDER)


@intrinsic
def compare_exchange(words: Any, index: Any, expected: Any, replacement: Any) -> Any:
    """Return whether the word held `expected`, and was therefore replaced."""
    signature = types.boolean(words, types.intp, types.int64, types.int64)
    return signature, lambda c, b, s, a: b.extract_value(b.cmpxchg(b.gep(a[0], [a[1]]), a[2], a[3], _MEMORY_ORDER), 1)


@intrinsic
def pause_processor() -> Any:
    """Tell the processor that this is a spin loop."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if HAS_AVX2:
            codegen.emit_call(builder, "llvm.x86.sse2.pause", codegen.VOID, [])

    return types.void(), emit_code


def _emit_wait(builder: Any, semaphore: Any, microseconds: Any) -> Any:
    arguments = [builder.inttoptr(semaphore, codegen.BYTE_POINTER), microseconds, codegen.I32(0)]
    status = codegen.emit_call(builder, "PyThread_acquire_lock_timed", codegen.I32, arguments)
    return builder.icmp_signed("==", status, codegen.I32(1))


@intrinsic
def create_semaphore() -> Any:
    """Return one of CPython's portable locks, in the held state, or 0. It needs no GIL, and is never freed."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lock = codegen.emit_call(builder, "PyThread_allocate_lock", codegen.BYTE_POINTER, [])
        address = builder.ptrtoint(lock, codegen.I64)
        with builder.if_then(builder.icmp_unsigned("!=", address, codegen.I64(0))):
            _emit_wait(builder, address, codegen.I64(0))
        return address

    return types.int64(), emit_code


@intrinsic
def wait_on_semaphore(semaphore: Any, timeout_microseconds: Any) -> Any:
    """Return False on a timeout. A timeout of -1 is none."""
    return types.boolean(types.int64, types.int64), lambda c, b, s, a: _emit_wait(b, *a)


@intrinsic
def release_semaphore(semaphore: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lock = builder.inttoptr(arguments[0], codegen.BYTE_POINTER)
        codegen.emit_call(builder, "PyThread_release_lock", codegen.VOID, [lock])

    return types.void(types.int64), emit_code


@intrinsic
def read_clock() -> Any:
    """Return a monotonic time in nanoseconds."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = codegen.allocate_stack_slot(builder, codegen.I64(0))
        codegen.emit_call(builder, "PyTime_PerfCounterRaw", codegen.I32, [result])
        return builder.load(result)

    return types.int64(), emit_code


@intrinsic
def run_signal_handlers() -> Any:
    """Take the GIL and run Python's pending signal handlers. Return True if one raised; its exception stays set."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        gil_state = codegen.emit_call(builder, "PyGILState_Ensure", codegen.I32, [])
        status = codegen.emit_call(builder, "PyErr_CheckSignals", codegen.I32, [])
        codegen.emit_call(builder, "PyGILState_Release", codegen.VOID, [gil_state])
        return builder.icmp_signed("<", status, codegen.I32(0))

    return types.boolean(), emit_code


@intrinsic
def start_thread(function_address: Any, argument_address: Any) -> Any:
    """Start a detached native thread. Return False at the system's thread limit."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # The result is an unsigned long, of which only the low 32 bits are defined on every platform.
        identifier = codegen.emit_call(builder, "PyThread_start_new_thread", codegen.I32, arguments)
        return builder.icmp_signed("!=", identifier, codegen.I32(-1))

    return types.boolean(types.int64, types.int64), emit_code


def _get_trampoline_type() -> Any:
    return ir.FunctionType(codegen.I64, [codegen.I64] * 4)


@intrinsic
def bind_function(function: Any, arguments: Any) -> Any:
    """Return the address of a trampoline to `function(a, b, c, *arguments)`, and that of a copy of `arguments`.

    The copy is on the caller's stack. a, b, c and the result are int64.
    """
    from kdnn._kernels.compiler.registration import compile_function

    compiled = compile_function(function.typing_key, True, (*[types.int64] * 3, *map(types.unliteral, arguments)))

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([compiled.library])
        bound = codegen.allocate_stack_slot(builder, values[1])
        trampoline = ir.Function(builder.module, _get_trampoline_type(), builder.module.get_unique_name("trampoline"))
        trampoline.linkage = "internal"
        inner = ir.IRBuilder(trampoline.append_basic_block())
        bound_values = inner.load(inner.inttoptr(trampoline.args[0], bound.type)) if len(arguments) else None
        operands = [*trampoline.args[1:], *(inner.extract_value(bound_values, i) for i in range(len(arguments)))]
        status, result = context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, operands)
        inner.ret(inner.select(status.is_error, codegen.I64(FAILED), result))
        addresses = [builder.ptrtoint(each, codegen.I64) for each in (trampoline, bound)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(function, arguments), emit_code


@intrinsic
def get_byte_size(value: Any) -> Any:
    """Return the size of the copy that `bind_function` makes of a tuple."""
    return types.int64(value), lambda c, b, s, a: codegen.I64(c.get_abi_sizeof(a[0].type))


@intrinsic
def call_function(function_address: Any, bound_address: Any, a: Any, b: Any, c: Any) -> Any:
    """Call a trampoline of `bind_function`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.inttoptr(arguments[0], _get_trampoline_type().as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 5), emit_code
