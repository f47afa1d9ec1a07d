"""Build the arrays of a tree on the device, and launch searches on them."""

import math
import sys
from typing import Any, NamedTuple

import torch
import triton

from kdnn import _validation
from kdnn._kernels.tree.value_range import MAX_SAFE_MAGNITUDE, MIN_SAFE_MAGNITUDE
from kdnn._utils.ranges import ceil_divide
from kdnn.gpu import _build_kernels, _distance, _search_kernel

IS_INTERPRETED = triton.knobs.runtime.interpret
LEAF_SIZE = 16
# The kernel is compiled for these numbers of ranks. A larger k takes several launches.
RANK_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32)

# The interpreter's time is per operation, whatever the number of lanes.
_SEARCH_BLOCK = 1024 if IS_INTERPRETED else 32
_POINT_BLOCK, _STATISTICS_BLOCK, _LEAF_BLOCK, _LEVELS_PER_LAUNCH = 512, 2048, 64, 8
_MAX_CELL_SIZE, _MAX_SORT_ROUNDS = 16, 128
# Between these magnitudes, no difference or square overflows or underflows float32.
_MIN_FILTER_MAGNITUDE, _MAX_FILTER_MAGNITUDE = 2.0**-39, 2.0**60


class MagnitudeRange(NamedTuple):
    low: float = math.inf  # the smallest above 0
    high: float = 0.0


class DeviceIndex(NamedTuple):
    """The first six fields are the first arguments of `search_tree`."""

    points: torch.Tensor
    ids: torch.Tensor
    boxes: torch.Tensor
    min_ids: torch.Tensor
    first_leaf: int
    point_count: int
    magnitudes: MagnitudeRange


class SortedQueries(NamedTuple):
    values: torch.Tensor | None  # None for the points of the tree
    rows: torch.Tensor
    magnitudes: MagnitudeRange


def _launch_kernel(kernel: Any, item_count: int, items_per_program: int, *arguments: Any, **options: Any) -> None:
    # Fused multiply-adds would break the exactness contract.
    kernel[(ceil_divide(item_count, items_per_program),)](*arguments, enable_fp_fusion=False, **options)


def _compute_statistics(points: torch.Tensor, segment_ids: torch.Tensor | None, segment_count: int) -> torch.Tensor:
    count, column_count = points.shape
    shape = segment_count, 2 * column_count + _build_kernels.STATISTIC_COUNT
    statistics = torch.full(shape, math.inf, dtype=torch.float64, device=points.device)
    _launch_kernel(
        _build_kernels.compute_statistics,
        count,
        _STATISTICS_BLOCK,
        points,
        segment_ids,
        statistics,
        count,
        column_count,
        _STATISTICS_BLOCK,
    )
    return statistics


