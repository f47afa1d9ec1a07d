"""The classic k-d tree, one point to a node, in plain Python: written to be read, not to be fast.

>>> tree = Tree([(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)])
>>> print(tree)
(7, 2) splits x
├─ left (5, 4) splits y
│  ├─ left (2, 3)
│  └─ right (4, 7)
└─ right (9, 6) splits y
   └─ left (8, 1)
>>> tree.nearest((3, 4.5)).ids
[0]
"""

import heapq
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

__all__ = ["Node", "Result", "Step", "Tree", "format_point", "get_axis_name"]

type Point = tuple[float, ...]


def format_point(point: Sequence[float]) -> str:
    """Format a point as in "(7, 2)".

    Parameters
    ----------
    point : sequence of float

    Returns
    -------
    str
    """
    return "(" + ", ".join(f"{value:.10g}" for value in point) + ")"


def get_axis_name(axis: int, dimensions: int) -> str:
    """Return "x", "y" or "z", or in more than three dimensions "x1", "x2" and so on.

    Parameters
    ----------
    axis, dimensions : int

    Returns
    -------
    str
    """
    return "xyz"[axis] if dimensions <= 3 else f"x{axis + 1}"


def _compute_distance(a: Point, b: Point, p: float) -> tuple[float, float]:
    """Return the Minkowski distance and the sum under its root, which orders some points whose roots are equal."""
    differences = [abs(x - y) for x, y in zip(a, b, strict=True)]
    largest, total = max(differences), 0.0
    if p == math.inf or largest in (0, math.inf):
        return largest, 0
    if p == 1 or (p == 2 and 1e-150 < largest < 1e150):
        for difference in differences:
            total += difference * difference if p == 2 else difference
        return math.sqrt(total) if p == 2 else total, total
    # Dividing by the largest difference keeps the powers from overflowing.
    return largest * sum((difference / largest) ** p for difference in differences) ** (1 / p), 0


@dataclass(eq=False)
class Node:
    """One point of a tree.

    Attributes
    ----------
    point : tuple of float
    id : int
    axis : int
        On this axis no point to the left is above `point`, and none to the right is below it.
    left, right : Node or None
    """

    point: Point
    id: int
    axis: int
    left: Node | None = field(default=None, repr=False)
    right: Node | None = field(default=None, repr=False)


class Step(NamedTuple):
    """One step of a search.

    Attributes
    ----------
    action : str
        "descend" to a node, "compare" its point, then "cross" its plane or "prune" the subtree beyond it.
    node : Node
    distance : float
        To the point for "compare", and otherwise to the plane.
    radius : float
        The k-th best distance after this step.
    """

    action: str
    node: Node
    distance: float
    radius: float

    def __str__(self) -> str:
        point, axis = format_point(self.node.point), self.node.axis
        plane = f"{get_axis_name(axis, len(self.node.point))} = {self.node.point[axis]:.10g}"
        if self.action == "descend":
            return f"descend to {point}"
        if self.action == "compare":
            outcome = "a candidate" if self.distance <= self.radius else "too far"
            return f"compare {point}: distance {self.distance:.4f}, {outcome}"
        relation = "within" if self.action == "cross" else "beyond"
        return f"{self.action} {plane}: the plane is {self.distance:.4f} away, {relation} the radius {self.radius:.4f}"


class Result(NamedTuple):
    """The result of `Tree.nearest`.

    Attributes
    ----------
    ids, distances : list
        In order of (distance, id).
    steps : list of Step
    """

    ids: list[int]
    distances: list[float]
    steps: list[Step]


def _iterate_nodes(node: Node | None) -> Iterator[Node]:
    """Traverse in order. Inserts can make a tree too deep for recursion."""
    stack: list[Node] = []
    while stack or node:
        while node:
            stack.append(node)
            node = node.left
        node = stack.pop()
        yield node
        node = node.right


def _compute_variance(values: list[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) * (value - mean) for value in values)


