"""The other k-d trees behind one interface, each in the settings that can make it fastest."""

from functools import partial
from typing import Any

import flannrust
import napf
import numpy as np
import pykdtree.kdtree
import scipy.spatial
import sklearn.neighbors

from benchmarks.timing import Call

_LEAF_SIZES = (10, 32)


def create_build_calls(points: np.ndarray, thread_count: int) -> dict[str, Call]:
    """pykdtree takes its threads from OpenMP, so call these under `threadpool_limits`."""
    calls: dict[str, Call] = {"scikit-learn": partial(sklearn.neighbors.KDTree, points)}
    for size in _LEAF_SIZES:
        calls[f"SciPy:{size}"] = partial(scipy.spatial.cKDTree, points, size, balanced_tree=False)
        calls[f"pykdtree:{size}"] = partial(pykdtree.kdtree.KDTree, points, size)
        calls[f"napf:{size}"] = partial(napf.KDT, points, leaf_size=size, nthread=thread_count)
        calls[f"flannrust:{size}"] = partial(flannrust.KDTree, points, leaf_size=size, threads=thread_count)
    return calls


def build_trees(points: np.ndarray, thread_count: int) -> dict[str, Any]:
    return {name: build() for name, build in create_build_calls(points, thread_count).items()}


def create_query_calls(trees: dict[str, Any], queries: np.ndarray, k: int, thread_count: int) -> dict[str, Call]:
    def create_call(name: str, tree: Any) -> Call:
        if name.startswith("napf"):
            return partial(tree.knn_search, queries, k, nthread=thread_count)
        options = {"workers": thread_count} if name.startswith(("SciPy", "flannrust")) else {}
        return partial(tree.query, queries, k, **options)

    return {name: create_call(name, tree) for name, tree in trees.items()}


def check_distances(result: Any, peer_result: Any, peer_name: str) -> None:
    """Ids differ at ties. Some peers compute in float32, and some return squares."""
    distances = np.reshape(peer_result[0], np.shape(result[0])).astype(np.float64)
    distances = np.sqrt(distances) if peer_name.startswith(("napf", "flannrust")) else distances
    tolerance = 1e-12 if peer_name.startswith("SciPy") else 1e-5
    np.testing.assert_allclose(result[0], distances, rtol=tolerance, err_msg=peer_name)


def check_close(result: Any, peer_result: Any, peer_name: str) -> None:
    np.testing.assert_allclose(result, peer_result, rtol=1e-9, err_msg=peer_name)


def check_lists(result: Any, peer_result: Any, peer_name: str) -> None:
    is_nested = len(result) and isinstance(result[0], list)
    assert list(result) == (list(map(sorted, peer_result)) if is_nested else sorted(peer_result)), peer_name


def check_length(result: Any, peer_result: Any, peer_name: str) -> None:
    """Peers differ on a few pairs at exactly the radius."""
    np.testing.assert_allclose(len(result), len(peer_result), rtol=1e-4, err_msg=peer_name)
