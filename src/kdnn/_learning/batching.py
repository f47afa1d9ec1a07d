"""Search and predict in batches, so that memory beyond the input and the output stays constant."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kdnn._learning.searcher import Searcher
from kdnn._neighborhoods import Neighborhoods
from kdnn._search.nearest import NearestResult
from kdnn._search.radius import NEAREST_FIRST
from kdnn._utils.ranges import iterate_slices

_NEIGHBORS_PER_BATCH, _VALUES_PER_BATCH = 1 << 21, 1 << 23
_FIRST_RADIUS_BATCH_LENGTH, _MAX_GROWTH_FACTOR = 1 << 10, 16


def iterate_nearest(searcher: Searcher, rows: Any, k: int, workers: int | None) -> Iterator[NearestResult]:
    if rows is None:
        yield searcher.find_nearest(None, k, workers)
        return
    length = max(min(_NEIGHBORS_PER_BATCH // k, _VALUES_PER_BATCH // rows.shape[1]), 1)
    for batch in iterate_slices(rows.shape[0], length):
        yield searcher.find_nearest(rows if length >= rows.shape[0] else rows[batch], k, workers)


def iterate_within(searcher: Searcher, rows: Any, radius: float, workers: int | None) -> Iterator[Neighborhoods]:
    """The number of neighbors in each batch sets the length of the next."""
    if rows is None:
        yield searcher.find_within(None, radius, NEAREST_FIRST, workers)
        return
    start, length = 0, _FIRST_RADIUS_BATCH_LENGTH
    while start < rows.shape[0]:
        neighborhoods = searcher.find_within(rows[start : start + length], radius, NEAREST_FIRST, workers)
        yield neighborhoods
        start += length
        target_length = length * _NEIGHBORS_PER_BATCH // (len(neighborhoods.ids) + length)
        length = max(min(target_length, _MAX_GROWTH_FACTOR * length, _VALUES_PER_BATCH // rows.shape[1]), 1)


def concatenate_batches[Batch](
    batches: Iterable[Batch], row_count: int, compute_arrays: Callable[[Batch], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Concatenate the arrays that `compute_arrays` returns for each batch, which have `row_count` rows in all."""
    outputs: list[np.ndarray] = []
    start = 0
    for batch in batches:
        arrays = compute_arrays(batch)
        if len(arrays[0]) == row_count:
            return list(arrays)
        outputs = outputs or [np.empty((row_count, *array.shape[1:]), array.dtype) for array in arrays]
        for output, array in zip(outputs, arrays, strict=True):
            output[start : start + len(array)] = array
        start += len(arrays[0])
    return outputs
