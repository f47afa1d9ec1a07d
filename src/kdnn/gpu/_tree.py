"""The public tree on a GPU: its arguments, batches, and the shapes and types of its results."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kdnn import _validation
from kdnn._neighborhoods import Neighborhoods
from kdnn._search.nearest import allocate_result, to_inclusive_bound
from kdnn._utils.ranges import iterate_slices
from kdnn.gpu import _index

MAX_COLUMN_COUNT, MAX_K = 16, 1024

_CPU_HINT = "Use kdnn.KDTree, which runs on the CPU."
_MAX_BATCH_LENGTH, _BATCH_MEMORY_FRACTION = 1 << 24, 1 / 8
_SORT_BYTES_PER_QUERY = 64


def _is_device_array(value: Any) -> bool:
    """Return True for what gets tensors as results."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _as_float_tensor(value: Any, name: str) -> torch.Tensor:
    """Convert as the CPU tree does, on the device that holds `value`."""
    if not _is_device_array(value):
        array = _validation.as_numbers(value, name)
        return torch.from_numpy(np.require(array, _validation.get_storage_type(array.dtype), ["C", "A", "W"]))
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_dlpack(value)
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    if tensor.is_complex() or (tensor.dtype.itemsize == 8 and (tensor.double().abs() >= 2**53).any()):
        _validation.as_numbers(tensor.cpu().numpy(), name)
    return tensor.to(torch.float32 if tensor.dtype.itemsize < 4 else torch.float64)


def _convert_like(tensor: torch.Tensor, device: torch.device | None) -> Any:
    """`device` is None for NumPy."""
    return tensor.cpu().numpy() if device is None else tensor.to(device)


def _select_device(points: torch.Tensor) -> torch.device:
    if _index.IS_INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"kdnn.gpu needs an NVIDIA GPU, and PyTorch finds none. {_CPU_HINT}")
    return points.device if points.is_cuda else torch.device("cuda", torch.cuda.current_device())


def _check_p(p: Any) -> float:
    if (p := _validation.as_real(p, "p", 1)) not in (1, 2, math.inf):
        raise ValueError(f"kdnn.gpu supports p = 1, 2 and infinity, not {p}. {_CPU_HINT}")
    return p


