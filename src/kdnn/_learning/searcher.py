"""Find the neighbors of rows among training rows, under a metric that has an embedding."""

from typing import Any, Protocol

import numpy as np

from kdnn._learning.embeddings import Embedding, restore_embedding
from kdnn._neighborhoods import (
    Neighborhoods,
    create_from_entries,
    exclude_query_ids,
    expand_row_indices,
    filter_entries,
)
from kdnn._search import nearest, radius
from kdnn._search.nearest import NearestOptions, NearestResult, remove_self_matches
from kdnn._search.radius import BY_ID, IDS_ONLY, OutputOptions, RadiusOptions
from kdnn._tree.index import Index
from kdnn._utils.ranges import iterate_slices
from kdnn._validation import as_float_array
from kdnn.kdtree import KDTree, read_index

_VALUES_PER_STEP = 1 << 20


class Searcher(Protocol):
    """`rows=None` searches for each training row among the others. Results are in order of (distance, id)."""

    def __len__(self) -> int: ...

    def find_nearest(self, rows: Any, k: int, workers: int | None) -> NearestResult: ...

    def find_within(self, rows: Any, radii: Any, output: OutputOptions, workers: int | None) -> Neighborhoods:
        """`radii` is a float, or a flat array with one for each row."""


def check_complete(ids: np.ndarray, point_count: int) -> None:
    """Votes index the labels by id, so padding must never reach them."""
    if ids.size and ids[:, -1].max() >= point_count:
        row = int(ids[:, -1].argmax())
        raise ValueError(
            f"Query row {row} has only {np.count_nonzero(ids[row] < point_count)} of n_neighbors={ids.shape[1]} "
            "neighbors at a finite float64 distance. Rescale X."
        )


