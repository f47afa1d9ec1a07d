"""The textbook tree: its cells, its shape, one search, and the balls of each distance."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.transforms import ScaledTranslation

from kdnn import textbook
from kdnn.plot._style import (
    ACCENT_COLOR,
    GRID_COLOR,
    PALETTE,
    TEXT_COLOR,
    add_legend,
    format_label,
    get_colors,
    get_or_create_axes,
    label_axes,
)
from kdnn.textbook import Node

_MAX_ANNOTATED_POINTS = 20
_LEVEL_COUNT, _MAX_LEGEND_CLASSES, _ZOOM_RADII = 4, 12, 4
_PRUNED_COLOR = "#e8e8e8"


class _Cell(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    def split_at(self, node: Node) -> tuple[_Cell, _Cell]:
        on_axis = np.arange(2) == node.axis
        below, above = (np.where(on_axis, node.point, corner) for corner in (self.high, self.low))
        return _Cell(self.low, below), _Cell(above, self.high)

    def list_corners(self) -> list[tuple[float, float]]:
        (left, bottom), (right, top) = self
        return [(left, bottom), (right, bottom), (right, top), (left, top)]


def _as_textbook(tree: Any) -> textbook.Tree:
    return tree if isinstance(tree, textbook.Tree) else textbook.Tree(tree.points(tree.ids))


def _compute_bounds(tree: textbook.Tree, extra: Iterable[Any] = ()) -> _Cell:
    if tree.dimensions != 2 or tree.root is None:
        raise ValueError(f"A figure needs points with 2 coordinates, not {len(tree)} points with {tree.dimensions}.")
    points = np.array([*tree, *extra])
    margin = 0.12 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    return _Cell(points.min(axis=0) - margin, points.max(axis=0) + margin)


def _iterate_cells(tree: textbook.Tree, bounds: _Cell) -> Iterator[tuple[Node, _Cell]]:
    stack = [(tree.root, bounds)]
    while stack:
        node, cell = stack.pop()
        if node:
            yield node, cell
            stack += zip((node.left, node.right), cell.split_at(node), strict=True)


def _draw_points(ax: Axes, points: Any, **style: Any) -> None:
    ax.scatter(*np.array(points).T, **style)


def _draw_cells(ax: Axes, tree: textbook.Tree, bounds: _Cell, has_colored_splits: bool = True) -> None:
    cells, is_small = list(_iterate_cells(tree, bounds)), len(tree) <= _MAX_ANNOTATED_POINTS
    cuts = [(cell.split_at(node)[1].low, cell.split_at(node)[0].high) for node, cell in cells]
    colors = [PALETTE[node.axis] if has_colored_splits else "#999999" for node, _ in cells]
    ax.add_collection(LineCollection(cuts, colors=colors, lw=1.4 if is_small else 0.6))
    _draw_points(ax, list(tree), s=28 if is_small else 6, color=TEXT_COLOR, zorder=3)
    for point in tree if is_small else ():
        ax.annotate(
            textbook.format_point(point), (point[0], point[1]), xytext=(5, 5), textcoords="offset points", fontsize=9
        )
    ax.set(xlim=(bounds.low[0], bounds.high[0]), ylim=(bounds.low[1], bounds.high[1]))
    label_axes(ax, "xy")
    # Equal scales keep a circle round, but would flatten columns in very different units to a line.
    width, height = bounds.high - bounds.low
    ax.set_aspect("equal" if 0.25 < width / height < 4 else "auto")


def diagram(tree: Any, ax: Axes | None = None) -> Axes:
    """Draw the top four levels of a tree, each node in the color of the axis that it splits.

    Parameters
    ----------
    tree : textbook.Tree or KDTree
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    tree, ax = _as_textbook(tree), get_or_create_axes(ax)
    stack, max_depth = [(tree.root, 0.5, 0)] if tree.root else [], 1
    while stack:
        node, x, depth = stack.pop()
        max_depth, color = max(max_depth, depth), PALETTE[node.axis % len(PALETTE)]
        children = [(child, side) for child, side in ((node.left, -1), (node.right, 1)) if child]
        text = (
            textbook.format_point(node.point)
            if depth < _LEVEL_COUNT - 1
            else textbook.format_point(node.point).replace(" ", "\n")
        )
        if children:
            text += (
                f"\nsplits {textbook.get_axis_name(node.axis, tree.dimensions)}" if depth < _LEVEL_COUNT - 1 else "\n…"
            )
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": color, "linewidth": 1.5}
        ax.text(x, -depth, text, ha="center", va="center", fontsize=10 - depth, bbox=box)
        for child, side in children if depth < _LEVEL_COUNT - 1 else ():
            stack.append((child, x + side / 2 ** (depth + 2), depth + 1))
            ax.plot([x, stack[-1][1]], [-depth, -depth - 1], color=TEXT_COLOR, linewidth=1, zorder=0)
    ax.set(xlim=(0, 1), ylim=(-max_depth - 0.4, 0.4))
    ax.set_axis_off()
    return ax


def partition(tree: Any, ax: Axes | None = None) -> Axes:
    """Draw how a tree partitions the plane. A new figure also shows its `diagram`.

    Parameters
    ----------
    tree : textbook.Tree or KDTree
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If the tree is empty, or its points do not have two coordinates.
    """
    tree = _as_textbook(tree)
    bounds = _compute_bounds(tree)
    if ax is None:
        from matplotlib import pyplot

        ax, tree_axes = pyplot.subplots(1, 2, figsize=(10, 4.4), layout="constrained")[1]
        diagram(tree, tree_axes)
    assert ax is not None
    _draw_cells(ax, tree, bounds)
    return ax


