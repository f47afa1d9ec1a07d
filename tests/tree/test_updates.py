import copy
import sys

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_array_equal
from support import oracle
from support.oracle import assert_same

from kdnn import KDTree
from kdnn._tree import updates
from kdnn._tree.index import Index


def check_structure(tree):
    """Every lane describes its child exactly, and no leaf or node is both in use and free."""
    index = tree._locked_index.index
    arrays, used_nodes = index.tree, ([], [])
    leaves, ids = arrays.coordinates.reshape(-1, tree.m, 16), arrays.ids.reshape(-1, 16)
    boxes, links = arrays.boxes.reshape(-1, tree.m, 2, 16), arrays.links.reshape(-1, 3, 16)

    def read_subtree(node, height):
        used_nodes[height > 0].append(node)
        if height == 0:
            count = np.isfinite(leaves[node, 0]).sum()
            assert (leaves[node, :, count:] == np.inf).all() and (ids[node, count:] == 2**63 - 1).all()
            return leaves[node, :, :count].T, ids[node, :count]
        children = [(np.empty((0, tree.m)), np.empty(0, int))]
        for (child, count, least_id), box in zip(links[node].T, boxes[node].transpose(2, 1, 0), strict=True):
            points, child_ids = read_subtree(child, height - 1) if count else children[0]
            assert (len(child_ids), child_ids.min(initial=2**63 - 1)) == (count, least_id)
            assert (box == [points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)]).all()
            children.append((points, child_ids))
        return tuple(np.concatenate(part) for part in zip(*children, strict=True))

    assert_array_equal(np.sort(read_subtree(0, arrays.height)[1]), tree.ids)
    for height in (0, 1) if index.update_tables else ():
        first, counter = index.update_tables.get_free_list_location(height)
        free_nodes = index.update_tables.free_lists[first : first + index.counters[counter]].tolist()
        assert sorted(used_nodes[height] + free_nodes) == list(range(len(links if height else ids)))


def record_builds(monkeypatch):
    """Return a list that gets the number of points of each full build."""
    sizes, build = [], Index.build
    monkeypatch.setattr(Index, "build", lambda points, *a, **k: sizes.append(len(points)) or build(points, *a, **k))
    return sizes


class UpdateStateMachine(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 999),
        n=st.sampled_from([0, 1, 200, 2500]),
        d=st.sampled_from([1, 3, 6]),
        boxsize=st.sampled_from([None, None, 8.0]),
        dtype=st.sampled_from(["f4", "f8"]),
    )
    def build_tree(self, seed, n, d, boxsize, dtype):
        self.rng, self.boxsize = np.random.default_rng(seed), boxsize
        points = (7 * self.rng.random((n, d))).astype(dtype)
        self.tree, self.model, self.id_count = KDTree(points, boxsize=boxsize), dict(enumerate(points)), n

    @rule(count=st.sampled_from([0, 1, 3, 60]), calls=st.sampled_from([1, 12]), spread=st.sampled_from([0, 0.01, 3.5]))
    def insert_points(self, count, calls, spread):
        for _ in range(calls):
            points = 3.5 + np.round(spread * self.rng.uniform(-1, 0.9, (count, self.tree.m)) * 64) / 64
            ids = self.tree.insert(points)
            assert_array_equal(ids, self.id_count + np.arange(count))
            self.model.update(zip(ids.tolist(), points, strict=True))
            self.id_count += count

    @rule()
    def insert_float64_point(self):
        point = self.rng.random(self.tree.m)
        assert self.tree.insert(point) == self.id_count
        self.model[self.id_count] = point
        self.id_count += 1

    @precondition(lambda self: self.model)
    @rule(share=st.sampled_from([0.001, 0.1, 0.6, 1]), by_coordinate=st.booleans())
    def remove_points(self, share, by_coordinate):
        ids = sorted(self.model, key=lambda i: self.model[i][0] if by_coordinate else self.rng.random())
        ids = ids[: int(share * len(ids)) or 1]
        for start in range(0, len(ids), 64):
            self.tree.remove(ids[start : start + 64])
        for i in ids:
            del self.model[i]

    @rule(method=st.sampled_from(["rebalance", "copy"]))
    def rebuild_tree(self, method):
        self.tree.rebalance() if method == "rebalance" else setattr(self, "tree", copy.copy(self.tree))

    @invariant()
    def check_results(self):
        tree, ids = self.tree, np.array(sorted(self.model), int)
        points = np.array([self.model[i] for i in ids], float).reshape(-1, tree.m)
        check_structure(tree)
        assert (len(tree), tree.n) == (len(ids), self.id_count)
        assert_array_equal(tree.points(ids), points)
        queries = np.concatenate([8 * self.rng.random((10, tree.m)), points[-10:]])
        distances, rows = oracle.query_nearest(points, queries, 5, boxsize=self.boxsize)
        for algorithm in "tree", "scan":
            assert_same(tree.query(queries, 5, algorithm=algorithm), (distances, np.append(ids, self.id_count)[rows]))
        expected = oracle.query_within(points, queries, 1, boxsize=self.boxsize)
        assert list(tree.query_ball_point(queries, 1)) == [sorted(ids[rows]) for rows, _ in expected]


