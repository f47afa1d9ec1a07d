"""What classifiers and regressors share: targets that can grow, and the search for weighted neighbors."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import check_array

from kdnn._learning.aggregation import Aggregator
from kdnn._learning.batching import concatenate_batches, iterate_nearest, iterate_within
from kdnn._learning.searcher import Searcher
from kdnn._learning.weighting import (
    WEIGHTINGS,
    WeightedNeighbors,
    count_required_neighbors,
    weigh_nearest,
    weigh_within,
)
from kdnn.neighbors._base import SOURCE_TYPES, KNeighborsMixin, NeighborsMixin, RadiusNeighborsMixin

WEIGHTS_CONSTRAINT = {"weights": [StrOptions(set(WEIGHTINGS)), callable, None]}


def append_targets(targets: np.ndarray, row_count: int, new_targets: np.ndarray) -> np.ndarray:
    """Append to an array of [output, training row]. Doubling its capacity keeps many small steps linear."""
    total_count = row_count + new_targets.shape[1]
    if total_count > targets.shape[1] or not targets.flags.writeable:
        targets = np.pad(targets[:, :row_count], ((0, 0), (0, max(total_count, 2 * row_count) - row_count)))
    targets[:, row_count:total_count] = new_targets
    return targets


class SupervisedMixin(NeighborsMixin):
    weights: Any
    _targets: np.ndarray  # [output, training row], with spare capacity after the rows

    def _compute_attributes(self, y: np.ndarray, previous_count: int, classes: Any) -> dict[str, Any]:
        """Return the attributes once `y` follows the first `previous_count` targets, without setting them."""
        raise NotImplementedError

    def _create_aggregators(self) -> list[Any]:
        raise NotImplementedError

    def _encode_targets(self, y: np.ndarray) -> list[np.ndarray]:
        """Return each output of `y` in the form that its aggregator predicts."""
        raise NotImplementedError

    def _iterate_neighbors(self, rows: Any) -> Iterator[WeightedNeighbors]:
        raise NotImplementedError

    def _fit_targets(self, X: Any, y: Any, previous_count: int, classes: Any = None) -> Self:
        is_source = isinstance(X, SOURCE_TYPES) and not previous_count
        if is_source:
            y = check_array(y, ensure_2d=False, dtype=None, accept_sparse=True)
            if y.shape[0] != (row_count := X.n_samples_fit_ if hasattr(X, "fit") else len(X.data)):
                raise ValueError(f"y has {y.shape[0]} rows, but X was built on {row_count}.")
        else:
            X, y = self._validate_input(X, y, reset=not previous_count, multi_output=True)
        y = y.toarray() if scipy.sparse.issparse(y) else y
        if previous_count and y.size != len(y) * len(self._targets):
            raise ValueError(f"y has {y.size // len(y)} outputs, but the model was fitted on {len(self._targets)}.")
        attributes = self._compute_attributes(y, previous_count, classes)
        (self._fit_source if is_source else self._add_rows if previous_count else self._fit_rows)(X)
        vars(self).update(attributes)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of X and keep their targets.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            Or a tree or a fitted estimator of kdnn or scikit-learn, whose metric then applies.
        y : array_like of shape (n_samples,) or (n_samples, n_outputs)

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, `X` is empty or not finite, or the lengths differ.
        """
        return self._fit_targets(X, y, 0)

    def _predict_outputs(
        self, X: Any, predict_output: Callable[[int, Aggregator, WeightedNeighbors], np.ndarray]
    ) -> list[np.ndarray]:
        rows, aggregators = self._validate_queries(X), self._create_aggregators()
        return concatenate_batches(
            self._iterate_neighbors(rows),
            self._count_queries(rows),
            lambda neighbors: [predict_output(*numbered, neighbors) for numbered in enumerate(aggregators)],
        )

    def _replace_searcher(self, searcher: Searcher) -> Self:
        """Return a shallow copy that predicts from the results of `searcher`."""
        model = copy.copy(self)
        model._training_set.searcher = searcher  # type: ignore[assignment]
        return model


class KNeighborsPredictorMixin(KNeighborsMixin, SupervisedMixin):
    def _iterate_neighbors(self, rows: Any) -> Iterator[WeightedNeighbors]:
        available_count, k = self._check_neighbor_count(rows, self.n_neighbors), int(self.n_neighbors)
        required_count = count_required_neighbors(self.weights, k, available_count)
        for result in iterate_nearest(self._training_set.searcher, rows, required_count, self._get_workers()):
            yield weigh_nearest(self.weights, *result, k, self._get_workers())


class RadiusPredictorMixin(RadiusNeighborsMixin, SupervisedMixin):
    def _iterate_neighbors(self, rows: Any) -> Iterator[WeightedNeighbors]:
        radius = float(self.radius)
        for neighborhoods in iterate_within(self._training_set.searcher, rows, radius, self._get_workers()):
            yield weigh_within(self.weights, neighborhoods, radius, self._get_workers())
