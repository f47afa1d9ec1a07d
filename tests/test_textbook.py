import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import draw_clouds, exact_ps

from kdnn import KDTree
from kdnn.textbook import Tree

T = [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)]


def list_points_with_action(result, action):
    return [step.node.point for step in result.steps if step.action == action]


def test_the_worked_tree():
    root = Tree(T).root
    assert (root.point, root.axis, root.left.point, root.right.point) == ((7, 2), 0, (5, 4), (9, 6))
    assert (root.left.left.point, root.left.right.point, root.right.left.point) == ((2, 3), (4, 7), (8, 1))
    assert list(Tree(T)) == [(2, 3), (5, 4), (4, 7), (7, 2), (8, 1), (9, 6)]
    assert Tree([(0, 0), (1, 9), (2, 5)], split="variance").root.axis == 1


def test_the_worked_searches():
    actual = Tree(T).nearest((2.1, 3.1))
    assert (actual.ids, round(actual.distances[0], 4)) == ([0], 0.1414)
    assert list_points_with_action(actual, "descend") == [(7, 2), (5, 4), (2, 3)] and not list_points_with_action(
        actual, "cross"
    )
    actual = Tree(T).nearest((3, 4.5))
    assert (actual.ids, round(actual.distances[0], 4)) == ([0], 1.8028)
    assert list_points_with_action(actual, "descend")[2] == (4, 7) and list_points_with_action(actual, "cross") == [
        (5, 4)
    ]
    assert Tree(T).nearest((4, 3))[:2] == ([1], [math.sqrt(2)])


@pytest.mark.parametrize(("p", "nearest", "distance"), [(1, 0, 4), (2, 0, 4), (3, 1, 3.78), (4, 1, 3.57)])
def test_the_nearest_point_depends_on_p(p, nearest, distance):
    actual = Tree([(5, 1), (4, 4)]).nearest((1, 1), p=p)
    assert (actual.ids[0], round(actual.distances[0], 2)) == (nearest, distance)


@given(
    draw_clouds((1, 17, 120), (1, 2, 5), ("f8",)), st.sampled_from(["cycle", "variance"]), st.integers(1, 9), exact_ps
)
def test_it_agrees_with_the_fast_tree_through_changes(cloud, split, k, p):
    points, queries, rng = cloud
    slow, fast = Tree(points, split), KDTree(points)
    for query in queries[:8]:
        distances, ids = fast.query(query, list(range(1, min(k, len(fast)) + 1)), p=p)
        assert slow.nearest(query, k, p)[:2] == (ids.tolist(), distances.tolist())
        low, high = np.sort([query, points[0]], axis=0)
        assert slow.in_box(low, high) == fast.query_box(low, high).tolist()
        assert slow.insert(query) == fast.insert(query)
        fast.remove(slow.remove(fast.points(rng.choice(fast.ids))))
        if rng.random() < 0.2:
            slow.rebalance()


def test_sorted_inserts_need_no_recursion():
    tree = Tree()
    for x in range(1200):
        tree.insert([x])
    assert tree.nearest([2000]).ids == [1199] and len(str(tree).splitlines()) == len(tree) == 1200
    tree.rebalance()
    assert len(list_points_with_action(tree.nearest([2000]), "descend")) <= 11


def test_bad_input():
    tree = Tree(T)
    for call in (lambda: Tree([(1, 2), (3,)]), lambda: tree.insert((1, math.nan)), lambda: tree.nearest((1, 2), 0)):
        with pytest.raises(ValueError, match=r"points|finite|k and p"):
            call()
    with pytest.raises(KeyError, match=r"\(1, 1\)"):
        tree.remove((1, 1))
    assert len(tree) == 6
