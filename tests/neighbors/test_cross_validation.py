import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors as sklearn_neighbors
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, cross_val_predict

from kdnn import neighbors

RNG = np.random.default_rng(1)
X = RNG.random((120, 3))
NUMBERS = X.sum(axis=1) + RNG.normal(0, 0.2, 120)
LABELS = np.array(["low", "middle", "high"])[np.digitize(NUMBERS, [1.2, 1.8])]
GRID = {"n_neighbors": [1, 4, 7, 20], "weights": ["uniform", "distance"], "p": [1, 2]}
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_search(actual, expected):
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    for key in "split0_test_score", "mean_test_score", "std_test_score":
        assert_allclose(actual.cv_results_[key], expected.cv_results_[key], atol=1e-12)
    assert actual.best_params_ == expected.best_params_
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    assert_array_equal(actual.predict(X).shape, expected.predict(X).shape)


@pytest.mark.parametrize(
    ("kind", "y", "scoring"),
    [
        ("Classifier", LABELS, None),
        ("Classifier", LABELS, "f1_macro"),
        ("Classifier", LABELS, "neg_log_loss"),
        ("Classifier", np.column_stack([NUMBERS > 1.5, X[:, 0] > 0.5]), None),
        ("Regressor", NUMBERS, None),
        ("Regressor", X[:, :2], None),
        ("Regressor", NUMBERS, "neg_mean_absolute_error"),
        ("Regressor", NUMBERS, lambda model, rows, y: -abs(model.predict(rows[::-1]) - y[::-1]).max()),
    ],
)
def test_scores_equal_grid_search(kind, y, scoring):
    actual = getattr(neighbors, f"KNeighbors{kind}CV")(**GRID, cv=3, scoring=scoring).fit(X, y)
    assert_same_search(
        actual, GridSearchCV(getattr(sklearn_neighbors, f"KNeighbors{kind}")(), GRID, cv=3, scoring=scoring).fit(X, y)
    )


def test_kernels_groups_and_class_weights_equal_grid_search():
    grid = {"n_neighbors": [2, 9, 80, 81], "weights": ["triangular", "uniform"], "p": [2]}
    options, groups = {"ties": "nearest", "class_weight": "balanced"}, np.arange(120) % 3
    actual = neighbors.KNeighborsClassifierCV(**grid, cv=GroupKFold(3), **options).fit(X, LABELS, groups)
    expected = GridSearchCV(neighbors.KNeighborsClassifier(**options), grid, cv=GroupKFold(3)).fit(
        X, LABELS, groups=groups
    )
    assert_same_search(actual, expected)
    assert np.isnan(actual.cv_results_["mean_test_score"]).tolist() == [False] * 6 + [True] * 2


def test_a_class_missing_from_a_fold():
    order = np.argsort(LABELS)
    actual = neighbors.KNeighborsClassifierCV(**GRID, cv=KFold(2)).fit(X[order], LABELS[order])
    assert_same_search(
        actual, GridSearchCV(sklearn_neighbors.KNeighborsClassifier(), GRID, cv=KFold(2)).fit(X[order], LABELS[order])
    )


@pytest.mark.parametrize("scoring", [None, lambda model, rows, y: r2_score(y, model.predict(rows))])
def test_leave_one_out_equals_refitting_without_each_row(scoring):
    rows = np.round(X[:50] * 2)
    actual = neighbors.KNeighborsRegressorCV([1, 3, 10], scoring=scoring).fit(rows, NUMBERS[:50]).cv_results_
    for parameters, score in zip(actual["params"], actual["mean_test_score"], strict=True):
        predicted = cross_val_predict(neighbors.KNeighborsRegressor(**parameters), rows, NUMBERS[:50], cv=LeaveOneOut())
        assert score == pytest.approx(r2_score(NUMBERS[:50], predicted))
