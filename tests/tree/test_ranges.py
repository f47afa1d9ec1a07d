import tracemalloc

import numpy as np
import pytest
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import oracle
from support.oracle import draw_clouds, exact_ps

from kdnn import KDTree
from kdnn._search import pairs, radius

float64_clouds = draw_clouds(dtypes=["f8"])
shares = st.sampled_from([0, 0.01, 0.3, 1])


def find_radius(distances, share):
    """Return a distance that occurs, so that points lie exactly on the radius."""
    return float(np.quantile(distances, share, method="lower")) if distances.size else 1.0


@given(float64_clouds, exact_ps, shares, st.sampled_from(["auto", "tree", "scan"]), st.sampled_from([None, 0.1, 0.7]))
def test_radius_queries_match_brute_force(cloud, p, share, algorithm, mask_share):
    points, queries, rng = cloud
    mask = None if mask_share is None else rng.random(len(points)) < mask_share
    radii = [find_radius(row, share) for row in oracle.compute_distances(points, queries, p)[1]]
    tree, options = KDTree(points), {"p": p, "mask": mask, "algorithm": algorithm}
    expected, actual = (
        oracle.query_within(points, queries, radii, p, mask=mask),
        tree.query_within(queries, radii, **options),
    )
    assert len(actual) == len(queries)
    for i, (ids, distances) in enumerate(expected):
        assert_array_equal(actual[i], ids)
        assert_array_equal(actual.distances_of(i), distances)
    assert list(tree.query_ball_point(queries, radii, **options)) == [sorted(ids) for ids, _ in expected]
    assert list(tree.query_ball_point(queries, radii, return_length=True, **options)) == [
        len(ids) for ids, _ in expected
    ]
    assert tree.query_ball_point(queries[0], radii[0], **options) == sorted(expected[0][0])
    assert_array_equal(tree.query_within(queries[0], radii[0], **options).distances, expected[0][1])


@given(draw_clouds(sizes=[0, 1, 40, 700], dtypes=["f8"]), shares, st.booleans())
def test_pairs_match_brute_force(monkeypatch, cloud, share, masked):
    monkeypatch.setattr(pairs, "_PAIRS_PER_BATCH", 5000)
    points, _, rng = cloud
    mask = rng.random(len(points)) < 0.6 if masked else None
    distances, tree = oracle.compute_distances(points, points)[1], KDTree(points)
    r = find_radius(distances, share)
    expected = np.argwhere(np.triu(distances <= r, 1) & (np.outer(mask, mask) if masked else True))
    assert_array_equal(tree.query_pairs(r, output_type="ndarray", mask=mask), expected, strict=True)
    batches = list(tree.iter_pairs(r, mask=mask))
    assert all(0 < len(batch) <= 5700 for batch in batches)
    assert_array_equal(np.concatenate([expected[:0], *batches]), expected)


@given(float64_clouds, st.sampled_from([2, np.inf]), st.integers(1, 30))
def test_counts_match_brute_force(cloud, p, count):
    points, other_points, rng = cloud
    distances = oracle.compute_distances(points, other_points, p)[1]
    radii = np.array([find_radius(distances, share) for share in rng.random(count)])
    tree, other, weights, other_weights = (
        KDTree(points),
        KDTree(other_points),
        rng.random(len(points)),
        rng.random(len(other_points)),
    )
    expected = np.array([(distances <= r).sum() for r in radii])
    assert_array_equal(other.count_neighbors(tree, radii, p), expected, strict=True)
    assert other.count_neighbors(tree, radii[0], p) == expected[0]
    shells = other.count_neighbors(tree, np.sort(radii), p, cumulative=False)
    assert_array_equal(shells, np.diff(np.sort(expected), prepend=0))
    for weight_pair, products in (
        ((other_weights, weights), np.outer(other_weights, weights)),
        ((other_weights, None), other_weights[:, None]),
    ):
        assert_allclose(
            other.count_neighbors(tree, radii, p, weight_pair), [(products * (distances <= r)).sum() for r in radii]
        )


@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize("other_boxsize", [(1, 0), None])
def test_periodic_searches_of_two_trees_match_brute_force(rng, p, other_boxsize):
    points, other_points = rng.random((400, 2)), rng.random((1000, 2))
    tree, other = KDTree(points, boxsize=(1, 0)), KDTree(other_points, boxsize=other_boxsize)
    distances = oracle.compute_distances(other_points, points, p, (1, 0))[1]
    for r in 0.05, 0.6:
        assert tree.query_ball_tree(other, r, p) == [np.flatnonzero(row <= r).tolist() for row in distances]
        assert tree.count_neighbors(other, r, p) == (distances <= r).sum()
    for output_type in "dok_matrix", "coo_matrix", "dok_array", "coo_array":
        matrix = tree.sparse_distance_matrix(other, 0.05, p, output_type)
        assert type(matrix).__name__ == output_type
        assert_array_equal(matrix.toarray(), np.where(distances <= 0.05, distances, 0))


