"""Convert users' arguments to what the kernels take, or raise an error that names the cause."""

import math
import numbers
import operator
import sys
from typing import Any

import numpy as np

from kdnn._utils.memory import MAX_UNCHECKED_BYTES, require_memory

MAX_POINT_COUNT = 2**31 - 2**10
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

_MAX_EXACT_INTEGER = 2**53
# Python's max is faster than NumPy's on up to this many values.
_MAX_LISTED_VALUES = 48
_SCALAR_TYPES = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})


def _check_objects(array: np.ndarray, name: str) -> None:
    for position, value in enumerate(array.flat):
        if isinstance(value, numbers.Integral):
            if abs(int(value)) > 2**1023 or int(float(value)) != int(value):
                row = position // array.shape[-1] if array.ndim > 1 else 0
                raise ValueError(
                    f"{name} holds the integer {value} in row {row}, which float64 cannot hold exactly. "
                    "Subtract an offset from that column first."
                )
        elif isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must hold real numbers, not {value!r}. Convert or drop such values first.")


def _has_large_values(array: np.ndarray) -> bool:
    if array.size <= _MAX_LISTED_VALUES:
        return max(map(abs, array.ravel().tolist()), default=0) >= _MAX_EXACT_INTEGER
    return max(array.max().item(), -array.min().item()) >= _MAX_EXACT_INTEGER


def as_numbers(value: Any, name: str) -> np.ndarray:
    """Return an array of a real type, all of whose values float64 can hold."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return value
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values. Fill them in, or drop their rows.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    kind = array.dtype.kind
    if kind == "O":
        _check_objects(array, name)
        return array.astype(np.float64)
    if kind == "c":
        raise TypeError(f"{name} holds complex data. Pass the real and imaginary parts as two columns.")
    if kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not values of type {array.dtype}. Convert them first.")
    # NumPy has already rounded any integers that were next to floats in a list or a data frame.
    if array.itemsize == 8 and not (kind == "f" and isinstance(value, np.ndarray)) and _has_large_values(array):
        exact = value.astype(object) if hasattr(value, "iloc") else value.rows() if hasattr(value, "rows") else value
        _check_objects(np.array(exact, dtype=object), name)
    return array


def as_contiguous(array: Any, dtype: Any) -> np.ndarray:
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def get_storage_type(dtype: np.dtype) -> np.dtype:
    """Return float32 if it holds every value of `dtype`, and otherwise float64."""
    return FLOAT64 if dtype.itemsize > 4 or (dtype.itemsize == 4 and dtype.kind != "f") else FLOAT32


def as_float_array(array: np.ndarray, name: str) -> np.ndarray:
    """Return a contiguous array of the storage type, which is `array` itself where possible."""
    dtype = get_storage_type(array.dtype)
    if 8 * array.size > MAX_UNCHECKED_BYTES and not (array.dtype == dtype and array.flags.c_contiguous):
        require_memory(array.size * dtype.itemsize, f"A copy of {name}", "Pass fewer rows at a time.")
    return as_contiguous(array, dtype)


def check_finite(points: np.ndarray, name: str, first_row: int = 0) -> None:
    is_finite = np.isfinite(points)
    if not is_finite.all():
        row, column = np.unravel_index(is_finite.argmin(), points.shape)
        raise make_nonfinite_error(name, first_row + int(row), int(column), points[row, column])


def make_nonfinite_error(name: str, row: int, column: int, value: float) -> ValueError:
    return ValueError(
        f"{name} must be finite, but row {row} has {value} in column {column}. Drop such rows, or fill them in."
    )


def check_row_count(row_count: int, subject: str = "One tree holds", hint: str = "Use kdnn.distributed.") -> None:
    if row_count > MAX_POINT_COUNT:
        raise ValueError(f"{subject} at most {MAX_POINT_COUNT:,} points, not {row_count:,}. {hint}")


def check_data_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"data must have shape (n, m), a row per point and at least one column, not {shape}. "
            "For points on a line, pass data.reshape(-1, 1)."
        )
    check_row_count(shape[0])


def as_points(data: Any) -> np.ndarray:
    array = as_numbers(data, "data")
    check_data_shape(array.shape)
    return as_float_array(array, "data")


def get_leading_shape(shape: tuple[int, ...], name: str, column_count: int) -> tuple[int, ...]:
    """Return the shape of an array of points without its last axis, which must have `column_count` entries."""
    actual_count = shape[-1] if shape else 1
    if actual_count != column_count:
        raise ValueError(
            f"{name} has {actual_count} columns, but the tree was built on {column_count}. "
            f"Pass one row per point, as vectors of length {column_count}."
        )
    return shape[:-1]


def as_rows(value: Any, name: str, column_count: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return points of any leading shape as a contiguous float matrix, and that shape."""
    array = value if type(value) is np.ndarray and value.dtype is FLOAT64 else as_numbers(value, name)
    shape = get_leading_shape(array.shape, name, column_count)
    if not (array.flags.carray and (array.dtype is FLOAT64 or array.dtype is FLOAT32)):
        array = as_float_array(array, name)
    rows = array if len(shape) == 1 else array.reshape(-1, column_count)
    if len(rows) > MAX_POINT_COUNT:
        check_row_count(len(rows), "One call takes", f"Split {name}.")
    return rows, shape


