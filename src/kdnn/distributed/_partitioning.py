"""The top levels of the k-d tree, which partition space into cells and route points and queries to them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Bounds are relaxed by far more than any rounding error, so that no cell with a neighbor is pruned.
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 1e-9, 1e-300


@dataclass(frozen=True)
class Split:
    """A point goes right if (coordinate, row) >= (value, row). The row divides duplicates, which balances the cells."""

    axis: int
    value: float
    row: int
    left: Split | int
    right: Split | int


def plan_splits(sample: np.ndarray, rows: np.ndarray, first_cell: int, cell_count: int) -> Split | int:
    """Return the root of a tree whose leaves are the cell indices from `first_cell` on."""
    if cell_count == 1:
        return first_cell
    left_count, axis, value, row = cell_count // 2, 0, np.inf, 0
    middle = len(sample) * left_count // cell_count
    if len(sample):
        lows, highs = np.quantile(sample / 2, [0.1, 0.9], axis=0, method="nearest")
        axis = int((highs - lows).argmax())
        order = np.lexsort((rows, sample[:, axis]))
        sample, rows = sample[order], rows[order]
        value, row = float(sample[middle, axis]), int(rows[middle])
    left = plan_splits(sample[:middle], rows[:middle], first_cell, left_count)
    right = plan_splits(sample[middle:], rows[middle:], first_cell + left_count, cell_count - left_count)
    return Split(axis, value, row, left, right)


def route_points(root: Split | int, points: np.ndarray, first_row: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each cell that contains some of `points`, with their ascending indices."""
    stack = [(root, np.arange(len(points)))]
    while stack:
        node, indices = stack.pop()
        if not len(indices):
            continue
        if isinstance(node, int):
            yield node, indices
            continue
        values = points[:, node.axis][indices].astype(np.float64, copy=False)
        is_right, tied = values > node.value, np.flatnonzero(values == node.value)
        is_right[tied] = indices[tied] >= node.row - first_row
        stack += [(node.left, indices.compress(~is_right)), (node.right, indices.compress(is_right))]


def _relax_radii(radii: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return radii * (1 + _RELATIVE_MARGIN) + _ABSOLUTE_MARGIN


@dataclass(frozen=True)
class CellBounds:
    """Each cell's bounding box and minimum row. The box of an empty cell is (inf, -inf)."""

    lows: np.ndarray
    highs: np.ndarray
    min_rows: np.ndarray

    @np.errstate(all="ignore")
    def can_improve(
        self, cell: int, queries: np.ndarray, radii: np.ndarray, last_rows: np.ndarray, p: float
    ) -> np.ndarray:
        """Return a mask of the queries for which `cell` may hold a point that precedes their k-th neighbor."""
        axis_distances = np.maximum(np.maximum(self.lows[cell] - queries, queries - self.highs[cell]), 0)
        scales = axis_distances.max(axis=1)
        distances = scales * np.nan_to_num(np.linalg.norm(axis_distances / scales[:, None], p, axis=1), nan=1)
        # Without this, every copy of a duplicated row would search every cell that holds one.
        loses_ties = (radii == 0) & (self.min_rows[cell] > last_rows)
        return (distances <= _relax_radii(radii)) & (scales < np.inf) & ~loses_ties


def find_nearby_cells(
    root: Split | int, owner_cell: int, queries: np.ndarray, radii: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each other cell that the splitting planes do not exclude, with the indices of the queries near it."""
    radii, stack = _relax_radii(radii), [(root, np.arange(len(queries)))]
    while stack:
        node, indices = stack.pop()
        if not len(indices) or node == owner_cell:
            continue
        if isinstance(node, int):
            yield node, indices
            continue
        with np.errstate(over="ignore"):
            offsets = queries[:, node.axis][indices] - node.value
        stack.append((node.left, indices.compress(offsets <= radii[indices])))
        stack.append((node.right, indices.compress(-offsets <= radii[indices])))
