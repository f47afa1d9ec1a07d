"""Lists of neighbors in compressed sparse row (CSR) form, and the operations on them."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdnn._utils.memory import pause_garbage_collection


class Neighborhoods:
    """A list of points for each query, stored contiguously.

    `neighborhoods[i]` is the ids that query `i` found, iterating gives those of each query, and `len(neighborhoods)`
    is the number of queries.

    Parameters
    ----------
    offsets, ids, distances
        See the attributes.

    Attributes
    ----------
    offsets : ndarray of int64, shape (query_count + 1,)
        Query `i` found `ids[offsets[i]:offsets[i + 1]]`.
    ids : ndarray of int64
    distances : ndarray of float64, or None
        The distance of each entry of `ids`. None for the points in a box.
    """

    # Pickles name this path, which is public.
    __module__ = "kdnn"

    def __init__(self, offsets: np.ndarray, ids: np.ndarray, distances: Any) -> None:
        self.offsets = offsets
        self.ids = ids
        self.distances = distances

    def __repr__(self) -> str:
        return f"Neighborhoods(offsets={self.offsets!r}, ids={self.ids!r}, distances={self.distances!r})"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _get_slice(self, query: int) -> slice:
        query = range(len(self))[operator.index(query)]
        return slice(self.offsets[query], self.offsets[query + 1])

    def __getitem__(self, query: int) -> np.ndarray:
        return self.ids[self._get_slice(query)]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.ids[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def distances_of(self, query: int) -> np.ndarray:
        """Return the distances of the points that one query found.

        Parameters
        ----------
        query : int
            The query's index.

        Returns
        -------
        ndarray of float64
            A view, in the order of `self[query]`.

        Raises
        ------
        ValueError
            If these are the points in boxes, which have no distances.
        IndexError
            If `query` is out of range.
        """
        if self.distances is None:
            raise ValueError("The points in a box have no distances.")
        return self.distances[self._get_slice(query)]


def from_matrices(distances: np.ndarray, ids: np.ndarray) -> Neighborhoods:
    """Return the lists of a k-NN result."""
    return Neighborhoods(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel(), distances.ravel())


def create_from_entries(
    query_count: int, rows: np.ndarray, ids: np.ndarray, distances: np.ndarray, is_sorted_by_distance: bool
) -> Neighborhoods:
    """Return the lists of entries that come in any order, sorted by id or by (distance, id)."""
    order = np.lexsort((ids, distances, rows) if is_sorted_by_distance else (ids, rows))
    offsets = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=query_count))])
    return Neighborhoods(offsets, ids[order], distances[order])


def expand_row_indices(offsets: np.ndarray) -> np.ndarray:
    """Return the index of the query that each entry belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def split_into_arrays(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the object array of arrays that scikit-learn's radius queries give."""
    arrays = (values[start:stop] for start, stop in itertools.pairwise(offsets.tolist()))
    return np.fromiter(arrays, object, len(offsets) - 1)


def to_python_lists(neighborhoods: Neighborhoods) -> list[list[int]]:
    ids, bounds = neighborhoods.ids, itertools.pairwise(neighborhoods.offsets.tolist())
    if len(neighborhoods) < 1000:
        id_list = ids.tolist()
        return [id_list[start:stop] for start, stop in bounds]
    with pause_garbage_collection():
        return [ids[start:stop].tolist() for start, stop in bounds]


def filter_entries(neighborhoods: Neighborhoods, is_kept: np.ndarray) -> Neighborhoods:
    offsets = np.concatenate([[0], np.cumsum(is_kept)])[neighborhoods.offsets]
    distances = None if neighborhoods.distances is None else neighborhoods.distances[is_kept]
    return Neighborhoods(offsets, neighborhoods.ids[is_kept], distances)


def exclude_query_ids(neighborhoods: Neighborhoods, first_query_id: int = 0) -> Neighborhoods:
    """Remove each query from its own list, where query i is the point `first_query_id + i`."""
    return filter_entries(
        neighborhoods, neighborhoods.ids != first_query_id + expand_row_indices(neighborhoods.offsets)
    )


def replace_rows(neighborhoods: Neighborhoods, rows: np.ndarray, replacement: Neighborhoods) -> Neighborhoods:
    """Return the lists with those of the ascending `rows` taken from `replacement`."""
    old_lengths = np.diff(neighborhoods.offsets)
    is_replaced = np.zeros(len(neighborhoods), np.bool_)
    is_replaced[rows] = True
    lengths = old_lengths.copy()
    lengths[rows] = np.diff(replacement.offsets)
    is_new, is_kept = np.repeat(is_replaced, lengths), np.repeat(~is_replaced, old_lengths)
    result = Neighborhoods(
        np.concatenate([[0], np.cumsum(lengths)]), np.empty(len(is_new), np.int64), np.empty(len(is_new))
    )
    result.ids[is_new], result.distances[is_new] = replacement.ids, replacement.distances
    is_old = ~is_new
    result.ids[is_old], result.distances[is_old] = neighborhoods.ids[is_kept], neighborhoods.distances[is_kept]
    return result
