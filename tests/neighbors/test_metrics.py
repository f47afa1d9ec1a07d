"""Ties, zero rows and independence of the batch, under every kind of metric."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric, pairwise_distances

from kdnn import neighbors

METRICS = {
    "euclidean": {},
    "minkowski": {"p": 3, "metric_params": {"w": [1, 2, 3]}},
    "mahalanobis": {"metric_params": {"VI": np.eye(3) + 0.3}},
    "cosine": {},
    "sqeuclidean": {},
    "haversine": {},
    "hamming": {},
    "nan_euclidean": {},
}
pytestmark = pytest.mark.filterwarnings("ignore")


def draw_rows(rng, row_count, metric):
    """Rows with duplicates, zero rows, and an extreme row."""
    rows = rng.integers(-1, 2, (row_count, 3)) * rng.choice([1, rng.random()], (row_count, 3))
    rows[rng.random(row_count) < 0.1] = 0
    rows[rng.integers(row_count), 0] = 1e-200
    if metric == "nan_euclidean":
        rows[rng.random(row_count) < 0.2, 1] = np.nan
    return rows[:, :2] if metric == "haversine" else rows


def compute_outputs(models, rows):
    searcher, classifier, regressor, *scorers = models
    lists = searcher.radius_neighbors(rows, sort_results=True)
    outputs = [*searcher.kneighbors(rows), *lists, classifier.predict_proba(rows), regressor.predict(rows)]
    return outputs + [scorer.score_samples(rows) for scorer in scorers]


@pytest.mark.parametrize("metric", METRICS)
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(["distance", "triangular"]), st.sampled_from([np.float32, np.float64]))
def test_result_of_a_row_is_independent_of_its_batch(metric, seed, weights, dtype):
    rng, options = np.random.default_rng(seed), {"metric": metric, **METRICS[metric]}
    points, queries = draw_rows(rng, 150, metric).astype(dtype), draw_rows(rng, 300, metric)
    models = [
        neighbors.NearestNeighbors(**options).fit(points),
        neighbors.KNeighborsClassifier(weights=weights, **options).fit(points, rng.integers(0, 3, 150)),
        neighbors.RadiusNeighborsRegressor(weights=weights, **options).fit(points, rng.random(150)),
    ]
    if metric != "nan_euclidean":
        models.append(neighbors.LocalOutlierFactor(novelty=True, **options).fit(points))
    if metric in ("euclidean", "haversine"):
        models.append(neighbors.KernelDensity(metric=metric, rtol=1e-2).fit(points))
    batch_outputs = compute_outputs(models, queries)
    for rows in [[row] for row in rng.choice(300, 3)] + [rng.choice(300, 17)]:
        for actual, expected in zip(compute_outputs(models, queries[rows]), batch_outputs, strict=True):
            for actual_row, expected_row in zip(actual, expected[rows], strict=True):
                assert_array_equal(actual_row, expected_row)


def assert_follows_matrix(model, queries, matrix, radius):
    """`matrix` holds the true distances, with inf on the diagonal if `queries` is None."""
    order = np.argsort(matrix, axis=1, kind="stable")
    distances, ids = model.kneighbors(queries, 7)
    assert_array_equal(ids, order[:, :7])
    assert_allclose(distances, np.take_along_axis(matrix, ids, 1), atol=1e-12)
    for row, actual in enumerate(model.radius_neighbors(queries, radius, sort_results=True)[1]):
        assert_array_equal(actual, order[row, : np.count_nonzero(matrix[row] <= radius)])


@pytest.mark.parametrize(
    ("metric", "convert", "radius"),
    [
        ("hamming", np.asarray, 0.25),
        ("jaccard", np.asarray, 0.5),
        ("sqeuclidean", np.asarray, 2),
        ("nan_euclidean", np.asarray, 1),
        ("euclidean", scipy.sparse.csr_array, 1),
        ("manhattan", scipy.sparse.csr_array, 2),
    ],
)
def test_ties_go_to_the_lower_row(rng, metric, convert, radius):
    points, queries = rng.integers(0, 2, (400, 4)).astype(float), rng.integers(0, 2, (30, 4)).astype(float)
    points[:, 0] = 1
    model = neighbors.NearestNeighbors(metric=metric).fit(convert(points))
    name = {"manhattan": "cityblock", "nan_euclidean": "euclidean"}.get(metric, metric)
    assert_follows_matrix(model, convert(queries), cdist(queries, points, name), radius)
    assert_follows_matrix(model, None, cdist(points, points, name) + np.diag([np.inf] * 400), radius)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_ties_in_a_precomputed_matrix_go_to_the_lower_row(rng, is_sparse):
    matrix, shuffled = rng.integers(1, 4, (20, 50)).astype(float), np.tile(rng.permutation(50), 20)
    graph = scipy.sparse.csr_array((matrix[:, shuffled[:50]].ravel(), shuffled, np.arange(21) * 50))
    model = neighbors.NearestNeighbors(metric="precomputed").fit(np.ones((50, 50)))
    assert_follows_matrix(model, graph if is_sparse else matrix, matrix, 2)


@pytest.mark.parametrize("radius", [0.5, 1.0, 1.5])
def test_zero_rows_are_at_cosine_distance_one(rng, radius):
    points, queries = rng.normal(size=(14, 3)), rng.normal(size=(40, 3))
    points[[1, 5, 12]] = queries[[0, 7]] = 0
    model = neighbors.NearestNeighbors(metric="cosine").fit(points[:10]).partial_fit(points[10:])
    assert_follows_matrix(model, queries, pairwise_distances(queries, points, metric="cosine"), radius)
    assert_follows_matrix(model, None, pairwise_distances(points, metric="cosine") + np.diag([np.inf] * 14), radius)


def test_nan_euclidean_equals_scikit_learns(rng):
    points = np.where(rng.random((60, 5)) < 0.15, np.nan, rng.random((60, 5)))
    model, queries = neighbors.NearestNeighbors(metric="nan_euclidean").fit(points), rng.random((20, 5))
    assert_follows_matrix(model, queries, pairwise_distances(queries, points, metric="nan_euclidean"), 0.8)


@pytest.mark.parametrize("metric", ["cosine", "haversine"])
def test_a_reported_distance_used_as_radius_finds_that_row(rng, metric):
    model, queries = neighbors.NearestNeighbors(metric=metric).fit(rng.normal(size=(99, 2))), rng.normal(size=(500, 2))
    distances = model.kneighbors(queries, 60)[0]
    for radii, expected_count in (distances[:, -1], 60), (np.nextafter(distances[:, -1], 0), 59):
        assert set(map(len, model.radius_neighbors(queries, radii)[1])) == {expected_count}


def test_cosine_keeps_float32(rng):
    points = rng.normal(size=(2000, 64)).astype(np.float32)
    model = neighbors.NearestNeighbors(metric="cosine").fit(points)
    assert model._training_set.searcher.tree.__sizeof__() < 1.3 * points.nbytes
    expected = np.sort(cdist(points[:9], points, "cosine"))[:, :5]
    assert_allclose(model.kneighbors(points[:9])[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("manhattan", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 1.5, "w": [1, 4]}),
        ("seuclidean", {"V": [1.0, 9.0]}),
        ("mahalanobis", {"V": [[2.0, 1.0], [1.0, 3.0]]}),
        ("haversine", {}),
        ("canberra", {}),
    ],
)
def test_distance_metric_objects(rng, name, parameters):
    metric, points, queries = DistanceMetric.get_metric(name, **parameters), rng.random((99, 2)), rng.random((9, 2))
    tree = neighbors.BallTree(points, metric=metric)
    assert hasattr(tree._training_set.searcher, "tree") == (name != "canberra")
    assert_allclose(tree.query(queries, 4)[0], np.sort(metric.pairwise(queries, points))[:, :4])
