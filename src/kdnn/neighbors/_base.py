"""What the estimators share: validation, fitting and the search methods.

Each estimator derives from these mixins and then from scikit-learn's class of the same name, which supplies the
parameters, the tags and whatever is built on `_fit`, `kneighbors` and `radius_neighbors`.
"""

import functools
import numbers
from typing import Any, Self

import joblib
import numpy as np
import scipy.sparse
import sklearn
from sklearn.neighbors import NearestNeighbors
from sklearn.neighbors._base import NeighborsBase
from sklearn.utils.validation import check_is_fitted, validate_data

from kdnn._learning.searcher import TreeSearcher
from kdnn._neighborhoods import Neighborhoods, from_matrices, split_into_arrays
from kdnn._pickle_migrations import migrate_estimator_state
from kdnn._search.radius import BY_ID, IDS_ONLY, NEAREST_FIRST, OutputOptions
from kdnn._validation import as_query_radii
from kdnn.neighbors._training_set import TrainingSet, as_feature_rows
from kdnn.neighbors._trees import SKLEARN_TREES, BallTree, BinaryTreeMixin, describe_tree

SOURCE_TYPES = (NeighborsBase, *SKLEARN_TREES)

_SEARCH_PARAMETERS = ("algorithm", "leaf_size", "metric", "p", "metric_params", "n_jobs")
_HASHABLE_TYPES = frozenset({str, int, float, bool, type(None)})
_CACHED_PROPERTIES = ("_fit_X", "_y", "_tree")
_MAX_VALIDATED_COUNT = 256
_validated_metrics: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}


def is_plain_matrix(X: Any) -> bool:
    """Return True for an array that scikit-learn's slower validation would pass on unchanged."""
    if type(X) is not np.ndarray or X.ndim != 2 or not X.size or X.dtype.kind not in "fiu":
        return False
    return X.dtype.kind != "f" or bool(
        np.isfinite(X).all() if X.size < 1 << 16 else np.isfinite([X.min(), X.max()]).all()
    )


