"""The distributed tree. It builds task graphs, and itself holds only the splits and each cell's bounds."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import get_client

from kdnn import _validation
from kdnn._search.nearest import remove_self_matches
from kdnn.distributed import _tasks
from kdnn.distributed._partitioning import CellBounds, plan_splits
from kdnn.distributed._shuffle import shuffle_messages

_MAX_CELL_BYTES, _MAX_WAVE_BYTES, _MAX_SAMPLE_BYTES = 1 << 27, 1 << 30, 1 << 26
# Of a worker thread's memory. A cell exists in several copies while it is shuffled, built or moved.
_CELL_MEMORY_FRACTION, _WAVE_MEMORY_FRACTION = 1 / 40, 1 / 6
_MIN_TASK_SLOT_LIMIT, _MAX_QUERY_SKEW = 4096, 16
_SAMPLE_ROWS_PER_CELL, _MIN_PARALLEL_CELL_COUNT = 2000, 8


def as_dask_array(value: Any) -> da.Array:
    """Return an array with known chunk sizes. Computing those takes a pass over the data."""
    array = value.to_dask_array() if hasattr(value, "to_dask_array") else da.asarray(value)
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _as_rows(value: Any, name: str, column_count: int | None = None) -> da.Array:
    array = as_dask_array(value)
    if array.dtype.kind != "O":
        _validation.as_numbers(np.zeros(0, array.dtype), name)
    if array.ndim != 2 or array.shape[1] != (column_count or max(array.shape[1], 1)):
        raise ValueError(
            f"{name} must have a row per point and {column_count or 'some'} columns, not the shape {array.shape}."
        )
    return array.rechunk({1: -1})


def _get_task_bytes(max_bytes: int, fraction: float) -> int:
    """Return at most `fraction` of the smallest memory limit per thread of any worker."""
    try:
        workers = get_client().scheduler_info(n_workers=-1)["workers"].values()
    except ValueError:
        return max_bytes
    limits = [worker["memory_limit"] / worker["nthreads"] for worker in workers if worker["memory_limit"]]
    return int(min(max_bytes, fraction * min(limits, default=np.inf)))


def _assign_waves(chunk_starts: np.ndarray, wave_length: int, cell_count: int) -> np.ndarray:
    """Return each chunk's wave. With many cells the waves grow, which keeps the number of task slots linear."""
    query_count = chunk_starts[-1]
    max_slot_count = max(_MIN_TASK_SLOT_LIMIT, _MAX_QUERY_SKEW * (cell_count + query_count // wave_length + 1))
    wave_length = max(wave_length, query_count // (max_slot_count // cell_count) + 1)
    return np.unique(chunk_starts[:-1] // wave_length, return_inverse=True)[1]


def _list_chunks(array: da.Array) -> tuple[list[Any], np.ndarray]:
    return array.to_delayed().ravel().tolist(), np.cumsum([0, *array.chunks[0]])


def assemble_array(
    results: Sequence[Any],
    queries: da.Array,
    extract: Callable[[Any], Any],
    trailing_shape: tuple[int, ...],
    dtype: Any,
) -> da.Array:
    """Return the array whose chunks are `extract(result)`, with one delayed result for each chunk of `queries`."""
    name = f"kdnn-{dask.base.tokenize([result.key for result in results], extract)}"
    layer = {(name, index, *[0] * len(trailing_shape)): (extract, result.key) for index, result in enumerate(results)}
    graph = dask.highlevelgraph.HighLevelGraph.from_collections(name, layer, dependencies=results)
    return da.Array(graph, name, (queries.chunks[0], *((size,) for size in trailing_shape)), dtype=dtype)


def _assemble_result(results: list[Any], queries: da.Array, k: int) -> tuple[da.Array, da.Array]:
    distances = assemble_array(results, queries, operator.itemgetter(0), (k,), np.float64)
    return distances, assemble_array(results, queries, operator.itemgetter(1), (k,), np.int64)


def _remove_self_matches(result: list[np.ndarray], first_row: int) -> tuple[np.ndarray, np.ndarray]:
    distances, ids = result[:2]
    return remove_self_matches((distances, ids), np.arange(first_row, first_row + len(ids)), 1)


class KDTree:
    """An exact k-d tree whose points are partitioned into cells, each with a local tree that stays on the workers.

    Parameters
    ----------
    data : Dask array or data frame of shape (n, m)
        A point's id is its row.
    cells : int, optional
        The number of cells. By default a cell takes at most 128 MB, and less on small workers.

    Attributes
    ----------
    n, m : int
        The numbers of points and of columns.
    sizes : ndarray
        The number of points in each cell.

    Raises
    ------
    ValueError
        If `data` is not a matrix, or has a value that is not finite.
    """

    def __init__(self, data: Any, cells: int | None = None, *, _targets: da.Array | None = None) -> None:
        self._data = data = _as_rows(data, "data")
        self.n, self.m = data.shape
        self._target_type = None if _targets is None else _targets.dtype
        tree_bytes = self.n * (1.15 * self.m * _validation.get_storage_type(data.dtype).itemsize + 18)
        if cells is None:
            min_count = int(tree_bytes / _get_task_bytes(_MAX_CELL_BYTES, _CELL_MEMORY_FRACTION)) + 1
            cells = max(min_count, min(data.numblocks[0], _MIN_PARALLEL_CELL_COUNT))
        cell_count = _validation.as_count(cells, "cells")
        chunks, starts = _list_chunks(data)
        self._root = plan_splits(*self._draw_sample(chunks, starts, cell_count), 0, cell_count)
        targets = [None] * len(chunks) if _targets is None else _list_chunks(_targets.rechunk((data.chunks[0],)))[0]
        root = dask.delayed(self._root, traverse=False)
        outboxes = [
            dask.delayed(_tasks.send_points)(chunk, targets[index], index, int(starts[index]), root)
            for index, chunk in enumerate(chunks)
        ]
        inboxes = shuffle_messages(outboxes, cell_count, tree_bytes)
        self._cells = dask.persist(*(dask.delayed(_tasks.Cell)(inbox, self.m, self.n) for inbox in inboxes))
        bounds = dask.compute(*(cell.compute_bounds() for cell in self._cells))
        lows, highs, min_rows, self.sizes = map(np.array, zip(*bounds, strict=True))
        self._bounds = CellBounds(lows, highs, min_rows)

    def _draw_sample(self, chunks: list[Any], starts: np.ndarray, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
        size = min(_SAMPLE_ROWS_PER_CELL * cell_count, _MAX_SAMPLE_BYTES / (8 * self.m), self.n / 8)
        sample_chunk, fraction = dask.delayed(_tasks.sample_chunk), max(size, 16 * cell_count) / max(self.n, 1)
        samples = dask.compute(
            *(sample_chunk(chunk, int(starts[index]), fraction) for index, chunk in enumerate(chunks))
        )
        for sample in samples:
            if isinstance(sample, ValueError):
                raise sample
        points, rows = zip(*samples, strict=True)
        return np.concatenate(points), np.concatenate(rows)

    def __len__(self) -> int:
        return self.n

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<distributed KDTree of {self.n:,} points in {self.m} dimensions and {len(self._cells)} cells>"

    def _search_nearest(self, x: Any, k: int, p: float) -> tuple[da.Array, list[Any]]:
        """Return the queries, and for each of their chunks the delayed distances, rows and any targets."""
        queries, p = _as_rows(x, "x", self.m), _validation.as_real(p, "p", 1)
        wave_length = max(_get_task_bytes(_MAX_WAVE_BYTES, _WAVE_MEMORY_FRACTION) // (8 * self.m + 16 * k), 1)
        if max(queries.chunks[0]) > wave_length:
            queries = queries.rechunk({0: wave_length})
        chunks, starts = _list_chunks(queries)
        waves = _assign_waves(starts, wave_length, len(self._cells))
        plan = _tasks.QueryPlan(k, p, self._root, self._bounds, self._target_type, starts, waves)
        delayed_plan = dask.delayed(plan, traverse=False)
        task_slots = [(cell, wave) for cell in range(len(self._cells)) for wave in range(waves[-1] + 1)]
        outboxes = [delayed_plan.send_queries(chunk, index) for index, chunk in enumerate(chunks)]
        inboxes = shuffle_messages(outboxes, len(task_slots), len(queries) * 8 * (self.m + 1))
        owner_outputs = [
            delayed_plan.query_owner_cell(self._cells[cell], inbox, cell, wave)
            for (cell, wave), inbox in zip(task_slots, inboxes, strict=True)
        ]
        other_outboxes = [
            delayed_plan.query_other_cell(self._cells[task_slots[slot][0]], inbox, slot)
            for slot, inbox in enumerate(shuffle_messages([output[1] for output in owner_outputs], len(task_slots)))
        ]
        owner_inboxes = shuffle_messages([output[0] for output in owner_outputs], len(chunks), len(queries) * 16 * k)
        other_inboxes = shuffle_messages(other_outboxes, len(chunks))
        return queries, list(map(delayed_plan.merge_results, owner_inboxes, other_inboxes, range(len(chunks))))

    def query(self, x: Any, k: Any = 1, p: float = 2) -> tuple[da.Array, da.Array]:
        """Find the k nearest points to each query, lazily. Compute both results in one call, or this runs twice.

        Parameters
        ----------
        x : Dask array or data frame of shape (query_count, m)
        k, p
            As in `kdnn.KDTree.query`.

        Returns
        -------
        distances, ids : Dask array
            Shaped and padded as by `kdnn.KDTree.query`.

        Raises
        ------
        ValueError
            If `x` has another number of columns; and when computed, if it is not finite.
        """
        count, columns = _validation.as_ranks(k)
        queries, results = self._search_nearest(x, count, p)
        distances, ids = _assemble_result(results, queries, count)
        selection = columns if columns is not None else 0 if count == 1 else slice(None)
        return distances[:, selection], ids[:, selection]

    def query_self(self, k: int, p: float = 2) -> tuple[da.Array, da.Array]:
        """Find each point's k nearest other points, lazily.

        Parameters
        ----------
        k : int
        p : float

        Returns
        -------
        distances, ids : Dask array of shape (n, k)
        """
        k = _validation.as_count(k, "k")
        queries, results = self._search_nearest(self._data, k + 1, p)
        starts = np.cumsum([0, *queries.chunks[0][:-1]]).tolist()
        return _assemble_result(list(map(dask.delayed(_remove_self_matches), results, starts)), queries, k)
