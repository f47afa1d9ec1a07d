"""Every search but the plain k-NN query."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import vesin
from scipy.spatial import cKDTree
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.datasets import load_clouds, split_rows
from benchmarks.report import Results, format_table, summarize_ratios
from benchmarks.timing import Call, Check, compare_calls
from kdnn import KDTree

# A name, kdnn's call, the peers' calls and the check of their results.
type Case = tuple[str, Call, dict[str, Call], Check]


def find_radius(tree: KDTree, queries: np.ndarray, mean_count: int) -> float:
    low, high = 0.0, float(np.linalg.norm(tree.maxes - tree.mins))
    for _ in range(30):
        middle = (low + high) / 2
        is_too_large = tree.query_ball_point(queries[::20], middle, return_length=True).mean() > mean_count
        low, high = (low, middle) if is_too_large else (middle, high)
    # Bisection ends at a distance that occurs, where rounding would decide.
    return low * 0.9999


def _check_total(result: Any, peer_result: Any, peer_name: str) -> None:
    """Peers that compute in float32 differ on a few points at the radius."""
    lists = peer_result if peer_name.startswith("SciPy") else peer_result[1]
    np.testing.assert_allclose(sum(map(len, lists)), len(result.ids), rtol=1e-3, err_msg=peer_name)


def _create_radius_calls(trees: dict[str, Any], queries: np.ndarray, r: float) -> dict[str, Call]:
    factories = {
        "SciPy": lambda tree: partial(tree.query_ball_point, queries, r),
        "scikit-learn": lambda tree: partial(tree.query_radius, queries, r, return_distance=True, sort_results=True),
        "napf": lambda tree: partial(tree.radius_search, queries, r * r, True, nthread=1),
        "flannrust": lambda tree: partial(tree.query_radius, queries, r * r, workers=1),
    }
    return {name: factories[name.partition(":")[0]](tree) for name, tree in trees.items() if "pykdtree" not in name}


def _iterate_scipy_cases(tree: KDTree, trees: dict[str, Any], queries: np.ndarray, r: float) -> Iterator[Case]:
    weights, radii = np.random.default_rng(0).random(tree.n), np.linspace(r / 10, r, 10)
    methods: dict[str, tuple[Callable[..., Any], Check]] = {
        "`query_ball_point`": (lambda t, q: t.query_ball_point(queries, r), peers.check_lists),
        "`return_length`": (lambda t, q: t.query_ball_point(queries, r, return_length=True), peers.check_close),
        "`query_ball_tree`": (lambda t, q: q.query_ball_tree(t, r), peers.check_lists),
        "`query_pairs`, set": (lambda t, q: t.query_pairs(r), peers.check_length),
        "`query_pairs`, array": (lambda t, q: t.query_pairs(r, output_type="ndarray"), peers.check_length),
        "`sparse_distance_matrix`": (lambda t, q: q.sparse_distance_matrix(t, r, 2, "ndarray"), peers.check_length),
        "`count_neighbors`, 10 radii": (lambda t, q: t.count_neighbors(t, radii), peers.check_close),
        "`count_neighbors`, weighted": (lambda t, q: t.count_neighbors(t, r, weights=weights), peers.check_close),
    }
    query_tree, peer_query_tree = KDTree(queries, workers=1), cKDTree(queries)
    for name, (call, check) in methods.items():
        calls = {each: partial(call, trees[each], peer_query_tree) for each in trees if each.startswith("SciPy")}
        yield name, partial(call, tree, query_tree), calls, check


def _create_pair_case(points: np.ndarray, r: float) -> Case:
    """vesin takes three columns, and is fastest near the origin."""
    points = np.pad(points - points.min(axis=0).astype(float), ((0, 0), (0, 3 - points.shape[1])))
    cell_list = vesin.NeighborList(cutoff=r, full_list=False, n_threads=1)
    calls = {
        "vesin": lambda: cell_list.compute(points, np.zeros((3, 3)), False, "P", copy=False)[0],
        "SciPy": lambda: cKDTree(points, balanced_tree=False).query_pairs(r, output_type="ndarray"),
    }
    name = "build and `query_pairs`, against vesin too"
    return name, lambda: KDTree(points, workers=1).query_pairs(r, output_type="ndarray"), calls, peers.check_length


def _iterate_cases(neighbor_count: int, points: np.ndarray, queries: np.ndarray) -> Iterator[Case]:
    def check_other_points(result: Any, peer_result: Any, peer_name: str) -> None:
        peers.check_distances(result, [peer_result[0][:, 1:]], peer_name)

    tree, trees = KDTree(points, workers=1), peers.build_trees(points, 1)
    r = find_radius(tree, queries, neighbor_count)
    calls = peers.create_query_calls(trees, points, neighbor_count + 1, 1)
    yield "`query_self`", partial(tree.query_self, neighbor_count), calls, check_other_points
    yield (
        "`query_within`",
        partial(tree.query_within, queries, r),
        _create_radius_calls(trees, queries, r),
        _check_total,
    )
    yield from _iterate_scipy_cases(tree, trees, queries, r)
    yield _create_pair_case(points, r)


def run_section(directory: Path | None) -> Results:
    ratios: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with threadpool_limits(1):
        for points in load_clouds(directory, "bunny", "earthquakes", "lidar_megaplot").values():
            for neighbor_count in 10, 100:
                for case in _iterate_cases(neighbor_count, *split_rows(points)):
                    ratios[case[0]][neighbor_count].append(compare_calls(*case).ratio)
    rows = [[name, *summarize_ratios(each[10]), *summarize_ratios(each[100])] for name, each in ratios.items()]
    yield "ranges", format_table(["Call", "10 neighbors", "Worst set", "100 neighbors", "Worst set"], rows)