def _sort_by_key(points: torch.Tensor, segment_ids: torch.Tensor | None, statistics: torch.Tensor) -> Any:
    count, column_count = points.shape
    keys = torch.empty(count, dtype=torch.int64, device=points.device)
    _launch_kernel(
        _build_kernels.compute_hilbert_keys,
        count,
        _POINT_BLOCK,
        points,
        segment_ids,
        statistics,
        keys,
        count,
        column_count,
        min(63 // column_count, 30),
        _POINT_BLOCK,
    )
    return keys.sort(stable=True)


def _mark_crowded_cells(points: torch.Tensor, order: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    is_crowded = torch.empty(len(keys), dtype=torch.bool, device=points.device)
    _launch_kernel(
        _build_kernels.mark_crowded_cells,
        len(keys),
        _POINT_BLOCK,
        points,
        order,
        keys,
        is_crowded,
        len(keys),
        points.shape[1],
        _MAX_CELL_SIZE,
        _POINT_BLOCK,
    )
    return is_crowded


def _number_runs(*sorted_keys: torch.Tensor) -> torch.Tensor:
    starts_run = torch.stack([keys.diff(prepend=keys[:1]) != 0 for keys in sorted_keys]).any(0)
    return starts_run.cumsum(0)


def _refine_order(points: torch.Tensor, order: torch.Tensor, keys: torch.Tensor, is_crowded: torch.Tensor) -> None:
    """Sort again, within their own cube, the points of each cell that outliers or clusters have crowded."""
    positions, run_ids = torch.arange(len(order), device=order.device), _number_runs(keys)
    for _ in range(_MAX_SORT_ROUNDS):
        selection = torch.zeros_like(is_crowded).index_fill_(0, run_ids[is_crowded], True)[run_ids].nonzero()[:, 0]
        if not len(selection):
            return
        positions, segment_ids = positions[selection], _number_runs(run_ids[selection])
        rows = order[positions]
        members = points[rows]
        keys, by_key = _sort_by_key(
            members, segment_ids, _compute_statistics(members, segment_ids, int(segment_ids[-1]) + 1)
        )
        by_segment = segment_ids[by_key].argsort(stable=True)
        order[positions] = rows = rows[by_key[by_segment]]
        run_ids = _number_runs(segment_ids, keys[by_segment])
        is_crowded = _mark_crowded_cells(points, rows, run_ids)


def sort_rows(points: torch.Tensor, name: str, first_row: int = 0) -> SortedQueries:
    """Check that `points` are finite, and order them along a Hilbert curve, with equal points in order of row."""
    if not len(points):
        return SortedQueries(points, points.new_zeros(0, dtype=torch.int64), MagnitudeRange())
    statistics = _compute_statistics(points, None, 1)
    keys, order = _sort_by_key(points, None, statistics)
    is_crowded = _mark_crowded_cells(points, order, keys)
    has_crowded_cell = is_crowded.any()
    low, negated_high = statistics[0, -2:].tolist()
    if negated_high == -math.inf:
        row, column = (~points.isfinite()).nonzero()[0].tolist()
        raise _validation.make_nonfinite_error(name, first_row + row, column, points[row, column].item())
    if has_crowded_cell:
        _refine_order(points, order, keys, is_crowded)
    return SortedQueries(points, order, MagnitudeRange(low, -negated_high))


def build_index(source: torch.Tensor) -> DeviceIndex:
    (count, column_count), (_, order, magnitudes) = source.shape, sort_rows(source, "data")
    leaf_count = count // LEAF_SIZE + 1
    first_leaf = max(triton.next_power_of_2(leaf_count), 2)
    points, boxes = (
        source.new_empty((leaf_count * LEAF_SIZE, column_count)),
        source.new_empty((2 * first_leaf, 2 * column_count)),
    )
    ids, min_ids = (source.new_empty(len(array), dtype=torch.int32) for array in (points, boxes))
    # An empty tensor has no address.
    inputs = (source, order) if count else (points, ids.long())
    _launch_kernel(
        _build_kernels.pack_leaves,
        first_leaf,
        _LEAF_BLOCK,
        *inputs,
        points,
        ids,
        boxes,
        min_ids,
        count,
        first_leaf,
        column_count,
        LEAF_SIZE,
        _LEAF_BLOCK,
    )
    first_child = first_leaf
    while first_child > 2:
        _launch_kernel(
            _build_kernels.merge_levels,
            first_child,
            1 << _LEVELS_PER_LAUNCH,
            boxes,
            min_ids,
            first_child,
            column_count,
            _LEVELS_PER_LAUNCH,
        )
        first_child >>= _LEVELS_PER_LAUNCH
    return DeviceIndex(points, ids, boxes, min_ids, first_leaf, count, magnitudes)


def _launch_search(
    index: DeviceIndex,
    queries: SortedQueries,
    p: float,
    radii: torch.Tensor,
    mode: Any,
    *outputs: Any,
    ranks: tuple[int, int, int] = (1, 0, 1),
) -> None:
    """`outputs` are the four tensors of `search_tree`, and `ranks` its k, first_rank and rank_count."""
    low, high = min(index.magnitudes.low, queries.magnitudes.low), max(index.magnitudes.high, queries.magnitudes.high)
    is_safe = low >= MIN_SAFE_MAGNITUDE and high <= MAX_SAFE_MAGNITUDE
    metric = {1: _distance.MANHATTAN, 2: _distance.EUCLIDEAN if is_safe else _distance.WIDE_EUCLIDEAN}.get(
        p, _distance.CHEBYSHEV
    )  # type: ignore[call-overload]
    is_float32 = all(array is None or array.dtype == torch.float32 for array in (index.points, queries.values))
    _launch_kernel(
        _search_kernel.search_tree, len(queries.rows), _SEARCH_BLOCK,
        *index[:6], queries.values, queries.rows, len(queries.rows), radii, int(len(radii) > 1), *outputs, *ranks,
        D=index.points.shape[1],
        LEAF_SIZE=LEAF_SIZE,
        METRIC=metric.value,
        USES_FILTER=is_float32 and low >= _MIN_FILTER_MAGNITUDE and high <= _MAX_FILTER_MAGNITUDE,
        MODE=mode.value,
        K=next(count for count in RANK_COUNTS if count >= ranks[2]),
        BLOCK=_SEARCH_BLOCK,
        num_warps=1,
    )  # fmt: skip


def search_nearest(
    index: DeviceIndex,
    queries: SortedQueries,
    p: float,
    max_distance: float,
    distances: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    """Fill `distances` and `ids`, which have a row for each query and k columns."""
    k, step = ids.shape[1], RANK_COUNTS[-1]
    radii, last_keys, last_ids = distances.new_full((1,), min(max_distance, sys.float_info.max)), None, None
    if k > step:
        last_keys, last_ids = ids.new_full((len(ids),), _search_kernel.MIN_KEY.value), ids.new_zeros(len(ids))
    for first_rank in range(0, k if len(ids) else 0, step):
        ranks = k, first_rank, min(step, k - first_rank)
        _launch_search(
            index, queries, p, radii, _search_kernel.NEAREST, distances, ids, last_keys, last_ids, ranks=ranks
        )


def search_radius(
    index: DeviceIndex, queries: SortedQueries, p: float, radii: torch.Tensor, by_id: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each query's count, and the ids and distances of all."""
    counts, radii = torch.zeros_like(queries.rows), radii.clamp(-1, sys.float_info.max)
    if len(counts):
        _launch_search(index, queries, p, radii, _search_kernel.COUNT, None, None, None, counts)
    total = int(counts.sum())
    distances, ids, keys = radii.new_empty(total), counts.new_empty(total), counts.new_empty(total)
    if total:
        _launch_search(index, queries, p, radii, _search_kernel.LIST, distances, ids, keys, counts.cumsum(0) - counts)
    rows = torch.repeat_interleave(counts, output_size=total)
    order = (rows * (index.point_count + 1) + ids).argsort()
    if not by_id:
        order = order[keys[order].argsort(stable=True)]
        order = order[rows[order].argsort(stable=True)]
    return counts, ids[order], distances[order]
