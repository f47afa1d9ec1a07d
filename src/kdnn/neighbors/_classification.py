"""Classification by the weighted vote of neighbors."""

import functools
import warnings
from typing import Any, Self

import numpy as np
import sklearn.neighbors
from sklearn.exceptions import DataConversionWarning
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.multiclass import check_classification_targets

from kdnn._kernels.voting import NO_CLASS
from kdnn._learning.aggregation import TIE_RULES, WeightedVote
from kdnn._learning.labels import compute_class_weights, encode_labels, find_class_indices
from kdnn._learning.weighting import WeightedNeighbors
from kdnn._neighborhoods import expand_row_indices
from kdnn.neighbors._supervised import (
    WEIGHTS_CONSTRAINT,
    KNeighborsPredictorMixin,
    RadiusPredictorMixin,
    SupervisedMixin,
    append_targets,
)

_CONSTRAINTS = WEIGHTS_CONSTRAINT | {"ties": [StrOptions(set(TIE_RULES))], "class_weight": "no_validation"}


def _merge_classes(classes: np.ndarray, *other_classes: Any) -> np.ndarray:
    for other in (np.asarray(other) for other in other_classes if other is not None):
        if isinstance(other.flat[0], str | bytes) != isinstance(classes[0], str | bytes):
            raise ValueError(f"Labels cannot mix text and numbers, such as {classes[0]!r} and {other.flat[0]!r}.")
        classes = np.union1d(classes, other)
    return classes


