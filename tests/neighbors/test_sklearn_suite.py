import re

import pytest
from support.processes import run_pytest


@pytest.mark.parametrize(
    "modules",
    [("neighbors", "graph", "neighbors_pipeline"), ("lof", "kde", "kd_tree", "ball_tree", "neighbors_tree")],
    ids=["estimators", "trees_and_density"],
)
def test_scikit_learn_suite_passes(modules):
    names = [f"sklearn.neighbors.tests.test_{module}" for module in modules]
    output = run_pytest("-p", "support.swap_sklearn", "--pyargs", *names)
    assert int(re.search(r"kdnn built (\d+) training sets", output)[1]) > 150
    assert int(re.search(r"(\d+) passed", output)[1]) > 150
