import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from kdnn import neighbors
from kdnn._learning import batching
from kdnn._learning.searcher import TreeSearcher


def is_kdnn_estimator(value):
    return hasattr(value, "fit") and value.__module__ == "kdnn.neighbors"


ESTIMATORS = [name for name in neighbors.__all__ if is_kdnn_estimator(getattr(neighbors, name))]
RNG = np.random.default_rng(0)
X, Q = RNG.random((300, 2)) - 0.2, RNG.random((60, 2)) - 0.2
LABELS, NUMBERS = RNG.choice(["b", "a", "ccc"], 300), RNG.normal(size=300)
EMBEDDED_METRICS = [
    {},
    {"p": 1, "n_jobs": 2},
    {"p": 3, "algorithm": "kd_tree", "leaf_size": 5},
    {"metric": "chebyshev", "n_jobs": -2},
    {"p": 1.5, "metric_params": {"w": [1, 3]}},
    {"metric": "seuclidean", "metric_params": {"V": np.array([0.5, 2])}},
    {"metric": "mahalanobis", "metric_params": {"VI": np.array([[2, 0.5], [0.5, 1]])}},
    {"metric": "cosine"},
    {"metric": "haversine"},
    {"metric": "sqeuclidean"},
]
FALLBACK_METRICS = [
    {"p": 0.5},
    {"metric": "canberra"},
    {"metric": lambda a, b: abs(a - b).sum()},
    {"metric": "mahalanobis", "metric_params": {"VI": np.array([[1.0, 1], [1, 1]])}},
]
pytestmark = pytest.mark.filterwarnings("ignore:Mind that")


@parametrize_with_checks([getattr(neighbors, name)() for name in ESTIMATORS])
def test_scikit_learns_estimator_checks(estimator, check):
    if check.func.__name__ == "check_class_weight_classifiers" and estimator.get_params().get("radius"):
        # This check spreads its rows over about 100 units, so the default radius holds none.
        estimator = type(estimator)(radius=40)
    check(estimator)


def fit_with_both_libraries(name, y, rows=X, **parameters):
    return [getattr(module, name)(**parameters).fit(rows, y) for module in (neighbors, sklearn_neighbors)]


def assert_same_graph(actual, expected):
    assert type(actual) is type(expected) and actual.nnz == expected.nnz
    assert_allclose(actual.toarray(), expected.toarray(), atol=1e-7)


@pytest.mark.parametrize("metric", EMBEDDED_METRICS + FALLBACK_METRICS)
def test_neighbors_and_graphs_equal_scikit_learns(metric):
    actual, expected = fit_with_both_libraries("NearestNeighbors", None, radius=0.2, **metric)
    assert isinstance(actual._training_set.searcher, TreeSearcher) == any(metric is each for each in EMBEDDED_METRICS)
    assert actual.effective_metric_ == expected.effective_metric_
    for rows in Q, None:
        assert_array_equal(actual.kneighbors(rows)[1], expected.kneighbors(rows)[1])
        assert_allclose(actual.kneighbors(rows, 2)[0], expected.kneighbors(rows, 2)[0], atol=1e-12)
        for mode in "connectivity", "distance":
            assert_same_graph(actual.kneighbors_graph(rows, mode=mode), expected.kneighbors_graph(rows, mode=mode))
            assert_same_graph(*(model.radius_neighbors_graph(rows, mode=mode) for model in (actual, expected)))
        lists = expected.radius_neighbors(rows, sort_results=True)[1]
        assert list(map(list, actual.radius_neighbors(rows, sort_results=True)[1])) == list(map(list, lists))
        assert list(map(list, actual.radius_neighbors(rows, return_distance=False))) == list(map(sorted, lists))


@pytest.mark.parametrize("metric", [{}, {"metric": "cosine"}, {"p": 0.5}])
@pytest.mark.parametrize("weights", ["uniform", None, "distance", lambda d: 1 / (1 + d)])
@pytest.mark.parametrize(("kind", "size"), [("KNeighbors", {"n_neighbors": 6}), ("RadiusNeighbors", {"radius": 0.4})])
@pytest.mark.parametrize("outputs", [1, 2])
def test_predictions_equal_scikit_learns(monkeypatch, metric, weights, kind, size, outputs):
    monkeypatch.setattr(batching, "_NEIGHBORS_PER_BATCH", 200)
    monkeypatch.setattr(batching, "_FIRST_RADIUS_BATCH_LENGTH", 25)
    labels, numbers = (np.column_stack([y, y[::-1]]) if outputs > 1 else y for y in (LABELS, NUMBERS))
    classifiers = fit_with_both_libraries(f"{kind}Classifier", labels, weights=weights, **size, **metric)
    regressors = fit_with_both_libraries(f"{kind}Regressor", numbers, weights=weights, **size, **metric)
    assert_allclose(*(model.predict_proba(Q) for model in classifiers), atol=1e-7)
    assert_array_equal(*(model.predict(Q) for model in classifiers), strict=True)
    assert_allclose(*(model.predict(Q) for model in regressors), atol=1e-7, strict=True)