class Tree:
    """A k-d tree with one point in each node.

    Parameters
    ----------
    points : iterable of sequences of float
        A point's id is its index.
    split : {"cycle", "variance"}
        Cycle through the axes, or split the axis with the largest variance.

    Attributes
    ----------
    root : Node or None
    dimensions : int

    Raises
    ------
    ValueError
        If a point is not finite, or the points differ in length.
    """

    def __init__(self, points: Iterable[Sequence[float]] = (), split: str = "cycle") -> None:
        if split not in ("cycle", "variance"):
            raise ValueError(f"split must be 'cycle' or 'variance', not {split!r}.")
        self.split, self.dimensions = split, 0
        nodes = []
        for number, point in enumerate(points):
            nodes.append(Node(self._check_point(point, f"row {number} of points"), number, 0))
            self.dimensions = len(nodes[0].point)
        self.next_id = len(nodes)
        self.root = self._build_subtree(nodes, 0)

    def _check_point(self, values: Any, name: str, finite: bool = True) -> Point:
        if not isinstance(values, Iterable) or not all(hasattr(value, "__float__") for value in values):
            raise TypeError(f"{name} must be a sequence of real numbers, not {values!r}.")
        point = tuple(map(float, values))
        if not point or len(point) != (self.dimensions or len(point)):
            raise ValueError(f"{name} has {len(point)} coordinates, but must have {self.dimensions or 'some'}.")
        if any(math.isnan(value) or (finite and math.isinf(value)) for value in point):
            raise ValueError(f"{name} must be finite, not {format_point(point)}.")
        return point

    def _build_subtree(self, nodes: list[Node], depth: int) -> Node | None:
        """The upper median becomes the root, and each half a subtree."""
        if not nodes:
            return None
        axis = depth % self.dimensions
        if self.split == "variance" and len(nodes) > 1:
            axis = max(range(self.dimensions), key=lambda axis: _compute_variance([node.point[axis] for node in nodes]))
        nodes = sorted(nodes, key=lambda node: (node.point[axis], node.id))
        middle = len(nodes) // 2
        left, right = (
            self._build_subtree(nodes[:middle], depth + 1),
            self._build_subtree(nodes[middle + 1 :], depth + 1),
        )
        return Node(nodes[middle].point, nodes[middle].id, axis, left, right)

    def __iter__(self) -> Iterator[Point]:
        return (node.point for node in _iterate_nodes(self.root))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, level_count: float = math.inf) -> str:
        """Draw the tree with one line for each node.

        Parameters
        ----------
        level_count : int
            The number of levels to show.

        Returns
        -------
        str
        """
        lines, stack = [], [(self.root, "", "", 1)] if self.root else []
        while stack:
            node, prefix, indent, level = stack.pop()
            children = [(side, child) for side, child in (("left", node.left), ("right", node.right)) if child]
            splits = f" splits {get_axis_name(node.axis, self.dimensions)}" if children else ""
            lines.append(
                prefix + format_point(node.point) + splits + (" …" if children and level >= level_count else "")
            )
            for side, child in reversed(children if level < level_count else []):
                branch, trunk = ("└─", "   ") if child is children[-1][1] else ("├─", "│  ")
                stack.append((child, f"{indent}{branch} {side} ", indent + trunk, level + 1))
        return "\n".join(lines) or "(empty)"

    def nearest(self, query: Sequence[float], k: int = 1, p: float = 2) -> Result:
        """Descend to the query's cell and backtrack, crossing only the planes within the k-th best distance.

        Parameters
        ----------
        query : sequence of float
        k : int
        p : float
            The Minkowski distance, from 1 to infinity.

        Returns
        -------
        Result

        Raises
        ------
        ValueError
            If `query` is not a finite point of the tree's dimensions, or k or p is below 1.
        """
        query = self._check_point(query, "query")
        if operator.index(k) < 1 or not p >= 1:
            raise ValueError(f"k and p must each be at least 1, not k={k} and p={p}.")
        # heapq is a min-heap, so negated entries put the worst candidate on top.
        heap: list[tuple[float, float, int]] = []
        steps: list[Step] = []
        path: list[tuple[Node, float, Node | None]] = []
        node, radius = self.root, math.inf
        while node or path:
            while node:
                difference = query[node.axis] - node.point[node.axis]
                near, far = (node.left, node.right) if difference < 0 else (node.right, node.left)
                steps.append(Step("descend", node, abs(difference), radius))
                path.append((node, abs(difference), far))
                node = near
            visited, difference, far = path.pop()
            distance, total = _compute_distance(query, visited.point, p)
            (heapq.heappush if len(heap) < k else heapq.heappushpop)(heap, (-distance, -total, -visited.id))
            radius = -heap[0][0] if len(heap) == k else math.inf
            steps.append(Step("compare", visited, distance, radius))
            if far:
                # At exactly the radius a point with a lower id could still win.
                steps.append(Step("cross" if difference <= radius else "prune", visited, difference, radius))
                node = far if difference <= radius else None
        best = sorted(heap, reverse=True)
        return Result([-number for _, _, number in best], [-distance for distance, _, _ in best], steps)

    def in_box(self, low: Sequence[float], high: Sequence[float]) -> list[int]:
        """Find the points in a closed box.

        Parameters
        ----------
        low, high : sequence of float

        Returns
        -------
        list of int
            Ascending ids.

        Raises
        ------
        ValueError
            If `low` exceeds `high`.
        """
        low, high = self._check_point(low, "low", finite=False), self._check_point(high, "high", finite=False)
        if any(a > b for a, b in zip(low, high, strict=True)):
            raise ValueError(f"low must not exceed high, as {format_point(low)} does {format_point(high)}.")
        return sorted(node.id for node, _, _ in self._iterate_box(low, high))

    def _iterate_box(self, low: Point, high: Point) -> Iterator[tuple[Node, Node | None, int]]:
        """Yield each node in a box, with its parent and depth."""
        stack: list[tuple[Node | None, Node | None, int]] = [(self.root, None, 0)]
        while stack:
            node, parent, depth = stack.pop()
            if node is None:
                continue
            if all(a <= x <= b for a, x, b in zip(low, node.point, high, strict=True)):
                yield node, parent, depth
            if low[node.axis] <= node.point[node.axis]:
                stack.append((node.left, node, depth + 1))
            if high[node.axis] >= node.point[node.axis]:
                stack.append((node.right, node, depth + 1))

    def insert(self, point: Sequence[float]) -> int:
        """Add a point as a leaf where a search for it would end. The tree may become unbalanced.

        Parameters
        ----------
        point : sequence of float

        Returns
        -------
        int
            The point's id.
        """
        new = Node(self._check_point(point, "point"), self.next_id, 0)
        self.dimensions, self.next_id = len(new.point), self.next_id + 1
        parent: Tree | Node = self
        node, side = self.root, "root"
        while node:
            side = "left" if new.point[node.axis] < node.point[node.axis] else "right"
            new.axis = (node.axis + 1) % self.dimensions
            parent, node = node, getattr(node, side)
        setattr(parent, side, new)
        return new.id

    def remove(self, point: Sequence[float]) -> int:
        """Remove a point, the oldest if there are duplicates, by rebuilding the subtree below it.

        Parameters
        ----------
        point : sequence of float

        Returns
        -------
        int
            The point's id.

        Raises
        ------
        KeyError
            If the tree has no such point.
        """
        point = self._check_point(point, "point")
        if not (copies := list(self._iterate_box(point, point))):
            raise KeyError(f"The tree has no point {format_point(point)}.")
        node, parent, depth = min(copies, key=lambda copy: copy[0].id)
        subtree = self._build_subtree([other for other in _iterate_nodes(node) if other is not node], depth)
        if parent is None:
            self.root = subtree
        else:
            setattr(parent, "left" if parent.left is node else "right", subtree)
        return node.id

    def rebalance(self) -> None:
        """Rebuild the tree from its points."""
        self.root = self._build_subtree(list(_iterate_nodes(self.root)), 0)
