"""Neighbors without targets: the searcher, the transformers and the graph functions."""

from typing import Any, Self

import numpy as np
import sklearn.neighbors
from sklearn.neighbors._base import NeighborsBase

from kdnn._neighborhoods import from_matrices
from kdnn.neighbors._base import KNeighborsMixin, NeighborsMixin, RadiusNeighborsMixin, check_mode


class _UnsupervisedMixin(NeighborsMixin):
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of X.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            Or a tree or a fitted estimator of kdnn or scikit-learn, whose metric then applies.
        y : None
            Ignored.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, or `X` is empty or not finite.
        """
        return self._fit(X)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add training rows.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `X` has other columns than before, or the metric is "precomputed".
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        self._add_rows(self._validate_input(X, reset=False))
        return self


class NearestNeighbors(_UnsupervisedMixin, KNeighborsMixin, RadiusNeighborsMixin, sklearn.neighbors.NearestNeighbors):
    """Searches for neighbors; replaces `sklearn.neighbors.NearestNeighbors`.

    Parameters
    ----------
    n_neighbors : int
        The default of `kneighbors`.
    radius : float
        The default of `radius_neighbors`.
    algorithm, leaf_size
        Matter only for a metric that runs on scikit-learn.
    metric : str or callable
        Any of scikit-learn's.
    p : float
        The exponent of the Minkowski metric.
    metric_params : dict, optional
    n_jobs : int, optional
        The number of threads. None is every core, capped by `OMP_NUM_THREADS`.

    Attributes
    ----------
    effective_metric_ : str or callable
    effective_metric_params_ : dict
    n_features_in_, n_samples_fit_ : int
    feature_names_in_ : ndarray
        Only after fitting on a data frame.
    """


class _TransformerMixin(_UnsupervisedMixin):
    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


class KNeighborsTransformer(_TransformerMixin, KNeighborsMixin, sklearn.neighbors.KNeighborsTransformer):
    """Transforms rows to a graph of their nearest training rows; replaces scikit-learn's class of this name.

    Parameters
    ----------
    mode : {"distance", "connectivity"}
        A graph of distances has one more neighbor, since each training row is its own nearest.
    n_neighbors, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, n_samples_fit_
        As in `NearestNeighbors`.
    """


class RadiusNeighborsTransformer(_TransformerMixin, RadiusNeighborsMixin, sklearn.neighbors.RadiusNeighborsTransformer):
    """Transforms rows to a graph of the training rows within a radius; replaces scikit-learn's class of this name.

    Parameters
    ----------
    mode : {"distance", "connectivity"}
    radius, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, n_samples_fit_
        As in `NearestNeighbors`.
    """


def _fit_graph_model(X: Any, mode: str, include_self: Any, n_jobs: int | None, **metric: Any) -> tuple[Any, Any]:
    """Return a fitted estimator and the rows to query it with."""
    check_mode(mode)
    if not isinstance(include_self, bool | np.bool_) and include_self != "auto":
        raise ValueError(f"include_self must be True, False or 'auto', not {include_self!r}.")
    for name, value in metric.items() if isinstance(X, NeighborsBase) else ():
        if value is not getattr(X, name) and value != getattr(X, name):
            raise ValueError(
                f"Got {value} for {name}, while the estimator has {getattr(X, name)} for the same parameter."
            )
    model = X if isinstance(X, NearestNeighbors) else NearestNeighbors(n_jobs=n_jobs, **metric).fit(X)
    model._require_fitted()
    has_self = mode == "connectivity" if include_self == "auto" else include_self
    return model, model._training_set.get_rows() if has_self else None


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Compute the graph of each row's nearest rows.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features), or a fitted estimator
    n_neighbors : int
    mode : {"connectivity", "distance"}
        Whether the entries are ones or distances.
    metric, p, metric_params, n_jobs
        As in `NearestNeighbors`.
    include_self : bool or "auto"
        Whether a row counts among its neighbors. "auto" is True for "connectivity".

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Raises
    ------
    ValueError
        If a parameter is invalid, or differs from that of the estimator `X`.
    """
    model, rows = _fit_graph_model(X, mode, include_self, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return model._to_graph(from_matrices(*model._find_nearest(rows, n_neighbors)), mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Compute the graph of the rows at most `radius` from each row.

    Parameters
    ----------
    X, mode, metric, p, metric_params, include_self, n_jobs
        As in `kneighbors_graph`.
    radius : float

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)

    Raises
    ------
    ValueError
        As in `kneighbors_graph`.
    """
    model, rows = _fit_graph_model(X, mode, include_self, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return model._to_graph(model._find_within(rows, radius, mode == "distance", False), mode)