def test_predicting_none_leaves_each_row_out():
    assert_array_equal(*(model.predict(None) for model in fit_with_both_libraries("KNeighborsClassifier", LABELS)))
    assert_allclose(
        *(model.predict(None) for model in fit_with_both_libraries("RadiusNeighborsRegressor", NUMBERS, radius=0.3))
    )


@pytest.mark.parametrize("include_self", [True, False, "auto"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize(("function", "size"), [("kneighbors_graph", 3), ("radius_neighbors_graph", 0.1)])
def test_graph_functions_equal_scikit_learns(include_self, mode, function, size):
    expected = getattr(sklearn_neighbors, function)(X, size, mode=mode, include_self=include_self)
    for source in X, neighbors.NearestNeighbors().fit(X):
        assert_same_graph(getattr(neighbors, function)(source, size, mode=mode, include_self=include_self), expected)


def test_sparse_precomputed_and_zero_rows_equal_scikit_learns():
    zero = np.vstack([X[1:], [0, 0]])
    for rows, queries, metric in [
        (scipy.sparse.csr_matrix(X), scipy.sparse.csr_matrix(Q), "minkowski"),
        (pairwise_distances(X), pairwise_distances(Q, X), "precomputed"),
        (zero, Q, "cosine"),
    ]:
        assert_allclose(
            *(
                model.predict(queries)
                for model in fit_with_both_libraries("KNeighborsRegressor", NUMBERS, rows, metric=metric)
            )
        )
    assert_allclose(
        *(model.kneighbors(zero)[0] for model in fit_with_both_libraries("NearestNeighbors", None, metric="cosine")),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("name", "size", "consumer"),
    [
        ("RadiusNeighborsTransformer", {"radius": 0.06}, DBSCAN(0.06, metric="precomputed")),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 12},
            Isomap(n_neighbors=12, metric="precomputed", eigen_solver="dense"),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            TSNE(perplexity=5, metric="precomputed", init="random", random_state=0, max_iter=250),
        ),
    ],
)
def test_transformers_feed_other_estimators(name, size, consumer):
    pipelines = [make_pipeline(getattr(module, name)(**size), consumer) for module in (neighbors, sklearn_neighbors)]
    actual, expected = ((p.fit_predict if isinstance(consumer, DBSCAN) else p.fit_transform)(X) for p in pipelines)
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("metric", [{}, {"metric": "l1"}, {"p": 3}])
def test_the_tree_equals_scikit_learns(metric):
    actual, expected = pickle.loads(pickle.dumps(neighbors.KDTree(X, **metric))), sklearn_neighbors.KDTree(X, **metric)
    assert_array_equal(actual.data, expected.data)
    assert_allclose(actual.query(Q), expected.query(Q), strict=True)
    radii = np.linspace(0, 0.3, len(Q))
    for actual_lists, other in zip(
        *(tree.query_radius(Q, radii, True, sort_results=True) for tree in (actual, expected)), strict=True
    ):
        assert_allclose(np.concatenate(actual_lists), np.concatenate(other))
    assert_array_equal(*(tree.query_radius(Q, 0.1, count_only=True) for tree in (actual, expected)))
    assert_array_equal(*(tree.two_point_correlation(Q, radii) for tree in (actual, expected)))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_tied_vote(names):
    rows, labels = [[1], [2], [-3], [4]], [names[0], names[1], names[1], names[0]]
    assert neighbors.KNeighborsClassifier(4, ties="nearest").fit(rows, labels).predict([[0]]) == names[0]
    assert neighbors.KNeighborsClassifier(4).fit(rows, labels).predict([[0]]) == "a"


def test_neighbors_at_distance_zero():
    rows, y = [[0], [0], [0], [0], [1]], [1, 2, 6, 7, 100]
    assert neighbors.KNeighborsRegressor(5, weights="distance").fit(rows, y).predict([[0]]) == 4
    for kernel in "gaussian", "triangular", "epanechnikov":
        assert neighbors.KNeighborsRegressor(3, weights=kernel).fit(rows, y).predict([[0], [0.5]]) == pytest.approx(
            [3, 3]
        )


