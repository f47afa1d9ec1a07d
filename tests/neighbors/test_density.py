import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn import neighbors as sklearn_neighbors
from sklearn.metrics import pairwise_distances
from sklearn.neighbors._kd_tree import kernel_norm

from kdnn import neighbors

LOG_KERNELS = {
    "gaussian": lambda u: -u * u / 2,
    "exponential": lambda u: -u,
    "tophat": lambda u: np.log(u < 1.0, dtype=float),
    "epanechnikov": lambda u: np.log(np.maximum(1 - u * u, 0)),
    "linear": lambda u: np.log(np.maximum(1 - u, 0)),
    "cosine": lambda u: np.log(np.where(u < 1, np.cos(np.pi * u / 2), 0)),
}
pytestmark = pytest.mark.filterwarnings("ignore:divide by zero")


def compute_log_density(points, queries, bandwidth, kernel, weights=None, metric="euclidean"):
    log_terms = LOG_KERNELS[kernel](
        pairwise_distances(queries, points, metric="minkowski" if metric == "euclidean" else metric) / bandwidth
    )
    log_normalization = kernel_norm(bandwidth, points.shape[1], kernel, return_log=True)
    return logsumexp(log_terms + (0 if weights is None else np.log(weights)), axis=1) + log_normalization


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "haversine"])
@pytest.mark.parametrize("bandwidth", [0.003, 0.1, 4.0])
def test_density_equals_the_sum_over_all_points(rng, kernel, metric, bandwidth):
    points, weights = rng.random((3000, 2)) ** 3, rng.random(3000) ** 8 * (rng.random(3000) < 0.7)
    queries = np.vstack([points[:20], 1.5 * rng.random((50, 2))])
    for sample_weight in None, weights:
        expected = compute_log_density(points, queries, bandwidth, kernel, sample_weight, metric)
        tree = neighbors.BallTree(points, metric=metric, sample_weight=sample_weight)
        actual = tree.kernel_density(queries, bandwidth, kernel, rtol=0, return_log=True)
        assert_allclose(actual, expected, rtol=1e-11, atol=1e-9)


@pytest.mark.parametrize("kernel", LOG_KERNELS)
@pytest.mark.parametrize(("atol", "rtol"), [(0, 1e-4), (0, 0.2), (300, 0)])
def test_density_is_within_its_tolerance(rng, kernel, atol, rtol):
    points, queries = rng.normal(size=(20_000, 2)), 2 * rng.normal(size=(40, 2))
    expected = np.exp(compute_log_density(points, queries, 0.7, kernel))
    assert_allclose(
        neighbors.KDTree(points).kernel_density(queries, 0.7, kernel, atol, rtol), expected, rtol + 1e-12, atol
    )


def test_cosine_kernel_is_normalized_in_four_dimensions(rng):
    samples = 2 * rng.random((200_000, 4)) - 1
    density = neighbors.KDTree(np.zeros((1, 4))).kernel_density(samples, 1, "cosine")
    assert 16 * density.mean() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": "scott"},
        {"bandwidth": "silverman", "kernel": "tophat"},
        {"bandwidth": 0.5, "metric": "canberra"},
        {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 2, 3])}},
    ],
)
def test_kernel_density_equals_scikit_learns(rng, options):
    X, weights = rng.random((400, 3)), rng.random(400)
    actual, expected = (
        m.KernelDensity(**options).fit(X, sample_weight=weights) for m in (neighbors, sklearn_neighbors)
    )
    assert_allclose(actual.score_samples(X[:50]), expected.score_samples(X[:50]))
    assert_array_equal(actual.sample(5, random_state=0), expected.sample(5, random_state=0))


@pytest.mark.parametrize("options", [{}, {"p": 1, "contamination": 0.1}, {"metric": "cosine", "n_neighbors": 7}])
def test_local_outlier_factor_equals_scikit_learns(rng, options):
    X, queries = rng.standard_t(3, (500, 3)), rng.standard_t(2, (60, 3))
    modules = neighbors, sklearn_neighbors
    assert_array_equal(*(module.LocalOutlierFactor(**options).fit_predict(X) for module in modules))
    actual, expected = (module.LocalOutlierFactor(novelty=True, **options).fit(X) for module in modules)
    assert_allclose(actual.negative_outlier_factor_, expected.negative_outlier_factor_)
    assert_allclose(actual.decision_function(queries), expected.decision_function(queries), atol=1e-9)


def test_haversine_ball_tree_equals_scikit_learns(rng):
    points, queries = np.split(rng.uniform([-1.57, -3.14], [1.57, 3.14], (2200, 2)), [2000])
    actual, expected = (module.BallTree(points, metric="haversine") for module in (neighbors, sklearn_neighbors))
    assert_allclose(actual.query(queries, 3), expected.query(queries, 3))
    assert_array_equal(actual.get_arrays()[1], expected.get_arrays()[1])
    for radius in 0, 0.1, 3.1, 4:
        assert_array_equal(*(tree.query_radius(queries, radius, count_only=True) for tree in (actual, expected)))
    assert_array_equal(*(tree.two_point_correlation(queries, [0.1, 1]) for tree in (actual, expected)))