def _compute_unit_ball(p: float) -> np.ndarray:
    if not p > 0:
        raise ValueError(f"p must be above 0, not {p}.")
    angles = np.linspace(0, 2 * math.pi, 721)
    rays = np.column_stack([np.cos(angles), np.sin(angles)])
    rays /= np.abs(rays).max(axis=1, keepdims=True)
    return rays / np.linalg.norm(rays, ord=p, axis=1, keepdims=True)


def _zoom_to_ball(ax: Axes, bounds: _Cell, center: np.ndarray, radius: float) -> None:
    """Show a square around the final ball, if that is a small part of the plane."""
    half_width = _ZOOM_RADII * radius
    if 0 < 2 * half_width < (bounds.high - bounds.low).max():
        ax.set(xlim=center[0] + half_width * np.array([-1, 1]), ylim=center[1] + half_width * np.array([-1, 1]))
        ax.set_aspect("equal")


def search(
    tree: Any,
    query: Sequence[float],
    k: int = 1,
    ax: Axes | None = None,
    *,
    p: float = 2,
    labels: Sequence[Any] | None = None,
) -> Axes:
    """Draw one search: the first and the last ball of candidates, the points measured, and the cells pruned.

    For a tree of more than 20 points, the view is zoomed to the search.

    Parameters
    ----------
    tree : textbook.Tree or KDTree
    query : sequence of float
    k : int
    p : float
    labels : sequence, optional
        The class of each point, by id, which sets its color.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If the tree is empty, or its points do not have two coordinates.
    """
    tree = _as_textbook(tree)
    _compute_bounds(tree)
    result, center, unit_ball = tree.nearest(query, k, p), np.array(query, float), _compute_unit_ball(p)
    radius, ax = result.distances[-1], get_or_create_axes(ax)
    bounds = _compute_bounds(tree, [center - radius, center + radius])
    _draw_cells(ax, tree, bounds, has_colored_splits=labels is None)
    cells, handles = dict(_iterate_cells(tree, bounds)), []
    if labels is not None:
        classes = sorted(set(labels))
        color_by_class = dict(zip(classes, get_colors(len(classes)), strict=True))
        colors = [color_by_class[labels[node.id]] for node in cells]
        _draw_points(ax, [node.point for node in cells], s=42, c=colors, edgecolors="white", linewidths=0.5, zorder=4)
        handles = [
            (ax.scatter([], [], color=color_by_class[c]), format_label(c)) for c in classes[:_MAX_LEGEND_CLASSES]
        ]
    pruned_cells = [
        cells[step.node].split_at(step.node)[bool(center[step.node.axis] < step.node.point[step.node.axis])]
        for step in result.steps
        if step.action == "prune"
    ]
    corners = [cell.list_corners() for cell in pruned_cells]
    ax.add_collection(PolyCollection(corners, facecolors=_PRUNED_COLOR, zorder=0, label="pruned"))
    comparisons = [step for step in result.steps if step.action == "compare"]
    first_radius = next((step.radius for step in comparisons if step.radius < math.inf), radius)
    if first_radius > radius:
        ax.plot(*(center + first_radius * unit_ball).T, "--", color=ACCENT_COLOR, linewidth=1, label="first radius")
    ax.plot(*(center + radius * unit_ball).T, color=ACCENT_COLOR, label="last radius")
    ring_style: dict[str, Any] = {"s": 130, "facecolors": "none", "zorder": 3}
    _draw_points(ax, [step.node.point for step in comparisons], edgecolors=TEXT_COLOR, label="measured", **ring_style)
    nearest_points = [step.node.point for step in comparisons if step.node.id in set(result.ids)]
    _draw_points(ax, nearest_points, edgecolors=ACCENT_COLOR, linewidths=2.5, label="nearest", **ring_style)
    _draw_points(ax, [center], marker="*", s=170, color=ACCENT_COLOR, zorder=5, label="query")
    if len(tree) > _MAX_ANNOTATED_POINTS:
        _zoom_to_ball(ax, bounds, center, radius)
    entries = [*handles, *zip(*ax.get_legend_handles_labels(), strict=True)]
    # A fixed distance below the axes clears the axis label, whatever their height.
    below = ax.transAxes + ScaledTranslation(0, -0.5, ax.figure.dpi_scale_trans)
    options = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "ncols": 3}
    add_legend(ax, [handle for handle, _ in entries], [text for _, text in entries], **options)
    return ax


def unit_balls(ps: Iterable[float] = (1, 2, math.inf), ax: Axes | None = None) -> Axes:
    """Draw the points at distance 1 from the origin.

    Parameters
    ----------
    ps : iterable of float
        The Minkowski distances.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If a p is not positive.
    """
    ps, ax = list(ps), get_or_create_axes(ax)
    for p, color in zip(ps, get_colors(len(ps)), strict=True):
        ax.plot(*_compute_unit_ball(p).T, color=color, linewidth=2, label=f"p = {'∞' if p == math.inf else f'{p:g}'}")
    ax.set(aspect="equal", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    ax.grid(color=GRID_COLOR)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax
