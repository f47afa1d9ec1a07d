"""Arithmetic, ties, degenerate clouds, shapes and bad arguments."""

import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support import oracle
from support.oracle import assert_same

from kdnn import KDTree
from kdnn._kernels.collectors.nearest import NeighborOutput
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import nearest, query_batch


@pytest.mark.parametrize(("p", "row", "distance"), [(1, 0, 4), (2, 0, 4), (3, 1, 54 ** (1 / 3)), (4, 1, 162**0.25)])
def test_p_decides_the_nearest(p, row, distance):
    assert KDTree([[5, 1], [4, 4]]).query([1, 1], p=p) == (pytest.approx(distance, rel=1e-15), row)


def test_every_row_is_nearest_to_itself_despite_a_timestamp(engine, rng):
    points = rng.random((40, 16))
    points[:, 0] = 1.7e9 + np.arange(40)
    assert_same(KDTree(points).query(points), (np.zeros(40), np.arange(40)))


def test_a_batch_equals_its_queries_one_at_a_time(engine, rng):
    points, queries = (1e5 + rng.normal(size=(2, 2100, 64))).astype(np.float32)
    tree = KDTree(points)
    assert_same(
        tree.query(queries, 3), [np.array(each) for each in zip(*(tree.query(x, 3) for x in queries), strict=True)]
    )


@pytest.mark.parametrize("p", [1, 2, 3, 2.5, np.inf])
@pytest.mark.parametrize("size", [1, 1e-200, 1e200, 0.1])
def test_a_returned_distance_is_a_radius_that_finds_its_point(p, size):
    tree = KDTree([[0, 0, 0], [size] * 3])
    distance = tree.query([0, 0, 0], 2, p=p)[0][1]
    assert tree.query_ball_point([0, 0, 0], distance, p) == [0, 1]
    assert tree.query_ball_point([0, 0, 0], np.nextafter(distance, 0), p) == [0]
    assert tree.query([0, 0, 0], 2, p=p, distance_upper_bound=distance)[1].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("points", "p"),
    [([0.002, 0.001], 200), ([4, 3], 1000), ([2e200, 1e200], 2), ([2e-200, 1e-200], 2), ([2e-200, 1e-200, 1], 2)],
)
def test_powers_neither_overflow_nor_underflow(engine, points, p):
    tree = KDTree(np.array(points)[:, None])
    assert tree.query([0], p=p) == (points[1], 1)
    assert_same(tree.query([[0], [0]], p=p), (np.full(2, points[1]), np.ones(2)))


@pytest.mark.parametrize("far", [1e300, 1e-300, 1e100, 1e20])
def test_one_extreme_query_changes_no_other_result(engine, rng, far):
    points, queries = rng.random((2, 500, 5))
    distances, ids = KDTree(points).query(np.insert(queries, 7, far, axis=0), 4)
    assert_same((np.delete(distances, 7, 0), np.delete(ids, 7, 0)), oracle.query_nearest(points, queries, 4))
    assert distances[7, 0] == pytest.approx(far * 5**0.5 if far > 1 else np.linalg.norm(points, axis=1).min())


def test_queries_are_not_rounded_to_the_trees_type(engine):
    low, step = np.float32(1), 2.0**-23
    assert KDTree(np.float32([[low], [low + step]])).query([[1 + 0.49 * step], [1 + 0.51 * step]])[1].tolist() == [0, 1]


def test_small_integers_do_not_wrap():
    assert KDTree(np.uint8([[0], [250]])).query(np.uint8([255])) == (5, 1)


@pytest.mark.parametrize(
    "points",
    [[[0], [2**53 + 1]], np.uint64([[0], [2**64 - 1]]), [[0.5], [2**53 + 1]], [[0], [10**30 + 1]], [[0], [10**400]]],
)
def test_integers_that_would_be_rounded_are_rejected(points):
    with pytest.raises(ValueError, match=r"row 1.*Subtract an offset"):
        KDTree(points)
    assert KDTree([[2**60]]).query([2**60]) == (0, 0)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_large_integers_next_to_floats_in_a_frame_are_rejected(frame):
    with pytest.raises(ValueError, match="Subtract an offset"):
        KDTree(frame({"time": [1, 2**53 + 1], "x": [0.5, 1.5]}))


@pytest.mark.parametrize("x", [-1e-17, 1.0, -3.0])
def test_periodic_queries_are_wrapped(x):
    assert KDTree([[0.5], [0.0]], boxsize=1).query([x]) == (0, 1)


