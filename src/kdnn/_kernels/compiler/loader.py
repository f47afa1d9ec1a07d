"""Turn object code into a Python builtin function, with llvmlite alone."""

import _thread
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from kdnn._kernels.compiler import cpu_features
from kdnn._kernels.compiler.signatures import Signature, iterate_checked_types

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
# Held while LLVM or a new pipe is in use. A fork waits for it, so the child inherits neither half finished.
_fork_lock = _thread.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.acquire, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
    )


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def make_immortal[Value](value: Value) -> Value:
    """Never free `value`, not even at interpreter exit, when worker threads may still use its memory."""
    _add_reference(value)
    return value


def call_uninterrupted[Result](function: Callable[[], Result]) -> Result:
    """Call `function` where neither a signal handler nor a fork can stop it half way: on another thread, under a lock.

    The caller can still be interrupted while it waits.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = _thread.allocate_lock()

    def run_function() -> None:
        try:
            with _fork_lock:
                results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    finished.acquire()
    try:
        _thread.start_new_thread(run_function, ())
    except RuntimeError:
        # At the thread limit, or during interpreter exit.
        run_function()
    finished.acquire()
    if errors:
        raise errors[0]
    return results[0]


def create_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    instruction_set = cpu_features.INSTRUCTION_SETS[cpu_features.INSTRUCTION_SET]
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        instruction_set.llvm_cpu, instruction_set.llvm_features, opt=2, reloc=relocation, jit=True
    )


@functools.cache
def _get_engine() -> Any:
    return make_immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine()))


def _link_object(object_code: bytes, entry_symbol: str, external_symbols: list[str]) -> int:
    engine = _get_engine()
    # LLVM would abort the process on a missing symbol.
    if missing_symbols := [name for name in external_symbols if not llvm.address_of_symbol(name)]:
        raise OSError(f"This process does not export the symbols {missing_symbols}, which kdnn's kernels call.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    if not (address := engine.get_function_address(entry_symbol)):
        raise OSError(f"LLVM did not find {entry_symbol} in the object code.")
    return address


class Variant:
    """The loaded code of one kernel for one signature."""

    def __init__(self, signature: Signature, object_code: bytes, entry_symbol: str, external_symbols: list[str]):
        if cpu_features.INSTRUCTION_SET not in cpu_features.HOST_INSTRUCTION_SETS:
            raise ValueError(
                f"{cpu_features.INSTRUCTION_SET_VARIABLE} is {cpu_features.INSTRUCTION_SET!r}, but this processor "
                f"supports only {cpu_features.HOST_INSTRUCTION_SETS}."
            )
        address = call_uninterrupted(lambda: _link_object(object_code, entry_symbol, external_symbols))
        name = signature.kernel_name.partition(":")[2].encode()
        self._definition = make_immortal(_MethodDefinition(name, address, _METH_FASTCALL, None))
        self._checked_types = [each for kind in signature.kinds for each in iterate_checked_types(kind)]

    def bind_fallback(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """Return a builtin that runs this variant, or calls `fallback` if the arguments are of other kinds."""
        return _new_builtin(ctypes.addressof(self._definition), (fallback, *self._checked_types), None)