UpdateStateMachine.TestCase.settings = settings(max_examples=40, stateful_step_count=12)
test_updates_match_a_dictionary = UpdateStateMachine.TestCase


@pytest.mark.instruction_set
def test_every_search_works_on_a_changed_tree(engine, rng):
    points = rng.integers(0, 40, (1500, 2)).astype(float)
    tree, removed_ids = KDTree(points[:900]), rng.choice(1500, 200, replace=False)
    for start in range(900, 1500, 20):
        tree.insert(points[start : start + 20])
    tree.remove(removed_ids)
    is_live = ~np.isin(np.arange(1500), removed_ids)
    is_close = (oracle.compute_distances(points, points)[1] <= 2) & np.outer(is_live, is_live)
    expected = oracle.query_nearest(points, points, 3, mask=is_live, exclude_self=True)
    assert_same(tree.query_self(3), (expected[0][is_live], expected[1][is_live]))
    mask = rng.random(1500) < 0.7
    assert_same(tree.query(points, 3, mask=mask), oracle.query_nearest(points, points, 3, mask=is_live & mask))
    assert_same(tree.query(points, 3, max_leaves=999), oracle.query_nearest(points, points, 3, mask=is_live))
    assert_array_equal(tree.query_pairs(2, output_type="ndarray"), np.argwhere(np.triu(is_close, 1)))
    assert tree.query_ball_tree(tree, 2) == [np.flatnonzero(row).tolist() for row in is_close]
    assert tree.count_neighbors(tree, 2, weights=np.arange(1500.0)) == np.argwhere(is_close).prod(axis=1).sum()
    assert set(tree.sparse_distance_matrix(tree, 2, output_type="dict")) == set(map(tuple, np.argwhere(is_close)))
    assert_array_equal(tree.query_box([5, 5], [9, 9]), np.flatnonzero(is_live & (np.abs(points - 7) <= 2).all(axis=1)))
    assert_array_equal(tree.data, np.where(is_live[:, None], points, np.nan))
    assert_array_equal([tree.mins, tree.maxes], [points[is_live].min(axis=0), points[is_live].max(axis=0)])


@pytest.mark.parametrize("point", [lambda i: (i, i % 7), lambda i: (i, -i), lambda i: (1, 1)])
def test_sorted_inserts_keep_the_tree_shallow_and_rarely_rebuild_it(monkeypatch, point):
    rebuilt_sizes = record_builds(monkeypatch)
    tree = KDTree(np.empty((0, 2)))
    for i in range(100_000):
        tree.insert(point(i))
    assert tree._locked_index.index.tree.height <= 4
    assert sum(rebuilt_sizes) < 20 * 100_000
    check_structure(tree)


def test_memory_follows_the_live_points(rng):
    tree = KDTree(rng.random((20_000, 3), np.float32))
    fresh, sizes = sys.getsizeof(tree), []
    for _ in range(400):
        tree.insert(rng.random((1000, 3), np.float32))
        tree.remove(rng.choice(tree.ids, 1000, replace=False))
        sizes.append(sys.getsizeof(tree))
    assert max(sizes) < 3 * fresh


def test_ids_continue_after_the_tree_was_emptied():
    tree = KDTree([[0], [1]])
    tree.remove([1, 0])
    assert tree.query([0]) == (np.inf, 2)
    assert tree.insert([5]) == 2
    assert tree.query([0]) == (5, 2)


