"""Scores of predictions, with scikit-learn's definitions."""

from typing import Any

import numpy as np


def compute_r_squared(squared_error: Any, total_sum_of_squares: Any, row_count: int) -> Any:
    """For a constant target this is 1 without error and otherwise 0. For one row it is NaN."""
    if row_count < 2:
        return np.full(np.shape(squared_error), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.divide(squared_error, total_sum_of_squares)
    return np.where(np.greater(total_sum_of_squares, 0), 1 - ratio, np.equal(squared_error, 0))


def compute_sum_of_squares(y_true: np.ndarray) -> float:
    return float(np.square(y_true - y_true.mean()).sum())


def compute_confusion_matrix(y_true: np.ndarray, y_predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return the counts by [true class, predicted class]."""
    return np.bincount(y_true * class_count + y_predicted, minlength=class_count**2).reshape(class_count, class_count)
