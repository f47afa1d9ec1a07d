"""Estimators that choose k, the weighting and p from one search for each fold and p."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import scipy.stats
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted, validate_data

from kdnn._learning import model_selection
from kdnn._learning.batching import iterate_nearest
from kdnn._learning.searcher import Searcher
from kdnn._learning.weighting import WEIGHTINGS, count_required_neighbors
from kdnn._search.nearest import NearestResult
from kdnn._validation import as_count, check_choice
from kdnn.neighbors._classification import KNeighborsClassifier
from kdnn.neighbors._regression import KNeighborsRegressor
from kdnn.neighbors._training_set import as_feature_rows

_GRID_PARAMETERS = ("n_neighbors", "p", "weights")
_DEFAULT_KS = tuple(range(1, 51))


def _as_list(values: Any, name: str) -> list[Any]:
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not values:
        raise ValueError(f"{name} must hold at least one value to try.")
    return values


class _CachedSearcher:
    """Returns a stored result for the test rows of a fold, which makes any scorer cheap for every k."""

    def __init__(self, searcher: Searcher, rows: Any, result: NearestResult) -> None:
        self._searcher, self._rows, self._result = searcher, rows, result
        self._next_row = 0
        self.find_within = searcher.find_within

    def __len__(self) -> int:
        return len(self._searcher)

    def find_nearest(self, rows: Any, k: int, workers: int | None) -> NearestResult:
        # `predict` passes its rows in consecutive batches.
        for start in (self._next_row, 0) if rows is not None and k <= self._result[1].shape[1] else ():
            batch = slice(start, start + rows.shape[0])
            stored_rows = self._rows[batch]
            if stored_rows.shape == rows.shape and (rows != stored_rows).sum() == (rows != rows).sum():
                self._next_row = batch.stop % self._rows.shape[0]
                return self._result[0][batch, :k], self._result[1][batch, :k]
        return self._searcher.find_nearest(rows, k, workers)


def _try_score(scorer: Any, model: Any, X: Any, y: np.ndarray) -> float:
    try:
        return scorer(model, X, y)
    except ValueError as error:
        warnings.warn(f"Scoring failed, so this fold's score is NaN: {error}", stacklevel=2)
        return np.nan


def _create_results(candidates: list[dict[str, Any]], scores: np.ndarray) -> dict[str, Any]:
    """Return the entries of `GridSearchCV.cv_results_`, except its timings."""
    means = np.ascontiguousarray(scores.T).mean(axis=1)
    return {
        "params": candidates,
        **{f"param_{name}": np.array([candidate[name] for candidate in candidates]) for name in _GRID_PARAMETERS},
        **{f"split{fold}_test_score": row for fold, row in enumerate(scores)},
        "mean_test_score": means,
        "std_test_score": scores.std(axis=0),
        "rank_test_score": scipy.stats.rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32),
    }


class _BaseNeighborsCV(MultiOutputMixin, BaseEstimator):
    _estimator_class: Any
    _default_scoring: str

    def __init__(
        self,
        n_neighbors: Any = _DEFAULT_KS,
        weights: Any = ("uniform", "distance"),
        p: Any = (2,),
        cv: Any = None,
        scoring: Any = None,
        *,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.p = p
        self.cv = cv
        self.scoring = scoring
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def _create_estimator(self, **grid_parameters: Any) -> Any:
        excluded_names = (*_GRID_PARAMETERS, "cv", "scoring")
        parameters = {name: value for name, value in self.get_params(deep=False).items() if name not in excluded_names}
        return self._estimator_class(**parameters, **grid_parameters)

    def __sklearn_tags__(self) -> Any:
        return self._create_estimator().__sklearn_tags__()

    def _validate_input(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        finite = "allow-nan" if self.metric == "nan_euclidean" else True
        return validate_data(self, X, y, accept_sparse="csr", ensure_all_finite=finite, **options)

    def _score_fold(self, model: Any, X: Any, y: np.ndarray, ks: list[int], weightings: list[Any]) -> np.ndarray:
        """Return the scores by [k, weighting]. Without `cv`, X is the training set and each row is left out."""
        is_leave_one_out, searcher, workers = self.cv is None, model._training_set.searcher, model._get_workers()
        available_count, rows = len(searcher) - is_leave_one_out, as_feature_rows(X, X.dtype)
        scores, is_possible = np.full((len(ks), len(weightings)), np.nan), np.less_equal(ks, available_count)
        ks = list(itertools.compress(ks, is_possible))
        if not ks:
            return scores
        max_k = max(count_required_neighbors(weighting, max(ks), available_count) for weighting in weightings)
        iterate_results = model_selection.iterate_leave_one_out if is_leave_one_out else iterate_nearest
        batches = iterate_results(searcher, rows, max_k, workers)
        if self.scoring is None or self.scoring == self._default_scoring:
            aggregators, y_true, sample_weight = model._create_aggregators(), model._encode_targets(y), None
            # Unweighted accuracy would choose k=1, at which class weights have no effect.
            if is_leave_one_out and self.scoring is None and getattr(model, "class_weight", None) is not None:
                sample_weight = np.prod(list(map(np.take, model._class_weights, y_true)), axis=0)
            arguments = aggregators, y_true, batches, ks, weightings, workers, sample_weight
            scores[is_possible] = model_selection.score_grid(*arguments)
            return scores
        distances, ids = map(np.concatenate, zip(*batches, strict=True))
        scorer = check_scoring(model, self.scoring)
        model = model._replace_searcher(_CachedSearcher(searcher, rows, (distances, ids)))
        scores[is_possible] = [
            [_try_score(scorer, model.set_params(n_neighbors=k, weights=weighting), X, y) for weighting in weightings]
            for k in ks
        ]
        return scores

    def _score_grid(
        self, X: Any, y: np.ndarray, groups: Any, ks: list[int], ps: list[Any], weightings: list[Any]
    ) -> np.ndarray:
        """Return the scores by [fold, k, p, weighting]."""
        splitter = None if self.cv is None else check_cv(self.cv, y, classifier=is_classifier(self))
        scores = []
        for train, test in [(slice(None), slice(None))] if splitter is None else splitter.split(X, y, groups):
            train_rows, test_rows = X[train], X[test]
            if self.metric == "precomputed":
                train_rows, test_rows = train_rows[:, train], test_rows[:, train]
            models = (self._create_estimator(p=p).fit(train_rows, y[train]) for p in ps)
            scores.append([self._score_fold(model, test_rows, y[test], ks, weightings) for model in models])
        return np.array(scores).transpose(0, 2, 1, 3)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Score every combination, and fit the best on all rows. Of equal scores the first wins.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,) or (n_samples, n_outputs)
        groups : array_like of shape (n_samples,), optional
            For a splitter such as `GroupKFold`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter is invalid, or no combination can be scored.
        """
        X, y = self._validate_input(X, y, multi_output=True)
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError("scoring must be one name or one callable, since it chooses the model.")
        ks = [as_count(k, "n_neighbors") for k in _as_list(self.n_neighbors, "n_neighbors")]
        ps, weightings = _as_list(self.p, "p"), _as_list(self.weights, "weights")
        for weighting in weightings:
            if weighting is not None and not callable(weighting):
                check_choice(weighting, "weights", WEIGHTINGS)
        scores = self._score_grid(X, y, groups, ks, ps, weightings)
        combinations = itertools.product(ks, ps, weightings)
        candidates = [dict(zip(_GRID_PARAMETERS, values, strict=True)) for values in combinations]
        self.cv_results_, self.n_splits_ = _create_results(candidates, scores.reshape(len(scores), -1)), len(scores)
        means = self.cv_results_["mean_test_score"]
        if np.isnan(means).all():
            raise ValueError(
                f"No candidate could be scored on n_samples={len(y)}: each n_neighbors exceeds the training rows of a "
                "fold, or the score is undefined on one. Use fewer neighbors, or other folds."
            )
        self.best_index_ = int(np.nanargmax(means))
        self.best_score_, self.best_params_ = means[self.best_index_], candidates[self.best_index_]
        self.n_neighbors_, self.p_, self.weights_ = (self.best_params_[name] for name in _GRID_PARAMETERS)
        self.best_estimator_ = self._create_estimator(**self.best_params_).fit(X, y)
        return self

    def _call_best_estimator(self, method_name: str, X: Any, *arguments: Any) -> Any:
        check_is_fitted(self, "best_estimator_")
        rows = None if X is None else self._validate_input(X, reset=False)
        return getattr(self.best_estimator_, method_name)(rows, *arguments)

    def predict(self, X: Any) -> np.ndarray:
        """Call `predict` of `best_estimator_`, with the same parameters and result."""
        return self._call_best_estimator("predict", X)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Call `kneighbors` of `best_estimator_`, with the same parameters and result."""
        return self._call_best_estimator("kneighbors", X, n_neighbors, return_distance)

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Call `kneighbors_graph` of `best_estimator_`, with the same parameters and result."""
        return self._call_best_estimator("kneighbors_graph", X, n_neighbors, mode)


