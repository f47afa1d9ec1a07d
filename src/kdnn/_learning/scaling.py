"""Increasing, piecewise linear maps of the columns, with knots at their quantiles."""

from typing import NamedTuple

import numpy as np

from kdnn._kernels.metric_learning import interpolate_rows
from kdnn._parallel.worker_pool import get_threads
from kdnn._validation import as_contiguous

SEGMENT_COUNT = 8


class ColumnMaps(NamedTuple):
    """Each array has a row for each column. A column with few distinct values repeats its last knot."""

    knots: np.ndarray
    values: np.ndarray

    @classmethod
    def from_rises(cls, knots: np.ndarray, rises: np.ndarray) -> ColumnMaps:
        return cls(knots, np.column_stack([np.zeros(len(rises)), rises.cumsum(axis=1)]))

    def map_rows(self, rows: np.ndarray, workers: int | None) -> np.ndarray:
        output, arrays = np.empty(rows.shape), (as_contiguous(array, np.float64) for array in (rows, *self))
        interpolate_rows(get_threads(workers, len(rows)), len(rows), *arrays, output)
        return output


def create_range_maps(rows: np.ndarray) -> ColumnMaps:
    """Map each column to [0, 1], by the mean of its linear scale and its quantiles.

    Unlike standardizing, this does not amplify a column that is nearly constant, and it limits the effect of outliers.
    """
    ranks = np.linspace(0, len(rows) - 1, SEGMENT_COUNT + 1).round().astype(int)
    quantiles = np.sort(np.array(rows.T, np.float64, order="C"))[:, ranks]
    knots = np.sort(np.where(np.diff(quantiles, prepend=-np.inf) == 0, quantiles[:, -1:], quantiles))
    widths = np.diff(knots / 2)
    is_used = widths > 0
    rises = widths / np.maximum(widths.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return ColumnMaps.from_rises(knots, (rises + is_used / np.maximum(is_used.sum(axis=1, keepdims=True), 1)) / 2)


class Scaling(NamedTuple):
    """Maps some columns to axes. It may add one more: a map of the sum of maps of all columns."""

    columns: np.ndarray  # the indices of those with an axis
    maps: ColumnMaps  # of `columns`
    terms: ColumnMaps | None = None
    sum_map: ColumnMaps | None = None

    def map_rows(self, rows: np.ndarray, workers: int | None) -> np.ndarray:
        points = self.maps.map_rows(rows if len(self.columns) == rows.shape[1] else rows.take(self.columns, 1), workers)
        if self.terms is None or self.sum_map is None:
            return points
        sums = self.terms.map_rows(rows, workers).sum(axis=1, keepdims=True)
        return np.hstack([points, self.sum_map.map_rows(sums, workers)])

    def compute_importances(self, rows: np.ndarray, workers: int | None) -> np.ndarray:
        """Return each column's fraction of the spread of the mapped rows."""
        points, spreads = self.map_rows(rows, workers), np.zeros(rows.shape[1])
        axis_spreads = np.abs(points - points.mean(axis=0)).mean(axis=0)
        spreads[self.columns] = axis_spreads[: len(self.columns)]
        if self.terms is not None:
            term_spreads = self.terms.map_rows(rows, workers).std(axis=0)
            spreads += axis_spreads[-1] * term_spreads / (term_spreads.sum() or 1)
        return spreads / (spreads.sum() or 1)
