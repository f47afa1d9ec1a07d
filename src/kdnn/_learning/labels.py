"""Encode class labels as integers from 0, in sorted order."""

from typing import Any

import numpy as np

UNSEEN = -1

_SAMPLE_SIZE = 512
_MAX_INTEGER_CLASS_COUNT = 20


def find_class_indices(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's index in the sorted `classes`, or UNSEEN."""
    indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    return np.where(classes[indices] == labels, indices, UNSEEN)


def encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and each label's index. A sample holds nearly every class, which avoids sorting all labels."""
    sample_classes = np.unique(labels[:: len(labels) // _SAMPLE_SIZE + 1])
    indices = find_class_indices(sample_classes, labels)
    is_unseen = indices == UNSEEN
    if not is_unseen.any():
        return sample_classes, indices
    classes = np.union1d(sample_classes, labels[is_unseen])
    indices = np.searchsorted(classes, sample_classes)[indices]
    indices[is_unseen] = np.searchsorted(classes, labels[is_unseen])
    return classes, indices


def has_integer_classes(values: np.ndarray) -> bool:
    """Return True if the floats that are not NaN are a few whole numbers that repeat."""
    values = values[~np.isnan(values)]
    if len(set(values[:_SAMPLE_SIZE].tolist())) > _MAX_INTEGER_CLASS_COUNT:
        return False
    values = np.sort(values)
    distinct_values = values[np.diff(values, prepend=-np.inf) > 0]
    max_count = min(max(len(values) / 2, 2), _MAX_INTEGER_CLASS_COUNT)
    return len(distinct_values) <= max_count and bool((distinct_values == np.floor(distinct_values)).all())


def compute_class_weights(class_weight: Any, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict from class to weight, not {class_weight!r}.")
    names = classes.tolist()
    # A fold may lack a class that has a weight. But if some class also lacks a weight, a name is misspelled.
    if (unknown := set(class_weight) - set(names)) and set(names) - set(class_weight):
        raise ValueError(f"class_weight names {sorted(unknown, key=str)}, which are not among the classes {names}.")
    weights = np.array([class_weight.get(name, 1) for name in names], np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must hold finite weights of 0 or more, not {class_weight}.")
    return weights
