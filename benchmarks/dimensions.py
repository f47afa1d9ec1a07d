"""Exact search in many dimensions."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import sklearn.neighbors
from threadpoolctl import threadpool_limits

import kdnn.neighbors
from benchmarks.datasets import generate_uniform, load_points, split_rows
from benchmarks.report import Results, format_table
from benchmarks.timing import Comparison, compare_calls

_K = 10


def _search_with_faiss(points: np.ndarray, queries: np.ndarray, metric: str) -> Any:
    index = (faiss.IndexFlatIP if metric == "cosine" else faiss.IndexFlatL2)(points.shape[1])
    if metric == "cosine":
        points, queries = points.copy(), queries.copy()
        faiss.normalize_L2(points)
        faiss.normalize_L2(queries)
    index.add(points)
    values, ids = index.search(queries, _K)
    return 1 - values if metric == "cosine" else np.sqrt(np.maximum(values, 0)), ids


def _search_with_estimator(module: Any, points: np.ndarray, queries: np.ndarray, **parameters: Any) -> Any:
    return module.NearestNeighbors(n_neighbors=_K, **parameters).fit(points).kneighbors(queries)


def _check_distances(result: Any, peer_result: Any, peer_name: str) -> None:
    """Dot products in float32 lose digits, and more where the coordinates are large."""
    assert np.isclose(result[0], peer_result[0], rtol=2e-2).mean() > 0.97, peer_name


def _compare_searches(name: str, points: np.ndarray, queries: np.ndarray, metric: str, thread_count: int) -> Comparison:
    search = partial(_search_with_estimator, points=points, queries=queries, metric=metric, n_jobs=thread_count)
    calls = {"scikit-learn": partial(search, sklearn.neighbors, algorithm="brute")}
    if metric != "manhattan":
        calls["faiss"] = partial(_search_with_faiss, points, queries, metric)
    if importlib.util.find_spec("sklearnex"):
        calls["intelex"] = partial(search, importlib.import_module("sklearnex.neighbors"), algorithm="brute")
    with threadpool_limits(thread_count):
        return compare_calls(name, partial(search, kdnn.neighbors), calls, _check_distances)


def _generate_vectors(dimension_count: int) -> list[np.ndarray]:
    values = generate_uniform(51_000, dimension_count, dtype=np.float32) - 0.5
    return [values[:50_000], values[50_000:]]


def run_section(directory: Path | None) -> Results:
    real_sets = load_points(directory, "covertype", "optdigits", "sift_bigann10k", "mnist_5k")
    cases = [(name, split_rows(values), "euclidean") for name, values in real_sets.items()]
    for dimension_count, metric in (128, "euclidean"), (768, "euclidean"), (384, "cosine"), (64, "manhattan"):
        cases.append((f"uniform, {metric}", _generate_vectors(dimension_count), metric))
    rows = []
    for name, (points, queries), metric in cases:
        serial, parallel = (_compare_searches(name, points, queries, metric, count) for count in (1, 2))
        rows.append([name, f"{len(points):,} × {points.shape[1]}", *serial.to_cells(), parallel.ratio])
    yield "dimensions", format_table(["Set", "Indexed", "kdnn", "Fastest peer", "Ratio", "2 threads"], rows)