class KDTree:
    """An exact tree that is built and searched on a GPU. Shapes, padding and ties are those of `kdnn.KDTree`.

    A tensor or another DLPack array stays on its device and the current stream, and gives tensors as results. Any
    other input gives NumPy arrays. No gradient flows through the results.

    Parameters
    ----------
    points : tensor or array_like of shape (n, m)
        The points, which the tree copies, with 1 to 16 columns. A point's id is its row.

    Attributes
    ----------
    n, m : int
        The numbers of points and of columns.
    device : torch.device

    Raises
    ------
    ValueError, TypeError
        As in `kdnn.KDTree`, or if there are more than 16 columns.
    RuntimeError
        If there is no GPU.
    MemoryError
        If the tree does not fit in the memory of the device.
    """

    def __init__(self, points: Any) -> None:
        source = _as_float_tensor(points, "data")
        _validation.check_data_shape(tuple(source.shape))
        self.n, self.m = source.shape
        if self.m > MAX_COLUMN_COUNT:
            raise ValueError(f"kdnn.gpu supports at most {MAX_COLUMN_COUNT} columns, not {self.m}. {_CPU_HINT}")
        self.device = _select_device(source)
        self._source_device = source.device if _is_device_array(points) else None
        self._build_stream = self._build_event = None
        with self._use_device("The tree"):
            self._index = _index.build_index(source.to(self.device).contiguous())
            if self.device.type == "cuda":
                self._build_stream = torch.cuda.current_stream()
                self._build_event = self._build_stream.record_event()

    def __len__(self) -> int:
        return self.n

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<KDTree of {self.n:,} points in {self.m} dimensions on {self.device}>"

    @contextlib.contextmanager
    def _use_device(self, subject: str) -> Iterator[None]:
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else np.errstate(all="ignore"):
                if self._build_event is not None and (stream := torch.cuda.current_stream()) != self._build_stream:
                    stream.wait_event(self._build_event)
                    for tensor in self._index[:4]:
                        tensor.record_stream(stream)
                yield
        except torch.OutOfMemoryError:
            raise MemoryError(f"{subject} does not fit in the memory of {self.device}. {_CPU_HINT}") from None

    def _as_queries(self, x: Any) -> tuple[torch.Tensor, tuple[int, ...], torch.device | None]:
        """Return a matrix, the leading shape of `x`, and where the results belong."""
        tensor = _as_float_tensor(x, "x")
        shape = _validation.get_leading_shape(tuple(tensor.shape), "x", self.m)
        return tensor.reshape(-1, self.m), shape, tensor.device if _is_device_array(x) else None

    def _iterate_batches(
        self, values: torch.Tensor, result_bytes_per_query: int
    ) -> Iterator[tuple[slice, _index.SortedQueries]]:
        length = _MAX_BATCH_LENGTH
        if self.device.type == "cuda":
            budget = _BATCH_MEMORY_FRACTION * torch.cuda.get_device_properties(self.device).total_memory
            length = min(length, int(budget // (_SORT_BYTES_PER_QUERY + 8 * self.m + result_bytes_per_query)))
        for rows in iterate_slices(len(values), length):
            yield rows, _index.sort_rows(values[rows].to(self.device).contiguous(), "x", rows.start)

    def _allocate_result(
        self, query_count: int, k: int, device: torch.device | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if k > MAX_K:
            raise ValueError(f"kdnn.gpu supports k up to {MAX_K:,}, not {k:,}. {_CPU_HINT}")
        if device is None or device.type == "cpu":
            distances, ids = allocate_result(query_count, k)
            return torch.from_numpy(distances), torch.from_numpy(ids)
        distances = torch.empty((query_count, k), dtype=torch.float64, device=device)
        return distances, torch.empty_like(distances, dtype=torch.int64)

    def query(self, x: Any, k: Any = 1, p: float = 2, distance_upper_bound: float = math.inf) -> tuple[Any, Any]:
        """Find the k nearest points to each query, in order of (distance, id).

        Parameters
        ----------
        x : tensor or array_like of shape (..., m)
        k : int or list of int
            The number of neighbors, up to 1,024, or the ranks to return, counted from 1.
        p : {1, 2, inf}
        distance_upper_bound : float
            Find only points that are nearer than this.

        Returns
        -------
        distances, ids : float64 and int64, of shape (..., k)
            Without the last axis if k is 1. Missing neighbors have the distance inf and the id `n`.

        Raises
        ------
        ValueError
            If `x` is not finite or has the wrong number of columns, or an option is out of range.
        MemoryError
            If the result does not fit in the memory of its device.
        """
        (count, columns), p = _validation.as_ranks(k), _check_p(p)
        max_distance = to_inclusive_bound(_validation.as_real(distance_upper_bound, "distance_upper_bound"))
        with self._use_device("The result"):
            values, shape, device = self._as_queries(x)
            result = self._allocate_result(len(values), count, device)
            is_local = result[0].device == self.device
            for rows, queries in self._iterate_batches(values, 0 if is_local else 16 * count):
                parts = [array[rows] for array in result]
                buffers = parts if is_local else self._allocate_result(len(queries.rows), count, self.device)
                _index.search_nearest(self._index, queries, p, max_distance, *buffers)
                for part, buffer in () if is_local else zip(parts, buffers, strict=True):
                    part.copy_(buffer)
            shape = (*shape, len(columns)) if columns else shape if count == 1 else (*shape, count)
            distances, ids = (_convert_like((a[:, columns] if columns else a).reshape(shape), device) for a in result)
        return (distances, ids) if shape or device is not None else (distances.item(), ids[()])

    def query_self(self, k: Any, p: float = 2) -> tuple[Any, Any]:
        """Find each point's k nearest other points.

        Parameters
        ----------
        k, p
            As in `query`.

        Returns
        -------
        distances, ids : of shape (n, k)
            Tensors if the tree was built from one, and otherwise NumPy arrays.

        Raises
        ------
        ValueError, MemoryError
            As in `query`.
        """
        (count, columns), p = _validation.as_ranks(k), _check_p(p)
        with self._use_device("The result"):
            result = self._allocate_result(self.n, count, self.device)
            queries = _index.SortedQueries(None, self._index.ids[: self.n], self._index.magnitudes)
            _index.search_nearest(self._index, queries, p, math.inf, *result)
            distances, ids = (_convert_like(a[:, columns] if columns else a, self._source_device) for a in result)
        return distances, ids

    def query_within(self, x: Any, r: Any, p: float = 2, *, by_id: bool = False) -> Neighborhoods:
        """Find the points at most `r` from each query, with their distances.

        Parameters
        ----------
        x, p
            As in `query`.
        r : float, or tensor or array_like of shape (...)
            One radius, or one for each query. A negative radius holds no point.
        by_id : bool
            Order each list by id instead of by (distance, id).

        Returns
        -------
        Neighborhoods
            Its arrays are tensors if `x` is one.

        Raises
        ------
        ValueError, MemoryError
            As in `query`, or if `r` is NaN or has another shape.
        """
        p = _check_p(p)
        with self._use_device("The result"):
            values, shape, device = self._as_queries(x)
            radii = _as_float_tensor(r, "r").double() if _is_device_array(r) else None
            if radii is None or tuple(radii.shape) != shape or radii.isnan().any():
                checked_radii = _validation.as_query_radii(r if radii is None else radii.cpu().numpy(), shape)
                radii = torch.from_numpy(np.atleast_1d(checked_radii))
            radii, output_device = radii.reshape(-1).to(self.device), device or torch.device("cpu")
            empty = torch.zeros(0, dtype=torch.int64, device=output_device)
            parts = [[empty.new_zeros(1), empty, empty.double()]]
            for rows, queries in self._iterate_batches(values, 0):
                arrays = _index.search_radius(self._index, queries, p, radii[rows] if len(radii) > 1 else radii, by_id)
                parts.append([array.to(output_device) for array in arrays])
            counts, ids, distances = map(torch.cat, zip(*parts, strict=True))
            return Neighborhoods(*(_convert_like(array, device) for array in (counts.cumsum(0), ids, distances)))
