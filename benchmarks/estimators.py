"""The estimators against scikit-learn's, fit included."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sklearn.neighbors
from threadpoolctl import threadpool_limits

import kdnn.neighbors
from benchmarks import peers
from benchmarks.datasets import as_floats, generate_clusters, load_archives, load_clouds, load_points, split_rows
from benchmarks.report import Results, format_table, summarize_ratios
from benchmarks.timing import Check, compare_calls

_MAX_DENSITY_QUERY_COUNT = 1000

type Job = Callable[..., Any]


def _check_most_rows(result: np.ndarray, peer_result: np.ndarray, peer_name: str) -> None:
    """Peers break ties in distance differently."""
    assert np.isclose(result, peer_result, rtol=1e-3).mean() > 0.93, peer_name


def _check_densities(result: np.ndarray, peer_result: np.ndarray, peer_name: str) -> None:
    """scikit-learn subtracts bounds, so its error is relative to the largest density."""
    np.testing.assert_allclose(np.exp(result), np.exp(peer_result), rtol=1e-6, atol=1e-9 * np.exp(result.max()))


def _fit_and_predict(module: Any, X: np.ndarray, queries: np.ndarray, y: np.ndarray, **parameters: Any) -> np.ndarray:
    cls = module.KNeighborsRegressor if y.dtype.kind == "f" else module.KNeighborsClassifier
    return cls(**parameters).fit(X, y).predict(queries)


def _iterate_prediction_ratios(directory: Path | None) -> Iterator[tuple[str, float]]:
    points = generate_clusters(30_000, 6)
    tables = load_archives(directory, "tables/*") or {"clustered": {"X": points, "y": points[:, 0] > points[:, 1]}}
    modules = {"scikit-learn": sklearn.neighbors}
    if importlib.util.find_spec("sklearnex"):
        modules["intelex"] = importlib.import_module("sklearnex.neighbors")
    for name, arrays in tables.items():
        classes, codes = np.unique(arrays["y"], return_inverse=True)
        targets = arrays["y"].astype(float) if len(classes) > 100 else codes
        X, queries, y, _ = split_rows(as_floats(arrays["X"]), targets)
        job = partial(_fit_and_predict, X=X, queries=queries, y=y, n_jobs=1)
        algorithms = ("kd_tree",) if X.shape[1] < 10 else ("brute",) if X.shape[1] > 60 else ("kd_tree", "brute")
        for peer_name, module in modules.items():
            calls = {f"{peer_name}:{each}": partial(job, module, algorithm=each) for each in algorithms}
            ratio = compare_calls(name, partial(job, kdnn.neighbors), calls, _check_most_rows).ratio
            yield f"classifier or regressor, k=5, against {peer_name}", ratio


def _create_jobs(X: np.ndarray, queries: np.ndarray) -> dict[str, tuple[Job, Check]]:
    """A job takes the module and a leaf size. The bandwidth is the median distance of the 100th neighbor."""
    sample = queries[:: len(queries) // _MAX_DENSITY_QUERY_COUNT + 1]
    bandwidth = float(np.median(kdnn.KDTree(X).query(sample, [100])[0]))

    def estimate_density(module: Any, size: int, kernel: str) -> np.ndarray:
        return module.KernelDensity(bandwidth=bandwidth, kernel=kernel, leaf_size=size).fit(X).score_samples(sample)

    return {
        "`BallTree`, k=10": (lambda module, size: module.BallTree(X, size).query(queries, 10), peers.check_distances),
        "`LocalOutlierFactor`": (
            lambda module, size: module.LocalOutlierFactor(leaf_size=size, n_jobs=1).fit(X).negative_outlier_factor_,
            _check_most_rows,
        ),
        "`KernelDensity`, gaussian": (partial(estimate_density, kernel="gaussian"), _check_densities),
        "`KernelDensity`, tophat": (partial(estimate_density, kernel="tophat"), _check_most_rows),
    }


def _query_on_sphere(X: np.ndarray, queries: np.ndarray, module: Any, size: int) -> Any:
    return module.BallTree(X, size, metric="haversine").query(queries, 10)


def _iterate_unsupervised_ratios(directory: Path | None) -> Iterator[tuple[str, float]]:
    clouds = load_clouds(directory, "bunny", "earthquakes", "power_plant", "magic")
    jobs = [item for points in clouds.values() for item in _create_jobs(*split_rows(points)).items()]
    for degrees in load_points(directory, "earthquakes").values():
        job = partial(_query_on_sphere, *split_rows(np.radians(degrees)))
        jobs.append(("`BallTree`, haversine", (job, peers.check_distances)))
    for name, (job, check) in jobs:
        calls = {f"scikit-learn:{size}": partial(job, sklearn.neighbors, size) for size in (15, 40)}
        yield name, compare_calls(name, partial(job, kdnn.neighbors, 40), calls, check).ratio


def run_section(directory: Path | None) -> Results:
    ratios = defaultdict(list)
    # kdnn's trees and KernelDensity have no n_jobs, and read this variable.
    os.environ["OMP_NUM_THREADS"] = "1"
    with threadpool_limits(1):
        for name, ratio in (*_iterate_prediction_ratios(directory), *_iterate_unsupervised_ratios(directory)):
            ratios[name].append(ratio)
    rows = [[name, len(each), *summarize_ratios(each)] for name, each in ratios.items()]
    yield "estimators", format_table(["Estimator", "Sets", "Geometric mean", "Worst set"], rows)
