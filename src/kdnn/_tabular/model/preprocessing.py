"""Encode features as points: impute and scale numbers, and give each frequent category an axis."""

from dataclasses import dataclass

import numpy as np

from kdnn._tabular.schema.column_types import CATEGORY
from kdnn._tabular.schema.schema import Column
from kdnn._utils.memory import require_memory
from kdnn._utils.ranges import iterate_slices

MAX_CATEGORY_COUNT = 32

_VALUES_PER_STEP = 1 << 16


@dataclass(frozen=True)
class FeatureEncoder:
    """A categorical feature has `categories`, and a numeric one the other fields."""

    categories: list[int] | None = None
    fill_value: float = 0.0
    center: float = 0.0
    spread: float = 1.0

    @property
    def axis_count(self) -> int:
        return 1 if self.categories is None else len(self.categories)


def _compute_center_and_spread(values: np.ndarray, scale: str) -> tuple[float, float]:
    minimum, maximum = values.min(), values.max()
    # A power of two changes no digit, and keeps the squares of very large or small values within range.
    unit = 2.0 ** (np.frexp(max(maximum, -minimum))[1] - 1)
    values = values / unit
    if scale == "minmax":
        center, spread = minimum / unit, maximum / unit - minimum / unit
    elif scale == "robust":
        low, center, high = np.percentile(values, [25, 50, 75])
        spread = high - low or values.std()
    else:
        center, spread = values.mean(), values.std()
    return float(center * unit), float(spread * unit) if maximum > minimum else 1.0


def fit_encoder(column: Column, values: np.ndarray, scale: str) -> FeatureEncoder:
    if column.kind == CATEGORY:
        counts = np.bincount(values)
        categories = np.argsort(-counts, kind="stable")[: min(MAX_CATEGORY_COUNT, np.count_nonzero(counts))]
        return FeatureEncoder(sorted(categories.tolist()))
    sorted_values = np.sort(values)
    count = int(np.searchsorted(sorted_values, np.nan))
    if not count:
        return FeatureEncoder()
    median = float((sorted_values[(count - 1) // 2] + sorted_values[count // 2]) / 2)
    if scale == "none":
        return FeatureEncoder(fill_value=median)
    sorted_values[count:] = median
    return FeatureEncoder(None, median, *_compute_center_and_spread(sorted_values, scale))


def count_axes(encoders: list[FeatureEncoder]) -> int:
    return sum(encoder.axis_count for encoder in encoders)


def list_axis_features(encoders: list[FeatureEncoder]) -> np.ndarray:
    return np.repeat(np.arange(len(encoders)), [encoder.axis_count for encoder in encoders])


@np.errstate(over="ignore")
def encode_features(encoders: list[FeatureEncoder], features: list[np.ndarray]) -> np.ndarray:
    shape = len(features[0]), count_axes(encoders)
    # The tree keeps a copy.
    require_memory(17.0 * shape[0] * shape[1], "The encoded table", "Pass --drop for some columns, or use fewer rows.")
    points = np.empty(shape)
    # Blocks of rows stay in the cache while their columns are written.
    for rows in iterate_slices(len(points), max(_VALUES_PER_STEP // shape[1], 2048)):
        axis = 0
        for encoder, values in zip(encoders, features, strict=True):
            if encoder.categories is None:
                centered = np.where(np.isnan(values[rows]), encoder.fill_value, values[rows]) - encoder.center
                np.divide(centered, encoder.spread, out=points[rows, axis])
            else:
                points[rows, axis : axis + encoder.axis_count] = values[rows, None] == encoder.categories
            axis += encoder.axis_count
    return points