class KNeighborsClassifierCV(ClassifierMixin, _BaseNeighborsCV):
    """A `KNeighborsClassifier` that chooses among the given `n_neighbors`, `weights` and `p`.

    Parameters
    ----------
    n_neighbors, weights, p : a value or an iterable of them
    cv : int or splitter, optional
        None is leave-one-out, scored once over all rows; without `scoring`, each row counts by its `class_weight`.
    scoring : str or callable, optional
        The default is accuracy. With `cv`, the scores are those of `GridSearchCV`.
    metric, metric_params, n_jobs, ties, class_weight
        As in `KNeighborsClassifier`.

    Attributes
    ----------
    n_neighbors_, weights_, p_
        The chosen values.
    best_estimator_, best_index_, best_params_, best_score_, cv_results_, n_splits_
        As in `GridSearchCV`.
    """

    _estimator_class, _default_scoring = KNeighborsClassifier, "accuracy"

    def __init__(
        self,
        n_neighbors: Any = _DEFAULT_KS,
        weights: Any = ("uniform", "distance"),
        p: Any = (2,),
        cv: Any = None,
        scoring: Any = None,
        *,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "first",
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            n_neighbors, weights, p, cv, scoring, metric=metric, metric_params=metric_params, n_jobs=n_jobs
        )
        self.ties = ties
        self.class_weight = class_weight

    @property
    def classes_(self) -> Any:
        """The classes of `best_estimator_`."""
        return self.best_estimator_.classes_

    def predict_proba(self, X: Any) -> Any:
        """Call `predict_proba` of `best_estimator_`, with the same parameters and result."""
        return self._call_best_estimator("predict_proba", X)


class KNeighborsRegressorCV(RegressorMixin, _BaseNeighborsCV):
    """A `KNeighborsRegressor` that chooses among the given `n_neighbors`, `weights` and `p`.

    Parameters
    ----------
    n_neighbors, weights, p, cv, scoring, metric, metric_params, n_jobs
        As in `KNeighborsClassifierCV`. The default score is R².

    Attributes
    ----------
    n_neighbors_, weights_, p_, best_estimator_, best_index_, best_params_, best_score_, cv_results_, n_splits_
        As in `KNeighborsClassifierCV`.
    """

    _estimator_class, _default_scoring = KNeighborsRegressor, "r2"
