"""Compile one kernel variant to self-contained object code."""

import gc
from typing import Any

import llvmlite.binding as llvm
from numba.core import compiler_lock, config, registry, types

from kdnn._kernels.compiler import loader, registration, wrapper
from kdnn._kernels.compiler.signatures import Kind, import_definition


def _link_module(kernel: Any, kinds: tuple[Kind, ...], entry_symbol: str) -> llvm.ModuleRef:
    argument_types = list(map(wrapper.to_numba_type, kinds))
    packed_start = len(kernel.leading_annotations) if kernel.entry_function else None
    if packed_start is not None:
        argument_types[packed_start:] = [types.BaseTuple.from_types(argument_types[packed_start:])]
    registration.register_pending_definitions()
    compiled = registration.compile_function(kernel.entry_function or kernel.definition, True, tuple(argument_types))
    library = registration.IrLibrary(registry.cpu_target.target_context.codegen(), entry_symbol)
    module = library.create_ir_module(entry_symbol)
    with compiled.target_context.push_code_library(library):
        wrapper.emit_wrapper(module, entry_symbol, compiled, kinds, packed_start)
    library.add_ir_module(module)
    library.add_linking_library(compiled.library)
    return library.link_dependencies()


def _optimize_module(module: llvm.ModuleRef, entry_symbol: str, target_machine: Any) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != entry_symbol:
            symbol.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops that matter use vectors explicitly.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    pass_builder = llvm.create_pass_builder(target_machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)


def compile_object(kernel_name: str, kinds: tuple[Kind, ...], entry_symbol: str) -> tuple[bytes, list[str]]:
    """Return the object code, and the external functions that it calls."""
    if config.DISABLE_JIT:
        raise RuntimeError("kdnn cannot compile a kernel in this process while NUMBA_DISABLE_JIT is set. Unset it.")
    # Numba creates millions of objects and little garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        with compiler_lock.global_compiler_lock:
            module = _link_module(import_definition(kernel_name), kinds, entry_symbol)
            target_machine = loader.create_target_machine()
            _optimize_module(module, entry_symbol, target_machine)
            declared_names = [function.name for function in module.functions if function.is_declaration]
            return target_machine.emit_object(module), [name for name in declared_names if not name.startswith("llvm.")]
    finally:
        gc.set_threshold(*thresholds)
