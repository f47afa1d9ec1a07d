"""Metrics that become a Minkowski distance once the rows are mapped."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from kdnn._kernels.row_operations import multiply_rows, normalize_rows
from kdnn._parallel.worker_pool import get_threads
from kdnn._validation import as_contiguous, as_float_array

P_BY_METRIC = {
    "euclidean": 2.0,
    "l2": 2.0,
    "manhattan": 1.0,
    "cityblock": 1.0,
    "l1": 1.0,
    "chebyshev": np.inf,
    "infinity": np.inf,
}
# The relative error that `estimate_mapped_radii` may have.
_RADIUS_TOLERANCE = 2.0**-48


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The Minkowski distance itself. A subclass maps the rows, and may convert distances by an increasing function."""

    p: float = 2

    kind: ClassVar[str] = "identity"
    preserves_rows: ClassVar[bool] = True

    def map_rows(self, rows: np.ndarray, workers: int | None = None) -> np.ndarray:
        return rows

    def to_distances(self, mapped_distances: np.ndarray) -> np.ndarray:
        return mapped_distances

    def to_mapped_radii(self, radii: Any) -> Any:
        """Return the largest mapped distance that is within each radius."""
        return radii

    def to_state(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}


@dataclasses.dataclass(frozen=True)
class LinearEmbedding(Embedding):
    """Scales the columns by a vector, or mixes them by a matrix. Centering first keeps the digits of large values."""

    center: Any = None
    factors: Any = None

    kind = "linear"
    preserves_rows = False

    def map_rows(self, rows: np.ndarray, workers: int | None = None) -> np.ndarray:
        centered = np.subtract(rows, self.center, dtype=np.float64, order="C")
        if self.factors.ndim == 1:
            return np.multiply(centered, self.factors, out=centered)
        mapped, matrix = np.zeros((len(rows), self.factors.shape[1])), as_contiguous(self.factors, np.float64)
        multiply_rows(get_threads(workers, len(rows)), len(rows), centered, matrix, mapped)
        return mapped


