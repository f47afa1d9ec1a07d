"""Fit a model: learn feature weights, and choose the scaling, p, k and the weighting by validation.

Rows are put in canonical order first, so that no sample, fold or sum depends on their order in the file. Every score
is a leave-one-out score of rows that took no part in learning the weights.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kdnn._learning.embeddings import P_BY_METRIC
from kdnn._learning.metric_learning import Task, count_learning_rows, learn_scaling
from kdnn._learning.row_order import compute_row_hashes, sort_canonically
from kdnn._learning.scaling import Scaling, create_range_maps
from kdnn._learning.scoring import compute_r_squared, compute_sum_of_squares
from kdnn._learning.tied_search import MergedIndex
from kdnn._tabular.io.table import InputError
from kdnn._tabular.model.feature_space import FeatureSpace, MetricOptions
from kdnn._tabular.model.model import (
    Model,
    Progress,
    SelectedParameters,
    build_index,
    get_class_weights,
    ignore_progress,
)
from kdnn._tabular.model.preprocessing import count_axes, list_axis_features
from kdnn._tabular.schema.schema import Dataset, Schema

_PLAIN_KS, _PLAIN_WEIGHTINGS = range(1, 51), ("uniform", "distance")
_LEARNING_KS = (1, 2, 3, 4, 5, 7, 9, 12, 16, 21, 28, 37, 50)
_LEARNING_WEIGHTINGS = (*_PLAIN_WEIGHTINGS, "gaussian", "triangular")
_MAX_PLAIN_SCORED_ROWS, _MAX_LEARNING_SCORED_ROWS = 20_000, 10_000
# Smaller tables keep the plain model. Up to the second size, every row validates weights learned on other folds.
_MIN_LEARNING_ROWS, _MAX_CROSS_FITTED_ROWS, _FOLD_COUNT = 40, 3000, 3
_MAX_VALIDATION_ROWS, _MIN_VALIDATION_ROWS, _MAX_VALIDATION_VALUES = 3000, 600, 1_000_000_000
# Beyond these numbers of axes, p=1 is too slow to learn with, and then to try at all.
_MAX_MANHATTAN_LEARNING_AXES, _MAX_MANHATTAN_AXES = 100, 400
_SELECTION_FOLD_COUNT, _MIN_SCORE_GAIN = 5, 0.004


@dataclass(frozen=True)
class ModelOptions:
    """The flags about the model. None leaves a choice to validation."""

    k: int | None = None
    weights: str | None = None
    metric: str = "minkowski"
    p: float | None = None
    scale: str | None = None
    class_weight: str | None = None
    is_learning_enabled: bool = True
    workers: int | None = None


class _Validation(NamedTuple):
    rows: np.ndarray
    losses: np.ndarray  # [row, k, weighting, error or Brier score]


def sort_dataset(dataset: Dataset, workers: int | None) -> Dataset:
    hashes = compute_row_hashes(dataset.features, dataset.row_count, workers)
    return dataset.select_rows(sort_canonically(hashes, dataset.targets))


def compute_baseline_prediction(targets: np.ndarray, class_weights: np.ndarray | None) -> float:
    """Return the best prediction that ignores the features."""
    return float(targets.mean() if class_weights is None else np.bincount(targets).argmax())


class _Selector:
    def __init__(self, schema: Schema, dataset: Dataset, options: ModelOptions, is_learning: bool) -> None:
        self.dataset, self.options, self.is_learning = dataset, options, is_learning
        self.class_weights = get_class_weights(schema, dataset.targets, options.class_weight)
        ks, weightings = (_LEARNING_KS, _LEARNING_WEIGHTINGS) if is_learning else (_PLAIN_KS, _PLAIN_WEIGHTINGS)
        self.ks = [options.k] if options.k else [k for k in ks if k < dataset.row_count]
        self.weightings = [options.weights] if options.weights else list(weightings)
        self._rng = np.random.default_rng(0)

    def draw_rows(self, count: int) -> np.ndarray:
        return self._rng.choice(self.dataset.row_count, min(count, self.dataset.row_count), replace=False)

    def validate_rows(self, space: FeatureSpace, index: MergedIndex, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        points = space.compute_points(dataset.select_rows(rows), self.options.workers)
        return index.compute_leave_one_out_losses(rows, points, self.ks, self.weightings)

    def get_sample_weight(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows)) if self.class_weights is None else self.class_weights[self.dataset.targets[rows]]

    def compute_objective(self, validation: _Validation) -> np.ndarray:
        """Return [row, combination]. The Brier score varies less by chance than the error does."""
        losses = validation.losses.reshape(len(validation.rows), -1, 2)
        objective = losses[..., 0] + losses[..., 1] if self.is_learning else losses[..., 0]
        return objective * self.get_sample_weight(validation.rows)[:, None]

    def to_scores(self, rows: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """`losses` are errors or squared errors by [row, ...]."""
        if self.class_weights is None:
            return compute_r_squared(losses.sum(axis=0), compute_sum_of_squares(self.dataset.targets[rows]), len(rows))
        return 1 - np.average(losses, axis=0, weights=self.get_sample_weight(rows))

    def compute_baseline_score(self, rows: np.ndarray) -> float:
        targets = self.dataset.targets[rows]
        errors = targets - compute_baseline_prediction(targets, self.class_weights)
        return float(self.to_scores(rows, np.square(errors) if self.class_weights is None else errors != 0))

    def choose_candidate(self, validations: list[_Validation]) -> int:
        """The first, which is the plain model, stays unless another is better. The margin is in standard errors."""
        objectives = [self.compute_objective(validation) for validation in validations]
        columns = [objective.sum(axis=0).argmin() for objective in objectives]
        losses = [objective[:, column] for objective, column in zip(objectives, columns, strict=True)]
        best = int(np.argmin([each.sum() for each in losses]))
        gains, rows = losses[0] - losses[best], validations[best].rows
        plain_score, score = (
            self.to_scores(rows, validations[index].losses[..., 0].reshape(len(rows), -1)[:, columns[index]])
            for index in (0, best)
        )
        # With a rare class, the accuracy can stay at the baseline's although the probabilities are far better.
        has_higher_score = score > max(plain_score + _MIN_SCORE_GAIN, self.compute_baseline_score(rows))
        margin = (0.3 if has_higher_score else 2.5) * gains.std() / len(gains) ** 0.5
        return best if gains.mean() > margin else 0

    def choose_parameters(self, validation: _Validation) -> SelectedParameters:
        rows, objective = validation.rows, self.compute_objective(validation)
        errors = validation.losses[..., 0].reshape(len(rows), -1)
        scores, totals = self.to_scores(rows, errors), objective.sum(axis=0)
        best = int(totals.argmin())
        k_index, weighting_index = divmod(best, len(self.weightings))
        parameters = SelectedParameters(self.ks[k_index], self.weightings[weighting_index])
        if not np.isfinite(scores).all():
            return parameters
        score = scores[best]
        if self.is_learning:
            # The best of many scores is optimistic, so each fold is scored with the choice of the others.
            folds = np.arange(len(rows)) % _SELECTION_FOLD_COUNT
            choices = [
                (totals - objective[fold::_SELECTION_FOLD_COUNT].sum(axis=0)).argmin()
                for fold in range(folds.max() + 1)
            ]
            score = self.to_scores(rows, errors[np.arange(len(rows)), np.take(choices, folds)])
        curves = dict(zip(self.weightings, scores.reshape(len(self.ks), -1).T.tolist(), strict=True))
        baseline = self.compute_baseline_score(rows)
        return replace(
            parameters, score=float(score), baseline=baseline, curves=curves, ks=self.ks, scored_row_count=len(rows)
        )


class _LearnedSpace(NamedTuple):
    space: FeatureSpace
    importances: list[float]
    validation: _Validation | None  # None if it was against a sample of the rows
    fitted_rows: np.ndarray


def _learn_space(selector: _Selector, plain_space: FeatureSpace, progress: Progress) -> _LearnedSpace:
    """Compare the plain space, range maps and learned maps on a sample of the rows."""
    options, axis_count = selector.options, count_axes(plain_space.encoders)
    rows = selector.draw_rows(
        max(count_learning_rows(axis_count), options.k or 0, _MAX_CROSS_FITTED_ROWS) + _MAX_VALIDATION_ROWS
    )
    sample, positions = selector.dataset.select_rows(rows), np.arange(len(rows))
    encoded = plain_space.compute_points(sample, options.workers)
    task = Task(selector.class_weights, list_axis_features(plain_space.encoders), options.workers)
    requested_p = P_BY_METRIC.get(options.metric, options.p)
    ps = [requested_p] if requested_p else [1.0, 2.0]
    ps = ps[-1:] if axis_count > _MAX_MANHATTAN_AXES else ps
    learning_p = 1 if ps[0] < 1.5 and (axis_count <= _MAX_MANHATTAN_LEARNING_AXES or len(ps) == 1) else 2
    if len(rows) <= _MAX_CROSS_FITTED_ROWS:
        folds = [positions[fold::_FOLD_COUNT] for fold in range(_FOLD_COUNT)]
    else:
        count = max(_MAX_VALIDATION_VALUES // encoded.size, _MIN_VALIDATION_ROWS)
        folds = [positions[-min(count, _MAX_VALIDATION_ROWS, len(rows) // 3) :]]
    validated = np.concatenate(folds)

    def create_space(scaling: Scaling | None, p: float) -> FeatureSpace:
        return replace(plain_space, scaling=scaling, options=replace(plain_space.options, p=p))

    def compute_losses(scaling: Scaling | None, p: float, fold: np.ndarray) -> np.ndarray:
        points = encoded if scaling is None else scaling.map_rows(encoded, options.workers)
        embedding = create_space(scaling, p).create_embedding(points)
        index = MergedIndex(points, sample.targets, selector.class_weights, embedding, options.workers)
        return index.compute_leave_one_out_losses(fold, points[fold], selector.ks, selector.weightings)

    scalings: list[Scaling] = []
    for fold in folds:
        progress("Learning feature weights", len(scalings), len(folds) + 1)
        fitted = np.delete(positions, fold)
        scalings.append(learn_scaling(encoded[fitted], sample.targets[fitted], task, learning_p, changes_axes=True))
    range_scaling = Scaling(np.arange(axis_count), create_range_maps(encoded))
    candidates = [(None, ps[-1]), (range_scaling, ps[-1]), *((scalings[0], p) for p in ps)]
    losses = [compute_losses(scaling, p, validated) for scaling, p in candidates[:2]]
    losses += [
        np.concatenate([compute_losses(each, p, fold) for each, fold in zip(scalings, folds, strict=True)]) for p in ps
    ]
    validations = [_Validation(rows[validated], each) for each in losses]
    best = selector.choose_candidate(validations)
    (scaling, p), importances = candidates[best], []
    if scaling is scalings[0]:
        scaling = (
            scaling if len(folds) == 1 else learn_scaling(encoded, sample.targets, task, learning_p, changes_axes=True)
        )
        importances = np.bincount(
            task.feature_indices, scaling.compute_importances(encoded[:3000], options.workers)
        ).tolist()
    progress("Learning feature weights", len(folds) + 1, len(folds) + 1)
    validation = validations[best] if len(rows) == selector.dataset.row_count else None
    return _LearnedSpace(create_space(scaling, p), importances, validation, np.delete(rows, validated))


def fit_model(schema: Schema, dataset: Dataset, options: ModelOptions, progress: Progress = ignore_progress) -> Model:
    row_count = dataset.row_count
    if options.k and options.k > row_count:
        raise InputError(f"-k is {options.k}, but there are only {row_count:,} rows to learn from. Lower it.")
    if options.class_weight and get_class_weights(schema, dataset.targets, None) is None:
        raise InputError("--class-weight needs classes, but the target is a number. Pass --task classify if it is not.")
    dataset = sort_dataset(dataset, options.workers)
    is_learning = (
        options.is_learning_enabled and options.scale is None and options.metric in ("minkowski", *P_BY_METRIC)
    )
    is_learning &= row_count >= max(_MIN_LEARNING_ROWS, (options.k or 0) + 1)
    selector = _Selector(schema, dataset, options, is_learning)
    metric_options = MetricOptions(options.metric, options.p or 2.0, options.scale or "standard")
    space = FeatureSpace.fit(schema.features, dataset, metric_options)
    importances: list[float] = []
    validation, fitted_rows = None, np.zeros(0, np.int64)
    if is_learning:
        space, importances, validation, fitted_rows = _learn_space(selector, space, progress)
    index = build_index(space, dataset, selector.class_weights, options.workers)
    parameters = SelectedParameters(options.k or 1, selector.weightings[0])
    if selector.ks and max(selector.ks) < row_count:
        if validation is None:
            count = _MAX_PLAIN_SCORED_ROWS
            if is_learning:
                count = min(_MAX_LEARNING_SCORED_ROWS, max(row_count // 20, _MAX_VALIDATION_ROWS))
            rows = selector.draw_rows(count + len(fitted_rows))
            rows = rows[~np.isin(rows, fitted_rows, kind="table")][:count]
            validation = _Validation(rows, selector.validate_rows(space, index, dataset, rows))
        parameters = selector.choose_parameters(validation)
    parameters = replace(
        parameters, class_weight=options.class_weight, has_tried_learning=is_learning, importances=importances
    )
    return Model(schema, dataset, space, index, parameters)
