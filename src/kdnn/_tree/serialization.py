"""An index as plain arrays, for files and pickles. `docs/search.md` describes the format.

Loading recomputes every box and link, so no stored number is ever used as an address.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kdnn import _validation
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.tree.layout import MAX_HEIGHT
from kdnn._parallel.worker_pool import get_threads
from kdnn._tree.construction import assemble_tree
from kdnn._tree.index import Index, check_coordinates

FORMAT_VERSION = 1


def to_arrays(index: Index, workers: int | None) -> dict[str, np.ndarray]:
    points, ids = index.read_points(get_threads(workers))
    levels = index.list_levels()
    leaf_sizes = levels[-1].counts[levels[-1].counts > 0]
    child_counts = [leaf_sizes, *(np.count_nonzero(level.counts, axis=1) for level in reversed(levels))]
    return {
        "points": points,
        "ids": ids,
        "next_id": np.array(index.id_count),
        "ids_at_build": np.array(index.id_count),
        "boxsize": index.boxsize,
        "level_sizes": np.array(list(map(len, child_counts))),
        "counts": np.concatenate(child_counts).astype(np.uint8),
    }


def _require_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _split_counts(level_sizes: np.ndarray, counts: np.ndarray, point_count: int) -> list[np.ndarray]:
    """Return the child counts of each level, once they are known to describe a tree of `point_count` points."""
    _require_condition(level_sizes.ndim == 1 and level_sizes.dtype.kind == "i", "level_sizes is not a list of integers")
    _require_condition(counts.ndim == 1 and counts.dtype == np.uint8, "counts is not a list of bytes")
    sizes = level_sizes.tolist()
    _require_condition(
        2 <= len(sizes) <= MAX_HEIGHT + 1, f"level_sizes has {len(sizes)} levels, not 2 to {MAX_HEIGHT + 1}"
    )
    _require_condition(min(sizes) >= 0 and sizes[-1] == 1, f"level_sizes is {sizes}, which does not end in one root")
    _require_condition(
        sum(sizes) == len(counts), f"counts has {len(counts)} entries, but level_sizes needs {sum(sizes)}"
    )
    _require_condition(
        counts.max() <= WIDTH, f"counts contains {counts.max()}, but a node holds at most {WIDTH} children"
    )
    _require_condition(counts.min() > 0 or (point_count, len(counts)) == (0, 1), "counts contains an empty node")
    levels = np.split(counts, np.cumsum(sizes)[:-1])
    totals, expected_totals = [int(level.sum()) for level in levels], [point_count, *sizes[:-1]]
    _require_condition(totals == expected_totals, f"counts adds up to {totals} by level, not to {expected_totals}")
    return levels


def _are_distinct(ids: np.ndarray, id_count: int) -> bool:
    if id_count > 8 * len(ids):
        return bool(np.diff(np.sort(ids)).all())
    is_used = np.zeros(id_count, np.bool_)
    is_used[ids] = True
    return np.count_nonzero(is_used) == len(ids)


def from_arrays(arrays: Mapping[str, np.ndarray], workers: int | None) -> Index:
    points, ids, id_count = arrays["points"], arrays["ids"], int(arrays["next_id"])
    _require_condition(
        points.ndim == 2 and points.shape[1] and points.dtype.kind == "f", "points is not a float matrix"
    )
    _require_condition(ids.shape == (len(points),) and ids.dtype.kind == "i", "ids does not hold an integer per point")
    is_in_range = 0 <= id_count < 2**62 and (not len(ids) or (ids.min() >= 0 and ids.max() < id_count))
    _require_condition(is_in_range, f"ids has a value out of range for next_id={id_count}")
    _require_condition(_are_distinct(ids, id_count), "ids has a repeated value")
    points, threads = _validation.as_points(points), get_threads(workers)
    periods = _validation.as_periods(arrays["boxsize"], points.shape[1])
    unsafe_count = check_coordinates(points, "points", threads)
    _validation.check_inside_box(points, periods, "points")
    child_counts = _split_counts(arrays["level_sizes"], arrays["counts"], len(points))
    tree, level_sizes = assemble_tree(points, _validation.as_contiguous(ids, np.int64), child_counts, threads)
    return Index(tree, level_sizes, periods, id_count, unsafe_count)
