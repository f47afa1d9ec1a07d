"""The learned scaling of the command line, as a transformer."""

import numbers
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils._param_validation import Options, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from kdnn._learning.labels import compute_class_weights, encode_labels, has_integer_classes
from kdnn._learning.metric_learning import Task, count_learning_rows, learn_scaling
from kdnn._learning.row_order import compute_row_hashes, sort_canonically
from kdnn._learning.scaling import ColumnMaps
from kdnn._parallel.thread_count import check_workers


class SupervisedScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Rescales each column so that nearby rows have similar targets. Irrelevant columns shrink toward zero.

    Each column gets an increasing, piecewise linear map, which is constant beyond the training values. The result
    does not depend on the order of the rows or on the number of threads.

    Parameters
    ----------
    p : {1, 2}
        The Minkowski distance of the model that follows.
    task : {"auto", "classify", "regress"}
        "auto" classifies text, or at most 20 distinct integers that repeat.
    class_weight : "balanced" or dict, optional
        As in `KNeighborsClassifier`.
    n_jobs : int, optional
        The number of threads. None is every core, capped by `OMP_NUM_THREADS`.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features,)
        Each column's fraction of the spread of the transformed rows.
    knots_, knot_values_ : ndarray of shape (n_features, 9)
        The maps.
    n_features_in_ : int

    Examples
    --------
    >>> X = np.random.default_rng(0).random((500, 3))
    >>> int(SupervisedScaler().fit(X, X[:, 1] > 0.5).feature_importances_.argmax())
    1
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "p": [Options(numbers.Real, {1, 2})],
        "task": [StrOptions({"auto", "classify", "regress"})],
        "class_weight": "no_validation",
        "n_jobs": [numbers.Integral, None],
    }

    def __init__(
        self, p: float = 2, *, task: str = "auto", class_weight: Any = None, n_jobs: int | None = None
    ) -> None:
        self.p = p
        self.task = task
        self.class_weight = class_weight
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the maps, from a sample of at most 20,000 rows.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, a value is not finite, or there are fewer than two rows.
        """
        self._validate_params()
        rows, targets = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        workers, class_weights = check_workers(self.n_jobs), None
        has_classes = targets.dtype.kind not in "fiu" or has_integer_classes(targets.astype(np.float64))
        if self.task == "classify" or (self.task == "auto" and has_classes):
            classes, targets = encode_labels(targets)
            class_weights = compute_class_weights(self.class_weight, classes, np.bincount(targets))
        else:
            targets = targets.astype(np.float64)
        order = sort_canonically(compute_row_hashes([rows], len(rows), workers), targets)
        sample = np.random.default_rng(0).permutation(order)[: count_learning_rows(rows.shape[1])]
        task = Task(class_weights, np.arange(rows.shape[1]), workers)
        scaling = learn_scaling(rows[sample], targets[sample], task, self.p, changes_axes=False)
        self.knots_, self.knot_values_ = scaling.maps
        self.feature_importances_ = scaling.compute_importances(rows[sample], workers)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Apply the maps.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of float64, shape (n_samples, n_features)
        """
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        return ColumnMaps(self.knots_, self.knot_values_).map_rows(rows, check_workers(self.n_jobs))
