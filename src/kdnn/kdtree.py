"""The public tree: signatures, docstrings and the shapes of results."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdnn import _validation
from kdnn._neighborhoods import Neighborhoods, to_python_lists
from kdnn._parallel.thread_count import check_workers
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import nearest, output_formats, pairs, radius, small_calls, weighted_sums
from kdnn._search.engines.selection import ALGORITHMS
from kdnn._search.radius import OutputOptions, RadiusOptions
from kdnn._tree import serialization, updates
from kdnn._tree.index import Index
from kdnn._tree.locking import LockedIndex
from kdnn._utils import files
from kdnn._validation import as_count, as_real, as_rows, check_choice

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
else:
    ArrayLike = Any

__all__ = ["KDTree", "Neighborhoods", "cKDTree"]

_AS_PYTHON_LISTS = OutputOptions(has_distances=False, is_sorted_by_distance=False, bytes_per_item=56)
_BYTES_PER_PAIR = {"set": 200, "ndarray": 16}


class _LiveIds:
    """ndarray of int64: the ids of the live points, ascending."""

    # Unlike a property, this lets an instance assign its own `ids`, as subclasses of SciPy's tree do.
    def __get__(self, tree: KDTree | None, owner: type) -> Any:
        return self if tree is None else tree._locked_index.read_shared(Index.list_ids)


class KDTree:
    """An exact k-d tree that replaces `scipy.spatial.KDTree`, and can also add and remove points.

    Parameters
    ----------
    data : array_like of shape (n, m)
        The points, which the tree copies. A point's id is its row.
    leafsize, compact_nodes, copy_data, balanced_tree
        Accepted as in SciPy; they have no effect.
    boxsize : float or array_like of shape (m,), optional
        The period of each axis; 0 or less leaves an axis open. Points must lie in `[0, boxsize)`.
    workers : int, optional
        The threads for the build, and the default for every method. None is every core that the process may use,
        capped by `OMP_NUM_THREADS`; -1 ignores that cap.

    Attributes
    ----------
    m : int
        The number of columns.
    leafsize : int
        As given.

    Raises
    ------
    ValueError
        If `data` is not a matrix, or has a value that is not finite or is outside the periodic box.
    TypeError
        If `data` does not hold real numbers.
    MemoryError
        If the tree cannot fit in the available memory.

    Examples
    --------
    >>> tree = KDTree([[2, 3], [5, 4], [9, 6], [4, 7], [8, 1], [7, 2]])
    >>> tree.query([[5, 3], [9, 5]], k=2)[1]
    array([[1, 5],
           [2, 5]])
    """

    ids = _LiveIds()
    """The ids of the live points, ascending."""

    def __init__(
        self,
        data: ArrayLike,
        leafsize: int = 10,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: ArrayLike | None = None,
        *,
        workers: int | None = None,
    ) -> None:
        self.leafsize = as_count(leafsize, "leafsize")
        self._workers = check_workers(workers)
        self._has_boxsize = boxsize is not None
        points = _validation.as_points(data)
        self.m: int = points.shape[1]
        periods = _validation.as_periods(boxsize, self.m)
        self._locked_index = LockedIndex(Index.build(points, periods, get_threads(self._workers, points.size >> 10)))

    @property
    def n(self) -> int:
        """The number of ids issued, those of removed points included."""
        return self._locked_index.read_shared(lambda index: index.id_count)

    @property
    def data(self) -> np.ndarray:
        """A read-only float64 array with a row for each id, made on demand. Removed rows are NaN."""
        return self._locked_index.read_shared(Index.get_data)

    @property
    def mins(self) -> np.ndarray:
        """The minimum of each column over the live points."""
        return self._locked_index.read_shared(Index.compute_extent)[0]

    @property
    def maxes(self) -> np.ndarray:
        """The maximum of each column over the live points."""
        return self._locked_index.read_shared(Index.compute_extent)[1]

    @property
    def boxsize(self) -> np.ndarray | None:
        """The period of each axis, with 0 on an open axis, or None."""
        periods = self._locked_index.index.boxsize
        return periods if self._has_boxsize or periods.any() else None

    def __len__(self) -> int:
        return self._locked_index.read_shared(lambda index: index.point_count)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} points in {self.m} dimensions>"

    def __sizeof__(self) -> int:
        return self._locked_index.index.nbytes

    def _check_options(
        self, p: float, mask: ArrayLike | None, workers: int | None, algorithm: str = "auto"
    ) -> RadiusOptions:
        if algorithm != "auto":
            check_choice(algorithm, "algorithm", ALGORITHMS)
        workers = self._workers if workers is None else check_workers(workers)
        return tuple.__new__(RadiusOptions, (as_real(p, "p", 1), mask, algorithm, workers))

    def query(
        self,
        x: ArrayLike,
        k: Any = 1,
        eps: float = 0,
        p: float = 2,
        distance_upper_bound: float = math.inf,
        workers: int | None = None,
        *,
        mask: ArrayLike | None = None,
        algorithm: str = "auto",
        max_leaves: int | None = None,
        timeout: float | None = None,
    ) -> tuple[Any, Any]:
        """Find the k nearest points to each query, in order of (distance, id).

        Parameters
        ----------
        x : array_like of shape (..., m)
        k : int or list of int
            The number of neighbors, or the ranks to return, counted from 1.
        eps : float
            Allow the k-th distance to be up to 1 + eps times the true one.
        p : float
            The Minkowski distance, from 1 to infinity.
        distance_upper_bound : float
            Find only points that are nearer than this.
        workers : int, optional
            The threads to use. The default is the tree's.
        mask : array_like of bool, shape (n,), optional
            Indexed by id: only points where it is True can be found.
        algorithm : {"auto", "tree", "scan"}
            The engine. It changes the speed, and never an exact result.
        max_leaves, timeout : optional
            Search best bin first, and stop after so many leaves per query or seconds for the call. The result is
            then approximate, though its distances are true ones.

        Returns
        -------
        distances, ids : ndarray of shape (..., k)
            Without the last axis if k is 1. Missing neighbors have the distance inf and the id `n`.

        Raises
        ------
        ValueError
            If `x` is not finite or has the wrong number of columns, or an option is out of range.
        MemoryError
            If the result cannot fit in the available memory.
        """
        count, columns = (k, None) if type(k) is int and k > 0 else _validation.as_ranks(k)
        values, shape = as_rows(x, "x", self.m)
        p, eps = as_real(p, "p", 1), as_real(eps, "eps", 0)
        max_distance = nearest.to_inclusive_bound(as_real(distance_upper_bound, "distance_upper_bound"))
        workers = self._workers if workers is None else check_workers(workers)
        read_shared, result = self._locked_index.read_shared, None
        if algorithm != "auto":
            check_choice(algorithm, "algorithm", ALGORITHMS)
        if mask is max_leaves is timeout is None and algorithm != "scan":
            result = read_shared(small_calls.try_search_nearest, values, count, p, eps, max_distance, workers)
            if result and columns:
                result = result[0].take(columns, 1), result[1].take(columns, 1)
        if result is None:
            max_leaves = None if max_leaves is None else as_count(max_leaves, "max_leaves")
            timeout = None if timeout is None else as_real(timeout, "timeout", 0)
            options = nearest.NearestOptions(p, eps, max_distance, mask, algorithm, max_leaves, timeout, workers)
            result = read_shared(
                nearest.search_ranks if columns else nearest.search_nearest, values, columns or count, options
            )
        distances, ids = result
        shape = (*shape, len(columns)) if columns else shape if count == 1 else (*shape, count)
        return (distances.reshape(shape), ids.reshape(shape)) if shape else (distances.item(), ids[0, 0])

    def query_self(
        self,
        k: Any,
        p: float = 2,
        *,
        mask: ArrayLike | None = None,
        workers: int | None = None,
        algorithm: str = "auto",
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find each live point's k nearest other points.

        Parameters
        ----------
        k, p, mask, workers, algorithm
            As in `query`.

        Returns
        -------
        distances, ids : ndarray of shape (len(tree), k)
            A row for each entry of the attribute `ids`, padded as in `query`.

        Raises
        ------
        ValueError, MemoryError
            As in `query`.
        """
        count, columns = _validation.as_ranks(k)
        options = nearest.NearestOptions(**self._check_options(p, mask, workers, algorithm)._asdict())
        return self._locked_index.read_shared(nearest.search_other_points, count, columns, options)

    def query_within(
        self,
        x: ArrayLike,
        r: ArrayLike,
        p: float = 2,
        *,
        mask: ArrayLike | None = None,
        workers: int | None = None,
        algorithm: str = "auto",
        by_id: bool = False,
    ) -> Neighborhoods:
        """Find the points at most `r` from each query, with their distances.

        Parameters
        ----------
        x : array_like of shape (..., m)
        r : float or array_like of shape (...)
            One radius, or one for each query. A negative radius holds no point.
        p, mask, workers, algorithm
            As in `query`.
        by_id : bool
            Order each list by id instead of by (distance, id).

        Returns
        -------
        Neighborhoods

        Raises
        ------
        ValueError, MemoryError
            As in `query`, or if `r` is NaN or has another shape.
        """
        values, shape = as_rows(x, "x", self.m)
        radii, options = _validation.as_query_radii(r, shape), self._check_options(p, mask, workers, algorithm)
        return self._locked_index.read_shared(
            radius.search_radius, values, radii, radius.BY_ID if by_id else radius.NEAREST_FIRST, options
        )

    def query_ball_point(
        self,
        x: ArrayLike,
        r: ArrayLike,
        p: float = 2,
        eps: float = 0,
        workers: int | None = None,
        return_sorted: bool | None = None,
        return_length: bool = False,
        *,
        mask: ArrayLike | None = None,
        algorithm: str = "auto",
    ) -> Any:
        """Find the ids at most `r` from each query, as Python lists. `query_within` gives arrays, and is faster.

        Parameters
        ----------
        x, r, p, workers, mask, algorithm
            As in `query_within`.
        eps : float
            Widens the radius by a factor of 1 + min(eps, 1e-9).
        return_sorted : bool, optional
            Has no effect: the lists always ascend.
        return_length : bool
            Return only the number of points.

        Returns
        -------
        list or ndarray
            A list for one query, and an object array of lists for many; or integers with `return_length`.

        Raises
        ------
        ValueError, MemoryError
            As in `query_within`.
        """
        values, shape = as_rows(x, "x", self.m)
        radii = _validation.as_query_radii(r, shape)
        radii = radii if type(eps) is int and not eps else radii * _validation.get_radius_factor(eps)
        options = self._check_options(p, mask, workers, algorithm)
        if return_length:
            counts = self._locked_index.read_shared(radius.count_in_radius, values, radii, options)
            return counts.reshape(shape) if shape else counts[0]
        neighborhoods = self._locked_index.read_shared(radius.search_radius, values, radii, _AS_PYTHON_LISTS, options)
        if not shape:
            return neighborhoods.ids.tolist()
        return np.fromiter(to_python_lists(neighborhoods), object, len(values)).reshape(shape)

    def query_box(
        self, low: ArrayLike, high: ArrayLike, *, mask: ArrayLike | None = None, workers: int | None = None
    ) -> Any:
        """Find the points with `low <= point <= high`. Boxes do not wrap around a periodic axis.

        Parameters
        ----------
        low, high : array_like of shape (m,) or (box_count, m)
            The corners, which may be infinite.
        mask, workers
            As in `query`.

        Returns
        -------
        ndarray or Neighborhoods
            Ascending ids: an array for one box, and `Neighborhoods` without distances for several.

        Raises
        ------
        ValueError
            If a corner is NaN, or `low` exceeds `high`.
        """
        corners, is_batch = _validation.as_boxes(low, high, self.m)
        neighborhoods = self._locked_index.read_shared(
            radius.search_boxes, corners, self._check_options(2, mask, workers)
        )
        return neighborhoods if is_batch else neighborhoods.ids

    def query_pairs(
        self,
        r: float,
        p: float = 2,
        eps: float = 0,
        output_type: str = "set",
        *,
        mask: ArrayLike | None = None,
        workers: int | None = None,
    ) -> Any:
        """Find the pairs of ids (i, j), with i < j, whose points are at most `r` apart.

        Parameters
        ----------
        r : float
        p, eps, mask, workers
            As in `query_ball_point`.
        output_type : {"set", "ndarray"}

        Returns
        -------
        set of tuple, or ndarray of shape (pair_count, 2)
            The rows of an array ascend.

        Raises
        ------
        MemoryError
            If the result cannot fit in the available memory. See `iter_pairs`.
        """
        check_choice(output_type, "output_type", tuple(_BYTES_PER_PAIR))
        max_distance, options = (
            as_real(r, "r") * _validation.get_radius_factor(eps),
            self._check_options(p, mask, workers),
        )
        array = self._locked_index.read_shared(pairs.search_pairs, max_distance, _BYTES_PER_PAIR[output_type], options)
        return array if output_type == "ndarray" else output_formats.to_pair_set(array)

    def iter_pairs(
        self, r: float, p: float = 2, *, mask: ArrayLike | None = None, workers: int | None = None
    ) -> Iterator[np.ndarray]:
        """Iterate over the rows of `query_pairs` in bounded memory.

        Parameters
        ----------
        r, p, mask, workers
            As in `query_pairs`.

        Returns
        -------
        iterator of ndarray of shape (j, 2)

        Raises
        ------
        RuntimeError
            During the iteration, if the tree has changed.
        """
        return pairs.iterate_pairs(self._locked_index, as_real(r, "r"), self._check_options(p, mask, workers))

    def _check_other(self, other: Any) -> KDTree:
        if not isinstance(other, KDTree):
            scipy_class: Any = getattr(sys.modules.get("scipy.spatial"), "cKDTree", ())
            if not isinstance(other, scipy_class):
                raise TypeError(
                    f"other must be a KDTree of kdnn or SciPy, not {type(other).__module__}.{type(other).__name__}."
                )
            other = KDTree(other.data, workers=self._workers)
        if other.m != self.m:
            raise ValueError(f"other has {other.m} columns and this tree {self.m}: their dimensionality must agree.")
        return other

    def _search_other(
        self, other: Any, max_distance: float, output: OutputOptions, options: RadiusOptions
    ) -> tuple[Neighborhoods, int]:
        other_index = self._check_other(other)._locked_index
        snapshot = self._locked_index.read_shared(pairs.take_snapshot, options.workers)
        return other_index.read_shared(pairs.search_snapshot, snapshot, max_distance, output, options)

    def query_ball_tree(
        self, other: KDTree, r: float, p: float = 2, eps: float = 0, *, workers: int | None = None
    ) -> list[list[int]]:
        """Find the points of `other` at most `r` from each point of this tree.

        Parameters
        ----------
        other : KDTree
            A tree of kdnn or of SciPy. This tree's periodic box applies to both.
        r : float
        p, eps, workers
            As in `query_ball_point`.

        Returns
        -------
        list of list of int
            Ascending ids of `other`, for each id of this tree.

        Raises
        ------
        TypeError, ValueError
            If `other` is not a tree, or has another number of columns.
        """
        max_distance, options = (
            as_real(r, "r") * _validation.get_radius_factor(eps),
            self._check_options(p, None, workers),
        )
        return to_python_lists(self._search_other(other, max_distance, _AS_PYTHON_LISTS, options)[0])

    def sparse_distance_matrix(
        self,
        other: KDTree,
        max_distance: float,
        p: float = 2,
        output_type: str = "dok_matrix",
        *,
        workers: int | None = None,
    ) -> Any:
        """Compute the distances up to `max_distance` from this tree's points (rows) to those of `other` (columns).

        Parameters
        ----------
        other, p, workers
            As in `query_ball_tree`.
        max_distance : float
        output_type : {"dok_matrix", "coo_matrix", "dok_array", "coo_array", "dict", "ndarray"}

        Returns
        -------
        sparse matrix, dict or ndarray
            An ndarray has records with the fields i, j and v.

        Raises
        ------
        TypeError, ValueError
            As in `query_ball_tree`.
        """
        check_choice(output_type, "output_type", tuple(output_formats.BYTES_PER_MATRIX_ENTRY))
        output = OutputOptions(True, False, output_formats.BYTES_PER_MATRIX_ENTRY[output_type])
        options = self._check_options(p, None, workers)
        neighborhoods, column_count = self._search_other(other, as_real(max_distance, "max_distance"), output, options)
        return output_formats.to_matrix(neighborhoods, column_count, output_type, options.workers)

    def count_neighbors(
        self,
        other: KDTree,
        r: ArrayLike,
        p: float = 2,
        weights: Any = None,
        cumulative: bool = True,
        *,
        workers: int | None = None,
    ) -> Any:
        """Count the pairs, one point from each tree, that are at most `r` apart.

        Parameters
        ----------
        other, p, workers
            As in `query_ball_tree`.
        r : float or array_like of shape (radius_count,)
        weights : tuple of two array_like, or array_like, optional
            Indexed by the ids of this tree and of `other`; either may be None. One array serves for both if
            `other` is this tree. A pair then counts as the product of its weights.
        cumulative : bool
            If False, the radii must ascend, and each counts only the pairs beyond the one before it.

        Returns
        -------
        number or ndarray of the shape of `r`
            Integers, unless there are weights.

        Raises
        ------
        TypeError, ValueError
            As in `query_ball_tree`, or if `r` or `weights` has another shape.
        """
        if weights is not None and not isinstance(weights, tuple) and other is not self:
            raise ValueError("weights must be a tuple of two arrays when two different trees are used.")
        other_index = self._check_other(other)._locked_index
        weight_pair = weights if isinstance(weights, tuple) else (weights, weights)
        radii, options = _validation.as_radii(r, "r"), self._check_options(p, None, workers)
        if radii.ndim > 1 or (not cumulative and (np.diff(radii.ravel()) < 0).any()):
            raise ValueError("r must be one radius or a flat list of them, non-decreasing unless cumulative.")
        snapshot = self._locked_index.read_shared(pairs.take_snapshot, options.workers)
        totals = other_index.read_shared(
            weighted_sums.count_pairs, snapshot, radii.ravel(), weight_pair, cumulative, options
        )
        return totals if radii.ndim else totals.item()

    def insert(self, points: ArrayLike) -> Any:
        """Add points. If this raises, the tree is unchanged.

        Parameters
        ----------
        points : array_like of shape (..., m)

        Returns
        -------
        int or ndarray of shape (...)
            The new ids, which count up from `n`.

        Raises
        ------
        ValueError
            If a coordinate is not finite or is outside the periodic box, or the number of columns differs.
        """
        rows, shape = as_rows(points, "points", self.m)
        self._locked_index.apply_update(insertion := updates.Insertion(rows, self._workers))
        first_id = insertion.first_id or 0
        return np.arange(first_id, first_id + len(rows)).reshape(shape) if shape else np.int64(first_id)

    def remove(self, ids: ArrayLike) -> None:
        """Remove points. If this raises, the tree is unchanged.

        Parameters
        ----------
        ids : int, array_like of int, or set

        Raises
        ------
        KeyError
            If an id is unknown, removed or given twice.
        """
        self._locked_index.apply_update(updates.Removal(_validation.as_ids(ids)[0], self._workers))

    def rebalance(self) -> None:
        """Rebuild the tree, which makes it as compact and fast as a new one. No exact result depends on this."""
        self._locked_index.apply_update(updates.Rebalancing(self._workers))

    def points(self, ids: ArrayLike) -> np.ndarray:
        """Return the coordinates of live points.

        Parameters
        ----------
        ids : int or array_like of int

        Returns
        -------
        ndarray of float64, shape (..., m)

        Raises
        ------
        KeyError
            If an id is unknown or removed.
        """
        flat_ids, shape = _validation.as_ids(ids)
        return self._locked_index.read_exclusively(updates.find_points, flat_ids).reshape(*shape, self.m)

    def save(self, path: files.FilePath) -> None:
        """Write the tree to one file. An earlier file is replaced only by a complete one.

        Parameters
        ----------
        path : str or path-like
            Used as it is, with no suffix added.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        arrays = self._locked_index.read_shared(serialization.to_arrays, self._workers)
        files.save_archive(path, "tree", serialization.FORMAT_VERSION, arrays)

    @classmethod
    def load(cls, path: files.FilePath, *, workers: int | None = None) -> Self:
        """Read a tree that `save` wrote.

        Parameters
        ----------
        path : str or path-like
        workers : int, optional
            As in the constructor.

        Returns
        -------
        KDTree

        Raises
        ------
        ValueError
            If the file is damaged, of a newer format, or not a tree.
        """
        tree, attributes = cls.__new__(cls), {"leafsize": 10, "_workers": check_workers(workers), "_has_boxsize": False}
        with files.open_archive(path, "tree", serialization.FORMAT_VERSION) as (version, arrays):
            tree.__setstate__((version, arrays, attributes))
        return tree

    def __getstate__(self) -> tuple[int, dict[str, np.ndarray], dict[str, Any]]:
        attributes = {name: value for name, value in vars(self).items() if name != "_locked_index"}
        arrays = self._locked_index.read_shared(serialization.to_arrays, self._workers)
        return serialization.FORMAT_VERSION, arrays, attributes

    def __setstate__(self, state: tuple[int, dict[str, np.ndarray], dict[str, Any]]) -> None:
        version, arrays, attributes = state
        if version > serialization.FORMAT_VERSION:
            raise ValueError(f"This tree was pickled in the newer format version {version}. Upgrade kdnn.")
        vars(self).update(attributes)
        self._locked_index = LockedIndex(serialization.from_arrays(arrays, self._workers))
        self.m = self._locked_index.index.tree.dimension_count


cKDTree = KDTree


def read_index[Result](tree: KDTree, function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(index, *arguments)` while no update runs. This is how other layers of kdnn reach the index."""
    return tree._locked_index.read_shared(function, *arguments)
