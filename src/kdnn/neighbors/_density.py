"""Estimators of density: kernel density estimation and the local outlier factor."""

from typing import Any, Self

import numpy as np
import sklearn.neighbors
from sklearn.utils.validation import _check_sample_weight, validate_data

from kdnn._kernels.voting import compute_mean_reachability
from kdnn._parallel.worker_pool import get_threads
from kdnn._validation import as_contiguous
from kdnn.neighbors._base import KNeighborsMixin
from kdnn.neighbors._trees import BallTree, KDTree

# Keeps the density finite where more than `n_neighbors` rows are equal, as in scikit-learn.
_MIN_REACHABILITY = 1e-10


class KernelDensity(sklearn.neighbors.KernelDensity):
    """Kernel density estimation; replaces `sklearn.neighbors.KernelDensity`.

    Parameters
    ----------
    bandwidth : float, "scott" or "silverman"
    kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}
    metric, metric_params
        As in `BallTree`.
    atol, rtol : float
        The error of a density is at most `atol + rtol * density`. Larger values are faster.
    algorithm, breadth_first, leaf_size
        Matter only for a metric that runs on scikit-learn.

    Attributes
    ----------
    tree_ : KDTree or BallTree
    bandwidth_ : float
    n_features_in_ : int
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Index the rows of X.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, `X` is not finite or a weight is negative.
        """
        self._validate_params()
        tree_class = KDTree if self._choose_algorithm(self.algorithm, self.metric) == "kd_tree" else BallTree
        rows = validate_data(self, X, dtype=[np.float64, np.float32])
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, rows, dtype=np.float64, ensure_non_negative=True)
        row_count, column_count = rows.shape
        self.bandwidth_ = self.bandwidth
        if isinstance(self.bandwidth, str):
            factor = 1 if self.bandwidth == "scott" else (column_count + 2) / 4
            self.bandwidth_ = (row_count * factor) ** (-1 / (column_count + 4))
        self.tree_ = tree_class(rows, self.leaf_size, self.metric, sample_weight, **(self.metric_params or {}))
        return self


class LocalOutlierFactor(KNeighborsMixin, sklearn.neighbors.LocalOutlierFactor):
    """Outlier detection by local density; replaces `sklearn.neighbors.LocalOutlierFactor`.

    Parameters
    ----------
    n_neighbors, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in `NearestNeighbors`.
    contamination : "auto" or float
        The fraction of outliers, which sets `offset_`.
    novelty : bool
        Whether to score new rows with `predict`, instead of the training rows with `fit_predict`.

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples,)
        About -1 for an inlier, and lower for an outlier.
    offset_ : float
    n_neighbors_ : int
    """

    def _local_reachability_density(self, distances_X: np.ndarray, neighbors_indices: np.ndarray) -> np.ndarray:
        kth_distances = as_contiguous(self._distances_fit_X_[:, self.n_neighbors_ - 1], np.float64)
        means, distances = np.empty(len(distances_X)), as_contiguous(distances_X, np.float64)
        threads = get_threads(self._get_workers(), len(means))
        compute_mean_reachability(threads, len(means), distances, neighbors_indices, kth_distances, means)
        return (1 / (means + _MIN_REACHABILITY)).astype(np.result_type(distances_X, self._distances_fit_X_))
