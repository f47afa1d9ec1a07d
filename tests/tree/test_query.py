import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import oracle
from support.oracle import assert_same, draw_clouds, exact_ps

from kdnn import KDTree
from kdnn._search import nearest

neighbor_counts = st.sampled_from([1, 2, 10, 16, 17, 70])


@given(draw_clouds(), neighbor_counts, exact_ps, st.sampled_from([1, 2, 5]))
def test_query_matches_brute_force(engine, cloud, k, p, workers):
    points, queries, _ = cloud
    assert_same(KDTree(points, workers=workers).query(queries, k, p=p), oracle.query_nearest(points, queries, k, p))


@pytest.mark.instruction_set
@pytest.mark.parametrize("kind", oracle.KINDS)
@pytest.mark.parametrize("d", [3, 12, 100])
def test_larger_clouds_match_brute_force(engine, rng, kind, d):
    points, queries = oracle.KINDS[kind](rng, 5000, d), oracle.KINDS[kind](rng, 130, d)
    assert_same(KDTree(points).query(queries, 10), oracle.query_nearest(points, queries, 10))


@pytest.mark.parametrize("kind", ["uniform", "lattice", "identical", "outliers", "sorted line"])
@pytest.mark.parametrize("k", [90, 200, 1000])
def test_large_k_matches_brute_force(rng, kind, k):
    points, queries = oracle.KINDS[kind](rng, 5000, 3), oracle.KINDS[kind](rng, 30, 3)
    assert_same(KDTree(points).query(queries, k), oracle.query_nearest(points, queries, k))


@pytest.mark.parametrize("d", [2, 7, 33, 300])
def test_the_scans_rounding_loses_no_near_tie(rng, d):
    # Each query has a dozen points at nearly one distance, far closer together than 16 bits can resolve.
    queries, rays = 10 * rng.normal(size=(100, d)), rng.normal(size=(100, 12, d))
    points = (queries[:, None] + rays / np.linalg.norm(rays, axis=2, keepdims=True) / 2).reshape(-1, d)
    points = np.concatenate([points, points + 1e-9 * rng.normal(size=points.shape), 10 * rng.normal(size=(3000, d))])
    tree, expected = KDTree(points), oracle.query_nearest(points, queries, 3)
    assert_same(tree.query(queries, 3, algorithm="scan"), expected)
    assert_array_equal(
        [ids[:3] for ids in tree.query_within(queries, expected[0][:, 2], algorithm="scan")], expected[1]
    )


@pytest.mark.parametrize(("size", "query_size"), [(3.4e38, 3.4e38), (9e37, 1e39), (1e-42, 1e-42), (1e-36, 1e-30)])
def test_the_limits_of_float32_match_brute_force(engine, rng, size, query_size):
    points, queries = (size * rng.uniform(-1, 1, (300, 2))).astype("f4"), query_size * rng.uniform(-1, 1, (200, 2))
    assert_same(KDTree(points).query(queries, 100), oracle.query_nearest(points, queries, 100))


@given(draw_clouds(dtypes=["f8"]), neighbor_counts, st.sampled_from([0.02, 0.5]))
def test_masks_and_upper_bounds_match_brute_force(engine, cloud, k, share):
    points, queries, rng = cloud
    mask, tree = rng.random(len(points)) < share, KDTree(points)
    expected = oracle.query_nearest(points, queries, k, mask=mask)
    assert_same(tree.query(queries, k, mask=mask), expected)
    bound = rng.choice(expected[0].ravel())
    actual = tree.query(queries, k, distance_upper_bound=bound, mask=mask)
    assert_same(actual, oracle.query_nearest(points, queries, k, mask=mask, upper_bound=bound))


@given(
    st.integers(0, 99), st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 9]), st.sampled_from([2, 1]), st.booleans()
)
def test_periodic_query_matches_brute_force(engine, seed, d, k, p, on_lattice):
    rng = np.random.default_rng(seed)
    boxsize = rng.choice([0, 8, 10.5], d)
    points, queries = 8 * rng.random((900, d)), rng.normal(0, 20, (140, d))
    if on_lattice:
        points, queries = np.floor(points), np.floor(queries)
    assert_same(
        KDTree(points, boxsize=boxsize).query(queries, k, p=p), oracle.query_nearest(points, queries, k, p, boxsize)
    )


@given(draw_clouds(sizes=[300, 1500], dimensions=[1, 3, 8], dtypes=["f8"]), st.sampled_from([1.5, 3, 4.25]))
def test_other_p_matches_brute_force_to_a_tolerance(cloud, p):
    points, queries, _ = cloud
    tree = KDTree(points)
    distances, ids = tree.query(queries, 5, p=p)
    assert_allclose(distances, oracle.query_nearest(points, queries, 5, p)[0], rtol=1e-13)
    assert_same(tree.query(queries, 5, p=p, algorithm="scan"), (distances, ids))


