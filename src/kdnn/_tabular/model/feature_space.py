"""Map a table's rows to points, under the metric that the user named or that was learned."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kdnn._learning.embeddings import Embedding, HaversineEmbedding, create_embedding
from kdnn._learning.scaling import Scaling
from kdnn._tabular.io.table import InputError
from kdnn._tabular.model.preprocessing import FeatureEncoder, count_axes, encode_features, fit_encoder
from kdnn._tabular.schema.schema import Column, Dataset
from kdnn._utils.ranges import iterate_slices
from kdnn._utils.text import quote_text

EARTH_RADIUS_KM = 6371.0088

_VALUES_PER_STEP = 1 << 19


@dataclass(frozen=True)
class MetricOptions:
    metric: str = "minkowski"
    p: float = 2.0
    scale: str = "standard"


class GeographicEmbedding(HaversineEmbedding):
    """Takes degrees, and gives kilometers."""

    max_distance = np.pi * EARTH_RADIUS_KM

    def map_rows(self, rows: np.ndarray, workers: int | None = None) -> np.ndarray:
        return super().map_rows(np.radians(rows))

    def to_distances(self, mapped_distances: np.ndarray) -> np.ndarray:
        return super().to_distances(mapped_distances) * EARTH_RADIUS_KM

    def estimate_mapped_radii(self, radii: np.ndarray) -> np.ndarray:
        return super().estimate_mapped_radii(radii / EARTH_RADIUS_KM)


@dataclass(frozen=True)
class FeatureSpace:
    columns: list[Column]
    encoders: list[FeatureEncoder]
    options: MetricOptions
    scaling: Scaling | None = None  # applied after the encoders

    @classmethod
    def fit(cls, columns: list[Column], dataset: Dataset, options: MetricOptions) -> FeatureSpace:
        scale = "none" if options.metric == "haversine" else options.scale
        return cls(
            columns, [fit_encoder(*pair, scale) for pair in zip(columns, dataset.features, strict=True)], options
        )

    def compute_points(self, dataset: Dataset, workers: int | None) -> np.ndarray:
        if self.options.metric == "haversine" and (is_invalid := np.abs(dataset.features[0]) > 90).any():
            raise InputError(
                f"The row with {dataset.id_label} {quote_text(dataset.ids[int(is_invalid.argmax())])} has a "
                f"latitude beyond 90 degrees in {quote_text(self.columns[0].name)}. Correct it, or see --latitude "
                "and --longitude."
            )
        if self.scaling is None:
            return encode_features(self.encoders, dataset.features)
        points = np.empty((dataset.row_count, len(self.scaling.columns) + (self.scaling.terms is not None)))
        for rows in iterate_slices(len(points), max(_VALUES_PER_STEP // count_axes(self.encoders), 2048)):
            encoded = encode_features(self.encoders, [values[rows] for values in dataset.features])
            points[rows] = self.scaling.map_rows(encoded, workers)
        return points

    def create_embedding(self, training_points: np.ndarray) -> Embedding:
        metric = self.options.metric
        if metric == "haversine":
            return GeographicEmbedding()
        parameters: dict[str, Any] = {"p": self.options.p} if metric == "minkowski" else {}
        if metric == "mahalanobis":
            from threadpoolctl import threadpool_limits

            with threadpool_limits(1):
                covariance = np.atleast_2d(np.cov(training_points, rowvar=False, bias=True))
                # One-hot columns add up to 1, which makes the plain covariance singular.
                parameters["V"] = covariance + np.diag(1e-9 * covariance.diagonal() + (covariance.diagonal() == 0))
                embedding = create_embedding(metric, parameters, training_points)
        else:
            embedding = create_embedding(metric, parameters, training_points)
        if embedding is None:
            raise InputError(f"--metric {metric} is undefined on these columns. Choose another, or see --scale.")
        return embedding