class TreeSearcher:
    """A tree of mapped training rows."""

    def __init__(self, embedding: Embedding, tree: KDTree) -> None:
        self.embedding, self.tree = embedding, tree

    def __len__(self) -> int:
        return self.tree.n

    def to_state(self) -> dict[str, Any]:
        return {"embedding": self.embedding.to_state(), "tree": self.tree}

    def map_rows(self, rows: Any, workers: int | None) -> np.ndarray:
        dense_rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
        return as_float_array(self.embedding.map_rows(dense_rows, workers), "X")

    def add_rows(self, rows: Any, workers: int | None) -> None:
        self.tree.insert(self.map_rows(rows, workers))

    def copy_mapped_rows(self) -> np.ndarray:
        return read_index(self.tree, Index.copy_points_by_id)

    def _query_tree(self, mapped_rows: np.ndarray | None, k: int, workers: int | None) -> NearestResult:
        if mapped_rows is None:
            distances, ids = self.tree.query_self(k, self.embedding.p, workers=workers)
        else:
            distances, ids = self.tree.query(mapped_rows, k, p=self.embedding.p, workers=workers)
        return self.embedding.to_distances(distances.reshape(-1, k)), ids.reshape(-1, k)

    def find_nearest(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        result = self._query_tree(None if rows is None else self.map_rows(rows, workers), k, workers)
        check_complete(result[1], len(self))
        return result

    def _search_radius(
        self, mapped_rows: np.ndarray, radii: Any, output: OutputOptions, workers: int | None
    ) -> Neighborhoods:
        options, mapped_radii = RadiusOptions(self.embedding.p, workers=workers), self.embedding.to_mapped_radii(radii)
        neighborhoods = read_index(self.tree, radius.search_radius, mapped_rows, mapped_radii, output, options)
        if output.has_distances:
            neighborhoods.distances = self.embedding.to_distances(neighborhoods.distances)
        return neighborhoods

    def find_within(self, rows: Any, radii: Any, output: OutputOptions, workers: int | None) -> Neighborhoods:
        if rows is None:
            return exclude_query_ids(self._search_radius(self.copy_mapped_rows(), radii, output, workers))
        return self._search_radius(self.map_rows(rows, workers), radii, output, workers)


def _find_zero_rows(rows: np.ndarray) -> np.ndarray:
    candidates = np.flatnonzero(rows[:, 0] == 0)
    return candidates[~rows[candidates].any(axis=1)] if len(candidates) else candidates


class CosineSearcher(TreeSearcher):
    """A row of zeros is at distance 1 from every row, as in scikit-learn.

    No point of the sphere is, so such training rows are removed from the tree and merged into each result.
    """

    def __init__(self, embedding: Embedding, tree: KDTree) -> None:
        super().__init__(embedding, tree)
        self._remove_zero_rows()

    def _remove_zero_rows(self) -> None:
        origin = np.zeros(self.tree.m)
        if len(ids := self.tree.query_box(origin, origin)):
            self.tree.remove(ids)
        has_zero_rows = len(self.tree) < self.tree.n
        self._zero_ids = np.setdiff1d(np.arange(self.tree.n), self.tree.ids, True) if has_zero_rows else ids

    def add_rows(self, rows: Any, workers: int | None) -> None:
        mapped_rows = self.map_rows(rows, workers)
        self.tree.insert(mapped_rows)
        if len(_find_zero_rows(mapped_rows)):
            self._remove_zero_rows()

    def copy_mapped_rows(self) -> np.ndarray:
        mapped_rows = super().copy_mapped_rows()
        mapped_rows[self._zero_ids] = 0
        return mapped_rows

    def _query_tree(self, mapped_rows: np.ndarray | None, k: int, workers: int | None) -> NearestResult:
        if mapped_rows is None:
            if not len(self._zero_ids):
                return super()._query_tree(None, k, workers)
            result = self._query_tree(self.copy_mapped_rows(), k + 1, workers)
            return remove_self_matches(result, np.arange(len(self)), workers)
        if len(zero_rows := _find_zero_rows(mapped_rows)):
            distances, ids = np.ones((len(mapped_rows), k)), np.tile(np.arange(k), (len(mapped_rows), 1))
            other_rows = np.delete(np.arange(len(mapped_rows)), zero_rows)
            distances[other_rows], ids[other_rows] = self._query_tree(mapped_rows[other_rows], k, workers)
            return distances, ids
        distances, ids = super()._query_tree(mapped_rows, k, workers)
        if len(self._zero_ids) and len(rows := np.flatnonzero(distances[:, -1] >= 1)):
            zero_ids = np.tile(self._zero_ids[:k], (len(rows), 1))
            all_distances = np.hstack([distances[rows], np.ones(zero_ids.shape)])
            all_ids = np.hstack([ids[rows], zero_ids])
            order = np.lexsort((all_ids, all_distances))[:, :k]
            distances[rows], ids[rows] = (np.take_along_axis(array, order, 1) for array in (all_distances, all_ids))
        return distances, ids

    def _search_radius(
        self, mapped_rows: np.ndarray, radii: Any, output: OutputOptions, workers: int | None
    ) -> Neighborhoods:
        zero_rows = _find_zero_rows(mapped_rows)
        if not len(zero_rows) and not len(self._zero_ids):
            return super()._search_radius(mapped_rows, radii, output, workers)
        radii = np.full(len(mapped_rows), radii)
        is_zero_row = np.isin(np.arange(len(radii)), zero_rows)
        found = super()._search_radius(mapped_rows, np.where(is_zero_row, -1.0, radii), BY_ID, workers)
        entries = [(expand_row_indices(found.offsets), found.ids, found.distances)]
        for is_selected, ids in (is_zero_row, np.arange(len(self))), (~is_zero_row, self._zero_ids):
            rows = np.flatnonzero(is_selected & (radii >= 1))
            radius.require_result_memory(len(rows) * len(ids), 64)
            entries.append((rows.repeat(len(ids)), np.tile(ids, len(rows)), np.ones(len(rows) * len(ids))))
        rows, ids, distances = map(np.concatenate, zip(*entries, strict=True))
        return create_from_entries(len(radii), rows, ids, distances, output.is_sorted_by_distance)


class SquaredEuclideanSearcher(TreeSearcher):
    """Returns the sums of squares themselves. Squaring a rounded root would move integer data off its radius."""

    def _query_tree(self, mapped_rows: np.ndarray | None, k: int, workers: int | None) -> NearestResult:
        options = NearestOptions(workers=workers, return_true_distance=False)
        if mapped_rows is None:
            keys, ids = read_index(self.tree, nearest.search_other_points, k, None, options)
        else:
            keys, ids = read_index(self.tree, nearest.search_nearest, mapped_rows, k, options)
        with np.errstate(over="ignore"):
            return np.where(keys > 0, keys, keys * keys), ids

    def _search_radius(
        self, mapped_rows: np.ndarray, radii: Any, output: OutputOptions, workers: int | None
    ) -> Neighborhoods:
        roots = np.sqrt(np.maximum(radii, 0.0)) * (1 + 1e-12)
        found = super()._search_radius(mapped_rows, roots if np.ndim(roots) else float(roots), IDS_ONLY, workers)
        rows, squares = expand_row_indices(found.offsets), np.zeros(len(found.ids))
        for entries in iterate_slices(len(rows), _VALUES_PER_STEP // self.tree.m + 1):
            for differences in (self.tree.points(found.ids[entries]) - mapped_rows[rows[entries]]).T:
                squares[entries] += differences * differences
        found.distances = squares
        if output.is_sorted_by_distance:
            found = create_from_entries(len(found), rows, found.ids, squares, True)
        return filter_entries(found, found.distances <= (radii[rows] if np.ndim(radii) else radii))


_CLASS_BY_KIND = {"cosine": CosineSearcher, "sqeuclidean": SquaredEuclideanSearcher}


def build_tree_searcher(embedding: Embedding, rows: np.ndarray, workers: int | None) -> TreeSearcher:
    tree = KDTree(embedding.map_rows(rows, workers), workers=workers)
    return _CLASS_BY_KIND.get(embedding.kind, TreeSearcher)(embedding, tree)


def restore_tree_searcher(state: dict[str, Any]) -> TreeSearcher:
    embedding = restore_embedding(state["embedding"])
    return _CLASS_BY_KIND.get(embedding.kind, TreeSearcher)(embedding, state["tree"])