@given(draw_clouds())
def test_boxes_match_brute_force(cloud):
    points, queries, rng = cloud
    corners = np.sort([queries, queries[::-1]], axis=0)
    low = np.where(rng.random(queries.shape) < 0.8, -np.inf, corners[0])
    high = np.where(rng.random(queries.shape) < 0.5, np.inf, corners[1])
    tree, mask = KDTree(points), rng.random(len(points)) < 0.5
    is_inside = ((low[:, None] <= points) & (points <= high[:, None])).all(axis=2)
    assert [ids.tolist() for ids in tree.query_box(low, high)] == [np.flatnonzero(row).tolist() for row in is_inside]
    assert_array_equal(tree.query_box(low[0], high[0]), np.flatnonzero(is_inside[0]))
    assert_array_equal(tree.query_box(low[0], high[0], mask=mask), np.flatnonzero(is_inside[0] & mask))


@pytest.mark.instruction_set
def test_one_query_with_a_long_list(rng):
    points = rng.random((9000, 2))
    tree = KDTree(points)
    assert tree.query_ball_point([0.5, 0.5], np.inf) == list(range(9000))
    assert_array_equal(tree.query_within([0.5, 0.5], 0.4)[0], oracle.query_within(points, [[0.5, 0.5]], 0.4)[0][0])
    assert_array_equal(tree.query_box([0, 0], [1, 1]), np.arange(9000))


def test_pairs_in_a_cluster_that_the_sample_misses(rng, monkeypatch):
    monkeypatch.setattr(radius, "_SAMPLE_SIZE", 1)
    points = np.concatenate([rng.random((900, 2)) - 2, np.ones((300, 2))])
    is_close = oracle.compute_distances(points, points)[1] <= 0.001
    assert_array_equal(KDTree(points).query_pairs(0.001, output_type="ndarray"), np.argwhere(np.triu(is_close, 1)))


def test_a_lattice_keeps_the_pairs_on_the_radius():
    lattice = np.indices((6, 6, 6)).reshape(3, -1).T
    assert len(KDTree(lattice).query_pairs(np.sqrt(3))) == (16**3 - 6**3) // 2


def measure_peak_memory(call):
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_result(rng):
    points = rng.random((50_000, 2))
    tree = KDTree(points)
    actual, peak = measure_peak_memory(lambda: tree.query_within(points, 0.02))
    assert peak < 1.2 * (actual.ids.nbytes + actual.distances.nbytes)
    total, peak = measure_peak_memory(lambda: sum(map(len, tree.iter_pairs(0.05))))
    assert 16 * total > 100e6 and peak < 25e6


def test_a_result_too_large_for_memory_is_rejected():
    points = np.zeros((2_000_000, 1))
    tree = KDTree(points)
    for call in lambda: tree.query_within(points, 1), lambda: tree.query_pairs(1), lambda: tree.query(points, 10**6):
        with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB"):
            call()
    assert tree.count_neighbors(tree, 1) == 4 * 10**12


@pytest.mark.parametrize("r", [-1, -1e-12, -np.inf])
def test_a_negative_radius_finds_nothing(rng, r):
    points = rng.integers(0, 2, (40, 6))
    tree = KDTree(points)
    assert tree.query_ball_point(points[0], r) == []
    assert tree.query_ball_point(points[:2], [r, 9], return_length=True).tolist() == [0, 40]
    assert tree.query_within(points, r, algorithm="scan").ids.size == 0
    assert tree.query_pairs(r) == set() and list(tree.iter_pairs(r)) == []
    assert tree.query_ball_tree(tree, r) == [[]] * 40
    assert tree.sparse_distance_matrix(tree, r).nnz == 0
    assert tree.count_neighbors(tree, [r, 9]).tolist() == [0, 1600]
    assert tree.query(points[0], distance_upper_bound=r) == (np.inf, 40)


def test_a_scipy_tree_serves_as_other(rng):
    points, other_points = rng.random((2, 200, 2))
    tree, scipy_tree, other = KDTree(points), scipy.spatial.KDTree(points), scipy.spatial.cKDTree(other_points)
    assert tree.query_ball_tree(other, 0.1) == list(map(sorted, scipy_tree.query_ball_tree(other, 0.1)))
    assert tree.count_neighbors(other, 0.1) == scipy_tree.count_neighbors(other, 0.1)
    assert_allclose(*(each.sparse_distance_matrix(other, 0.1).toarray() for each in (tree, scipy_tree)))


def test_weighted_counts_take_whole_subtrees(rng):
    # Pair by pair, this would be 10**11 additions.
    points, weights = rng.random((300_000, 2)), rng.random(300_000)
    tree = KDTree(points)
    assert_allclose(tree.count_neighbors(tree, [2, 3], weights=weights), weights.sum() ** 2)


def test_weighted_counts_do_not_depend_on_the_threads(rng):
    tree, weights = KDTree(rng.random((20_000, 2))), rng.random(20_000)
    assert_array_equal(*(tree.count_neighbors(tree, [0.01, 0.1], weights=weights, workers=each) for each in (1, 3)))


def test_eps_widens_a_radius_by_at_most_one_part_in_a_billion():
    tree = KDTree([[1 + 0.9e-9], [1 + 1.1e-9]])
    assert (tree.query_ball_point([0], 1), tree.query_ball_point([0], 1, eps=5)) == ([], [0])