class _ClassifierMixin(SupervisedMixin):
    ties: str
    class_weight: Any
    outputs_2d_: bool
    # By output.
    _classes: list[np.ndarray]
    _class_counts: list[np.ndarray]
    _class_weights: list[np.ndarray]

    @functools.cached_property
    def _y(self) -> np.ndarray:
        labels = self._targets[:, : self.n_samples_fit_]
        return labels.T if self.outputs_2d_ else labels[0]

    def _compute_attributes(self, y: np.ndarray, previous_count: int, classes: Any) -> dict[str, Any]:
        if y.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        # Integers and text can only be labels, and the check would sort them once more.
        if y.dtype.kind not in "iubUS":
            check_classification_targets(y)
        columns = y.reshape(len(y), -1).T
        is_multioutput, targets = len(columns) > 1, self._targets if previous_count else None
        all_classes, all_counts, new_targets = [], [], np.empty(columns.shape, np.int64)
        for output, column in enumerate(columns):
            new_classes, indices = encode_labels(column)
            declared_classes = classes[output] if is_multioutput and classes is not None else classes
            merged = _merge_classes(new_classes, self._classes[output] if previous_count else None, declared_classes)
            is_complete = len(merged) == len(new_classes)
            new_targets[output] = indices if is_complete else np.searchsorted(merged, new_classes)[indices]
            all_classes.append(merged)
            all_counts.append(np.bincount(new_targets[output], minlength=len(merged)))
            if targets is not None:
                new_indices = np.searchsorted(merged, self._classes[output])
                all_counts[-1][new_indices] += self._class_counts[output]
                if len(new_indices) < len(merged):
                    targets = targets.copy()
                    targets[output, :previous_count] = new_indices[targets[output, :previous_count]]
        has_list = is_multioutput and isinstance(self.class_weight, list | tuple)
        settings = self.class_weight if has_list else [self.class_weight] * len(columns)
        return {
            "_targets": new_targets if targets is None else append_targets(targets, previous_count, new_targets),
            "_classes": all_classes,
            "_class_counts": all_counts,
            "_class_weights": list(map(compute_class_weights, settings, all_classes, all_counts, strict=True)),
            "classes_": all_classes if is_multioutput else all_classes[0],
            "outputs_2d_": is_multioutput,
        }

    def _create_aggregators(self) -> list[WeightedVote]:
        return [WeightedVote(*pair, self.ties) for pair in zip(self._targets, self._class_weights, strict=True)]

    def _encode_targets(self, y: np.ndarray) -> list[np.ndarray]:
        return list(map(find_class_indices, self._classes, y.reshape(len(y), -1).T, strict=True))

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add training rows, which may have new classes.

        Parameters
        ----------
        X, y
            As in `fit`.
        classes : array_like, optional
            Classes to list in `classes_` even before they occur.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the columns or the number of outputs differ from before.
        """
        return self._fit_targets(X, y, getattr(self, "n_samples_fit_", 0), classes)

    def _predict_labels(self, output: int, vote: Any, neighbors: WeightedNeighbors) -> np.ndarray:
        return self._classes[output][vote.predict(neighbors, self._get_workers())]

    def _predict_probabilities(self, output: int, vote: Any, neighbors: WeightedNeighbors) -> np.ndarray:
        return vote.predict_probabilities(neighbors, self._get_workers())

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class that each row's neighbors vote for.

        Parameters
        ----------
        X : array_like of shape (n_queries, n_features), or None
            None predicts each training row from the others.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
        """
        labels = self._predict_outputs(X, self._predict_labels)
        return np.column_stack(labels) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Compute each class's fraction of the vote.

        Parameters
        ----------
        X
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list of them for several outputs
            In the order of `classes_`.
        """
        probabilities = self._predict_outputs(X, self._predict_probabilities)
        return probabilities if self.outputs_2d_ else probabilities[0]


class KNeighborsClassifier(_ClassifierMixin, KNeighborsPredictorMixin, sklearn.neighbors.KNeighborsClassifier):
    """Classification by the k nearest training rows; replaces `sklearn.neighbors.KNeighborsClassifier`.

    Parameters
    ----------
    weights : str or callable
        "uniform" or "distance"; or "gaussian", "triangular" or "epanechnikov", of each distance divided by the
        (k + 1)-th; or a function from distances to weights.
    ties : {"first", "nearest"}
        A tied vote goes to the first of `classes_`, or to the tied class with the nearest member.
    class_weight : "balanced", dict or list of dict, optional
        Multiplies the votes for each class.
    n_neighbors, algorithm, leaf_size, p, metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    classes_ : ndarray, or a list of them for several outputs
    outputs_2d_ : bool
    effective_metric_, effective_metric_params_, n_features_in_, n_samples_fit_
        As in `NearestNeighbors`.

    Examples
    --------
    >>> points = [[2, 3], [5, 4], [9, 6], [4, 7], [8, 1], [7, 2]]
    >>> KNeighborsClassifier(3).fit(points, [1, 1, 0, 1, 0, 0]).predict([[6, 6], [10, 4]])
    array([1, 0])
    """

    _parameter_constraints = sklearn.neighbors.KNeighborsClassifier._parameter_constraints | _CONSTRAINTS

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "first",
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            n_neighbors,
            weights=weights,
            algorithm=algorithm,
            leaf_size=leaf_size,
            p=p,
            metric=metric,
            metric_params=metric_params,
            n_jobs=n_jobs,
        )
        self.ties = ties
        self.class_weight = class_weight


def _resolve_outlier_labels(setting: Any, all_classes: list[np.ndarray], all_counts: list[np.ndarray]) -> Any:
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "most_frequent":
        return [classes[counts.argmax()] for classes, counts in zip(all_classes, all_counts, strict=True)]
    labels = list(setting) if isinstance(setting, list | tuple | np.ndarray) else [setting] * len(all_classes)
    if len(labels) != len(all_classes):
        raise ValueError(
            f"The length of outlier_label: {setting} is inconsistent with the output length: {len(all_classes)}"
        )
    for classes, label in zip(all_classes, labels, strict=True):
        if np.ndim(label):
            raise TypeError(f"The outlier_label of classes {classes} is supposed to be a scalar, got {label}.")
        if np.append(classes, label).dtype != classes.dtype:
            raise TypeError(f"The dtype of outlier_label {label} is inconsistent with classes {classes} in y.")
    return labels


class RadiusNeighborsClassifier(_ClassifierMixin, RadiusPredictorMixin, sklearn.neighbors.RadiusNeighborsClassifier):
    """Classification by the training rows within a radius; replaces scikit-learn's class of this name.

    Parameters
    ----------
    outlier_label : a label or "most_frequent", optional
        The prediction for a row without neighbors. Without it, such a row raises ValueError.
    weights, ties, class_weight
        As in `KNeighborsClassifier`. A kernel's bandwidth is the radius.
    radius, algorithm, leaf_size, p, metric, metric_params, n_jobs
        As in `NearestNeighbors`.

    Attributes
    ----------
    outlier_label_ : list or None
        By output.
    classes_, outputs_2d_
        As in `KNeighborsClassifier`.
    """

    _parameter_constraints = (
        sklearn.neighbors.RadiusNeighborsClassifier._parameter_constraints
        | _CONSTRAINTS
        | {"outlier_label": "no_validation"}
    )
    outlier_label_: list[Any] | None

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "first",
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            radius,
            weights=weights,
            algorithm=algorithm,
            leaf_size=leaf_size,
            p=p,
            metric=metric,
            outlier_label=outlier_label,
            metric_params=metric_params,
            n_jobs=n_jobs,
        )
        self.ties = ties
        self.class_weight = class_weight

    def _compute_attributes(self, y: np.ndarray, previous_count: int, classes: Any) -> dict[str, Any]:
        attributes = super()._compute_attributes(y, previous_count, classes)
        labels = _resolve_outlier_labels(self.outlier_label, attributes["_classes"], attributes["_class_counts"])
        return attributes | {"outlier_label_": labels}

    def _get_outlier_label(self, output: int) -> Any:
        if self.outlier_label_ is None:
            raise ValueError("No neighbors found for test samples. Use a larger radius, or set outlier_label.")
        label = self.outlier_label_[output]
        if label not in self._classes[output]:
            message = f"Outlier label {label} is not in training classes, so all probabilities of an outlier are 0."
            warnings.warn(message, stacklevel=2)
        return label

    def _predict_labels(self, output: int, vote: Any, neighbors: WeightedNeighbors) -> np.ndarray:
        winners = vote.predict(neighbors, self._get_workers())
        if neighbors.has_negative_weights:
            # scikit-learn's radius classifier takes the largest probability, which a negative sum inverts.
            signed_rows = expand_row_indices(neighbors.offsets)[neighbors.weights < 0]
            winners[signed_rows] = vote.predict_probabilities(neighbors).argmax(axis=1)[signed_rows]
        labels, is_outlier = self._classes[output][winners], winners == NO_CLASS
        if is_outlier.any():
            labels[is_outlier] = self._get_outlier_label(output)
        return labels

    def _predict_probabilities(self, output: int, vote: Any, neighbors: WeightedNeighbors) -> np.ndarray:
        probabilities = super()._predict_probabilities(output, vote, neighbors)
        if (is_outlier := np.diff(neighbors.offsets) == 0).any():
            probabilities[is_outlier] = self._classes[output] == self._get_outlier_label(output)
        return probabilities