def test_midpoints_go_to_the_lower_id(engine):
    assert_array_equal(KDTree(np.arange(100)[:, None]).query(np.arange(99)[:, None] + 0.5)[1], np.arange(99))


def count_visited_leaves(points, queries, p):
    index, threads, leaf_count = KDTree(points)._locked_index.index, get_threads(1), 0
    output = NeighborOutput(*nearest.allocate_result(len(queries), 10), 10, np.inf, 0, True)
    for batch in query_batch.split_queries(index, np.ascontiguousarray(queries), p, threads):
        search = nearest.create_search(index, batch, output, query_batch.NO_MASK, 0, threads)
        leaf_count += search.run_traversal(search.traversal, batch)
    return leaf_count


@pytest.mark.parametrize("p", [2, 3])
@pytest.mark.parametrize(
    "degrade",
    [
        np.ones_like,
        lambda points: (points[:, :1] > 0.5).repeat(3, axis=1),
        lambda points: np.sort(points[:, :1], axis=0).repeat(3, axis=1),
        lambda points: points * [1, 0, 1],
        lambda points: np.vstack([points[:-3], 1e200 * points[-3:]]),
        lambda points: 1e9 * (points[:, :1] > 0.5) + 1e-3 * points[::-1],
        lambda points: (0.5 ** np.arange(len(points)))[:, None].repeat(3, axis=1),
    ],
    ids=["identical", "two values", "sorted line", "constant column", "outliers", "tight clusters", "halving"],
)
def test_degenerate_clouds_visit_few_leaves(rng, degrade, p):
    points = rng.random((200_000, 3))
    degenerate = degrade(points).astype(float)
    uniform_count = count_visited_leaves(points, points[::1000], p)
    # A query that repeats the one before it visits nothing, so these are moved apart.
    assert 0 < count_visited_leaves(degenerate, degenerate[::1000] + 1e-9 * points[::1000], p) < 3 * uniform_count


def test_extreme_sizes(rng):
    points = rng.random((12_000, 1))
    assert_same(KDTree(points).query(points[:3], 10_000), oracle.query_nearest(points, points[:3], 10_000))
    wide = rng.random((300, 2000))
    assert_same(KDTree(wide).query(wide[:20], 2), oracle.query_nearest(wide, wide[:20], 2))
    assert_same(KDTree([[1.0]]).query([0], 3), (np.array([1, np.inf, np.inf]), np.array([0, 1, 1])))
    empty = KDTree(np.empty((0, 2)))
    assert empty and len(empty) == 0 and empty.query([0, 0]) == (np.inf, 0)
    assert len(KDTree(points).query_within(np.empty((0, 1)), 1)) == 0


def make_read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


@pytest.mark.parametrize(
    "convert_array",
    [
        np.asfortranarray,
        lambda a: a.repeat(2, axis=1)[:, ::2],
        make_read_only,
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(bool),
        lambda a: a.astype(object),
        lambda a: np.frombuffer(b"\0" + a.tobytes(), offset=1).reshape(a.shape),
        np.ndarray.tolist,
        pd.DataFrame,
        pl.DataFrame,
    ],
)
def test_any_form_of_array_equals_a_plain_copy(rng, convert_array):
    points = rng.integers(0, 2, (200, 6)).astype(float)
    assert_same(
        KDTree(convert_array(points)).query(convert_array(points[:50]), 3), oracle.query_nearest(points, points[:50], 3)
    )
    assert_same(KDTree(points).query(convert_array(points[:1]), 3), oracle.query_nearest(points, points[:1], 3))


def test_the_tree_copies_its_points(rng):
    points = rng.random((100, 2))
    tree, original = KDTree(points), points.copy()
    points[:] = 0
    assert_array_equal(tree.query(original)[1], np.arange(100))
    assert_array_equal(tree.data, original)
    assert not tree.data.flags.writeable


