"""Choose the engine for a search. Each call decides from its own queries; no choice is kept."""

import math

from kdnn._search.engines.cost_model import COST_MODEL, compute_traversal_cost
from kdnn._search.engines.protocol import Engine, Search
from kdnn._search.engines.scan import ScanEngine
from kdnn._search.engines.traversal import MIN_PACKET_QUERY_COUNT, PacketEngine, TraversalEngine
from kdnn._tree.index import Index

ALGORITHMS = ("auto", "tree", "scan")
TRAVERSAL_ENGINE, PACKET_ENGINE, SCAN_ENGINE = TraversalEngine(), PacketEngine(), ScanEngine()

# Up to this many axes the tree beats the scan on any data.
_MAX_TREE_ONLY_AXES = 4
# Sparse queries may be crowded into one corner of the tree, where packets win. From this count a probe checks that.
_MIN_PROBED_QUERY_COUNT = 4096
# Nanoseconds. A batch that costs less than this even if it visits every leaf does not justify a probe.
_MIN_PROBED_COST = 200e3


def is_too_small_to_plan(index: Index, query_count: int, k: int) -> bool:
    """Return whether the traversal is certain to be chosen, on the queries in their own order."""
    dimension_count = index.tree.dimension_count
    if not 0 < query_count < MIN_PACKET_QUERY_COUNT:
        return False
    if query_count == 1 or dimension_count <= _MAX_TREE_ONLY_AXES:
        return True
    return query_count * compute_traversal_cost(dimension_count, k, index.estimate_leaf_count()) < _MIN_PROBED_COST


def select_engine(search: Search, algorithm: str) -> Engine:
    if algorithm == "scan":
        return SCAN_ENGINE
    index, query_count = search.index, search.batch.size
    if is_too_small_to_plan(index, query_count, search.k):
        return TRAVERSAL_ENGINE
    dimension_count = index.tree.dimension_count
    if dimension_count <= _MAX_TREE_ONLY_AXES:
        is_dense = query_count * COST_MODEL.max_points_per_packet_query >= index.point_count
        if is_dense and PACKET_ENGINE.is_supported(search):
            return PACKET_ENGINE
        if query_count < _MIN_PROBED_QUERY_COUNT:
            return TRAVERSAL_ENGINE
    # The scan's estimate needs no probe, and limits the probes of the others.
    engines: list[Engine] = [SCAN_ENGINE] if algorithm == "auto" and dimension_count > _MAX_TREE_ONLY_AXES else []
    engines = [engine for engine in (*engines, TRAVERSAL_ENGINE, PACKET_ENGINE) if engine.is_supported(search)]
    best_engine, best_cost = engines[0], math.inf
    for engine in engines if len(engines) > 1 else ():
        if (cost := engine.estimate_cost(search, best_cost)) < best_cost:
            best_engine, best_cost = engine, cost
    return best_engine
