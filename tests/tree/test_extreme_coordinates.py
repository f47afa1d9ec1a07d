"""Each p=2 distance is the plain sum unless that overflows or underflows, whatever the other points are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import oracle

from kdnn import KDTree
from kdnn._kernels.distance.wide_euclidean import WideEuclidean
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import query_batch
from kdnn._search.engines import traversal

MAGNITUDES = np.array([0, 5e-324, 1e-310, 1e-200, 3e-151, 1e-130, 1, 1e150, 1.3e154, 1e200, 1e307])


@st.composite
def draw_extreme_clouds(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    magnitudes = rng.choice(MAGNITUDES, draw(st.integers(1, 5)))
    shape = draw(st.sampled_from([20, 300])), draw(st.sampled_from([1, 2, 6]))
    points = rng.choice(magnitudes, shape if draw(st.booleans()) else (shape[0], 1)) * rng.integers(-3, 4, shape)
    return points[10:], points[:20]


@pytest.mark.parametrize("outlier", [1e-130, 1e-200, 1e200])
def test_a_distant_point_changes_no_result(outlier):
    tree = KDTree([[4, 19, 8], [21, 0, 0]])
    tree.insert([1000, 0, outlier])
    assert tree.query_ball_point([0, 0, 0], 21) == [0, 1]
    assert_array_equal(tree.query([0, 0, 0], 2), [[21, 21], [0, 1]])


@given(draw_extreme_clouds(), st.sampled_from([1, 5, 40]))
def test_nearest_neighbors_follow_the_contract_for_each_pair(engine, cloud, k):
    points, queries = cloud
    expected, is_plain = oracle.compute_exact_distances(points, queries)
    distances, ids = KDTree(points).query(queries, list(range(1, min(k, len(points)) + 1)))
    assert_allclose(distances, np.sort(expected, axis=1)[:, :k], rtol=1e-15, atol=5e-324)
    pairs = np.arange(len(queries))[:, None], ids
    assert_allclose(distances, expected[pairs], rtol=1e-15, atol=5e-324)
    assert_array_equal(distances[is_plain[pairs]], expected[pairs][is_plain[pairs]])
    assert ((np.diff(ids) > 0) | (distances[:, 1:] > 0)).all()


@given(draw_extreme_clouds(), st.integers(0, 9))
def test_every_radius_search_agrees_with_the_returned_distances(cloud, rank):
    points, queries = cloud
    tree, query_tree = KDTree(points), KDTree(queries)
    distances, ids = tree.query(queries, len(points))
    for r in 0, distances[0, rank], np.nextafter(distances[1, rank], 0), np.inf:
        is_inside = distances <= r
        neighborhoods = tree.query_within(queries, r)
        assert_array_equal(neighborhoods.ids, ids[is_inside])
        assert_array_equal(neighborhoods.distances, distances[is_inside])
        assert query_tree.count_neighbors(tree, r) == is_inside.sum()
        assert query_tree.count_neighbors(tree, [0, r]).tolist() == [(distances == 0).sum(), is_inside.sum()]
        assert_array_equal(
            tree.query(queries, 3, distance_upper_bound=r)[1], np.where(distances < r, ids, len(points))[:, :3]
        )


def test_a_distance_that_overflows_is_not_found():
    assert_array_equal(KDTree([[1.5e308], [0]]).query([-1.5e308], 2), [[1.5e308, np.inf], [1, 2]])


def test_only_affected_queries_take_the_scaled_form(rng):
    points = rng.random((1000, 8))
    points[:, 0] = 10.0 ** -rng.integers(100, 300, 1000)
    points[1, 1:], points[:2, 0] = points[0, 1:], (1e-200, 1e-250)
    index = KDTree(points)._locked_index.index
    plain_batch, wide_batch = query_batch.split_queries(index, points, 2, get_threads(1))
    assert (plain_batch.size, wide_batch.rows.tolist()) == (998, [0, 1]) and isinstance(
        wide_batch.metric, WideEuclidean
    )


@pytest.mark.parametrize("outlier", [1e-200, 1e25, 1e200])
def test_a_distant_point_leaves_the_packets_working(rng, monkeypatch, outlier):
    points, queries = rng.random((2, 5000, 3))
    points[17, 1] = outlier
    results, run_packets = [], traversal.run_packets
    monkeypatch.setattr(traversal, "run_packets", lambda *a: results.append(run_packets(*a)) or results[-1])
    KDTree(points).query(queries, 3)
    assert [len(failed_positions) for _, failed_positions in results] == [0]