@pytest.mark.parametrize("n", [100_000, 131_073, 262_145 + 4096])
def test_float32_points_take_at_most_26_bytes(rng, n):
    assert sys.getsizeof(KDTree(rng.random((n, 3), np.float32))) <= 26 * n


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: KDTree([[0, 0], [0, np.nan]]), ValueError, "data must be finite.*row 1"),
        (lambda t: KDTree([1, 2]), ValueError, "data must have shape"),
        (lambda t: KDTree([[1, 2], [3]]), ValueError, "data must be a rectangular"),
        (lambda t: KDTree([["a"]]), TypeError, "data must hold real numbers"),
        (lambda t: KDTree([[None]]), TypeError, "data must hold real numbers"),
        (lambda t: KDTree(np.ma.masked_equal([[1, 2]], 2)), ValueError, "masked"),
        (lambda t: KDTree([[1]], boxsize=1), ValueError, "row 0.*outside the periodic box"),
        (lambda t: KDTree([[1]], boxsize=np.nan), ValueError, "boxsize"),
        (lambda t: t.query([[0, 0], [0, 0], [np.inf, 0]]), ValueError, "x must be finite.*row 2"),
        (lambda t: t.query([0, np.nan]), ValueError, "x must be finite.*row 0"),
        (lambda t: t.query([0, 0, 0]), ValueError, "x has 3 columns"),
        (lambda t: t.query([1j, 0]), TypeError, "x holds complex"),
        (lambda t: t.query([0, 0], k=0), ValueError, "k must be at least 1"),
        (lambda t: t.query([0, 0], k=1.5), ValueError, "k must be an integer"),
        (lambda t: t.query([0, 0], k="2"), TypeError, "k must be an integer"),
        (lambda t: t.query([0, 0], k=[]), ValueError, "k must be"),
        (lambda t: t.query([0, 0], k=10**15), MemoryError, "GB"),
        (lambda t: t.query([0, 0], p=0.5), ValueError, "p must be at least 1"),
        (lambda t: t.query([0, 0], p=np.nan), ValueError, "p must be at least 1"),
        (lambda t: t.query([0, 0], eps=-1), ValueError, "eps"),
        (lambda t: t.query([0, 0], workers=0), ValueError, "workers"),
        (lambda t: t.query([0, 0], algorithm="ball"), ValueError, "algorithm"),
        (lambda t: t.query([0, 0], max_leaves=0), ValueError, "max_leaves"),
        (lambda t: t.query([0, 0], mask=[True]), ValueError, "mask has shape"),
        (lambda t: t.query([0, 0], mask=[1, 0]), TypeError, "mask must be a boolean"),
        (lambda t: t.query_ball_point([0, 0], np.nan), ValueError, "r must be a number"),
        (lambda t: t.query_within([[0, 0]] * 2, [1, np.nan]), ValueError, "r must be a number.*position 1"),
        (lambda t: t.query_within([[0, 0]] * 2, [1, 1, 1]), ValueError, "r has shape"),
        (lambda t: t.iter_pairs(np.nan), ValueError, "r must be a number"),
        (lambda t: t.query_box([1, 1], [0, 2]), ValueError, "low must not exceed high"),
        (lambda t: t.query_pairs(1, output_type="list"), ValueError, "output_type"),
        (lambda t: t.count_neighbors(KDTree([[1]]), 1), ValueError, "other has 1 columns"),
        (lambda t: t.count_neighbors(t, 1, weights=np.ones(3)), ValueError, "weights has shape"),
        (lambda t: t.query_ball_tree([[0, 0]], 1), TypeError, "other must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(KDTree([[0, 0], [1, 1]]))


def test_a_negative_boxsize_is_an_open_axis():
    assert KDTree([[1, 5], [6, -9]], boxsize=[10, -1]).query([9.5, 5]) == (1.5, 0)


def test_the_advice_for_a_point_outside_the_box_works():
    points = np.array([[-1e-17], [7.5]])
    with pytest.raises(ValueError, match="x % boxsize % boxsize"):
        KDTree(np.mod(points, 4), boxsize=4)
    assert KDTree(points % 4 % 4, boxsize=4).query([0]) == (0, 0)


def test_a_subclass_can_assign_ids():
    class LabeledTree(KDTree):
        def __init__(self, data, labels):
            super().__init__(data)
            self.ids = labels

    tree = LabeledTree([[0], [5]], ["a", "b"])
    assert tree.ids[tree.query([4])[1]] == "b"
    assert tree.query_self(1)[1].tolist() == [[1], [0]]


def test_a_high_rank_needs_memory_only_for_that_column(rng):
    points, queries = rng.random((3000, 1)), rng.random((20_000, 1))
    tree = KDTree(points, workers=1)
    tracemalloc.start()
    distances, ids = tree.query(queries, [2000, 10**12])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6 < 16 * 2000 * len(queries)
    assert_same(
        (distances[-50:, 0], ids[-50:, 0]), [each[:, -1] for each in oracle.query_nearest(points, queries[-50:], 2000)]
    )
    assert (distances[:, 1] == np.inf).all() and (ids[:, 1] == 3000).all()


def test_unused_constructor_arguments_have_no_effect(rng):
    points = rng.random((300, 2))
    assert_same(KDTree(points, 1, False, True, False).query(points, 3), KDTree(points).query(points, 3))
