import os
import signal
import subprocess
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_worker
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import oracle

import kdnn
from kdnn import distributed
from kdnn.distributed import _shuffle, _tree


def to_dask(array, chunks=4):
    return da.from_array(array, (len(array) // chunks + 1, *array.shape[1:]))


def assert_equal(actual, expected):
    for lazy, local in zip(dask.compute(*actual), expected, strict=True):
        assert_array_equal(lazy, local, strict=True)


@settings(max_examples=20)
@given(
    oracle.draw_clouds((0, 3, 300), (1, 3, 17)),
    st.sampled_from([1, 3, 7]),
    st.sampled_from([1, 5, 70]),
    oracle.exact_ps,
)
def test_results_match_brute_force_with_no_cluster(cloud, cells, k, p):
    points, queries, _ = cloud
    actual = dask.compute(*distributed.KDTree(to_dask(points), cells).query(to_dask(queries, 2), k, p))
    oracle.assert_same(actual, oracle.query_nearest(points, queries, k, p))


@pytest.mark.parametrize("by_tasks", [False, True])
def test_waves_self_queries_and_extremes_equal_the_local_tree(rng, monkeypatch, by_tasks):
    monkeypatch.setattr(_tree, "_MAX_WAVE_BYTES", 20_000)
    monkeypatch.setattr(_shuffle, "_MIN_BYTES_PER_TASK", 0 if by_tasks else np.inf)
    points, queries = rng.integers(0, 9, (600, 2)) / 3, rng.random((400, 2)) * 3
    queries[5] = 1e-200
    for points[7, 0] in 1, 1e200:
        remote, local = distributed.KDTree(to_dask(points), 4), kdnn.KDTree(points)
        assert_equal(remote.query(to_dask(queries), [1, 4]), local.query(queries, [1, 4]))
    assert_equal(remote.query(to_dask(queries), 3, 3.5), local.query(queries, 3, p=3.5))
    assert_equal(remote.query_self(3), local.query_self(3))


@pytest.mark.parametrize(("queries", "cells", "waves"), [(10**8, 34, 17), (10**9, 340, 24), (10**10, 3400, 24)])
def test_waves_stop_multiplying_when_the_cells_are_many(queries, cells, waves):
    assert _tree._assign_waves(np.arange(0, queries + 1, 10**6), 2**30 // 184, cells)[-1] + 1 == waves


@pytest.mark.parametrize("kind", ["uniform", "identical", "many magnitudes"])
def test_cells_are_even(rng, kind):
    sizes = distributed.KDTree(to_dask(oracle.KINDS[kind](rng, 60_000, 3)), 6).sizes
    assert sizes.sum() == 60_000 and sizes.max() < 1.2 * sizes.mean()


def test_parquet_and_zarr_with_unknown_chunk_sizes(rng, tmp_path):
    points = rng.random((500, 2))
    dd.from_pandas(pd.DataFrame(points, columns=["x", "y"]), 3).to_parquet(tmp_path / "points")
    to_dask(points).to_zarr(tmp_path / "queries")
    data, queries = dd.read_parquet(tmp_path / "points").values, da.from_zarr(tmp_path / "queries")
    expected = kdnn.KDTree(points).query(points[points[:, 0] > 0.5], 2)
    assert np.isnan(data.shape[0])
    assert_equal(distributed.KDTree(data).query(queries[queries[:, 0] > 0.5], 2), expected)


def test_errors_name_the_row(rng):
    points = rng.random((400, 2))
    tree = distributed.KDTree(to_dask(points))
    points = np.where(np.arange(400)[:, None] == 377, np.nan, points)
    with pytest.raises(ValueError, match="data must be finite, but row 377"):
        distributed.KDTree(to_dask(points))
    with pytest.raises(ValueError, match="x must be finite, but row 377"):
        tree.query(to_dask(points))[0].compute()
    with pytest.raises(ValueError, match="y must be finite, but row 377"):
        distributed.KNeighborsRegressor().fit(to_dask(np.ones((400, 2))), to_dask(points[:, 0]))
    with pytest.raises(ValueError, match="2 columns"):
        tree.query(da.ones((3, 3)))


def test_the_import_names_the_extra():
    done = subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['dask'] = None; import kdnn.distributed"], capture_output=True
    )
    assert b'pip install ".[dask]"' in done.stderr


@pytest.mark.parametrize("p", [1, 2])
def test_extreme_coordinates_give_the_local_result(rng, p):
    points = rng.integers(-3, 4, (500, 2)) * rng.choice([1e-300, 1e-170, 1, 1, 1e170], (500, 1))
    tree = distributed.KDTree(to_dask(points), 5)
    assert_equal(tree.query(to_dask(points[:99] / 2), 150, p), kdnn.KDTree(points).query(points[:99] / 2, 150, p=p))


def test_a_distant_point_changes_no_result():
    points = np.array([[4, 19, 8], [21, 0, 0], [1000, 0, 1e-130]])
    assert_array_equal(distributed.KDTree(to_dask(points), 3).query(da.zeros((1, 3)), 2)[0].compute(), [[21, 21]])


def test_feature_names_are_checked(rng):
    frame = dd.from_pandas(pd.DataFrame(rng.random((40, 3)), columns=list("abc")), 2)
    model = distributed.KNeighborsClassifier(1).fit(frame, frame["a"] > 0.5)
    assert model.score(frame, frame["a"] > 0.5) == 1
    with pytest.raises(ValueError, match="Feature names must be in the same order"):
        model.predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_score_with_empty_chunks(rng, name):
    X, y, chunks = rng.random((600, 2)), rng.integers(0, 3, 600), (300, 0, 0, 0, 300)
    arrays = da.from_array(X, (chunks, 2)), da.from_array(y, (chunks,))
    expected = getattr(kdnn.neighbors, name)().fit(X, y).score(X, y)
    assert getattr(distributed, name)().fit(*arrays).score(*arrays) == pytest.approx(expected)


@pytest.fixture
def client():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        **dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0"),
        silence_logs=50,
    )
    with cluster, Client(cluster) as client:
        yield client


def test_estimators_on_a_cluster_equal_the_local_ones(client, rng):
    X, Q = rng.integers(0, 20, (3000, 2)), rng.random((500, 2)) * 20
    labels, numbers = rng.choice(["b", "a", "ccc"], 3000).astype(object), rng.normal(size=3000)
    for name, y, parameters in [
        ("KNeighborsClassifier", labels, {"n_neighbors": 4, "ties": "nearest"}),
        ("KNeighborsClassifier", labels, {"weights": "gaussian", "class_weight": "balanced", "p": 1}),
        ("KNeighborsRegressor", numbers, {"weights": "distance"}),
    ]:
        remote = getattr(distributed, name)(**parameters).fit(to_dask(X), to_dask(y, 3))
        local = getattr(kdnn.neighbors, name)(**parameters).fit(X, y)
        for method in {"predict", "predict_proba"} & set(dir(local)):
            assert_array_equal(getattr(remote, method)(to_dask(Q)).compute(), getattr(local, method)(Q))
    assert remote.score(to_dask(Q), to_dask(numbers[:500], 2)) == pytest.approx(local.score(Q, numbers[:500]))


def test_the_graph_grows_linearly(client, rng):
    points = rng.random((2000, 2))
    tasks = [len(distributed.KDTree(to_dask(points, n), n).query(to_dask(points, n))[0].dask) for n in (4, 32)]
    assert tasks[1] < 9 * tasks[0]


def test_a_worker_killed_mid_query_changes_nothing(client, rng, tmp_path):
    points, queries = rng.random((20_000, 3)), rng.random((4000, 3))
    tree, marker, done = distributed.KDTree(to_dask(points), 6), tmp_path / "marker", tmp_path / "done"

    def stall_once(chunk, block_id=None):
        if block_id[0] == 2 and not marker.exists():
            (tmp_path / "temporary").write_text(f"{os.getpid()} {get_worker().address}")
            os.replace(tmp_path / "temporary", marker)
            while not done.exists():
                time.sleep(0.05)
        return chunk

    actual = client.persist(tree.query(to_dask(queries).map_blocks(stall_once, meta=queries[:0]), 5))
    deadline = time.monotonic() + 120
    while not marker.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    pid, address = marker.read_text().split()
    held = client.has_what()[address]
    os.kill(int(pid), signal.SIGKILL)
    done.touch()
    assert any(cell.key in held for cell in tree._cells)
    assert_equal(actual, kdnn.KDTree(points).query(queries, 5))
