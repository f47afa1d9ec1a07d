"""The Dask tree on local worker processes."""

from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait
from scipy.spatial import cKDTree

import kdnn
import kdnn.distributed
from benchmarks.report import Results, format_duration, format_table
from benchmarks.timing import time_call

_POINT_COUNT, _K, _SAMPLE_STEP = 5 * 10**6, 10, 1000


def _generate_uniform(count: int, seed: int) -> da.Array:
    return da.random.default_rng(seed).random((count, 3), chunks=(count // 8, 3))


def _query_on_cluster(points: da.Array, queries: da.Array) -> Any:
    wait(result := dask.persist(*kdnn.distributed.KDTree(points).query(queries, _K)))
    return result[0][::_SAMPLE_STEP].compute()


def run_section(directory: Path | None) -> Results:
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", silence_logs=40, **addresses)
    with cluster, Client(cluster):
        _query_on_cluster(_generate_uniform(10**5, 0), _generate_uniform(10**5, 1))
        wait(arrays := dask.persist(_generate_uniform(_POINT_COUNT, 0), _generate_uniform(_POINT_COUNT, 1)))
        cluster_seconds, distances = time_call(partial(_query_on_cluster, *arrays))
        points, queries = dask.compute(*arrays)
    row = [format_duration(cluster_seconds)]
    for build in partial(kdnn.KDTree, workers=2), partial(cKDTree, balanced_tree=False):
        seconds, result = time_call(lambda build=build: build(points).query(queries, _K, workers=2))
        np.testing.assert_allclose(distances, result[0][::_SAMPLE_STEP], rtol=1e-12)
        row.append(format_duration(seconds))
    yield "cluster", format_table(["Two Dask workers", "`kdnn.KDTree`, two threads", "SciPy, two threads"], [row])
