"""A tree's arrays together with its counters and what is derived from them."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kdnn import _validation
from kdnn._kernels.distance.metrics import Chebyshev, Euclidean, Manhattan, Minkowski
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.protocols import Metric
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.tree.layout import CHILD, COUNT, LINKS_PER_NODE, ROOT, TreeArrays
from kdnn._kernels.tree.packing import list_leaves, read_leaves
from kdnn._kernels.tree.updates import COUNTER_COUNT, ID_COUNT, POINT_COUNT, UNSAFE_COUNT, UpdateTables
from kdnn._kernels.tree.value_range import VALUES_PER_ITEM, count_unsafe_values
from kdnn._parallel.worker_pool import get_threads
from kdnn._tree import construction
from kdnn._utils.memory import require_memory

_METRIC_CLASSES: dict[float, Any] = {1.0: Manhattan, math.inf: Chebyshev}


class Level(NamedTuple):
    nodes: np.ndarray  # in depth-first order
    counts: np.ndarray  # [node, lane]: the points below each child


def check_coordinates(points: np.ndarray, name: str, threads: Threads, first_row: int = 0) -> int:
    """Raise if a coordinate is not finite. Return the number of coordinates outside the safe range."""
    unsafe_count = count_unsafe_values(threads, (points.size - 1) // VALUES_PER_ITEM + 1, points)
    if unsafe_count:
        _validation.check_finite(points, name, first_row)
    return unsafe_count


class Index:
    """Searches only read an index. `LockedIndex` keeps them apart from updates."""

    # Made on the first update, or the first lookup by id.
    update_tables: UpdateTables | None = None
    # Objects that compiled user code holds while it reads these arrays, which an update must then copy.
    pins: weakref.WeakSet[Any] | None = None

    def __init__(
        self,
        tree: TreeArrays,
        level_sizes: list[int],
        periods: np.ndarray | None,
        id_count: int,
        unsafe_count: int,
        has_reserve: bool = False,
    ) -> None:
        self.tree = tree
        self.level_sizes = level_sizes  # as built
        self.periods = periods
        self.has_reserve = has_reserve
        self._euclidean = Euclidean(periods)
        # Kernels update the counters, so that no interrupt can fall between a change and its count.
        self.counters = np.zeros(COUNTER_COUNT, np.int64)
        self.counters[POINT_COUNT] = level_sizes[0]
        self.counters[ID_COUNT] = id_count
        self.counters[UNSAFE_COUNT] = unsafe_count
        self._cached_arrays: dict[Callable[[Index], np.ndarray], np.ndarray] = {}

    @classmethod
    def build(
        cls,
        points: np.ndarray,
        periods: np.ndarray | None,
        threads: Threads,
        ids: np.ndarray = construction.NO_INTEGERS,
        id_count: int | None = None,
        reserve_capacity: bool = False,
    ) -> Index:
        unsafe_count = check_coordinates(points, "data", threads)
        _validation.check_inside_box(points, periods, "data")
        tree, level_sizes = construction.build_tree(points, ids, reserve_capacity, threads)
        id_count = len(points) if id_count is None else id_count
        return cls(tree, level_sizes, periods, id_count, unsafe_count, reserve_capacity)

    def rebuild(self, points: np.ndarray, ids: np.ndarray, threads: Threads, reserve_capacity: bool = False) -> Index:
        """Return a new index of other points, with the same periods and number of ids issued."""
        return Index.build(points, self.periods, threads, ids, self.id_count, reserve_capacity)

    @property
    def id_count(self) -> int:
        return self.counters.item(ID_COUNT)

    @property
    def point_count(self) -> int:
        return self.counters.item(POINT_COUNT)

    @property
    def has_unsafe_values(self) -> bool:
        return self.counters.item(UNSAFE_COUNT) > 0

    @property
    def boxsize(self) -> np.ndarray:
        if self.periods is None:
            return np.zeros(self.tree.dimension_count)
        return np.where(self.periods < np.inf, self.periods, 0)

    @property
    def nbytes(self) -> int:
        members = [*self.tree, *(self.update_tables or ()), *self._cached_arrays.values()]
        return sum(member.nbytes for member in members if isinstance(member, np.ndarray))

    def estimate_leaf_count(self) -> int:
        return self.point_count // WIDTH + 1

    def get_metric(self, p: float) -> Metric:
        if p == 2:
            return self._euclidean
        metric_class = _METRIC_CLASSES.get(p)
        return metric_class(self.periods) if metric_class else Minkowski(self.periods, p)

    def get_cached_array(self, compute_array: Callable[[Index], np.ndarray]) -> np.ndarray:
        """Return `compute_array(self)`, which is kept until the next update."""
        if compute_array not in self._cached_arrays:
            self._cached_arrays[compute_array] = compute_array(self)
        return self._cached_arrays[compute_array]

    def clear_cache(self) -> None:
        self._cached_arrays.clear()

    def list_levels(self) -> list[Level]:
        """Return the levels of nodes from the root down."""
        links, nodes, levels = self.tree.links.reshape(-1, LINKS_PER_NODE), np.array([ROOT]), []
        for _ in range(self.tree.height):
            levels.append(Level(nodes, links[nodes, COUNT : COUNT + WIDTH]))
            nodes = links[nodes, CHILD : CHILD + WIDTH][levels[-1].counts > 0]
        return levels

    def list_leaves(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaves in depth-first order, and the number of points before each."""
        capacity = len(self.tree.ids) // WIDTH
        leaves, row_starts = np.empty(capacity, np.int32), np.empty(capacity, np.int64)
        leaf_count = list_leaves(self.tree, leaves, row_starts)
        return leaves[:leaf_count], row_starts[:leaf_count]

    def read_points(self, threads: Threads, extra_row_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the live points and their ids in leaf order, followed by some uninitialized rows."""
        leaves, row_starts = self.list_leaves()
        ids = np.empty(self.point_count + extra_row_count, np.int64)
        points = np.empty((len(ids), self.tree.dimension_count), self.tree.coordinates.dtype)
        read_leaves(threads, len(leaves), self.tree, leaves, row_starts, points, ids)
        return points, ids

    def list_ids(self) -> np.ndarray:
        if self.point_count == self.id_count:
            return np.arange(self.point_count)
        return np.sort(self.tree.ids.reshape(-1, WIDTH)[self.list_leaves()[0]], axis=None)[: self.point_count].copy()

    def compute_extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum coordinates; zeros if there is no point, as in SciPy."""
        dimension_count = self.tree.dimension_count
        if not self.point_count:
            return np.zeros(dimension_count), np.zeros(dimension_count)
        boxes = self.tree.boxes[: dimension_count * 2 * WIDTH].reshape(dimension_count, 2, WIDTH)
        return boxes[:, 0].min(axis=1).astype(np.float64), boxes[:, 1].max(axis=1).astype(np.float64)

    def copy_points_by_id(self, dtype: Any = None) -> np.ndarray:
        """Return a row for each id, with NaN in removed rows. The default type is that of the tree."""
        require_memory(8 * self.id_count * self.tree.dimension_count, "data", "Use points(ids), for the live points.")
        points, ids = self.read_points(get_threads(None))
        data = np.full((self.id_count, self.tree.dimension_count), np.nan, dtype or points.dtype)
        data[ids] = points
        return data

    def get_data(self) -> np.ndarray:
        return self.get_cached_array(_compute_data)


def _compute_data(index: Index) -> np.ndarray:
    data = index.copy_points_by_id(np.float64)
    data.setflags(write=False)
    return data


def compute_ranks(ids: np.ndarray, id_count: int) -> np.ndarray:
    """Return the position of each id in ascending order. `ids` are distinct and below `id_count`."""
    if len(ids) == id_count:
        return ids
    ranks = np.empty_like(ids)
    ranks[np.argsort(ids)] = np.arange(len(ids))
    return ranks