class NeighborsMixin:
    n_neighbors: Any
    radius: Any
    algorithm: str
    metric: Any
    n_jobs: int | None
    n_features_in_: int
    _parameter_constraints: dict[str, Any]
    _validate_params: Any

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_training_set")

    def _require_fitted(self) -> None:
        # scikit-learn's check takes longer than predicting a row.
        if not hasattr(self, "_training_set"):
            check_is_fitted(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _CACHED_PROPERTIES}
        return state | ({"_training_set": self._training_set.to_state()} if "_training_set" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_estimator_state(state))
        if "_training_set" in vars(self):
            self._training_set = TrainingSet.from_state(vars(self)["_training_set"])

    # scikit-learn reads these three when it is fitted on this estimator, and model exporters read the first.
    @functools.cached_property
    def _fit_X(self) -> Any:
        return self._training_set.get_rows()

    @functools.cached_property
    def _tree(self) -> Any:
        searcher = self._training_set.searcher
        if not isinstance(searcher, TreeSearcher):
            return searcher.model._tree
        return BallTree.from_training_set(self._training_set.create_copy(), *self._get_effective_metric())

    @property
    def _fit_method(self) -> str:
        searcher = self._training_set.searcher
        return "ball_tree" if isinstance(searcher, TreeSearcher) else searcher.model._fit_method

    def _get_effective_metric(self) -> tuple[Any, dict[str, Any]]:
        return self.effective_metric_, self.effective_metric_params_

    def _get_workers(self) -> int | None:
        if self.n_jobs is None or self.n_jobs >= 1 or self.n_jobs == -1:
            return self.n_jobs
        return joblib.effective_n_jobs(self.n_jobs)

    def _validate_input(self, X: Any, y: Any = "no_validation", reset: bool = True, **options: Any) -> Any:
        is_plain = self.metric != "precomputed" and "feature_names_in_" not in vars(self) and is_plain_matrix(X)
        if is_plain and (reset or X.shape[1] == self.n_features_in_):
            is_unsupervised = isinstance(y, str) and y == "no_validation"
            if is_unsupervised or (type(y) is np.ndarray and y.shape == X.shape[:1] and is_plain_matrix(y[None])):
                self.n_features_in_ = X.shape[1]
                return X if is_unsupervised else (X, y)
        # Converting a precomputed graph would hide a format that drops explicit zeros, which scikit-learn rejects.
        sparse_format = X.format if self.metric == "precomputed" and scipy.sparse.issparse(X) and not reset else "csr"
        finite = "allow-nan" if self.metric == "nan_euclidean" else True
        return validate_data(self, X, y, reset=reset, accept_sparse=sparse_format, ensure_all_finite=finite, **options)

    def _validate_queries(self, X: Any) -> Any:
        self._require_fitted()
        if self.algorithm in ("kd_tree", "ball_tree") and scipy.sparse.issparse(X) and self._fit_method != "brute":
            raise ValueError(f"{self.algorithm} does not work with sparse matrices. Set algorithm='auto'.")
        return None if X is None else as_feature_rows(self._validate_input(X, reset=False), self._training_set.dtype)

    def _get_search_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SEARCH_PARAMETERS}

    def _validate_metric(self, column_count: int) -> tuple[Any, dict[str, Any]]:
        """Return the effective metric. Fitting scikit-learn's estimator on one row raises its errors."""
        values = [getattr(self, name, None) for name in self._parameter_constraints]
        is_cacheable = _HASHABLE_TYPES.issuperset(map(type, values))
        key = (type(self), *values, *map(type, values))
        if is_cacheable and (cached := _validated_metrics.get(key)):
            return cached[0], dict(cached[1])
        self._validate_params()
        row = np.ones((1, 1 if self.metric == "precomputed" else column_count))
        model = NearestNeighbors(**self._get_search_parameters()).fit(row)
        if is_cacheable and len(_validated_metrics) < _MAX_VALIDATED_COUNT:
            _validated_metrics[key] = model.effective_metric_, dict(model.effective_metric_params_)
        return model.effective_metric_, model.effective_metric_params_

    def _set_training_set(self, training_set: TrainingSet) -> None:
        self._training_set, self.n_samples_fit_ = training_set, len(training_set.searcher)
        for name in _CACHED_PROPERTIES:
            vars(self).pop(name, None)

    def _fit_rows(self, rows: Any) -> None:
        metric, parameters = self._validate_metric(rows.shape[1])
        options = self._get_search_parameters()
        self._set_training_set(TrainingSet.build(rows, metric, parameters, options, self._get_workers()))
        self.effective_metric_, self.effective_metric_params_ = metric, parameters

    def _fit_source(self, source: Any) -> None:
        """Fit on a tree or a fitted estimator of either library. Its metric applies, unless it has no tree."""
        if isinstance(source, NeighborsBase):
            check_is_fitted(source)
            if not isinstance(source, NeighborsMixin) and source._tree is None:
                self._fit_rows(self._validate_input(source._fit_X))
                return
            source = source if isinstance(source, NeighborsMixin) else source._tree
        if not isinstance(source, NeighborsMixin | BinaryTreeMixin):
            source = BallTree(**describe_tree(source))
        self._validate_metric(source.n_features_in_)
        self._set_training_set(source._training_set.create_copy())
        self.effective_metric_, self.effective_metric_params_ = source._get_effective_metric()
        self.n_features_in_ = source.n_features_in_
        vars(self).pop("feature_names_in_", None)
        if "feature_names_in_" in vars(source):
            self.feature_names_in_ = source.feature_names_in_

    def _fit(self, X: Any, y: Any = None) -> Self:
        if isinstance(X, SOURCE_TYPES):
            self._fit_source(X)
        else:
            self._fit_rows(self._validate_input(X))
        return self

    def _add_rows(self, rows: Any) -> None:
        self._training_set.add_rows(rows, self._get_workers())
        self._set_training_set(self._training_set)

    def _count_queries(self, rows: Any) -> int:
        return self.n_samples_fit_ if rows is None else rows.shape[0]

    def _to_graph(self, neighborhoods: Neighborhoods, mode: str) -> Any:
        values = neighborhoods.distances if mode == "distance" else np.ones(len(neighborhoods.ids))
        is_array = sklearn.get_config().get("sparse_interface") == "sparray"
        graph_class = scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix
        return graph_class(
            (values, neighborhoods.ids, neighborhoods.offsets), (len(neighborhoods), self.n_samples_fit_)
        )


