"""Fast, exact k-nearest-neighbor search on a k-d tree.

Names and subpackages are imported on first use, so that a program loads only what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kdnn._pickle_migrations import register_released_paths

if TYPE_CHECKING:
    from kdnn._precompile import compile_kernels
    from kdnn.kdtree import KDTree, Neighborhoods, cKDTree

__all__ = ["KDTree", "Neighborhoods", "cKDTree", "compile_kernels"]
__version__ = "0.2.0"

_SUBPACKAGES = ("distributed", "gpu", "jit", "neighbors", "plot", "textbook")

register_released_paths()


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"kdnn.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'kdnn' has no attribute {name!r}")
    from kdnn._utils.memory import pause_garbage_collection

    with pause_garbage_collection():
        module = importlib.import_module("kdnn._precompile" if name == "compile_kernels" else "kdnn.kdtree")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