@given(draw_clouds(dtypes=["f8"]), st.sampled_from([1, 4, 20]), st.booleans())
def test_query_self_matches_brute_force(engine, cloud, k, masked):
    points, _, rng = cloud
    mask = rng.random(len(points)) < 0.2 if masked else None
    actual = KDTree(points).query_self(k, mask=mask)
    assert actual[0].shape == (len(points), k)
    assert_same(actual, oracle.query_nearest(points, points, k, mask=mask, exclude_self=True))


@given(draw_clouds(dtypes=["f8"]), neighbor_counts)
def test_automatic_engine_and_single_queries_match_brute_force(cloud, k):
    points, queries, _ = cloud
    tree, expected = KDTree(points), oracle.query_nearest(points, queries, k)
    for algorithm in "auto", "tree", "scan":
        assert_same(tree.query(queries, k, algorithm=algorithm), expected)
    assert_same(tree.query(queries[0], k), (expected[0][0], expected[1][0]))


def test_intermediate_slices_join_up(rng, monkeypatch):
    monkeypatch.setattr(nearest, "_NEIGHBORS_PER_STEP", 100)
    points = rng.random((4200, 2), np.float32)
    tree, radii = KDTree(points), rng.random(350) / 10
    assert_same(tree.query(points[:350], 3), oracle.query_nearest(points, points[:350], 3))
    for actual, expected in (
        (tree.query(points[:350], [7, 2]), oracle.query_nearest(points, points[:350], 7)),
        (tree.query_self([7, 2]), oracle.query_nearest(points, points, 7, exclude_self=True)),
    ):
        assert_same(actual, [array[:, [6, 1]] for array in expected])
    assert_same(tree.query_self(2), oracle.query_nearest(points, points, 2, exclude_self=True))
    expected = oracle.query_within(points, points[:350], radii)
    assert [ids.tolist() for ids in tree.query_within(points[:350], radii)] == [ids.tolist() for ids, _ in expected]
    close = oracle.compute_distances(points, points)[1] <= 0.01
    assert_array_equal(tree.query_pairs(0.01, output_type="ndarray"), np.argwhere(np.triu(close, 1)))


@pytest.mark.parametrize("eps", [0.5, 10, np.inf])
def test_eps_bounds_the_error(engine, rng, eps):
    points, queries = rng.random((3000, 6)), rng.random((200, 6))
    distances, ids = KDTree(points).query(queries, 20, eps=eps)
    assert (distances <= oracle.query_nearest(points, queries, 20)[0] * (1 + eps)).all()
    assert_allclose(distances, np.linalg.norm(points[ids] - queries[:, None], axis=2))


@pytest.mark.parametrize("dimension_count", [3, 9])
@pytest.mark.parametrize("kind", ["lattice", "uniform", "sorted line", "tight clusters"])
def test_the_tree_does_not_depend_on_the_threads(rng, kind, dimension_count):
    points = oracle.KINDS[kind](rng, 150_001, dimension_count)
    serial, parallel = (KDTree(points, workers=workers)._locked_index.index.tree for workers in (1, 5))
    assert_array_equal(serial.ids, parallel.ids)
    assert_array_equal(np.sort(serial.ids)[: len(points)], np.arange(len(points)))


@given(draw_clouds(dtypes=["f8"]), st.sampled_from([1, 20]))
def test_best_bin_first_without_a_limit_matches_brute_force(cloud, k):
    points, queries, _ = cloud
    tree, expected = KDTree(points), oracle.query_nearest(points, queries, k)
    assert_same(tree.query(queries, k, max_leaves=10**30), expected)
    assert_same(tree.query(queries, k, timeout=1000), expected)


def test_more_leaves_never_give_a_worse_result(rng):
    points, queries = rng.random((5000, 16)), rng.random((100, 16))
    tree = KDTree(points)
    results = [tree.query(queries, 40, max_leaves=leaves) for leaves in (1, 4, 5, 30, 200)]
    for distances, ids in [tree.query(queries, 40, timeout=0), *results]:
        assert_allclose(distances, np.linalg.norm(points[ids] - queries[:, None], axis=2))
    steps = np.diff([distances for distances, _ in results], axis=0)
    assert steps.max() <= 0 and steps[-1].min() < 0


def test_shapes_follow_scipy(rng):
    import scipy.spatial

    points = rng.random((50, 2))
    kdnn_tree, scipy_tree = KDTree(points), scipy.spatial.KDTree(points)
    for shape in (2,), (1, 2), (3, 2), (1, 1, 2), (2, 3, 2), (0, 2):
        for k in 1, 3, [1], [4, 2], 60:
            x = rng.random(shape)
            for actual, expected in zip(kdnn_tree.query(x, k), scipy_tree.query(x, k), strict=True):
                assert type(actual) is type(expected)
                assert_allclose(actual, expected, strict=True)
