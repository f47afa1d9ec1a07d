"""Regression by the weighted mean of neighbors."""

import functools
import warnings
from typing import Any, Self

import numpy as np
import sklearn.neighbors

from kdnn._learning.aggregation import WeightedMean
from kdnn.neighbors._supervised import (
    WEIGHTS_CONSTRAINT,
    KNeighborsPredictorMixin,
    RadiusPredictorMixin,
    SupervisedMixin,
    append_targets,
)


class _RegressorMixin(SupervisedMixin):
    _flat_output: bool

    @functools.cached_property
    def _y(self) -> np.ndarray:
        targets = self._targets[:, : self.n_samples_fit_]
        return targets[0] if self._flat_output else targets.T

    def _compute_attributes(self, y: np.ndarray, previous_count: int, classes: Any) -> dict[str, Any]:
        targets = np.array(y.reshape(len(y), -1).T, np.float64, order="C")
        if not np.isfinite(targets).all():
            raise ValueError("Input y contains NaN or infinity.")
        if previous_count:
            return {"_targets": append_targets(self._targets, previous_count, targets)}
        return {"_targets": targets, "_flat_output": y.ndim == 1}

    def _create_aggregators(self) -> list[WeightedMean]:
        return [WeightedMean(targets) for targets in self._targets]

    def _encode_targets(self, y: np.ndarray) -> list[np.ndarray]:
        return list(y.reshape(len(y), -1).T.astype(np.float64))

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Add training rows.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the columns or the number of outputs differ from before.
        """
        return self._fit_targets(X, y, getattr(self, "n_samples_fit_", 0))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the weighted mean of each row's neighbors.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of float64, shape (n_queries,) or (n_queries, n_outputs)
        """
        means = self._predict_outputs(X, lambda _, mean, neighbors: mean.predict(neighbors, self._get_workers()))
        if isinstance(self, RadiusPredictorMixin) and np.isnan(means[0]).any():
            message = "One or more samples have no neighbors within specified radius; predicting NaN."
            warnings.warn(message, stacklevel=2)
        return means[0] if self._flat_output else np.column_stack(means)


class KNeighborsRegressor(_RegressorMixin, KNeighborsPredictorMixin, sklearn.neighbors.KNeighborsRegressor):
    """Regression on the k nearest training rows; replaces `sklearn.neighbors.KNeighborsRegressor`.

    Parameters
    ----------
    weights : str or callable
        As in `KNeighborsClassifier`.
    n_neighbors, algorithm, leaf_size, p, metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, n_samples_fit_
        As in `NearestNeighbors`.
    """

    _parameter_constraints = sklearn.neighbors.KNeighborsRegressor._parameter_constraints | WEIGHTS_CONSTRAINT


class RadiusNeighborsRegressor(_RegressorMixin, RadiusPredictorMixin, sklearn.neighbors.RadiusNeighborsRegressor):
    """Regression on the training rows within a radius. A row with none gets NaN and a warning.

    Parameters
    ----------
    weights : str or callable
        As in `RadiusNeighborsClassifier`.
    radius, algorithm, leaf_size, p, metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    effective_metric_, effective_metric_params_, n_features_in_, n_samples_fit_
        As in `NearestNeighbors`.
    """

    _parameter_constraints = sklearn.neighbors.RadiusNeighborsRegressor._parameter_constraints | WEIGHTS_CONSTRAINT