class SphericalEmbedding(Embedding):
    """Maps rows to the unit sphere, where the distance is a function of the chord."""

    preserves_rows = False
    max_distance: ClassVar[float]

    def estimate_mapped_radii(self, radii: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def to_mapped_radii(self, radii: Any) -> Any:
        """Bisect on the bit patterns of floats, so that a search returns exactly the rows at `distance <= radius`."""
        clipped = np.atleast_1d(np.minimum(np.maximum(radii, 0.0), self.max_distance))
        estimates = self.estimate_mapped_radii(clipped)
        lows = (estimates * (1 - _RADIUS_TOLERANCE)).view(np.int64)
        highs = (estimates * (1 + _RADIUS_TOLERANCE)).view(np.int64)
        for _ in range(int((highs - lows).max(initial=0)).bit_length()):
            middles = lows + (highs - lows) // 2
            is_within = self.to_distances(middles.view(np.float64)) <= clipped
            lows, highs = np.where(is_within, middles, lows), np.where(is_within, highs, middles)
        mapped = np.where(np.less(radii, 0), -1.0, np.where(clipped < self.max_distance, lows.view(np.float64), np.inf))
        return mapped if np.ndim(radii) else mapped.item()


@dataclasses.dataclass(frozen=True)
class CosineEmbedding(SphericalEmbedding):
    """Unit vectors, stored in `dtype`. A row of zeros stays zero; see `CosineSearcher`."""

    dtype: str = "float64"

    kind = "cosine"
    max_distance = 2.0

    def map_rows(self, rows: np.ndarray, workers: int | None = None) -> np.ndarray:
        mapped = np.empty(rows.shape, self.dtype)
        normalize_rows(get_threads(workers, len(rows)), len(rows), as_float_array(rows, "X"), mapped)
        return mapped

    def to_distances(self, mapped_distances: np.ndarray) -> np.ndarray:
        return np.minimum(mapped_distances * mapped_distances / 2, 2)

    def estimate_mapped_radii(self, radii: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * radii)


class HaversineEmbedding(SphericalEmbedding):
    """Rows are latitude and longitude in radians."""

    kind = "haversine"
    max_distance = np.pi

    def map_rows(self, rows: np.ndarray, workers: int | None = None) -> np.ndarray:
        latitudes, longitudes = np.array(rows.T, np.float64, order="C")
        mapped, ring_radii = np.empty((len(rows), 3)), np.cos(latitudes)
        np.multiply(ring_radii, np.cos(longitudes), out=mapped[:, 0])
        np.multiply(ring_radii, np.sin(longitudes), out=mapped[:, 1])
        mapped[:, 2] = np.sin(latitudes)
        return mapped

    def to_distances(self, mapped_distances: np.ndarray) -> np.ndarray:
        angles = mapped_distances * 0.5
        np.arcsin(np.minimum(angles, 1, out=angles), out=angles)
        return np.multiply(angles, 2, out=angles)

    def estimate_mapped_radii(self, radii: np.ndarray) -> np.ndarray:
        return 2 * np.sin(radii / 2)


class SquaredEuclideanEmbedding(Embedding):
    """Marks the metric of `SquaredEuclideanSearcher`."""

    kind = "sqeuclidean"


_CLASS_BY_KIND = {
    cls.kind: cls
    for cls in (Embedding, LinearEmbedding, CosineEmbedding, HaversineEmbedding, SquaredEuclideanEmbedding)
}


def restore_embedding(state: Mapping[str, Any]) -> Embedding:
    return _CLASS_BY_KIND[state["kind"]](**{name: value for name, value in state.items() if name != "kind"})


def _create_linear_embedding(p: float, rows: np.ndarray, factors: np.ndarray) -> Embedding | None:
    if factors.shape != (rows.shape[1],) * factors.ndim or not factors.ndim or not np.isfinite(factors).all():
        return None
    sample = np.sort(rows[:: len(rows) // 1000 + 1].astype(np.float64), axis=0)
    return LinearEmbedding(p, sample[(len(sample) - 1) // 2].copy(), factors)


def _create_mahalanobis_embedding(rows: np.ndarray, parameters: Mapping[str, Any]) -> Embedding | None:
    try:
        inverse = np.asarray(parameters["VI"], float) if "VI" in parameters else np.linalg.inv(parameters["V"])
        return _create_linear_embedding(2, rows, np.linalg.cholesky((inverse + inverse.T) / 2))
    except np.linalg.LinAlgError:
        return None


def create_embedding(metric: Any, parameters: Mapping[str, Any], rows: np.ndarray) -> Embedding | None:
    """Return the embedding of a scikit-learn metric for some training rows, or None if it has none."""
    if not isinstance(metric, str):
        return None
    parameters = {name: value for name, value in parameters.items() if value is not None}
    names = set(parameters)
    if metric in P_BY_METRIC and not names:
        return Embedding(P_BY_METRIC[metric])
    if metric in ("minkowski", "p") and names <= {"p", "w"} and (p := parameters.get("p", 2)) >= 1:
        if "w" not in names:
            return Embedding(p)
        weights = np.asarray(parameters["w"], float)
        return _create_linear_embedding(p, rows, weights ** (1 / p)) if p < np.inf and (weights >= 0).all() else None
    if metric == "seuclidean" and names == {"V"} and ((variances := np.asarray(parameters["V"], float)) > 0).all():
        return _create_linear_embedding(2, rows, 1 / np.sqrt(variances))
    if metric == "mahalanobis" and names in ({"V"}, {"VI"}):
        return _create_mahalanobis_embedding(rows, parameters)
    if metric == "cosine":
        return CosineEmbedding(dtype="float32" if rows.dtype == np.float32 else "float64")
    if metric == "sqeuclidean" and not names:
        return SquaredEuclideanEmbedding()
    return HaversineEmbedding() if metric == "haversine" and rows.shape[1] == 2 else None
