"""Fit the coefficients of `kdnn._search.engines.cost_model` to this processor, and print them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import nnls

from benchmarks.datasets import generate_clusters, generate_uniform
from benchmarks.report import Results, format_table
from benchmarks.timing import measure_best_times
from kdnn._kernels.collectors.nearest import NeighborOutput
from kdnn._kernels.simd.vector import WIDTH
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import nearest
from kdnn._search.engines import cost_model
from kdnn._search.engines.selection import SCAN_ENGINE
from kdnn._search.engines.traversal import run_packets
from kdnn._search.query_batch import NO_LIMIT, NO_MASK, split_queries
from kdnn._tree.index import Index


def _iterate_samples(points: np.ndarray, queries: np.ndarray, k: int, p: float) -> Iterator[tuple[str, Any, float]]:
    """Yield each engine's name, its work and its nanoseconds per query."""
    threads, (query_count, dimension_count) = get_threads(1), queries.shape
    index = Index.build(points, None, threads)
    (batch,) = split_queries(index, queries, p, threads)
    batch.sort_in_space(threads)
    output = NeighborOutput(*nearest.allocate_result(query_count, k), k, np.inf, len(points), True)
    search = nearest.create_search(index, batch, output, NO_MASK, 0.0, threads)
    calls = {"scan": partial(SCAN_ENGINE.run_search, search)}
    work = {"scan": cost_model.count_scan_work(dimension_count, k, index.estimate_leaf_count(), query_count, p == 2)}
    if dimension_count <= 64:
        calls["traversal"] = partial(search.run_traversal, search.traversal, batch)
        calls["packet"] = partial(run_packets, search, batch, NO_LIMIT)
        work["traversal"] = cost_model.count_traversal_work(dimension_count, k, calls["traversal"]() / query_count)
        packet_leaf_count = calls["packet"]()[0] * WIDTH / query_count
        work["packet"] = cost_model.count_packet_work(dimension_count, k, packet_leaf_count, p == 2)
    for name, seconds in zip(calls, measure_best_times(*calls.values()), strict=True):
        yield name, work[name], seconds * 1e9 / query_count


def run_section(directory: Path | None) -> Results:
    samples, rng = defaultdict(list), np.random.default_rng(0)
    for _ in range(120):
        count, query_count, dimension_count, k, p = (
            int(rng.choice(values))
            for values in ([4000, 30_000], [128, 1500], [3, 6, 10, 16, 36, 64, 200], [1, 5, 16, 50], [2, 2, 1])
        )
        generate_points = (generate_uniform, generate_clusters)[rng.integers(2)]
        points = generate_points(count + query_count, dimension_count).astype(rng.choice(["f4", "f8"]))
        for name, work, nanoseconds in _iterate_samples(points[:count], points[count:], k, float(p)):
            samples[name].append((work, nanoseconds))
    rows = []
    for name, pairs in samples.items():
        # Dividing by the time minimizes the relative error.
        matrix = np.array([np.divide(work, nanoseconds) for work, nanoseconds in pairs])
        coefficients = nnls(matrix, np.ones(len(matrix)))[0]
        errors = [np.median(np.abs(matrix @ each - 1)) for each in (coefficients, getattr(cost_model.COST_MODEL, name))]
        rows.append([type(pairs[0][0])(*(float(f"{x:.2g}") for x in coefficients)), *(f"{x:.0%}" for x in errors)])
    yield "cost model", format_table(["Fitted coefficients", "Median error", "Error of the current ones"], rows)
