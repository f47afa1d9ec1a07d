"""Mark code for compilation. The decorators only record their targets; `registration` gives them to Numba.

Nothing uses `fastmath`, which would break infinities and the order of additions. Kernels have no Numba runtime, so
they cannot create arrays, and they run without the GIL.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from kdnn._kernels.compiler import cache, loader
from kdnn._kernels.compiler.signatures import (
    Signature,
    describe_argument,
    get_parameter_annotations,
    get_qualified_name,
)

# The base of classes with `jit_methods`. They share methods by assignment, which mypy would take for fields.
MethodTuple: Any = NamedTuple
# Pairs of a decorator's name and its target that Numba has not seen yet.
pending_registrations: list[tuple[str, Any]] = []


class _LazyModule:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module_name), name)


# For the bodies of intrinsics, which run only during compilation.
types: Any = _LazyModule("numba.core.types")
ir: Any = _LazyModule("llvmlite.ir")
codegen: Any = _LazyModule("kdnn._kernels.compiler.codegen")


def _reject_arguments(*arguments: Any) -> None:
    raise TypeError("A kernel variant rejected the arguments that it was compiled for.")


class Kernel:
    """A compiled function that Python can call.

    `__call__` is the head of a chain of native variants. Each checks the argument kinds and passes a mismatch to the
    next. The chain ends in `_load_and_call`, which adds the missing variant.
    """

    __slots__ = ("__call__", "_variants", "definition", "entry_function", "leading_annotations", "skipped_count")

    def __init__(
        self,
        definition: Callable[..., Any],
        entry_function: Callable[..., Any] | None = None,
        leading_annotations: tuple[Any, ...] = (),
        skipped_count: int = 0,
    ) -> None:
        """`entry_function`, if given, takes the leading arguments and then one tuple of the remaining arguments.

        Those correspond to the parameters of `definition` after the first `skipped_count`.
        """
        self.definition, self.entry_function = definition, entry_function
        self.leading_annotations, self.skipped_count = leading_annotations, skipped_count
        self._variants: dict[Signature, loader.Variant] = {}
        self.__call__: Callable[..., Any] = self._load_and_call

    def _load_and_call(self, *arguments: Any) -> Any:
        annotations = [*self.leading_annotations, *get_parameter_annotations(self.definition)[self.skipped_count :]]
        kinds = tuple(map(describe_argument, arguments, annotations, strict=True))
        signature = Signature(get_qualified_name(self.definition), kinds)
        if signature not in self._variants:
            self._variants[signature] = cache.load_variant(signature)
        chain: Callable[..., Any] = self._load_and_call
        for variant in list(self._variants.values()):
            chain = variant.bind_fallback(chain)
        self.__call__ = chain
        return self._variants[signature].bind_fallback(_reject_arguments)(*arguments)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile for calls from Python. Every parameter needs an annotation, and the result is a scalar or None."""
    return Kernel(function)


def inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from kernels, with positional arguments. It remains a Python function."""
    pending_registrations.append(("inline_function", function))
    return function


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline_function`, but LLVM decides whether to inline: for large functions with several callers."""
    pending_registrations.append(("jit_function", function))
    return function


def jit_methods[Class: type](cls: Class) -> Class:
    """Make the methods of a named tuple callable from kernels, which are specialized on its class."""
    pending_registrations.append(("jit_methods", cls))
    return cls


def intrinsic(definition: Callable[..., Any]) -> Any:
    """Define a primitive as `numba.extending.intrinsic` does, but without the typing context parameter."""
    pending_registrations.append(("intrinsic", definition))
    return definition
