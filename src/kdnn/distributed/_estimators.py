"""Classification and regression on the distributed tree. Each target is shuffled with its point."""

import functools
from collections.abc import Callable
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from kdnn import _validation
from kdnn._learning.aggregation import TIE_RULES, WeightedMean, WeightedVote
from kdnn._learning.labels import compute_class_weights, find_class_indices
from kdnn._learning.scoring import compute_r_squared
from kdnn._learning.searcher import check_complete
from kdnn._learning.weighting import WEIGHTINGS, WeightedNeighbors, count_required_neighbors, weigh_nearest
from kdnn.distributed._tree import KDTree, as_dask_array, assemble_array

type Aggregate = Callable[[np.ndarray, WeightedNeighbors], np.ndarray]


def _predict_chunk(
    result: list[np.ndarray], point_count: int, k: int, weights: Any, aggregate: Aggregate
) -> np.ndarray:
    distances, ids, targets = result
    check_complete(ids, point_count)
    # Each neighbor carries its target, so its index in `targets` serves as its id.
    return aggregate(targets.ravel(), weigh_nearest(weights, distances, np.arange(ids.size).reshape(ids.shape), k, 1))


def _check_targets(chunk: np.ndarray, block_info: Any = None) -> np.ndarray:
    targets = _validation.as_contiguous(_validation.as_numbers(chunk, "y"), np.float64)
    _validation.check_finite(targets[:, None], "y", block_info[0]["array-location"][0][0])
    return targets


