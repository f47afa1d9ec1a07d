"""Builds and batches of k-NN queries, on real sets and on generated ones."""

from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.datasets import generate_clusters, generate_uniform, load_clouds, load_points, split_rows
from benchmarks.report import Results, append_means, draw_ratios, format_table
from benchmarks.timing import compare_calls
from kdnn import KDTree

COLUMNS = ("Build", "k=1", "k=10")


def compute_ratios(name: str, points: np.ndarray, queries: np.ndarray, thread_count: int) -> list[float]:
    """Return a ratio for each of COLUMNS."""
    with threadpool_limits(thread_count):
        build = partial(KDTree, points, workers=thread_count)
        ratios = [compare_calls(f"{name} build", build, peers.create_build_calls(points, thread_count)).ratio]
        tree, trees = build(), peers.build_trees(points, thread_count)
        for k in 1, 10:
            calls = peers.create_query_calls(trees, queries, k, thread_count)
            ratios.append(
                compare_calls(f"{name} k={k}", partial(tree.query, queries, k), calls, peers.check_distances).ratio
            )
    return ratios


def _compare_distributions() -> str:
    count, query_count = 300_000, 50_000
    cube, queries = generate_uniform(count), generate_uniform(query_count, seed=1)
    sets = {
        "uniform": [cube, queries],
        "uniform, 2,000 queries": [cube, queries[:2000]],
        "clustered points, uniform queries": [generate_clusters(count), queries],
        "queries far outside": [cube, 10 + queries],
        "a lattice with repeated rows": [np.floor(cube * 40), np.floor(queries * 40)],
    }
    return format_table(["Generated set", *COLUMNS], [[name, *compute_ratios(name, *sets[name], 1)] for name in sets])


def run_section(directory: Path | None) -> Results:
    rows = []
    for name, values in (load_clouds(directory) | load_points(directory, "letter", "magic", "shuttle")).items():
        points, queries = split_rows(values)
        ratios = [*compute_ratios(name, points, queries, 1), *compute_ratios(name, points, queries, 2)]
        rows.append([name, f"{len(points):,} × {points.shape[1]}", *ratios])
    header = ["Set", "Indexed", *COLUMNS, *(f"{name}, 2 threads" for name in COLUMNS)]
    yield "nearest", format_table(header, append_means(rows))
    groups = {name: [row[index] for row in rows] for index, name in enumerate(COLUMNS, 2)}
    yield "speed", draw_ratios([row[0] for row in rows], groups)
    yield "distributions", _compare_distributions()
