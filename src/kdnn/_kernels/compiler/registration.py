"""Give Numba the functions, methods and intrinsics that the decorators recorded, and compile them to LLVM IR."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, registry, types, typing
from numba.core.imputils import lower_builtin
from numba.core.typing import templates

from kdnn._kernels.compiler import decorators

# These serve language features that no kernel uses, and each analyzes the whole function again.
_UNUSED_PASSES = {
    "WithLifting",
    "InlineClosureLikes",
    "RewriteDynamicRaises",
    "MakeFunctionToJitFunction",
    "InlineInlinables",
    "FindLiterallyCalls",
    "LiteralUnroll",
    "LiteralPropagationSubPipelinePass",
    "InlineOverloads",
    "NopythonRewrites",
}
_method_templates: dict[tuple[type, str], Any] = {}


class IrLibrary(codegen.JITCodeLibrary):
    """Unoptimized IR with a list of its dependencies. `pipeline` links and optimizes a kernel once, at the end."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def link_dependencies(self) -> llvm.ModuleRef:
        module, linked, pending = self._final_module.clone(), set(), list(self._linking_libraries)
        while pending:
            library = pending.pop()
            if library not in linked:
                linked.add(library)
                # Weak linkage allows duplicates, and keeps definitions that only a later module refers to.
                dependency = library._final_module.clone()
                for function in dependency.functions:
                    if not function.is_declaration and function.linkage.name in ("external", "linkonce_odr"):
                        function.linkage = "weak_odr"
                module.link_in(dependency)
                pending += library._linking_libraries if isinstance(library, IrLibrary) else []
        return module


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [step for step in manager.passes if step[0].__name__ not in _UNUSED_PASSES]
        manager.finalize()
        return [manager]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = IrLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


@functools.cache
def compile_function(function: Callable[..., Any], is_inline: bool, argument_types: tuple[Any, ...]) -> Any:
    target, flags = registry.cpu_target, compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model, flags.forceinline = False, "numpy", is_inline
    contexts = target.typing_context, target.target_context
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, pipeline_class=_Compiler)


@functools.cache
def _register_lowering(function: Callable[..., Any], is_inline: bool) -> Callable[[Any], Any]:
    """Return the map from argument types to the function's signature."""

    def compile_for(argument_types: Any) -> Any:
        return compile_function(function, is_inline, tuple(map(types.unliteral, argument_types)))

    @lower_builtin(function, types.VarArg(types.Any))
    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = compile_for(signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)

    return lambda argument_types: compile_for(argument_types).signature


def _register_typing(function: Any, infer_signature: Callable[[Any], Any], prefers_literals: bool = False) -> None:
    class CallTemplate(templates.AbstractTemplate):
        key = function
        prefer_literal = prefers_literals

        def generic(self, args: Any, kws: Any) -> Any:
            return infer_signature(args)

    templates.infer_global(function, types.Function(CallTemplate))


def _register_intrinsic(definition: Callable[..., Any]) -> None:
    emitters = {}

    @functools.cache
    def infer_signature(argument_types: Any) -> Any:
        if (result := definition(*argument_types)) is None:
            return None
        signature, emitters[result[0].args] = result
        return signature

    _register_typing(definition, infer_signature, definition.__name__ == "allocate_on_stack")
    lower_builtin(definition, types.VarArg(types.Any))(lambda c, b, s, a: emitters[s.args](c, b, s, a))


@functools.cache
def _create_method_template(function: Callable[..., Any]) -> Any:
    infer_signature = _register_lowering(function, True)

    class MethodTemplate(templates.AbstractTemplate):
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            signature = infer_signature((self.this, *args))
            return typing.signature(signature.return_type, *signature.args[1:], recvr=self.this)

    return MethodTemplate


@templates.infer_getattr
class _MethodLookup(templates.AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, this: Any, name: str) -> Any:
        template = _method_templates.get((this.instance_class, name))
        return types.BoundFunction(template, this) if template else None


def register_pending_definitions() -> None:
    while decorators.pending_registrations:
        decorator_name, target = decorators.pending_registrations.pop()
        if decorator_name == "intrinsic":
            _register_intrinsic(target)
        elif decorator_name == "jit_methods":
            for name, function in inspect.getmembers(target, inspect.isfunction):
                if not name.startswith("_"):
                    _method_templates[target, name] = _create_method_template(function)
        else:
            _register_typing(target, _register_lowering(target, decorator_name == "inline_function"))