def check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead')


class KNeighborsMixin(NeighborsMixin):
    def _check_neighbor_count(self, rows: Any, k: Any) -> int:
        """Return the number of neighbors that each of `rows` can have."""
        if type(k) is not int or k <= 0:
            if not isinstance(k, numbers.Real) or k <= 0:
                raise (ValueError if isinstance(k, numbers.Real) else TypeError)(f"Expected n_neighbors > 0. Got {k}")
            if not isinstance(k, numbers.Integral):
                raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        available_count = self.n_samples_fit_ - (rows is None)
        if int(k) > available_count:
            raise ValueError(
                f"Expected n_neighbors {'<' if rows is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}, n_samples = {self._count_queries(rows)}"
            )
        return available_count

    def _find_nearest(self, rows: Any, n_neighbors: Any) -> tuple[np.ndarray, np.ndarray]:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        self._check_neighbor_count(rows, k)
        return self._training_set.searcher.find_nearest(rows, int(k), self._get_workers())

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find each row's nearest training rows, in order of (distance, row).

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features), optional
            Without it, find each training row's nearest other rows.
        n_neighbors : int, optional
            The default is the estimator's.
        return_distance : bool

        Returns
        -------
        distances, indices : ndarray of shape (n_queries, n_neighbors)
            Only `indices` if `return_distance` is False.

        Raises
        ------
        ValueError
            If `X` is not finite or has other columns than in `fit`, or there are fewer than `n_neighbors` rows.
        """
        result = self._find_nearest(self._validate_queries(X), n_neighbors)
        return result if return_distance else result[1]

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Return the result of `kneighbors` as a graph.

        Parameters
        ----------
        X, n_neighbors
            As in `kneighbors`.
        mode : {"connectivity", "distance"}
            Whether the entries are ones or distances.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit)
        """
        check_mode(mode)
        return self._to_graph(from_matrices(*self.kneighbors(X, n_neighbors)), mode)


class RadiusNeighborsMixin(NeighborsMixin):
    def _find_within(self, rows: Any, radius: Any, has_distances: bool, sort_results: bool) -> Neighborhoods:
        radii = as_query_radii(self.radius if radius is None else radius, (self._count_queries(rows),))
        output: OutputOptions = (NEAREST_FIRST if sort_results else BY_ID) if has_distances else IDS_ONLY
        return self._training_set.searcher.find_within(rows, radii, output, self._get_workers())

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the training rows at most `radius` from each row.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features), optional
            Without it, find the other rows near each training row.
        radius : float or array_like of shape (n_queries,), optional
            The default is the estimator's.
        return_distance : bool
        sort_results : bool
            Order each list by (distance, row) instead of by row.

        Returns
        -------
        distances, indices : ndarray of shape (n_queries,) that holds arrays
            Only `indices` if `return_distance` is False.

        Raises
        ------
        ValueError
            If `X` is not finite or has other columns than in `fit`.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        lists = self._find_within(self._validate_queries(X), radius, return_distance, sort_results)
        ids = split_into_arrays(lists.ids, lists.offsets)
        return (split_into_arrays(lists.distances, lists.offsets), ids) if return_distance else ids

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return the result of `radius_neighbors` as a graph.

        Parameters
        ----------
        X, radius, sort_results
            As in `radius_neighbors`.
        mode : {"connectivity", "distance"}
            Whether the entries are ones or distances.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit)
        """
        check_mode(mode)
        rows = self._validate_queries(X)
        return self._to_graph(self._find_within(rows, radius, mode == "distance", sort_results), mode)
