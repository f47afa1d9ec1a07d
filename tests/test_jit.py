import threading

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import oracle
from support.processes import run_program

import kdnn.jit  # noqa: F401
from kdnn import KDTree


@numba.njit
def query_one(tree, x, k, p, upper_bound):
    return tree.query(x, k, p=p, distance_upper_bound=upper_bound)


@numba.njit
def query_within_one(tree, x, radius, p):
    return tree.query_within(x, radius, p)


@numba.njit(parallel=True)
def query_in_parallel(tree, queries, k):
    distances, ids = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
    for row in numba.prange(len(queries)):
        tree.query_into(queries[row], distances[row], ids[row])
    return distances, ids


@settings(max_examples=40)
@given(oracle.draw_clouds(dtypes=["f8"]), st.sampled_from([1, 16, 17, 2000]), oracle.exact_ps)
def test_results_match_brute_force(cloud, k, p):
    points, queries, _ = cloud
    tree, queries = KDTree(points), queries[:9]
    distances, ids = oracle.query_nearest(points, queries, k, p)
    for x, row_distances, row_ids in zip(queries, distances, ids, strict=True):
        oracle.assert_same(query_one(tree, x, k, float(p), np.inf), (row_distances, row_ids))
        radius = row_distances[-1]
        oracle.assert_same(
            query_within_one(tree, x, radius, float(p)), oracle.query_within(points, [x], radius, p)[0][::-1]
        )


@pytest.mark.parametrize(
    ("options", "scale", "p"),
    [({"boxsize": 1}, 3, 2.0), ({}, 1e-200, 2.0), ({}, 1e200, 2.0), ({}, 1, 3.5), ({}, 1, 1.25)],
)
def test_results_equal_pythons(rng, options, scale, p):
    tree = KDTree(np.vstack([rng.random((300, 2)), [0, 0]]), **options)
    tree.remove([5, 6])
    for x in scale * rng.normal(size=(9, 2)):
        upper_bound = tree.query(x, [3], p=p)[0].item()
        assert_array_equal(query_one(tree, x, 4, p, upper_bound), tree.query(x, 4, 0, p, upper_bound))


def test_attributes_output_arrays_and_other_query_types():
    @numba.njit
    def run_queries(tree):
        distances, ids = np.full(2, -1.0), np.full(2, -1)
        counts = (
            tree.query_within_into((0, 0), 99, distances, ids),
            ids[0],
            tree.query_within_into((0, 0), 5, distances, ids),
        )
        return tree.n, tree.m, len(tree), counts, list(distances), list(tree.query(np.float32([3, 0, 3])[::2])[1])

    tree = KDTree(np.float32([[0, 0], [3, 4], [9, 9], [1, 1]]))
    tree.remove(3)
    assert run_queries(tree) == (4, 2, 3, (3, -1, 2), [0, 5], [1])
    wide_points = np.eye(1100)
    assert query_one(KDTree(wide_points), wide_points[7], 1, 2.0, np.inf)[1] == 7


@pytest.mark.parametrize(
    ("x", "k", "p", "upper_bound"),
    [
        ([0.0], 1, 2, 1),
        ([0, np.nan], 1, 2, 1),
        ([0, 2**53 + 1], 1, 2, 1),
        ([0.0, 0], 0, 2, 1),
        ([0.0, 0], 1, 0.5, 1),
        ([0.0, 0], 1, 2, np.nan),
    ],
)
def test_errors_equal_pythons(x, k, p, upper_bound):
    tree = KDTree([[0.0, 0]])
    with pytest.raises(ValueError, match=r"\w") as expected:
        tree.query(np.array(x), k, 0, p, upper_bound)
    with pytest.raises(ValueError, match=r"\w") as actual:
        query_one(tree, np.array(x), k, float(p), float(upper_bound))
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))


def test_prange_gives_the_results_and_the_errors(rng):
    tree, queries = KDTree(rng.random((999, 3))), rng.random((500, 3))
    assert_array_equal(query_in_parallel(tree, queries, 3), tree.query(queries, 3))
    assert not tree._locked_index.index.pins
    for row in 0, 499:
        with pytest.raises(ValueError, match="has inf in column 0"):
            query_in_parallel(tree, np.where(np.arange(500)[:, None] == row, np.inf, queries), 3)


def test_a_call_sees_the_tree_as_it_was_while_another_thread_updates_it(rng):
    @numba.njit(nogil=True)
    def count_changes(tree, x, flags):
        expected_id, change_count, flags[0] = tree.query(x)[1][0], 0, 1
        while flags[0] == 1:
            change_count += tree.query(x)[1][0] != expected_id
        return change_count

    tree, flags, results = KDTree(rng.random((999, 2))), np.zeros(1, np.int64), []
    tree.insert([2.0, 2.0])
    thread = threading.Thread(target=lambda: results.append(count_changes(tree, np.zeros(2), flags)), daemon=True)
    thread.start()
    while thread.is_alive() and not flags[0]:
        thread.join(0.01)
    for _ in range(30):
        tree.remove(tree.query([0, 0])[1])
        tree.insert(rng.random((9, 2)) / 99)
    flags[0] = 2
    thread.join()
    assert results == [0]


def test_a_cached_function_is_reused_only_by_the_same_kdnn(tmp_path):
    (tmp_path / "user_code.py").write_text(
        "import numba\n@numba.njit(cache=True)\ndef find(tree): return tree.query((4.0,))[1][0]"
    )
    program = """
import sys
from kdnn._kernels.compiler import cache, sources
sources.SOURCE_DIGEST += sys.argv[2]
sys.path.insert(0, sys.argv[1])
import kdnn.jit, user_code
print(user_code.find(kdnn.KDTree([[0.0], [5.0]])), sum(user_code.find.stats.cache_hits.values()))
"""
    assert [run_program(program, tmp_path, version) for version in ("", "", "upgraded")] == ["1 0", "1 1", "1 0"]


def test_the_forms_with_output_arrays_allocate_nothing():
    program = """
import numba, numpy as np, kdnn.jit
from numba.core.runtime import rtsys
@numba.njit
def run_queries(tree, x, distances, ids, count):
    for _ in range(count):
        tree.query_into(x, distances, ids)
        tree.query_within_into(x, 0.1, distances, ids)
arguments, counts = (kdnn.KDTree(np.eye(3)), np.zeros(3), np.empty(2), np.empty(2, np.int64)), []
for count in 1, 1, 1000:
    run_queries(*arguments, count)
    counts.append(rtsys.get_allocation_stats().alloc)
print(counts[2] - counts[1] == counts[1] - counts[0] > 0)
"""
    assert run_program(program, NUMBA_NRT_STATS=1) == "True"
