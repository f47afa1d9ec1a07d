"""kdnn's tree behind the interfaces of `sklearn.neighbors.KDTree` and `BallTree`."""

import copyreg
import functools
import math
from typing import Any, Self

import numpy as np
import sklearn.neighbors
from sklearn.metrics import DistanceMetric
from sklearn.neighbors._kd_tree import kernel_norm
from sklearn.utils import check_array

from kdnn import _validation, kdtree
from kdnn._kernels.collectors.density import KERNEL_NAMES
from kdnn._learning.searcher import TreeSearcher
from kdnn._neighborhoods import split_into_arrays
from kdnn._pickle_migrations import migrate_tree_state
from kdnn._search.radius import BY_ID, IDS_ONLY, NEAREST_FIRST
from kdnn._search.weighted_sums import DensityOptions, compute_log_kernel_sums
from kdnn.neighbors._training_set import TrainingSet, as_feature_rows, resolve_metric

# Bound now, since a program may later assign kdnn's classes to these names.
SKLEARN_TREES = _SklearnKDTree, _SklearnBallTree = sklearn.neighbors.KDTree, sklearn.neighbors.BallTree


def describe_tree(tree: Any) -> dict[str, Any]:
    """Return the constructor arguments of one of scikit-learn's trees."""
    metric = next(value for value in tree.__getstate__() if isinstance(value, DistanceMetric))
    return {"X": np.asarray(tree.data), "metric": metric}


def _as_matrix(X: Any) -> np.ndarray:
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiu"
    return X if is_matrix and np.isfinite(X).all() else check_array(X)


def _compute_log_normalization(bandwidth: float, dimension_count: int, kernel: str) -> float:
    value = kernel_norm(bandwidth, dimension_count, kernel, return_log=True)
    if not math.isnan(value):
        return value
    # scikit-learn's formula for the cosine kernel is NaN in some dimensions. The ratio to the tophat is an integral.
    from scipy.integrate import quad

    ratio = dimension_count * quad(lambda r: r ** (dimension_count - 1) * math.cos(math.pi * r / 2), 0, 1)[0]
    return kernel_norm(bandwidth, dimension_count, "tophat", return_log=True) - math.log(ratio)


