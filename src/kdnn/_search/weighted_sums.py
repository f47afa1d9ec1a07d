"""Searches that add up the weights of points, and can take whole subtrees: pair counts and kernel densities."""

import math
from typing import Any, NamedTuple

import numpy as np

from kdnn import _validation
from kdnn._kernels.collectors.density import KERNEL_NAMES, DensityCollector
from kdnn._kernels.collectors.histogram import HistogramCollector, TreeWeights
from kdnn._kernels.simd.vector import WIDTH
from kdnn._kernels.traversal.single_query import search_queries
from kdnn._kernels.tree.layout import CHILD, LINKS_PER_NODE
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.engines.protocol import Search
from kdnn._search.engines.selection import TRAVERSAL_ENGINE
from kdnn._search.nearest import NearestOptions, search_nearest
from kdnn._search.pairs import PointSnapshot, match_periods
from kdnn._search.query_batch import NO_FLOATS, NO_MASK, RANGE_TRAVERSAL, make_bounds
from kdnn._search.radius import RadiusOptions, count_in_radius, split_radius_queries
from kdnn._tree.index import Index
from kdnn._utils.ranges import ceil_divide

UNIT_WEIGHTS = TreeWeights(NO_FLOATS, NO_FLOATS)

# The blocks of a histogram: enough to share among threads, and few enough that their totals stay small.
_MIN_BLOCK_LENGTH, _MAX_BLOCK_COUNT, _MAX_TOTAL_COUNT = 16, 4096, 1 << 22
# Below the rounding error of a sum, so that rtol=0 is exact to rounding and still prunes.
_MIN_RELATIVE_TOLERANCE = 2.0**-53


