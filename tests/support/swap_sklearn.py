"""A pytest plugin that runs scikit-learn's installed neighbor tests on `kdnn.neighbors`."""

import fnmatch
import functools

import pytest

# Imported before the swap, so that they keep scikit-learn's classes as a reference.
import sklearn.cluster
import sklearn.manifold
import sklearn.neighbors
from sklearn.neighbors import _ball_tree, _kd_tree

import kdnn.neighbors
from kdnn.neighbors._training_set import TrainingSet

EXCLUDED_TESTS = {
    "test_auto_algorithm*": "reads scikit-learn's private choice of engine",
    "*semimetric_algo_warn*": "reads scikit-learn's private choice of engine",
    "*algorithm_agnosticity*": "depends on scikit-learn's order of ties",
    "test_k_and_radius_neighbors_duplicates*": "depends on scikit-learn's order of ties",
    "*_numerical_consistency*": "compares the order of points in scikit-learn's private float32 trees",
    "test_thread_safety*": "reads the traversal counters of scikit-learn's trees",
}
_patch, _private_patch = pytest.MonkeyPatch(), pytest.MonkeyPatch()
_training_set_count = 0


def pytest_configure(config):
    for name in sklearn.neighbors.__all__:
        _patch.setattr(sklearn.neighbors, name, getattr(kdnn.neighbors, name))
    for module, name in (_kd_tree, "KDTree"), (_ball_tree, "BallTree"):
        for suffix in "", "64":
            _private_patch.setattr(module, name + suffix, getattr(kdnn.neighbors, name))
    build = TrainingSet.build

    @functools.wraps(build)
    def build_and_count(*arguments):
        global _training_set_count
        _training_set_count += 1
        return build(*arguments)

    TrainingSet.build = build_and_count


def pytest_collection_modifyitems(items):
    # The tests have imported the trees by now, and pickle needs the original names.
    _private_patch.undo()
    for item in items:
        for pattern, reason in EXCLUDED_TESTS.items():
            if fnmatch.fnmatch(item.name, pattern):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"kdnn built {_training_set_count} training sets")
