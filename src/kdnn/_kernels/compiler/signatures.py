"""Describe the kinds of a kernel's arguments. A kernel has one compiled variant for each signature."""

import functools
import importlib
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

# Nested tuples of strings and integers: ("int",), ("float",), ("bool",), ("none",), ("array", dtype, ndim), or
# ("tuple", "module:class", *fields).
type Kind = tuple[Any, ...]


class Signature(NamedTuple):
    kernel_name: str  # "module:name"
    kinds: tuple[Kind, ...]


def get_qualified_name(definition: Any) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"


def import_definition(qualified_name: str) -> Any:
    module_name, _, name = qualified_name.partition(":")
    return getattr(importlib.import_module(module_name), name)


@functools.cache
def get_parameter_annotations(definition: Any) -> list[Any]:
    """Return the annotations of a function's parameters, or of a named tuple's fields."""
    return [annotation for name, annotation in typing.get_type_hints(definition).items() if name != "return"]


def describe_argument(value: Any, annotation: Any) -> Kind:
    """Scalars take their annotated type, so that passing 2 for a float does not compile another variant."""
    if annotation in (int, float, bool):
        return (annotation.__name__,)
    if value is None:
        return ("none",)
    if type(value) is np.ndarray and value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative:
        return ("array", value.dtype.name, value.ndim)
    if hasattr(value, "_fields"):
        cls: Any = type(value)
        fields = map(describe_argument, value, get_parameter_annotations(cls), strict=True)
        return ("tuple", get_qualified_name(cls), *fields)
    raise TypeError(f"A kernel takes scalars, named tuples and aligned C-contiguous arrays, not {value!r}.")


def iterate_checked_types(kind: Kind) -> Iterator[type]:
    """Yield the Python types that a variant checks its argument against, in the order of the checks."""
    if kind[0] == "none":
        yield type(None)
    elif kind[0] == "array":
        yield np.ndarray
    elif kind[0] == "tuple":
        yield import_definition(kind[1])
        for field in kind[2:]:
            yield from iterate_checked_types(field)