def arrange_weights(index: Index, weights: np.ndarray | None) -> TreeWeights:
    """Put weights that are indexed by id in the layout of the tree, with the total of each subtree."""
    if weights is None or not index.point_count:
        return UNIT_WEIGHTS
    leaves, links = index.list_leaves()[0], index.tree.links.reshape(-1, LINKS_PER_NODE)
    point_weights, child_weights = np.zeros((len(index.tree.ids) // WIDTH, WIDTH)), np.zeros((len(links), WIDTH))
    point_weights[leaves] = np.append(weights, 0).take(index.tree.ids.reshape(-1, WIDTH)[leaves], mode="clip")
    totals = point_weights.sum(axis=1)
    for nodes, counts in reversed(index.list_levels()):
        child_weights[nodes] = np.where(counts > 0, totals.take(links[nodes, CHILD : CHILD + WIDTH], mode="clip"), 0)
        totals = child_weights.sum(axis=1)
    return TreeWeights(point_weights.ravel(), child_weights.ravel())


def _sum_by_shell(
    index: Index,
    values: np.ndarray,
    radii: np.ndarray,
    query_weights: np.ndarray | None,
    weights: np.ndarray | None,
    options: RadiusOptions,
) -> np.ndarray:
    """`radii` are distinct and ascending, and `values` are in k-d order. Without weights, the totals are integers."""
    is_weighted = query_weights is not None or weights is not None
    totals, threads = np.zeros(len(radii), np.float64 if is_weighted else np.int64), get_threads(options.workers)
    if len(radii) == 1 and not is_weighted:
        return totals + count_in_radius(index, values, radii.item(), options, is_sorted=True).sum()
    tree_weights = arrange_weights(index, weights)
    for batch in split_radius_queries(index, values, radii, options.p, threads, True) if len(radii) else ():
        max_block_count = min(_MAX_BLOCK_COUNT, _MAX_TOTAL_COUNT // len(radii) + 1)
        block_length = max(_MIN_BLOCK_LENGTH, ceil_divide(batch.size, max_block_count))
        block_totals = np.zeros((ceil_divide(batch.size, block_length), len(radii)))
        row_weights = NO_FLOATS if query_weights is None else query_weights
        collector = HistogramCollector(radii, block_totals, block_length, row_weights, tree_weights)
        arguments = batch.metric, RANGE_TRAVERSAL, collector, NO_MASK, batch.to_arrays(), block_length
        search_queries(threads, len(block_totals), index.tree, *arguments)
        np.add(totals, block_totals.astype(totals.dtype, copy=False).sum(axis=0), out=totals)
    return totals


def count_pairs(
    index: Index,
    snapshot: PointSnapshot,
    radii: np.ndarray,
    weights: tuple[Any, Any],
    cumulative: bool,
    options: RadiusOptions,
) -> np.ndarray:
    """`weights` are those of the snapshot's ids and of the index's ids. Either may be None."""
    query_weights = None if weights[0] is None else _validation.as_weights(weights[0], snapshot.id_count)[snapshot.ids]
    point_weights = None if weights[1] is None else _validation.as_weights(weights[1], index.id_count)
    index = match_periods(index, snapshot.periods, options.workers)
    if len(radii) == 1:
        return _sum_by_shell(index, snapshot.coordinates, radii, query_weights, point_weights, options)
    distinct_radii = np.array(sorted(set(radii.tolist())))
    totals = _sum_by_shell(index, snapshot.coordinates, distinct_radii, query_weights, point_weights, options)
    shells = distinct_radii.searchsorted(radii)
    return totals.cumsum()[shells] if cumulative else np.where(np.diff(shells, prepend=-1) > 0, totals[shells], 0)


class DensityOptions(NamedTuple):
    kernel: str
    bandwidth: float
    log_absolute_tolerance: float  # of the sum
    relative_tolerance: float
    is_great_circle: bool
    p: float
    workers: int | None


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def compute_log_kernel_sums(
    index: Index, values: np.ndarray, weights: np.ndarray | None, options: DensityOptions
) -> np.ndarray:
    """Return log(sum of weight * kernel(distance / bandwidth)) for each query, where kernel(0) is 1.

    Half of the tolerance goes to the points beyond each query's radius, and half to whole subtrees.
    """
    threads, bandwidth = get_threads(options.workers, len(values)), options.bandwidth
    total_weight = index.point_count if weights is None else float(weights.sum())
    relative_tolerance = max(options.relative_tolerance / 2, _MIN_RELATIVE_TOLERANCE)
    references, log_references = np.zeros((2, len(values)))
    radii = np.full(len(values), bandwidth * (1 + 1e-12))
    if power := {"gaussian": 2, "exponential": 1}.get(options.kernel):
        mask = None if weights is None or weights.all() else weights > 0
        distances, ids = search_nearest(index, values, 1, NearestOptions(options.p, mask=mask, workers=options.workers))
        references = 2 * np.arcsin(np.minimum(distances[:, 0] / 2, 1)) if options.is_great_circle else distances[:, 0]
        log_references = -((references / bandwidth) ** power) / power
        nearest_weights = 1.0 if weights is None else weights.take(ids[:, 0], mode="clip")
        log_ratios = math.log(total_weight / relative_tolerance) - np.log(nearest_weights)
        margins = power * np.maximum(log_ratios, 0)
        radii = bandwidth * (margins - power * log_references) ** (1 / power) * (1 + 1e-12)
    if options.is_great_circle:
        radii = 2 * np.sin(np.minimum(radii, np.pi) / 2) * (1 + 1e-12)
    collector = DensityCollector(
        bounds=make_bounds(radii),
        sums=np.empty(len(values)),
        reference_distances=references,
        absolute_tolerances=np.nan_to_num(np.exp(options.log_absolute_tolerance - log_references) / 2),
        relative_tolerance=relative_tolerance,
        weights=arrange_weights(index, weights),
        total_weight=total_weight,
        kernel_index=KERNEL_NAMES.index(options.kernel),
        bandwidth=bandwidth,
        is_great_circle=options.is_great_circle,
    )
    for batch in split_radius_queries(index, values, radii, options.p, threads, False):
        TRAVERSAL_ENGINE.run_search(Search(index, batch, NO_MASK, threads, RANGE_TRAVERSAL, collector))
    return np.log(collector.sums) + log_references
