"""The tasks that run on workers: build a cell's index, search it, and merge the cells' results.

Results hold merge keys, which determine the order of ties, until the merge converts them to distances.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdnn import _validation
from kdnn._search.nearest import NearestOptions, decode_merge_keys, search_nearest
from kdnn.distributed._partitioning import CellBounds, Split, find_nearby_cells, route_points
from kdnn.distributed._shuffle import Message, concatenate_messages, pack_messages, unpack_messages
from kdnn.kdtree import KDTree, read_index


def sample_chunk(chunk: Any, first_row: int, fraction: float) -> tuple[np.ndarray, np.ndarray] | ValueError:
    """Return a sample and its rows. An error is returned too, so that the client can raise that of the first chunk."""
    try:
        points = _validation.as_points(chunk)
        _validation.check_finite(points, "data", first_row)
    except ValueError as error:
        return error
    rng = np.random.default_rng(first_row)
    indices = rng.choice(len(points), min(int(len(points) * fraction + rng.random()), len(points)), replace=False)
    return points[indices].astype(np.float64), indices + first_row


def send_points(chunk: Any, targets: np.ndarray | None, chunk_index: int, first_row: int, root: Split | int) -> Any:
    points, payloads = _validation.as_points(chunk), () if targets is None else (targets,)
    messages = (
        (cell, (points.take(indices, axis=0), indices + first_row, *(payload[indices] for payload in payloads)))
        for cell, indices in route_points(root, points, first_row)
    )
    return pack_messages(chunk_index, messages)


class Cell:
    """Its points are in the order of their rows, so that ties resolve as in one tree of all points."""

    def __init__(self, inbox: Any, column_count: int, padding_id: int) -> None:
        messages = unpack_messages(inbox) or [(np.zeros((0, column_count)), np.zeros(0, np.int64))]
        points, rows, *targets = concatenate_messages(messages)
        del messages
        self.tree = KDTree(points, workers=1)
        # By local id, with one more entry for the tree's padding id.
        self.lookup_tables = [np.append(rows, padding_id), *(np.append(values, values[:1]) for values in targets)]

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.tree) + sum(table.nbytes for table in self.lookup_tables)

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray, int, int]:
        """Return the fields of `CellBounds` for this cell, and its number of points."""
        infinities = np.full(self.tree.m, np.inf)
        lows, highs = (self.tree.mins, self.tree.maxes) if len(self.tree) else (infinities, -infinities)
        return lows, highs, self.lookup_tables[0][0], len(self.tree)


@dataclass(frozen=True)
class QueryPlan:
    """What every task of one search needs.

    Chunks of queries are grouped in waves, so that no task gets all queries even if they are all in one cell. Each
    pair of a cell and a wave is a task slot.
    """

    k: int
    p: float
    root: Split | int
    bounds: CellBounds
    target_type: Any
    chunk_starts: np.ndarray  # followed by the number of queries
    chunk_waves: np.ndarray

    def _get_task_slot(self, cell_index: int, wave: int) -> int:
        return cell_index * (int(self.chunk_waves[-1]) + 1) + wave

    def _search_cell(self, cell: Cell, queries: np.ndarray) -> list[np.ndarray]:
        """Return merge keys, rows and any targets."""
        options = NearestOptions(self.p, workers=1, return_true_distance=False)
        keys, ids = read_index(cell.tree, search_nearest, queries, self.k, options)
        result = [keys, *(table.take(ids) for table in cell.lookup_tables)]
        lacks_targets = self.target_type is not None and not len(cell.tree)
        return [*result, np.zeros(ids.shape, self.target_type)] if lacks_targets else result

    def _split_by_chunk(self, rows: np.ndarray, result: list[np.ndarray]) -> Iterator[tuple[int, Message]]:
        bounds = np.searchsorted(rows, self.chunk_starts)
        for chunk_index in np.flatnonzero(np.diff(bounds)).tolist():
            span = slice(bounds[chunk_index], bounds[chunk_index + 1])
            yield chunk_index, (rows[span] - self.chunk_starts[chunk_index], *(array[span] for array in result))

    def send_queries(self, chunk: Any, chunk_index: int) -> Any:
        queries = _validation.as_contiguous(_validation.as_numbers(chunk, "x"), np.float64)
        first_row, wave = int(self.chunk_starts[chunk_index]), int(self.chunk_waves[chunk_index])
        _validation.check_finite(queries, "x", first_row)
        messages = (
            (self._get_task_slot(cell_index, wave), (queries.take(indices, axis=0), indices + first_row))
            for cell_index, indices in route_points(self.root, queries, first_row)
        )
        return pack_messages(chunk_index, messages)

    def query_owner_cell(self, cell: Cell, inbox: Any, cell_index: int, wave: int) -> tuple[Any, Any]:
        """Return two outboxes: results for the chunks, and the queries to forward to other cells."""
        if not len(inbox):
            return pack_messages(cell_index, []), pack_messages(cell_index, [])
        queries, rows = concatenate_messages(unpack_messages(inbox))
        result = self._search_cell(cell, queries)
        radii, last_rows = decode_merge_keys(result[0][:, -1].copy(), self.p)[0], result[1][:, -1]
        forwarded = []
        for other_cell, indices in find_nearby_cells(self.root, cell_index, queries, radii):
            indices = indices[
                self.bounds.can_improve(other_cell, queries[indices], radii[indices], last_rows[indices], self.p)
            ]
            if len(indices):
                forwarded.append(
                    (self._get_task_slot(other_cell, wave), (queries[indices], rows[indices], radii[indices]))
                )
        return pack_messages(cell_index, self._split_by_chunk(rows, result)), pack_messages(cell_index, forwarded)

    def query_other_cell(self, cell: Cell, inbox: Any, task_slot: int) -> Any:
        if not len(inbox):
            return pack_messages(task_slot, [])
        queries, rows, radii = concatenate_messages(unpack_messages(inbox))
        result = self._search_cell(cell, queries)
        indices = np.flatnonzero(decode_merge_keys(result[0][:, 0], self.p)[0] <= radii)
        indices = indices[rows[indices].argsort()]
        return pack_messages(task_slot, self._split_by_chunk(rows[indices], [array[indices] for array in result]))

    def merge_results(self, owner_inbox: Any, other_inbox: Any, chunk_index: int) -> list[np.ndarray]:
        """Return a chunk's distances, rows and any targets."""
        shape = self.chunk_starts[chunk_index + 1] - self.chunk_starts[chunk_index], self.k
        dtypes = [np.float64, np.int64, *([] if self.target_type is None else [self.target_type])]
        merged = [np.empty(shape, dtype) for dtype in dtypes]
        for indices, *result in unpack_messages(owner_inbox):
            for output, array in zip(merged, result, strict=True):
                output[indices] = array
        for indices, *result in unpack_messages(other_inbox):
            candidates = [np.hstack([output[indices], array]) for output, array in zip(merged, result, strict=True)]
            distances, tiebreaks = decode_merge_keys(candidates[0], self.p)
            order = np.lexsort((candidates[1], tiebreaks, distances))[:, : self.k]
            for output, array in zip(merged, candidates, strict=True):
                output[indices] = np.take_along_axis(array, order, axis=1)
        return [decode_merge_keys(merged[0], self.p)[0], *merged[1:]]
