"""Real sets from the data directory, and generated ones."""

from pathlib import Path

import numpy as np


def as_floats(values: np.ndarray) -> np.ndarray:
    """Peers need floats, and are fastest on float32 where that is exact."""
    return np.ascontiguousarray(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


def load_archives(directory: Path | None, pattern: str) -> dict[str, dict[str, np.ndarray]]:
    return {path.stem: dict(np.load(path)) for path in (sorted(directory.glob(f"{pattern}.npz")) if directory else ())}


def load_points(directory: Path | None, *names: str) -> dict[str, np.ndarray]:
    """Return those of the named sets that exist."""
    archives = (item for name in names for item in load_archives(directory, f"*/{name}").items())
    return {name: as_floats(arrays.get("points", arrays.get("X"))) for name, arrays in archives}


def load_clouds(directory: Path | None, *names: str) -> dict[str, np.ndarray]:
    """Return the named sets, or else all in 2 and 3 dimensions. A generated set replaces an empty selection."""
    clouds = load_points(directory, *names) or {
        name: as_floats(arrays["points"])
        for name, arrays in load_archives(directory, "points/*").items()
        if arrays["points"].shape[1] <= 3
    }
    return clouds or {"clustered": generate_clusters(100_000)}


def split_rows(*arrays: np.ndarray) -> list[np.ndarray]:
    """Split each array into a random 70% of its rows to index, and the rest as queries. Both keep their order."""
    is_indexed = np.random.default_rng(0).random(len(arrays[0])) < 0.7
    return [part for array in arrays for part in (array[is_indexed], array[~is_indexed])]


def generate_uniform(count: int, dimension_count: int = 3, seed: int = 0, dtype: type = np.float64) -> np.ndarray:
    return np.random.default_rng(seed).random((count, dimension_count), dtype)


def generate_clusters(count: int, dimension_count: int = 3, seed: int = 0) -> np.ndarray:
    """Return points of 100 clusters, whose widths span two orders of magnitude."""
    centers, widths = generate_uniform(100, dimension_count, seed=99), np.geomspace(0.0005, 0.05, 100)
    rng = np.random.default_rng(seed)
    clusters = rng.integers(0, 100, count)
    return centers[clusters] + widths[clusters, None] * rng.normal(size=(count, dimension_count))