def as_boxes(low: Any, high: Any, column_count: int) -> tuple[np.ndarray, bool]:
    """Return a row per box, with its low and then its high corner, and whether a batch was given."""
    lows, low_shape = as_rows(low, "low", column_count)
    highs, high_shape = as_rows(high, "high", column_count)
    if low_shape != high_shape and low_shape and high_shape:
        raise ValueError(f"low and high must hold the same number of corners, not {low_shape} and {high_shape}.")
    corners = np.empty((len(lows) if low_shape else len(highs), 2 * column_count))
    corners[:, :column_count], corners[:, column_count:] = lows, highs
    is_ordered = corners[:, :column_count] <= corners[:, column_count:]
    if np.count_nonzero(is_ordered) < is_ordered.size:
        row, column = np.argwhere(~is_ordered)[0]
        raise ValueError(
            f"low must not exceed high, and neither may be NaN, but row {row} has {corners[row, column]} and "
            f"{corners[row, column_count + column]} in column {column}."
        )
    return corners, bool(low_shape or high_shape)


def as_periods(boxsize: Any, column_count: int) -> np.ndarray | None:
    """Return each axis's period, with inf on an open axis, or None if all are open."""
    if boxsize is None:
        return None
    lengths = as_numbers(boxsize, "boxsize").astype(np.float64)
    if lengths.shape not in ((), (1,), (column_count,)) or not np.isfinite(lengths).all():
        raise ValueError(f"boxsize must be one finite length, or one for each of the {column_count} columns.")
    return np.where(lengths > 0, lengths, np.inf) * np.ones(column_count) if (lengths > 0).any() else None


def check_inside_box(points: np.ndarray, periods: np.ndarray | None, name: str) -> None:
    if periods is None or not points.size or (points.min() >= 0 and points.max() < periods.min()):
        return
    is_outside = (points >= periods) | (points < np.where(periods < np.inf, 0, -np.inf))
    if is_outside.any():
        row, column = np.argwhere(is_outside)[0]
        raise ValueError(
            f"{name} has {points[row, column]} in row {row}, column {column}, outside the periodic box "
            f"[0, {periods[column]}). Wrap each periodic column with x % boxsize % boxsize; a single % rounds a "
            "tiny negative value up to boxsize."
        )


def as_real(value: Any, name: str, minimum: float = -math.inf) -> float:
    if type(value) not in _SCALAR_TYPES:
        array = as_numbers(value, name)
        if array.size != 1:
            raise TypeError(f"{name} must be one number, not an array of shape {array.shape}.")
        value = array.item()
    if not value >= minimum:
        raise ValueError(
            f"{name} must be {'a number' if minimum == -math.inf else f'at least {minimum}'}, not {value}."
        )
    return float(value)


def as_count(value: Any, name: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        is_float = isinstance(value, float | np.floating)
        if not (is_float and value.is_integer()):
            error_type = ValueError if is_float or value is None else TypeError
            raise error_type(f"{name} must be an integer, not {value!r}.") from None
        count = int(value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}.")
    return count


def as_ranks(k: Any) -> tuple[int, list[int] | None]:
    """Return the largest rank, and the columns to keep if `k` is a list of ranks."""
    if k is None:
        raise ValueError("k must be an integer or a list of ranks, not None.")
    if type(k) in _SCALAR_TYPES or (type(k) is not list and np.ndim(k) == 0):
        return as_count(k, "k"), None
    k = k if type(k) is list else list(k)
    if not len(k) or hasattr(k[0], "__len__"):
        raise ValueError("k must be an integer, or a flat list of at least one rank.")
    columns = [(rank if type(rank) is int and rank > 0 else as_count(rank, "k")) - 1 for rank in k]
    return max(columns) + 1, columns


def as_radii(value: Any, name: str) -> np.ndarray:
    """A negative radius is valid, and holds no point."""
    radii = as_numbers(value, name).astype(np.float64)
    if np.count_nonzero(is_nan := np.isnan(radii)):
        location = f" at position {is_nan.argmax()}" if radii.ndim else ""
        raise ValueError(f"{name} must be a number, not nan{location}.")
    return radii


def as_query_radii(value: Any, shape: tuple[int, ...]) -> float | np.ndarray:
    """Return one radius for all queries, or a flat array with one for each."""
    if type(value) in _SCALAR_TYPES:
        return as_real(value, "r")
    radii = as_radii(value, "r")
    if radii.size == 1:
        return radii.item()
    try:
        return (radii if radii.shape == shape else np.broadcast_to(radii, shape)).flatten()
    except ValueError:
        raise ValueError(f"r has shape {radii.shape}. Pass one radius, or one per query: shape {shape}.") from None


def get_radius_factor(eps: Any) -> float:
    """Return what `eps` multiplies a radius by.

    Any result between those for r / (1 + eps) and r * (1 + eps) is valid, and none is faster. The radius grows just
    enough that rounding loses no point that was meant to lie on it.
    """
    return 1 + min(as_real(eps, "eps", 0), 1e-9)


def as_ids(value: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    array = np.asarray(list(value) if isinstance(value, set | frozenset) else value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, not {array.dtype}. For a mask, pass numpy.flatnonzero(mask).")
    return array.astype(np.int64).ravel(), array.shape


def as_mask(value: Any, id_count: int) -> np.ndarray:
    mask = np.asarray(value)
    if mask.dtype != np.bool_ and mask.size:
        raise TypeError(f"mask must be a boolean array indexed by id, not one of type {mask.dtype}.")
    if mask.shape != (id_count,):
        raise ValueError(
            f"mask has shape {mask.shape}, but must have one entry for each of the n={id_count} ids issued, those of "
            "removed points included."
        )
    # A copy, since another thread that changed it between two passes of a search would leave lists incomplete.
    return mask.astype(np.bool_)


def as_weights(value: Any, id_count: int) -> np.ndarray:
    weights = as_numbers(value, "weights").astype(np.float64)
    if weights.shape != (id_count,):
        raise ValueError(f"weights has shape {weights.shape}, but must have one entry for each of the {id_count} ids.")
    return weights


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
