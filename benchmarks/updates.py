"""A sliding window: each step queries a batch, inserts it, and removes the oldest batch."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flannrust
import numpy as np
import pykdtree.kdtree
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.datasets import generate_uniform, load_points
from benchmarks.report import Results, format_duration, format_table
from kdnn import KDTree

_BATCH_SIZE, _BATCH_COUNT, _K = 10_000, 100, 5

type Step = Callable[[np.ndarray], Any]


def _create_kdnn_step(window: np.ndarray) -> Step:
    tree, batch_ids = KDTree(window, workers=1), deque(np.arange(len(window)).reshape(-1, _BATCH_SIZE))

    def run_step(batch: np.ndarray) -> Any:
        result = tree.query(batch, _K)
        batch_ids.append(tree.insert(batch))
        tree.remove(batch_ids.popleft())
        return result

    return run_step


def _create_pykdtree_step(window: np.ndarray) -> Step:
    def run_step(batch: np.ndarray) -> Any:
        nonlocal window
        result = pykdtree.kdtree.KDTree(window).query(batch, _K)
        window = np.concatenate([window[_BATCH_SIZE:], batch])
        return result

    return run_step


def _create_flannrust_step(window: np.ndarray) -> Step:
    tree, oldest_ids = flannrust.DynamicKDTree(3, dtype=window.dtype.name), itertools.count()
    tree.add_points(window)

    def run_step(batch: np.ndarray) -> Any:
        result = tree.query(batch, _K, workers=1)
        tree.add_points(batch)
        for point_id in itertools.islice(oldest_ids, _BATCH_SIZE):
            tree.remove_point(point_id)
        return result

    return run_step


def _measure_mean_step(run_step: Step, batches: np.ndarray) -> tuple[float, Any]:
    start_time = time.perf_counter()
    for batch in batches:
        result = run_step(batch)
    return (time.perf_counter() - start_time) / len(batches), result


def _create_streams(directory: Path | None) -> dict[str, np.ndarray]:
    """Return two windows of points. A real sweep is repeated along a road, with noise."""
    count, streams = 2 * _BATCH_SIZE * _BATCH_COUNT, {}
    for name, sweep in load_points(directory, "kitti_000000").items():
        offsets, noise = np.arange(count) // len(sweep), np.random.default_rng(0).normal(0, 0.02, (count, 3))
        streams[name] = (np.resize(sweep, (count, 3)) + noise + offsets[:, None] * [2, 0, 0]).astype(np.float32)
    return streams | {"uniform": generate_uniform(count, dtype=np.float32)}


def run_section(directory: Path | None) -> Results:
    rows = []
    for name, stream in _create_streams(directory).items():
        window, batches = stream[: len(stream) // 2], stream[len(stream) // 2 :].reshape(-1, _BATCH_SIZE, 3)
        factories = {"kdnn": _create_kdnn_step, "pykdtree": _create_pykdtree_step, "flannrust": _create_flannrust_step}
        times, results = dict.fromkeys(factories, np.inf), {}
        for library, create_step in 2 * [*factories.items()]:
            with threadpool_limits(1):
                seconds, results[library] = _measure_mean_step(create_step(window), batches)
            times[library] = min(times[library], seconds)
            peers.check_distances(results["kdnn"], results[library], library)
        kdnn_seconds, *peer_times = times.values()
        rows.append([name, format_duration(kdnn_seconds), *(seconds / kdnn_seconds for seconds in peer_times)])
    header = ["Stream", "kdnn, a step", "Against rebuilding pykdtree", "Against flannrust's `DynamicKDTree`"]
    yield "window", format_table(header, rows)