class BinaryTreeMixin:
    """Overrides the searches and attributes of scikit-learn's trees, whose arrays and counters stay empty."""

    valid_metrics: list[str]
    _reference_class: type

    def __init__(
        self, X: Any, leaf_size: int = 40, metric: Any = "minkowski", sample_weight: Any = None, **kwargs: Any
    ) -> None:
        self._leaf_size = _validation.as_count(leaf_size, "leaf_size")
        rows = _as_matrix(X)
        self._metric, self._metric_parameters = metric, kwargs = resolve_metric(metric, kwargs)
        self.n_features_in_ = rows.shape[1]
        if kwargs or metric not in ("minkowski", "euclidean"):
            # This raises scikit-learn's errors for a metric or its parameters.
            self._reference_class(np.ones((1, rows.shape[1])), metric=metric, **kwargs)
        options = {"algorithm": "ball_tree", "leaf_size": leaf_size, "metric": metric, "metric_params": kwargs}
        if metric == "pyfunc":
            options |= {"metric": DistanceMetric.get_metric(metric, **kwargs), "metric_params": None}
        self._training_set = TrainingSet.build(rows, metric, kwargs, options | {"p": None}, None)
        self._weights = None if sample_weight is None else np.array(sample_weight, np.float64)
        if self._weights is not None and self._weights.shape != rows.shape[:1]:
            raise ValueError(f"sample_weight has shape {self._weights.shape}, but X has {len(rows)} rows.")

    @classmethod
    def from_training_set(cls, training_set: TrainingSet, metric: Any, parameters: dict[str, Any]) -> Self:
        tree = cls.__new__(cls)
        tree._training_set, tree._metric, tree._metric_parameters = training_set, metric, parameters
        tree._leaf_size, tree._weights, tree.n_features_in_ = 40, None, training_set.get_rows().shape[1]
        return tree

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("data", "_reference")}
        return state | {"_training_set": self._training_set.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_tree_state(state))
        self._training_set = TrainingSet.from_state(vars(self)["_training_set"])

    @functools.cached_property
    def data(self) -> np.ndarray:
        """The points, as a read-only float64 array."""
        rows = np.asarray(self._training_set.get_rows(), np.float64).view()
        rows.setflags(write=False)
        return rows

    @property
    def sample_weight(self) -> np.ndarray | None:
        """The weight of each point in `kernel_density`, or None."""
        return self._weights

    @property
    def sum_weight(self) -> float:
        """The sum of `sample_weight`, or the number of points."""
        return float(len(self._training_set.searcher) if self._weights is None else self._weights.sum())

    @functools.cached_property
    def _reference(self) -> Any:
        return _SklearnBallTree(
            self.data.copy(), self._leaf_size, self._metric, self._weights, **self._metric_parameters
        )

    def get_arrays(self) -> tuple[np.ndarray, ...]:
        """Build scikit-learn's tree of the same points, and return its arrays.

        Returns
        -------
        data, indices, node_data, node_bounds : ndarray
        """
        arguments = self.data.copy(), self._leaf_size, self._metric, self._weights
        return self._reference_class(*arguments, **self._metric_parameters).get_arrays()

    def _get_effective_metric(self) -> tuple[Any, dict[str, Any]]:
        return self._metric, dict(self._metric_parameters)

    def _validate_queries(self, X: Any) -> np.ndarray:
        rows = _as_matrix(X)
        if rows.shape[1] != self.n_features_in_:
            raise ValueError("query data dimension must match training data dimension")
        return as_feature_rows(rows, self._training_set.dtype)

    def query(
        self,
        X: Any,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find the k nearest points to each query, in order of (distance, row).

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features)
        k : int
        return_distance : bool
        dualtree, breadth_first, sort_results : bool
            Accepted as in scikit-learn; they have no effect.

        Returns
        -------
        distances, indices : ndarray of shape (n_queries, k)
            Only `indices` if `return_distance` is False.

        Raises
        ------
        ValueError
            If `X` is not finite or has another number of columns, or k exceeds the number of points.
        """
        rows, k, searcher = self._validate_queries(X), _validation.as_count(k, "k"), self._training_set.searcher
        if k > len(searcher):
            raise ValueError("k must be less than or equal to the number of training points")
        result = searcher.find_nearest(rows, k, None)
        return result if return_distance else result[1]

    def query_radius(
        self, X: Any, r: Any, return_distance: bool = False, count_only: bool = False, sort_results: bool = False
    ) -> Any:
        """Find the points at most `r` from each query.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features)
        r : float or array_like of shape (n_queries,)
        return_distance, count_only : bool
        sort_results : bool
            Order each list by (distance, row) instead of by row.

        Returns
        -------
        ndarray, or a pair of them
            Counts, or an object array of indices, or that and then an object array of distances.

        Raises
        ------
        ValueError
            If `X` or `r` has the wrong shape, or the flags contradict each other.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True")
        rows, searcher = self._validate_queries(X), self._training_set.searcher
        radii = _validation.as_query_radii(r, rows.shape[:1])
        if count_only and type(searcher) is TreeSearcher:
            mapped_rows, embedding = searcher.map_rows(rows, None), searcher.embedding
            mapped_radii = embedding.to_mapped_radii(radii)
            return searcher.tree.query_ball_point(mapped_rows, mapped_radii, embedding.p, return_length=True)
        output = (NEAREST_FIRST if sort_results else BY_ID) if return_distance else IDS_ONLY
        lists = searcher.find_within(rows, radii, output, None)
        if count_only:
            return np.diff(lists.offsets)
        ids = split_into_arrays(lists.ids, lists.offsets)
        return (ids, split_into_arrays(lists.distances, lists.offsets)) if return_distance else ids

    def two_point_correlation(self, X: Any, r: Any, dualtree: bool = False) -> np.ndarray:
        """Count the pairs of a query and a point that are at most `r` apart.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features)
        r : float or array_like of shape (n_radii,)
        dualtree : bool
            Has no effect.

        Returns
        -------
        ndarray of int64, shape (n_radii,)
        """
        rows, searcher = self._validate_queries(X), self._training_set.searcher
        if type(searcher) is not TreeSearcher:
            # scikit-learn returns the counts in ascending order of the radii.
            return self._reference.two_point_correlation(rows, r)[np.argsort(np.argsort(r, axis=None))]
        radii = searcher.embedding.to_mapped_radii(np.atleast_1d(_validation.as_radii(r, "r")))
        return kdtree.KDTree(searcher.map_rows(rows, None)).count_neighbors(searcher.tree, radii, searcher.embedding.p)

    def kernel_density(
        self,
        X: Any,
        h: float,
        kernel: str = "gaussian",
        atol: float = 0,
        rtol: float = 1e-8,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> np.ndarray:
        """Sum a normalized kernel of the distance over the points, each times its `sample_weight`.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features)
        h : float
            The bandwidth.
        kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}
        atol, rtol : float
            The error is at most `atol + rtol * density`. Larger values are faster.
        breadth_first : bool
            Has no effect.
        return_log : bool
            Return the logarithm, which does not underflow far from the points.

        Returns
        -------
        ndarray of shape (n_queries,)

        Raises
        ------
        ValueError
            If the kernel is unknown, `h` is not positive, or a weight is negative.
        """
        if kernel not in KERNEL_NAMES:
            raise ValueError(f"kernel = '{kernel}' not recognized")
        rows, searcher, weights = self._validate_queries(X), self._training_set.searcher, self._weights
        if type(searcher) is not TreeSearcher:
            return self._reference.kernel_density(rows, h, kernel, atol, rtol, breadth_first, return_log)
        if not 0 < (h := _validation.as_real(h, "h")) < math.inf:
            raise ValueError(f"h must be positive and finite, not {h}.")
        if weights is not None and not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
            raise ValueError("sample_weight must be finite and not negative, and at least one weight must be positive.")
        log_normalization, atol = (
            _compute_log_normalization(h, rows.shape[1], kernel),
            _validation.as_real(atol, "atol", 0),
        )
        options = DensityOptions(
            kernel=kernel,
            bandwidth=h,
            log_absolute_tolerance=math.log(atol) - log_normalization if atol else -math.inf,
            relative_tolerance=_validation.as_real(rtol, "rtol", 0),
            is_great_circle=searcher.embedding.kind == "haversine",
            p=float(searcher.embedding.p),
            workers=None,
        )
        mapped_rows = searcher.map_rows(rows, None)
        log_sums = kdtree.read_index(searcher.tree, compute_log_kernel_sums, mapped_rows, weights, options)
        return log_sums + log_normalization if return_log else np.exp(log_sums + log_normalization)


class KDTree(BinaryTreeMixin, _SklearnKDTree):  # type: ignore[misc,valid-type]
    """Replaces `sklearn.neighbors.KDTree`.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features)
    leaf_size : int
        Has no effect.
    metric : str or DistanceMetric
        One of `valid_metrics`.
    sample_weight : array_like of shape (n_samples,), optional
        The weights in `kernel_density`.
    **kwargs
        The parameters of the metric.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_features)
    valid_metrics : list of str

    Raises
    ------
    ValueError
        If `X` is empty or not finite, or the metric is not valid.
    """

    _reference_class = _SklearnKDTree


class BallTree(BinaryTreeMixin, _SklearnBallTree):  # type: ignore[misc,valid-type]
    """Replaces `sklearn.neighbors.BallTree`. Minkowski, seuclidean, mahalanobis and haversine run on a k-d tree.

    Parameters
    ----------
    X, leaf_size, metric, sample_weight, **kwargs
        As in `KDTree`. `metric` may also be a function.

    Attributes
    ----------
    data : ndarray of shape (n_samples, n_features)
    valid_metrics : list of str

    Raises
    ------
    ValueError
        If `X` is empty or not finite, or the metric is not valid.
    """

    _reference_class = _SklearnBallTree
