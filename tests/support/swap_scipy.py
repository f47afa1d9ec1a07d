"""A pytest plugin that runs SciPy's installed k-d tree tests on kdnn's class.

pytest -p support.swap_scipy --pyargs scipy.spatial.tests.test_kdtree
"""

import pytest
import scipy.spatial

import kdnn

SKIPPED_TESTS = {
    "test_kdtree_comparisons": "uses SciPy's node objects",
    "test_ckdtree_view": "uses SciPy's node objects",
    "test_kdtree_tree_access": "uses SciPy's node objects",
    "test_multithreaded_tree_access": "uses SciPy's node objects",
    "test_kdtree_duplicated_inputs": "uses SciPy's node objects",
    "test_immutable": "uses indices",
    "test_kdtree_weights": "calls the private _build_weights",
    "test_kdtree_attributes": "expects data to be a view of the caller's array",
    "Test_vectorization_cKDTree::test_single_query": "expects int where KDTree returns np.intp",
}
built_trees = []


# The suite derives test names from class names and rejects duplicates, so the one class needs two subclasses.
class KDTree(kdnn.KDTree):
    def __init__(self, *arguments, **options):
        built_trees.append(None)
        super().__init__(*arguments, **options)


class cKDTree(KDTree):
    pass


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(collector, pytest.Module):
            patch.setattr(scipy.spatial, "KDTree", KDTree)
            patch.setattr(scipy.spatial, "cKDTree", cKDTree)
        return (yield)


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := SKIPPED_TESTS.get(item.nodeid.split("::", 1)[1].split("[")[0]):
            item.add_marker(pytest.mark.skip(reason))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"kdnn built {len(built_trees)} trees")