def test_an_extreme_point_can_be_inserted_and_removed(rng):
    points, queries = rng.random((2, 300, 3))
    tree = KDTree(points[:299])
    tree.insert(points[299])
    extreme = tree.insert([1e-200, 0, 0])
    assert tree.query([0, 0, 0]) == (1e-200, extreme)
    tree.remove(extreme)
    assert_same(tree.query(queries, 3), oracle.query_nearest(points, queries, 3))


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda t: t.insert([[0.5, 0.5], [0.5, np.nan]]), ValueError, "points must be finite, but row 1"),
        (lambda t: t.insert([[0.5, 0.5], [0.5, 1.5]]), ValueError, "row 1, column 1, outside the periodic box"),
        (lambda t: t.insert([0.5]), ValueError, "points has 1 columns"),
        (lambda t: t.remove([1, 2, 999]), KeyError, "id 999 is not in the tree"),
        (lambda t: t.remove([1, -1]), KeyError, "id -1 is not in the tree"),
        (lambda t: t.remove([1, 2, 1]), KeyError, "id 1 is given twice"),
        (lambda t: t.remove([1, 0]), KeyError, "id 0 is not in the tree"),
        (lambda t: t.remove([1.0]), TypeError, "ids must be integers"),
        (lambda t: t.remove([True]), TypeError, "ids must be integers"),
        (lambda t: t.points([0]), KeyError, "id 0 is not in the tree"),
    ],
)
def test_a_bad_update_changes_nothing(rng, update, error, message):
    tree = KDTree(rng.random((100, 2)), boxsize=1)
    tree.insert([0, 0])
    tree.remove(0)
    before = tree.data
    with pytest.raises(error, match=message):
        update(tree)
    assert_array_equal(tree.data, before)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_insert_that_fails_half_way_is_undone(monkeypatch, rng, error):
    points = rng.random((3000, 2), np.float32)
    tree = KDTree(points[:-1])
    tree.insert(points[-1])

    def raise_error(index, *arguments):
        assert index.point_count == 3400
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(updates, "_rebuild_with_points", raise_error)
        with pytest.raises(error):
            # The last row needs a float64 tree, once the others are in.
            tree.insert(np.vstack([rng.random((400, 2), np.float32), [0.1, 0.1]]))
    check_structure(tree)
    assert_array_equal(tree.data, points)
    assert tree.insert([0.1, 0.1]) == 3000
    assert tree.query([0.1, 0.1]) == (0, 3000)


def test_iter_pairs_notices_a_change(rng):
    tree = KDTree(rng.random((3000, 1)))
    pairs = tree.iter_pairs(0.01)
    next(pairs)
    tree.insert([0])
    with pytest.raises(RuntimeError, match="changed"):
        next(pairs)


def test_an_interrupted_removal_is_undone(monkeypatch, rng):
    points, remove_points = rng.random((3000, 2)), updates.kernels.remove_points
    tree = KDTree(points)

    def remove_and_interrupt(*arguments):
        remove_points(*arguments)
        if len(arguments[2]):
            raise KeyboardInterrupt

    monkeypatch.setattr(updates, "_VALUES_PER_CALL", 100)
    monkeypatch.setattr(updates.kernels, "remove_points", remove_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tree.remove(np.arange(0, 3000, 10))
    check_structure(tree)
    assert_array_equal(tree.data, points)


def test_a_large_update_of_a_larger_tree_is_incremental(monkeypatch, rng):
    points = rng.random((20_000, 3))
    tree = KDTree(points[:17_999])
    tree.insert(points[17_999])
    monkeypatch.setattr(updates, "_VALUES_PER_CALL", 300)
    rebuilt_sizes = record_builds(monkeypatch)
    tree.remove(tree.insert(points[18_000:])[:1500])
    assert rebuilt_sizes == []
    check_structure(tree)
    assert_array_equal(tree.points(tree.ids), np.delete(points, np.s_[18_000:19_500], axis=0))


@pytest.mark.parametrize("length", [0, 8, 10, 12])
def test_a_mask_must_have_an_entry_for_each_id_issued(rng, length):
    tree = KDTree(rng.random((10, 2)))
    tree.remove([1, 2, 3])
    tree.insert([0, 0])
    for search in (
        lambda mask: tree.query([0, 0], mask=mask),
        lambda mask: tree.query_self(1, mask=mask),
        lambda mask: tree.query_within([0, 0], 1, mask=mask),
        lambda mask: tree.query_box([0, 0], [1, 1], mask=mask),
        lambda mask: tree.query_pairs(1, mask=mask),
    ):
        with pytest.raises(ValueError, match="n=11"):
            search([True] * length)


def test_a_float64_insert_widens_a_float32_tree():
    tree = KDTree(np.float32([[1], [2]]))
    assert tree.points(tree.insert([0.1])) == 0.1
