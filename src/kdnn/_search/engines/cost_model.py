"""What each engine costs, in nanoseconds per query on one thread. Costs choose an engine, and never change a result.

Each cost is the dot product of some counts of work with their coefficients, which `python -m benchmarks cost_model`
fits to measured times.
"""

import math
from typing import NamedTuple

from kdnn._kernels.compiler.cpu_features import HAS_AVX512
from kdnn._kernels.simd.vector import WIDTH

# The scan converts every leaf once for each group of up to this many queries.
MAX_SCAN_GROUP_SIZE = 1024


class TraversalWork(NamedTuple):
    neighbors: float
    leaves: float
    leaf_axes: float


class PacketWork(NamedTuple):
    neighbors: float
    neighbor_axes: float
    leaves: float  # the query's share of those that its packet visits
    leaf_axes: float
    leaf_neighbors: float
    linear_leaf_axes: float  # the extra cost of p=1 and p=inf


class ScanWork(NamedTuple):
    filtered_leaves: float
    squared_leaf_axes: float  # for p=2
    linear_leaf_axes: float  # for p=1 and p=inf
    converted_leaf_axes: float
    neighbors: float
    candidate_leaf_axes: float


class CostModel(NamedTuple):
    traversal: TraversalWork
    packet: PacketWork
    scan: ScanWork
    # In few dimensions, packets win without a probe from one query per this many points.
    max_points_per_packet_query: float


_AVX2_MODEL = CostModel(
    traversal=TraversalWork(neighbors=45, leaves=43, leaf_axes=3.4),
    packet=PacketWork(
        neighbors=7.6, neighbor_axes=1.2, leaves=84, leaf_axes=14, leaf_neighbors=0.21, linear_leaf_axes=4.6
    ),
    scan=ScanWork(
        filtered_leaves=3.5,
        squared_leaf_axes=0.32,
        linear_leaf_axes=0.73,
        converted_leaf_axes=16,
        neighbors=220,
        candidate_leaf_axes=0.81,
    ),
    max_points_per_packet_query=40,
)
# These are estimates: they have not been fitted on a processor with AVX-512.
_AVX512_MODEL = CostModel(
    traversal=TraversalWork(neighbors=15, leaves=50, leaf_axes=1.9),
    packet=PacketWork(neighbors=4, neighbor_axes=0.5, leaves=55, leaf_axes=10, leaf_neighbors=1, linear_leaf_axes=5),
    scan=ScanWork(
        filtered_leaves=1.2,
        squared_leaf_axes=0.13,
        linear_leaf_axes=0.45,
        converted_leaf_axes=2.5,
        neighbors=180,
        candidate_leaf_axes=1.2,
    ),
    max_points_per_packet_query=24,
)
COST_MODEL = _AVX512_MODEL if HAS_AVX512 else _AVX2_MODEL


def count_traversal_work(dimension_count: int, k: int, leaf_count: float) -> TraversalWork:
    return TraversalWork(k, leaf_count, leaf_count * dimension_count)


def count_packet_work(dimension_count: int, k: int, packet_leaf_count: float, is_squared: bool) -> PacketWork:
    leaf_count = packet_leaf_count / WIDTH
    axis_count = leaf_count * dimension_count
    return PacketWork(k, k * dimension_count, leaf_count, axis_count, leaf_count * k, axis_count * (not is_squared))


def count_scan_work(dimension_count: int, k: int, leaf_count: int, query_count: int, is_squared: bool) -> ScanWork:
    axis_count = leaf_count * dimension_count
    return ScanWork(
        filtered_leaves=leaf_count,
        squared_leaf_axes=axis_count * is_squared,
        linear_leaf_axes=axis_count * (not is_squared),
        converted_leaf_axes=axis_count / min(query_count, MAX_SCAN_GROUP_SIZE),
        neighbors=k + 1,
        candidate_leaf_axes=min(k + 1, leaf_count) * dimension_count,
    )


def compute_traversal_cost(dimension_count: int, k: int, leaf_count: float) -> float:
    return math.sumprod(COST_MODEL.traversal, count_traversal_work(dimension_count, k, leaf_count))


def compute_packet_cost(dimension_count: int, k: int, packet_leaf_count: float, is_squared: bool) -> float:
    return math.sumprod(COST_MODEL.packet, count_packet_work(dimension_count, k, packet_leaf_count, is_squared))
