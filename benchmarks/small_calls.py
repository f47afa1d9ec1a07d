"""Calls whose time is mostly overhead: few queries, tiny trees, and one query at a time in a compiled loop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flannrust
import numba
import numpy as np
from scipy.spatial import cKDTree

import kdnn.jit
from benchmarks import peers
from benchmarks.datasets import generate_uniform, load_clouds, split_rows
from benchmarks.report import Results, append_means, format_table
from benchmarks.timing import Check, compare_calls

_QUERY_COUNTS, _POINT_COUNTS = (1, 3, 10, 30, 100, 300), (50, 150, 500, 1500)


def _compare_queries(points: np.ndarray, queries: np.ndarray) -> str:
    tree, peer_tree = kdnn.KDTree(points, workers=1), cKDTree(points)
    radius = float(np.median(tree.query(queries, [10])[0]))
    methods: dict[str, tuple[Callable[..., Any], Check]] = {
        "`query`": (lambda t, x: t.query(x), peers.check_distances),
        "k=10": (lambda t, x: t.query(x, 10), peers.check_distances),
        "k=`np.int64(40)`": (lambda t, x, k=np.int64(40): t.query(x, k), peers.check_distances),  # noqa: B008
        "k=[1, 3]": (lambda t, x: t.query(x, [1, 3]), peers.check_distances),
        "`distance_upper_bound`": (lambda t, x: t.query(x, 3, distance_upper_bound=radius), peers.check_distances),
        "p=1, of lists": (lambda t, x: t.query(x.tolist(), 3, p=1), peers.check_distances),
        "`query_ball_point`": (lambda t, x: t.query_ball_point(x, radius), peers.check_lists),
        "`return_length`": (lambda t, x: t.query_ball_point(x, radius, return_length=True), peers.check_close),
    }
    queries = np.random.default_rng(0).permutation(queries)
    batches = [queries[0] if count == 1 else queries[:count] for count in _QUERY_COUNTS]
    rows = [
        [name]
        + [
            compare_calls(name, partial(call, tree, x), {"SciPy": partial(call, peer_tree, x)}, check).ratio
            for x in batches
        ]
        for name, (call, check) in methods.items()
    ]
    return format_table(["Queries in a call", *map(str, _QUERY_COUNTS)], append_means(rows))


def _compare_tiny_trees() -> str:
    methods: dict[str, tuple[Callable[..., Any], Check | None]] = {
        "build": (lambda build, x, r: build(x), None),
        "build and `query_pairs`": (lambda build, x, r: build(x).query_pairs(r), peers.check_length),
        "the same, as an array": (lambda build, x, r: build(x).query_pairs(r, 2, 0, "ndarray"), peers.check_length),
    }
    rows = []
    for name, (call, check) in methods.items():
        rows.append([name])
        for count in _POINT_COUNTS:
            arguments = generate_uniform(count), (2.4 / count) ** (1 / 3)
            builders = {"SciPy": cKDTree, "SciPy:midpoint": partial(cKDTree, balanced_tree=False)}
            calls = {peer_name: partial(call, build, *arguments) for peer_name, build in builders.items()}
            kdnn_call = partial(call, partial(kdnn.KDTree, workers=1), *arguments)
            rows[-1].append(compare_calls(name, kdnn_call, calls, check).ratio)
    return format_table(["Points in the tree", *map(str, _POINT_COUNTS)], rows)


@numba.njit
def _query_in_loop(tree: Any, queries: np.ndarray, k: int) -> tuple[np.ndarray]:
    distances = np.empty((len(queries), k))
    for row in range(len(queries)):
        distances[row] = tree.query(queries[row], k)[0]
    return (distances,)


def _compare_loops(points: np.ndarray, queries: np.ndarray) -> str:
    tree, peer_tree, rows = kdnn.KDTree(points, workers=1), flannrust.KDTree(points), []
    single_rows = list(queries[:, None])
    for k in 1, 10:
        peer_calls = {"flannrust": lambda k=k: ([peer_tree.query(x, k, workers=1)[0] for x in single_rows],)}
        calls = {
            "Python": lambda k=k: (np.array([tree.query(x, k)[0] for x in single_rows]),),
            "`numba.njit`": partial(_query_in_loop, tree, queries, k),
        }
        for name, call in calls.items():
            comparison = compare_calls(name, call, peer_calls, peers.check_distances)
            rows.append([f"{name}, k={k}", *comparison.to_cells()])
    return format_table([f"{len(queries):,} single queries in a loop", "kdnn", "Python loop", "Ratio"], rows)


def run_section(directory: Path | None) -> Results:
    points, queries = split_rows(next(iter(load_clouds(directory, "kitti_000000").values())).astype(float))
    yield "small queries", _compare_queries(points, queries)
    yield "tiny trees", _compare_tiny_trees()
    yield "loops", _compare_loops(points, queries[:10_000])
