"""Compute the weight of each neighbor from its distance."""

from typing import Any, NamedTuple

import numpy as np

from kdnn._kernels.weighting import FIRST_KERNEL, WEIGHTINGS, compute_weights
from kdnn._neighborhoods import Neighborhoods, expand_row_indices, split_into_arrays
from kdnn._parallel.worker_pool import get_threads

__all__ = ["WEIGHTINGS", "WeightedNeighbors", "count_required_neighbors", "is_kernel", "weigh_nearest", "weigh_within"]

_EQUAL_WEIGHTS = np.zeros(0)


class WeightedNeighbors(NamedTuple):
    """CSR lists of neighbors, nearest first, in the form that the voting kernels take."""

    offsets: np.ndarray
    ids: np.ndarray
    weights: np.ndarray  # empty if they are equal
    has_negative_weights: bool = False


def is_kernel(weighting: Any) -> bool:
    return isinstance(weighting, str) and weighting in WEIGHTINGS[FIRST_KERNEL:]


def count_required_neighbors(weighting: Any, k: int, available_count: int) -> int:
    """A kernel's bandwidth is the distance of the first neighbor that does not vote."""
    return min(k + 1, available_count) if is_kernel(weighting) else k


def compute_builtin_weights(
    weighting: str | None, offsets: np.ndarray, distances: np.ndarray, bandwidths: Any, workers: int | None
) -> np.ndarray:
    if weighting is None or weighting == "uniform" or not distances.size:
        return _EQUAL_WEIGHTS
    weights, query_count = np.empty(len(distances)), len(offsets) - 1
    arguments = offsets, distances, np.full(query_count, bandwidths, np.float64), WEIGHTINGS.index(weighting), weights
    compute_weights(get_threads(workers, query_count), query_count, *arguments)
    return weights


def _check_custom_weights(offsets: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> WeightedNeighbors:
    if weights.shape != ids.shape or np.isnan(weights).any():
        raise ValueError("The weights function must return one weight for each distance, and no NaN.")
    rows = expand_row_indices(offsets)
    # Programs match the text of scikit-learn's message.
    if not np.bincount(rows, weights != 0)[rows].all():
        raise ValueError(
            "All neighbors of some sample is getting zero weights. Please modify 'weights' to avoid this case if you "
            "are using a user-defined function."
        )
    return WeightedNeighbors(offsets, ids, weights, bool((weights < 0).any()))


def weigh_nearest(
    weighting: Any, distances: np.ndarray, ids: np.ndarray, k: int, workers: int | None
) -> WeightedNeighbors:
    """Weigh the first k columns, of which there are at least `count_required_neighbors`."""
    offsets, flat_ids = np.arange(0, len(ids) * k + 1, k), ids[:, :k].ravel()
    if callable(weighting):
        weights = np.array(weighting(distances[:, :k].copy()), np.float64, order="C")
        return _check_custom_weights(offsets, flat_ids, weights.ravel())
    bandwidths = distances[:, min(k, ids.shape[1] - 1)]
    weights = compute_builtin_weights(weighting, offsets, distances[:, :k].ravel(), bandwidths, workers)
    return WeightedNeighbors(offsets, flat_ids, weights)


def weigh_within(weighting: Any, neighborhoods: Neighborhoods, radius: float, workers: int | None) -> WeightedNeighbors:
    offsets, ids, distances = neighborhoods.offsets, neighborhoods.ids, neighborhoods.distances
    if callable(weighting):
        weights = np.concatenate(list(weighting(split_into_arrays(distances, offsets))), dtype=np.float64)
        return _check_custom_weights(offsets, ids, weights)
    return WeightedNeighbors(offsets, ids, compute_builtin_weights(weighting, offsets, distances, radius, workers))
