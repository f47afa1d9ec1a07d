"""Search with scikit-learn where a metric has no embedding, and still return results in order of (distance, id)."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.neighbors import NearestNeighbors, sort_graph_by_row_values

from kdnn._kernels.row_operations import compute_nan_euclidean
from kdnn._neighborhoods import Neighborhoods, create_from_entries, exclude_query_ids, expand_row_indices
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.nearest import NearestResult, allocate_result, remove_self_matches
from kdnn._search.radius import OutputOptions
from kdnn._utils.ranges import iterate_slices
from kdnn._validation import as_contiguous

_NEIGHBORS_PER_STEP, _GROWTH_FACTOR = 1 << 21, 8


class SklearnSearcher:
    """Wraps a fitted `sklearn.neighbors.NearestNeighbors`."""

    def __init__(self, model: Any, rows: Any) -> None:
        self.model, self.rows = model, rows

    def __len__(self) -> int:
        return self.rows.shape[0]

    def to_state(self) -> dict[str, Any]:
        return {"model": self.model, "rows": self.rows}

    def add_rows(self, rows: Any, workers: int | None) -> None:
        if scipy.sparse.issparse(self.rows):
            all_rows = scipy.sparse.vstack([self.rows, rows], format="csr")
        else:
            all_rows = np.vstack([self.rows, rows.toarray() if scipy.sparse.issparse(rows) else rows])
        self.model, self.rows = clone(self.model).fit(all_rows), all_rows

    def _query_candidates(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        """Return k nearest rows in any order, with any of those that tie for the last rank."""
        return self.model.kneighbors(rows, k)

    def _query_exactly(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        """Repeat a row's search with more candidates until they include every row at its k-th distance."""
        result, pending_rows = allocate_result(rows.shape[0], k), np.arange(rows.shape[0])
        candidate_count = min(k + 1, len(self))
        while len(pending_rows):
            has_tie = np.zeros(len(pending_rows), np.bool_)
            for step in iterate_slices(len(pending_rows), _NEIGHBORS_PER_STEP // candidate_count + 1):
                distances, ids = self._query_candidates(rows[pending_rows[step]], candidate_count, workers)
                order = np.lexsort((ids, distances))
                distances, ids = np.take_along_axis(distances, order, 1), np.take_along_axis(ids, order, 1)
                result[0][pending_rows[step]], result[1][pending_rows[step]] = distances[:, :k], ids[:, :k]
                has_tie[step] = ~(distances[:, -1] > distances[:, k - 1]) & (candidate_count < len(self))
            pending_rows, candidate_count = pending_rows[has_tie], min(_GROWTH_FACTOR * candidate_count, len(self))
        return result

    def find_nearest(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        if rows is None:
            return remove_self_matches(self._query_exactly(self.rows, k + 1, workers), np.arange(len(self)), workers)
        return self._query_exactly(rows, k, workers)

    def _list_entries(self, rows: Any, radii: Any, workers: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # scikit-learn's results for its own training array differ in rounding from those for a copy.
        distances, ids = self.model.radius_neighbors(rows[:], radii.copy() if np.ndim(radii) else max(radii, 0.0))
        row_indices = np.repeat(np.arange(len(ids)), np.fromiter(map(len, ids), np.int64))
        return row_indices, np.concatenate(ids, dtype=np.int64), np.concatenate(distances, dtype=np.float64)

    def find_within(self, rows: Any, radii: Any, output: OutputOptions, workers: int | None) -> Neighborhoods:
        queries = self.rows if rows is None else rows
        entries = self._list_entries(queries, radii, workers)
        if np.any(is_negative := np.less(radii, 0)):
            is_kept = ~np.broadcast_to(is_negative, queries.shape[0])[entries[0]]
            entries = entries[0][is_kept], entries[1][is_kept], entries[2][is_kept]
        neighborhoods = create_from_entries(queries.shape[0], *entries, output.is_sorted_by_distance)
        return exclude_query_ids(neighborhoods) if rows is None else neighborhoods


class PrecomputedSearcher(SklearnSearcher):
    """Rows are distances to the training rows. A sparse row may hold only k of them, so k cannot grow."""

    def add_rows(self, rows: Any, workers: int | None) -> None:
        raise ValueError("partial_fit cannot add rows to a precomputed matrix. Call fit with the larger matrix.")

    def _query_exactly(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        if not scipy.sparse.issparse(rows):
            return super()._query_exactly(rows, k, workers)
        graph = sort_graph_by_row_values(rows, copy=True)
        lists = create_from_entries(graph.shape[0], expand_row_indices(graph.indptr), graph.indices, graph.data, True)
        distances, ids = self.model.kneighbors(type(graph)((lists.distances, lists.ids, lists.offsets), graph.shape), k)
        return as_contiguous(distances, np.float64), as_contiguous(ids, np.int64)


class NanEuclideanSearcher(SklearnSearcher):
    """scikit-learn computes this metric by matrix products, whose rounding depends on the batch."""

    def _compute_distances(self, rows: np.ndarray, workers: int | None) -> np.ndarray:
        distances, points = np.empty((len(rows), len(self))), as_contiguous(self.rows, np.float64)
        compute_nan_euclidean(get_threads(workers), len(rows), as_contiguous(rows, np.float64), points, distances)
        return distances

    def _query_candidates(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        distances, ids = allocate_result(len(rows), k)
        for step in iterate_slices(len(rows), _NEIGHBORS_PER_STEP // len(self) + 1):
            matrix = self._compute_distances(rows[step], workers)
            ids[step] = np.argpartition(matrix, k - 1, axis=1)[:, :k]
            distances[step] = np.take_along_axis(matrix, ids[step], 1)
        return distances, ids

    def _list_entries(self, rows: Any, radii: Any, workers: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        entries, radii = [], np.broadcast_to(radii, len(rows))
        for step in iterate_slices(len(rows), _NEIGHBORS_PER_STEP // len(self) + 1):
            matrix = self._compute_distances(rows[step], workers)
            row_indices, ids = np.nonzero(matrix <= radii[step, None])
            entries.append((row_indices + step.start, ids, matrix[row_indices, ids]))
        row_indices, ids, distances = map(np.concatenate, zip(*entries, strict=True))
        return row_indices, ids, distances


def wrap_sklearn_model(model: Any, rows: Any) -> SklearnSearcher:
    if model.metric == "precomputed":
        return PrecomputedSearcher(model, rows)
    return NanEuclideanSearcher(model, rows) if model.metric == "nan_euclidean" else SklearnSearcher(model, rows)


def build_sklearn_searcher(rows: Any, parameters: dict[str, Any]) -> SklearnSearcher:
    """`parameters` are those of `NearestNeighbors`."""
    rows = rows.copy()
    return wrap_sklearn_model(NearestNeighbors(**parameters).fit(rows), rows)
