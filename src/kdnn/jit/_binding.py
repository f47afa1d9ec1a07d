"""The Python side of a compiled call: keep the index unchanged, load kernels on demand, and create exceptions.

Compiled user code contains no kernel and no address. It gets a block of words, through which it calls the kernels.
"""

import ctypes
import math
import weakref
from typing import Any

import numpy as np

from kdnn import _validation
from kdnn._kernels.distance.wide_euclidean import WideEuclidean
from kdnn._kernels.traversal.foreign_call import SLOT_SIZE, bind_minkowski_search, bind_search
from kdnn._tree.index import Index
from kdnn.kdtree import KDTree, read_index

# The words of a block. The error is one that was raised on a thread from which Numba cannot propagate it.
SLOTS, LOADER, PIN, ID_COUNT, POINT_COUNT, COLUMN_COUNT, EUCLIDEAN_SLOT, ERROR, ERROR_DETAIL, ERROR_VALUE = range(10)
EUCLIDEAN, WIDE_EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, _SLOT_COUNT = range(6)
BAD_LENGTH, NOT_FINITE, INEXACT_INTEGER, BAD_K, BAD_EPS, BAD_P, BAD_BOUND, BAD_RADIUS, BAD_OUTPUT, FAILED = range(1, 11)


def _create_slots(index: Index) -> np.ndarray:
    return np.zeros((_SLOT_COUNT, SLOT_SIZE), np.int64)


class Pin:
    """While this object lives, an update replaces the index instead of changing it."""

    def __init__(self, index: Index) -> None:
        self.index, self.slots = index, index.get_cached_array(_create_slots)
        self.load_error: BaseException | None = None
        slot = WIDE_EUCLIDEAN if index.has_unsafe_values else EUCLIDEAN
        sizes = index.id_count, index.point_count, index.tree.dimension_count
        self.words = (ctypes.c_int64 * (ERROR_VALUE + 1))(
            self.slots.ctypes.data, _LOADER_ADDRESS or 0, id(self), *sizes, slot
        )
        self.address = ctypes.addressof(self.words)
        vars(index).setdefault("pins", weakref.WeakSet()).add(self)

    def load_slot(self, slot: int) -> None:
        index = self.index
        if slot == MINKOWSKI:
            bind_minkowski_search(self.slots[slot], index.tree, index.get_metric(2), index.id_count)
            return
        p = {MANHATTAN: 1, CHEBYSHEV: math.inf}.get(slot, 2)
        metric = WideEuclidean(index.periods) if slot == WIDE_EUCLIDEAN else index.get_metric(p)
        bind_search(self.slots[slot], index.tree, metric, index.id_count, slot == EUCLIDEAN)

    def raise_error(self) -> None:
        value = ctypes.c_double.from_buffer(self.words, 8 * ERROR_VALUE).value
        raise self.load_error or CompiledCallError(self.words[ERROR], self.words[ERROR_DETAIL], value)


@ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)
def _load_slot(pin: Pin, slot: int) -> None:
    try:
        pin.load_slot(slot)
    except BaseException as error:
        pin.load_error, pin.words[ERROR] = error, FAILED


_LOADER_ADDRESS = ctypes.cast(_load_slot, ctypes.c_void_p).value


def pin_tree(tree: KDTree) -> Pin:
    return read_index(tree, Pin)


class CompiledCallError(ValueError):
    """Compiled code raises this class with an error code. Creating it gives the exception that Python's call raises."""

    def __new__(cls, code: int, detail: int, value: float) -> Any:
        checks = {
            BAD_LENGTH: lambda: _validation.get_leading_shape((int(value),), "x", detail),
            INEXACT_INTEGER: lambda: _validation.as_numbers([detail], "x"),
            BAD_K: lambda: _validation.as_count(detail, "k"),
            BAD_EPS: lambda: _validation.as_real(value, "eps", 0),
            BAD_P: lambda: _validation.as_real(value, "p", 1),
            BAD_BOUND: lambda: _validation.as_real(value, "distance_upper_bound"),
            BAD_RADIUS: lambda: _validation.as_real(value, "r"),
        }
        if code == NOT_FINITE:
            return _validation.make_nonfinite_error("x", 0, detail, value)
        if code == BAD_OUTPUT:
            return ValueError(f"distances and ids must have one length, not {detail} and {int(value)}.")
        try:
            checks.get(code, list)()
        except ValueError as error:
            return error.with_traceback(None)
        return MemoryError("kdnn could not allocate the buffers of a search.")
