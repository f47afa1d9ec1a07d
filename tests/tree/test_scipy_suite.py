import re

from support.processes import run_pytest


def test_scipy_suite_passes_on_the_tree():
    output = run_pytest("-p", "support.swap_scipy", "-W", "ignore", "--pyargs", "scipy.spatial.tests.test_kdtree")
    assert int(re.search(r"kdnn built (\d+) trees", output)[1]) > 200
    assert int(re.search(r"(\d+) passed", output)[1]) > 200
