"""kdnn's objects in scikit-learn's functions, and scikit-learn's objects and inputs in kdnn's."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors

from kdnn import neighbors

LIBRARIES = neighbors, sklearn_neighbors


def test_every_name_of_scikit_learn_is_there_and_every_class_is_a_subclass():
    assert set(sklearn_neighbors.__all__) <= set(neighbors.__all__)
    for name in sklearn_neighbors.__all__:
        if isinstance(expected := getattr(sklearn_neighbors, name), type):
            assert issubclass(getattr(neighbors, name), expected)


@pytest.mark.parametrize(("library", "source_library"), list(itertools.product(LIBRARIES, LIBRARIES)))
@pytest.mark.parametrize("source_name", ["KDTree", "BallTree", "NearestNeighbors"])
def test_a_source_brings_its_metric(library, source_library, source_name):
    points, source_class = [[3, 3], [0, 5], [9, 9], [8, 8]], getattr(source_library, source_name)
    is_estimator = source_name == "NearestNeighbors"
    source = source_class(n_neighbors=1, p=1).fit(points) if is_estimator else source_class(points, metric="manhattan")
    assert_array_equal(library.NearestNeighbors(n_neighbors=1).fit(source).kneighbors([[0, 0]]), [[[5]], [[1]]])
    assert library.KNeighborsClassifier(1).fit(source, np.array(list("abcd"))).predict([[0, 0]]) == "b"


def test_growing_an_estimator_leaves_its_source_unchanged():
    source = neighbors.NearestNeighbors(n_neighbors=1).fit([[0], [5]])
    neighbors.NearestNeighbors().fit(source).partial_fit([[9]])
    assert source.kneighbors([[9]])[1] == 1


@pytest.mark.parametrize(("library", "source_library"), list(itertools.permutations(LIBRARIES)))
@pytest.mark.parametrize("metric", ["minkowski", "cosine", "canberra"])
def test_graph_functions_take_the_other_librarys_estimator(rng, library, source_library, metric):
    points = rng.random((40, 3))
    source = source_library.NearestNeighbors(metric=metric).fit(points)
    for function_name, size in ("kneighbors_graph", 3), ("radius_neighbors_graph", 0.3):
        actual = getattr(library, function_name)(source, size, metric=metric, include_self=True)
        expected = getattr(sklearn_neighbors, function_name)(points, size, metric=metric, include_self=True)
        assert_array_equal(actual.toarray(), expected.toarray())


@pytest.mark.parametrize("metric", ["minkowski", "cosine", "canberra"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_attributes_that_exporters_read(rng, metric, dtype, name):
    X, y = rng.random((30, 3)).astype(dtype), rng.integers(3, 6, 30)
    actual, expected = getattr(neighbors, name)(metric=metric), getattr(sklearn_neighbors, name)(metric=metric)
    assert len(actual.fit(X[:20], y[:20])._fit_X) == len(actual._y) == 20
    assert_array_equal(actual.partial_fit(X[20:], y[20:])._fit_X, expected.fit(X, y)._fit_X, strict=True)
    assert_array_equal(actual._y, expected._y)


def test_kdnn_classes_can_be_assigned_to_scikit_learns_names(monkeypatch, rng):
    for name in sklearn_neighbors.__all__:
        monkeypatch.setattr(sklearn_neighbors, name, getattr(neighbors, name))
    rows = scipy.sparse.csr_array(rng.random((9, 3)))
    assert_array_equal(sklearn_neighbors.NearestNeighbors().fit(rows).kneighbors(rows)[1][:, 0], range(9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weights", [lambda d: 1 / d**2, lambda d: 0.1 - d, lambda d: -1 - d])
@pytest.mark.parametrize("kind", ["KNeighbors", "RadiusNeighbors"])
def test_infinite_and_negative_weights_give_scikit_learns_results(rng, weights, kind):
    X, y = rng.random((80, 2)), rng.integers(0, 3, 80)
    queries, size = np.vstack([X[:5], rng.random((40, 2))]), 5 if kind == "KNeighbors" else 0.3
    for name, method in ("Classifier", "predict"), ("Classifier", "predict_proba"), ("Regressor", "predict"):
        models = (getattr(library, kind + name)(size, weights=weights).fit(X, y) for library in LIBRARIES)
        assert_allclose(*(getattr(model, method)(queries) for model in models), atol=1e-9)


def test_timestamps_and_bytes_labels():
    times = np.datetime64("2026-01-01T00:00:00.000000001") + np.array([0, 1, 5, 6]) * np.timedelta64(1, "D")
    labels, query = np.array([b"a", b"a", b"b", b"b"]), times[2:3] - np.timedelta64(1, "h")
    for convert in lambda t: t.astype(np.int64)[:, None], lambda t: t[:, None], lambda t: pd.DataFrame({"time": t}):
        model = neighbors.KNeighborsClassifier(1).fit(convert(times), labels)
        assert model.predict(convert(query)) == b"b"
        assert model.kneighbors(convert(query))[0] == pytest.approx(3.6e12)
    assert model.kneighbors(convert(query.astype("datetime64[s]")))[1] == 2
    with pytest.raises(ValueError, match=r"NaT|NaN"):
        model.predict(convert(np.array(["NaT"], times.dtype)))
