"""Score every k and every weighting from one search at the largest k."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kdnn._learning.aggregation import Aggregator, WeightedVote
from kdnn._learning.batching import iterate_nearest
from kdnn._learning.scoring import compute_r_squared, compute_sum_of_squares
from kdnn._learning.searcher import Searcher
from kdnn._learning.weighting import is_kernel, weigh_nearest
from kdnn._search.nearest import NearestResult, remove_self_matches
from kdnn._utils.ranges import iterate_slices

_NEIGHBORS_PER_STEP = 1 << 18


def iterate_leave_one_out(searcher: Searcher, rows: Any, k: int, workers: int | None) -> Iterator[NearestResult]:
    """Yield in batches the k nearest other rows of each of `rows`, which are the training rows."""
    start = 0
    for result in iterate_nearest(searcher, rows, k + 1, workers):
        yield remove_self_matches(result, np.arange(start, start + len(result[1])), workers)
        start += len(result[1])


def predict_each_k(
    aggregator: Aggregator, result: NearestResult, ks: Sequence[int], weighting: Any, workers: int | None
) -> np.ndarray:
    """Return a column of predictions for each k."""
    if callable(weighting) or is_kernel(weighting):
        return np.column_stack([aggregator.predict(weigh_nearest(weighting, *result, k, workers), workers) for k in ks])
    # The other weights do not depend on k, so one pass over the neighbors serves every k.
    prefixes = aggregator.predict_prefixes(weigh_nearest(weighting, *result, max(ks), workers), workers)
    return prefixes.reshape(-1, max(ks))[:, np.subtract(ks, 1)]


def score_grid(
    aggregators: Sequence[Aggregator],
    y_true: Sequence[np.ndarray],
    batches: Iterable[NearestResult],
    ks: Sequence[int],
    weightings: Sequence[Any],
    workers: int | None,
    sample_weight: np.ndarray | None = None,
) -> np.ndarray:
    """Return by [k, weighting] the accuracy over all outputs together, or the mean of the outputs' R²."""
    sample_weight = np.ones(len(y_true[0])) if sample_weight is None else sample_weight
    is_classification, batch_start = isinstance(aggregators[0], WeightedVote), 0
    sums = np.zeros((1 if is_classification else len(aggregators), len(ks), len(weightings)))
    for distances, ids in batches:
        for step in iterate_slices(len(ids), _NEIGHBORS_PER_STEP // ids.shape[1] + 1):
            rows = slice(batch_start + step.start, batch_start + step.stop)
            for column, weighting in enumerate(weightings):
                errors = [
                    predict_each_k(aggregator, (distances[step], ids[step]), ks, weighting, workers) - y[rows, None]
                    for aggregator, y in zip(aggregators, y_true, strict=True)
                ]
                if is_classification:
                    sums[0, :, column] += np.einsum("i,ij", sample_weight[rows], ~np.any(errors, axis=0))
                else:
                    sums[:, :, column] += np.square(errors).sum(axis=1)
        batch_start += len(ids)
    if is_classification:
        return sums[0] / sample_weight.sum()
    scores = [compute_r_squared(e, compute_sum_of_squares(y), len(y)) for e, y in zip(sums, y_true, strict=True)]
    return np.mean(scores, axis=0)
