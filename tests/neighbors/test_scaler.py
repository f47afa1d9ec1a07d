import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from kdnn.neighbors import KNeighborsClassifier, KNeighborsRegressor, SupervisedScaler


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_the_scaler_finds_the_relevant_columns(rng, p, estimator_class):
    X = rng.normal(size=(1500, 12)) * 10.0 ** rng.integers(-5, 5, 12)
    y = np.sin(2 * X[:, 2] / X[:, 2].std()) + np.abs(X[:, 9] / X[:, 9].std())
    y = y > 0.8 if estimator_class is KNeighborsClassifier else y
    model = make_pipeline(SupervisedScaler(p), estimator_class(p=p)).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.9
    assert set(np.argsort(model[0].feature_importances_)[-2:]) == {2, 9}


def test_the_maps_are_increasing_and_independent_of_row_order_and_threads(rng):
    X, y, order = rng.integers(0, 9, (400, 3)), rng.random(400), rng.permutation(400)
    expected = SupervisedScaler(n_jobs=1).fit(X, y).transform(np.sort(X, axis=0))
    assert_array_equal(SupervisedScaler(n_jobs=3).fit(X[order], y[order]).transform(np.sort(X, axis=0)), expected)
    assert (np.diff(expected, axis=0) >= 0).all()
