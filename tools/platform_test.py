"""A short exactness test for a new platform. With --cached, every kernel must load from an earlier run's cache."""

import os
import platform
import sys

import numpy as np
from numpy.testing import assert_array_equal
from support import oracle

from kdnn import KDTree, cli
from kdnn._kernels.compiler import compiler_process


def check_searches() -> None:
    rng = np.random.default_rng(0)
    points = rng.integers(0, 40, (40_000, 3)) / 7
    tree, queries = KDTree(points, workers=3), rng.random((4000, 3)) * 6
    # The first build has no cache, so it also tests the compiler's child process.
    os.environ[compiler_process.IN_PROCESS_VARIABLE] = "1"
    expected = oracle.query_nearest(points, queries[:100], 5)
    oracle.assert_same([array[:100] for array in tree.query(queries, 5)], expected)
    oracle.assert_same(tree.query(queries[:100], 5), expected)
    expected_ids = [ids for ids, _ in oracle.query_within(points, queries[:100], 0.3)]
    assert_array_equal(tree.query_within(queries[:100], 0.3).ids, np.concatenate(expected_ids))
    tree.remove(tree.insert(queries[:50]))
    tree.save("tree.npz")
    assert_array_equal(KDTree.load("tree.npz").query(queries[:100], 5), expected)
    points = rng.random((2000, 40), np.float32)
    oracle.assert_same(
        KDTree(points).query(points[:50], 3, algorithm="scan"), oracle.query_nearest(points, points[:50], 3)
    )


def check_command() -> None:
    sys.argv = ["kdnn", "predict", "penguins_train.csv", "penguins_test.csv", "-o", "predictions.csv"]
    try:
        cli.main()
    except SystemExit as exit_request:
        assert not exit_request.code
    with open("predictions.csv", encoding="utf-8") as file:
        assert file.read().count("Gentoo") == 6


if __name__ == "__main__":
    is_cached = "--cached" in sys.argv
    check_searches()
    check_command()
    assert not (is_cached and "numba" in sys.modules)
    print(f"Passed on {platform.system()} {platform.machine()}{', from the cache' if is_cached else ''}.")