def _count_classes(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if chunk.dtype.kind not in "iubUS" and len(chunk):
        check_classification_targets(chunk)
    return np.unique(chunk, return_counts=True)


def _count_votes(
    labels: np.ndarray, neighbors: WeightedNeighbors, classes: np.ndarray | None, class_weights: np.ndarray, ties: str
) -> np.ndarray:
    """Return the winners among `classes`, or the probabilities if that is None."""
    vote = WeightedVote(labels, class_weights, ties)
    return vote.predict_probabilities(neighbors, 1) if classes is None else classes[vote.predict(neighbors, 1)]


def _compute_means(targets: np.ndarray, neighbors: WeightedNeighbors) -> np.ndarray:
    return WeightedMean(targets).predict(neighbors, 1)


def _as_targets(y: Any, X: da.Array) -> da.Array:
    targets = as_dask_array(y)
    if targets.shape != X.shape[:1] or not targets.size:
        raise ValueError(f"y must hold one value for each row of X, but the shapes are {targets.shape} and {X.shape}.")
    return targets


class _BaseEstimator(BaseEstimator):
    def __init__(
        self, n_neighbors: int = 5, *, weights: Any = "uniform", p: float = 2, cells: int | None = None
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.p = p
        self.cells = cells

    def _encode_targets(self, y: da.Array) -> da.Array:
        raise NotImplementedError

    def _validate_input(self, X: Any, reset: bool) -> da.Array:
        """scikit-learn checks the feature names and count, on a frame or array without rows."""
        array = as_dask_array(X)
        if array.ndim == 2:
            header = pd.DataFrame(columns=list(X.columns)) if hasattr(X, "columns") else np.empty((0, array.shape[1]))
            validate_data(self, header, reset=reset, skip_check_array=True)
        return array

    def fit(self, X: Any, y: Any) -> Self:
        """Build the distributed tree.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_samples, n_features)
        y : Dask array or series of shape (n_samples,)
            In any chunks.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, a value is not finite, or the lengths differ.
        """
        _validation.as_count(self.n_neighbors, "n_neighbors")
        _validation.as_real(self.p, "p", 1)
        if not callable(self.weights):
            _validation.check_choice(self.weights, "weights", WEIGHTINGS)
        rows = self._validate_input(X, reset=True)
        self.tree_ = KDTree(rows, self.cells, _targets=self._encode_targets(_as_targets(y, rows)))
        self.n_samples_fit_ = self.tree_.n
        return self

    def _predict_lazily(self, X: Any, aggregate: Aggregate, trailing_shape: tuple[int, ...], dtype: Any) -> da.Array:
        k, point_count = self.n_neighbors, self.n_samples_fit_
        if k > point_count:
            raise ValueError(
                f"Expected n_neighbors <= n_samples_fit, but n_neighbors = {k}, n_samples_fit = {point_count}."
            )
        required_count = count_required_neighbors(self.weights, k, point_count)
        queries, results = self.tree_._search_nearest(self._validate_input(X, reset=False), required_count, self.p)
        predict = functools.partial(
            _predict_chunk, point_count=point_count, k=k, weights=self.weights, aggregate=aggregate
        )
        return assemble_array(results, queries, predict, trailing_shape, dtype)


class KNeighborsClassifier(ClassifierMixin, _BaseEstimator):
    """`kdnn.neighbors.KNeighborsClassifier` for Dask arrays, under a Minkowski distance.

    Parameters
    ----------
    n_neighbors, weights, p, ties, class_weight
        As in `kdnn.neighbors.KNeighborsClassifier`.
    cells : int, optional
        As in `KDTree`.

    Attributes
    ----------
    classes_ : ndarray
    tree_ : KDTree
    n_features_in_, n_samples_fit_ : int
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        p: float = 2,
        ties: str = "first",
        class_weight: Any = None,
        cells: int | None = None,
    ) -> None:
        super().__init__(n_neighbors, weights=weights, p=p, cells=cells)
        self.ties = ties
        self.class_weight = class_weight

    def _encode_targets(self, y: da.Array) -> da.Array:
        _validation.check_choice(self.ties, "ties", TIE_RULES)
        chunk_counts = dask.compute(*map(dask.delayed(_count_classes), y.to_delayed()))
        labels, counts = map(np.concatenate, zip(*chunk_counts, strict=True))
        self.classes_, indices = np.unique(labels, return_inverse=True)
        self._class_weights = compute_class_weights(self.class_weight, self.classes_, np.bincount(indices, counts))
        encoded = y.map_blocks(functools.partial(find_class_indices, self.classes_), meta=np.zeros(0, np.int64))
        return encoded.astype(np.min_scalar_type(len(self.classes_)))

    def predict(self, X: Any) -> da.Array:
        """Predict each row's class, lazily.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_queries, n_features)

        Returns
        -------
        Dask array of shape (n_queries,)

        Raises
        ------
        ValueError
            If the columns differ from those in `fit`.
        """
        check_is_fitted(self, "tree_")
        vote = functools.partial(_count_votes, classes=self.classes_, class_weights=self._class_weights, ties=self.ties)
        return self._predict_lazily(X, vote, (), self.classes_.dtype)

    def predict_proba(self, X: Any) -> da.Array:
        """Compute each class's fraction of the vote, lazily.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        Dask array of shape (n_queries, n_classes)
        """
        check_is_fitted(self, "tree_")
        vote = functools.partial(_count_votes, classes=None, class_weights=self._class_weights, ties=self.ties)
        return self._predict_lazily(X, vote, (len(self.classes_),), np.float64)

    def score(self, X: Any, y: Any) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        float
        """
        predictions = self.predict(X)
        return float((predictions == _as_targets(y, predictions)).sum().compute() / len(predictions))


class KNeighborsRegressor(RegressorMixin, _BaseEstimator):
    """`kdnn.neighbors.KNeighborsRegressor` for Dask arrays, under a Minkowski distance.

    Parameters
    ----------
    n_neighbors, weights, p, cells
        As in `KNeighborsClassifier`.

    Attributes
    ----------
    tree_ : KDTree
    n_features_in_, n_samples_fit_ : int
    """

    def _encode_targets(self, y: da.Array) -> da.Array:
        return y.map_blocks(_check_targets, meta=np.zeros(0))

    def predict(self, X: Any) -> da.Array:
        """Predict each row's value, lazily.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_queries, n_features)

        Returns
        -------
        Dask array of shape (n_queries,)

        Raises
        ------
        ValueError
            If the columns differ from those in `fit`.
        """
        check_is_fitted(self, "tree_")
        return self._predict_lazily(X, _compute_means, (), np.float64)

    def score(self, X: Any, y: Any) -> float:
        """Compute R².

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        float
        """
        predictions = self.predict(X)
        y_true = self._encode_targets(_as_targets(y, predictions))
        # Dask's variance is NaN if several chunks are empty, so both are plain sums.
        deviations = y_true - y_true.sum() / len(y_true)
        squared_error, sum_of_squares = dask.compute(((predictions - y_true) ** 2).sum(), (deviations**2).sum())
        return float(compute_r_squared(squared_error, sum_of_squares, len(y_true)))
