"""Scores on rows that took no part in the scaling, the learned weights, the choice of k, or the vote."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kdnn._learning.row_order import compute_row_hashes
from kdnn._learning.scoring import compute_confusion_matrix, compute_r_squared, compute_sum_of_squares
from kdnn._tabular.io.table import InputError
from kdnn._tabular.model.fitting import ModelOptions, compute_baseline_prediction, fit_model, sort_dataset
from kdnn._tabular.model.model import Model, Progress, ignore_progress
from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._tabular.schema.schema import Dataset, Schema

# A larger matrix is unreadable, and its size is quadratic in the classes.
MAX_CONFUSION_CLASS_COUNT = 100


def _compute_score(task: str, y_true: np.ndarray, y_predicted: np.ndarray) -> float | None:
    if not len(y_true):
        return None
    if task == CLASSIFY:
        return float(np.mean(y_true == y_predicted))
    score = compute_r_squared(np.square(y_true - y_predicted).sum(), compute_sum_of_squares(y_true), len(y_true))
    return float(score) if np.isfinite(score) else None


@dataclass(frozen=True)
class Evaluation:
    model: Model  # fitted on all training rows
    test_set: Dataset
    predictions: np.ndarray
    errors: np.ndarray
    baseline_predictions: np.ndarray
    has_duplicate: np.ndarray  # whether the training rows had one with the same features
    fold_count: int | None

    def _compute_class_metrics(self) -> dict[str, Any]:
        labels, y_true = self.model.target.labels, self.test_set.targets
        counts = (
            np.bincount(values, minlength=len(labels)).tolist()
            for values in (y_true[y_true == self.predictions], self.predictions, y_true)
        )
        classes = [
            {
                "class": label,
                "precision": correct / predicted if predicted else None,
                "recall": correct / actual if actual else None,
                "rows": actual,
            }
            for label, correct, predicted, actual in zip(labels, *counts, strict=True)
        ]
        is_small = len(labels) <= MAX_CONFUSION_CLASS_COUNT
        return {
            "balanced_accuracy": float(np.mean([each["recall"] for each in classes if each["rows"]])),
            "classes": classes,
            "confusion": compute_confusion_matrix(y_true, self.predictions, len(labels)).tolist() if is_small else None,
        }

    def compute_metrics(self) -> dict[str, Any]:
        """The keys are those of `--json`."""
        schema, parameters, y_true = self.model.schema, self.model.parameters, self.test_set.targets
        names = [column.name for column in schema.features]
        metrics: dict[str, Any] = {
            "target": self.model.target.name,
            "task": schema.task,
            "id": schema.id_name,
            "features": names,
            "dropped": schema.dropped,
            "rows": self.model.dataset.row_count,
            "rows_scored": len(y_true),
            "folds": self.fold_count,
            "k": parameters.k,
            "weights": parameters.weights,
            "feature_weights": dict(zip(names, parameters.importances, strict=False)) or None,
            "score": _compute_score(schema.task, y_true, self.predictions),
            "baseline": _compute_score(schema.task, y_true, self.baseline_predictions),
        }
        if self.has_duplicate.any():
            is_new = ~self.has_duplicate
            metrics["rows_without_twin"] = int(is_new.sum())
            metrics["score_without_twins"] = _compute_score(schema.task, y_true[is_new], self.predictions[is_new])
        if schema.task == CLASSIFY:
            return metrics | self._compute_class_metrics()
        return metrics | {"rmse": float(np.sqrt(np.square(self.errors).mean())), "mae": float(self.errors.mean())}


def _find_duplicates(training_set: Dataset, test_set: Dataset, workers: int | None) -> np.ndarray:
    hashes, test_hashes = (
        compute_row_hashes(each.features, each.row_count, workers) for each in (training_set, test_set)
    )
    hashes.sort()
    return hashes.take(np.searchsorted(hashes, test_hashes), mode="clip") == test_hashes


def assign_folds(task: str, targets: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each row's fold: shuffled with a fixed seed, and stratified by class."""
    order = np.random.default_rng(0).permutation(len(targets))
    if task == CLASSIFY:
        order = order[np.argsort(targets[order], kind="stable")]
    folds = np.empty(len(targets), np.int64)
    folds[order] = np.arange(len(targets)) % fold_count
    return folds


def evaluate_on(model: Model, test_set: Dataset, progress: Progress) -> Evaluation:
    baseline = compute_baseline_prediction(model.dataset.targets, model.index.class_weights)
    predictions, errors = model.predict_with_errors(test_set, progress)
    has_duplicate = _find_duplicates(model.dataset, test_set, model.index.workers)
    return Evaluation(model, test_set, predictions, errors, np.full(len(errors), baseline), has_duplicate, None)


def cross_validate(
    schema: Schema, dataset: Dataset, fold_count: int, options: ModelOptions, progress: Progress
) -> Evaluation:
    row_count = dataset.row_count
    if row_count < 2:
        raise InputError("One row cannot be split into folds. Give more rows, or a TEST file.")
    dataset, fold_count = sort_dataset(dataset, options.workers), min(fold_count, row_count)
    folds = assign_folds(schema.task, dataset.targets, fold_count)
    outputs = np.empty_like(dataset.targets), np.empty(row_count), np.empty(row_count), np.empty(row_count, bool)
    for fold in range(fold_count):
        progress("Scoring folds", fold, fold_count + 1)
        test_rows = np.flatnonzero(folds == fold)
        model = fit_model(schema, dataset.select_rows(np.flatnonzero(folds != fold)), options)
        result = evaluate_on(model, dataset.select_rows(test_rows), ignore_progress)
        arrays = result.predictions, result.errors, result.baseline_predictions, result.has_duplicate
        for output, array in zip(outputs, arrays, strict=True):
            output[test_rows] = array
    model = fit_model(schema, dataset, options)
    progress("Scoring folds", fold_count + 1, fold_count + 1)
    return Evaluation(model, dataset, *outputs, fold_count)