@pytest.mark.parametrize(
    ("kernel", "weights"),
    [("triangular", [3 / 4, 1 / 2]), ("epanechnikov", [15 / 16, 3 / 4]), ("gaussian", np.exp([-1 / 32, -1 / 8]))],
)
def test_a_kernels_width_is_the_next_distance_or_the_radius(kernel, weights):
    expected = pytest.approx(np.average([10, 20], weights=weights))
    assert (
        neighbors.KNeighborsRegressor(2, weights=kernel).fit([[1], [2], [4]], [10, 20, 99]).predict([[0]]) == expected
    )
    assert (
        neighbors.RadiusNeighborsRegressor(4, weights=kernel).fit([[1], [2], [5]], [10, 20, 99]).predict([[0]])
        == expected
    )


@pytest.mark.parametrize(
    ("class_weight", "shares"), [("balanced", [0.5, 0.5]), ({"b": 9}, [0.25, 0.75]), ({"a": 0, "b": 0}, [0.75, 0.25])]
)
def test_class_weights(class_weight, shares):
    model = neighbors.KNeighborsClassifier(4, class_weight=class_weight).fit([[0], [1], [2], [3]], list("aaab"))
    assert_allclose(model.predict_proba([[0]]), [shares])
    assert model.predict([[0]]) == "ab"[np.argmax(shares)]


def test_a_radius_without_neighbors():
    rows, far = [[0], [1], [1]], [[0], [9]]
    with pytest.warns(UserWarning, match="no neighbors"):
        assert_array_equal(
            neighbors.RadiusNeighborsRegressor().fit(rows, np.uint8([250, 251, 252])).predict(far), [251, np.nan]
        )
    with pytest.raises(ValueError, match="No neighbors found"):
        neighbors.RadiusNeighborsClassifier().fit(rows, [1, 2, 2]).predict(far)
    model = neighbors.RadiusNeighborsClassifier(0.5, outlier_label="most_frequent").fit(rows, [1, 2, 2])
    assert_array_equal(model.predict_proba(far), [[1, 0], [0, 1]])
    with pytest.warns(UserWarning, match="not in training classes"):
        assert_array_equal(model.set_params(outlier_label=-1).fit(rows, [1, 2, 2]).predict(far), [1, -1])


@pytest.mark.parametrize("metric", [{}, {"metric": "cosine"}, {"metric": "canberra"}])
def test_partial_fit_equals_fit(metric):
    order = np.argsort(LABELS)[::-1]
    for kind, y, method in ("Classifier", LABELS, "predict_proba"), ("Regressor", NUMBERS, "predict"):
        options = {"class_weight": "balanced", **metric} if kind == "Classifier" else metric
        whole, grown = (getattr(neighbors, f"KNeighbors{kind}")(**options) for _ in range(2))
        for part in np.array_split(order, 20):
            grown.partial_fit(X[part], y[part])
        with pytest.raises(ValueError, match="NaN"):
            grown.partial_fit([[0, np.nan]], y[:1])
        assert_array_equal(getattr(grown, method)(Q), getattr(whole.fit(X[order], y[order]), method)(Q))


def test_rare_classes_are_found():
    y = np.zeros(5000, int)
    y[[1, 4001]] = 7, -2
    rows = np.arange(5000)[:, None]
    assert_array_equal(neighbors.KNeighborsClassifier(1).fit(rows, y).predict(rows), y)


def test_feature_names_are_checked():
    frame = pd.DataFrame(X, columns=["u", "v"])
    model = neighbors.KNeighborsClassifier().fit(frame, LABELS)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["v", "u"]])
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(Q)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_neighbors": 0}, "'n_neighbors' parameter of KNeighborsClassifier"),
        ({"n_neighbors": 301}, "Expected n_neighbors <= n_samples_fit"),
        ({"weights": "cubic"}, "'weights' parameter"),
        ({"weights": lambda d: np.nan * d}, "no NaN"),
        ({"weights": lambda d: 0 * d}, "zero weights"),
        ({"metric": "cosine", "algorithm": "kd_tree"}, "not valid"),
        ({"ties": "last"}, "'ties' parameter"),
        ({"class_weight": {"z": 2}}, "not among the classes"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        neighbors.KNeighborsClassifier(**parameters).fit(X, LABELS).predict(Q)


def test_memory_stays_flat_while_predicting(monkeypatch):
    monkeypatch.setattr(batching, "_NEIGHBORS_PER_BATCH", 50_000)
    model, many = neighbors.KNeighborsRegressor(weights="distance").fit(X, NUMBERS), RNG.random((1_000_000, 2))
    model.predict(many[:20_000])
    tracemalloc.start()
    predicted = model.predict(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < predicted.nbytes + 5e6
