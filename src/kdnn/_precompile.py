"""Compile ahead of time: processes run each kind of call on a little data, which fills the cache.

The build hook uses it to put object files in the wheel.
"""

import functools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kdnn._kernels.compiler import cache, compiler_process
from kdnn._parallel.thread_count import count_usable_cores
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import weighted_sums
from kdnn._search.query_batch import split_queries
from kdnn._validation import as_real, get_storage_type
from kdnn.kdtree import KDTree, read_index

type Call = Callable[[], Any]

_POINTS = np.random.default_rng(0).random((512, 2)) / 2
# A compiler process takes about 300 MB.
_MAX_PROCESS_COUNT = 8
# PYTHONPATH cannot carry the search path: pip's build environment edits it at start-up.
_PROGRAM = """
import sys
sys.path[:] = {search_path!r}
from kdnn._precompile import run_job
for job in sys.argv[1:]:
    run_job(job)
"""


def _create_tree(dtype: str, is_periodic: bool) -> KDTree:
    return KDTree(_POINTS.astype(dtype), boxsize=1 if is_periodic else None, workers=1)


def _iterate_nearest_calls(tree: KDTree, p: float) -> Iterator[Call]:
    yield functools.partial(tree.query, _POINTS, 1, p=p)
    for k in 1, 20:
        for algorithm in "tree", "scan":
            yield functools.partial(tree.query, _POINTS[:2], k, p=p, algorithm=algorithm)
    yield functools.partial(tree.query_self, 1, p)


def _iterate_within_calls(tree: KDTree, p: float) -> Iterator[Call]:
    for algorithm in "tree", "scan":
        yield functools.partial(tree.query_within, _POINTS, 0.1, p, algorithm=algorithm)


def _iterate_radius_calls(tree: KDTree, p: float) -> Iterator[Call]:
    yield from _iterate_within_calls(tree, p)
    yield functools.partial(tree.query_pairs, 0.1, p)
    yield functools.partial(tree.sparse_distance_matrix, tree, 0.1, p, "ndarray")
    yield functools.partial(tree.count_neighbors, tree, [0.1, 0.2], p)


def _iterate_other_calls(tree: KDTree, p: float) -> Iterator[Call]:
    from kdnn._kernels.traversal.foreign_call import SLOT_SIZE, bind_search

    for k in 1, 20:
        yield functools.partial(tree.query, _POINTS[:2], k, p=p, max_leaves=1)
    options = weighted_sums.DensityOptions("gaussian", 0.1, -math.inf, 0.0, False, p, 1)
    yield functools.partial(read_index, tree, weighted_sums.compute_log_kernel_sums, _POINTS, None, options)
    yield lambda: read_index(
        tree, lambda index: bind_search(np.zeros(SLOT_SIZE, np.int64), index.tree, index.get_metric(p), 0, True)
    )
    yield functools.partial(tree.query_box, _POINTS[0], _POINTS[0])
    # The check for distances that underflow.
    yield functools.partial(read_index, tree, split_queries, np.full((1, 2), 1e-300), 2, get_threads(1))
    for count in 2, 1, len(_POINTS):
        yield lambda count=count: tree.remove(tree.insert(tree.points(range(count))))  # type: ignore[misc]


def _iterate_learning_calls(tree: KDTree, p: float) -> Iterator[Call]:
    from kdnn._kernels.voting import compute_mean_reachability
    from kdnn._learning import aggregation, embeddings, metric_learning, tied_search, weighting

    result, labels = tree.query(_POINTS, 2), np.arange(len(_POINTS)) % 2
    neighbors, means = weighting.weigh_nearest("distance", *result, 2, 1), np.zeros(len(_POINTS))
    yield functools.partial(aggregation.WeightedVote(labels, np.ones(2)).predict, neighbors)
    yield functools.partial(aggregation.WeightedMean(means).predict, neighbors)
    yield functools.partial(compute_mean_reachability, get_threads(1), 0, *result, means, means)
    for source_dtype in "float64", "float32":
        for dtype in "float64", "float32":
            yield functools.partial(embeddings.CosineEmbedding(dtype=dtype).map_rows, _POINTS.astype(source_dtype))
    yield functools.partial(embeddings.LinearEmbedding(2, 0, np.eye(2)).map_rows, _POINTS)
    index = tied_search.MergedIndex(_POINTS, labels, np.ones(2), embeddings.Embedding(p), 1)
    yield from _iterate_within_calls(tree, p)
    yield lambda: list(index.iterate_votes(_POINTS, 1, "uniform"))
    yield functools.partial(index.compute_leave_one_out_losses, np.arange(2), _POINTS[:2], [1], ["uniform"])
    task = metric_learning.Task(np.ones(2), np.arange(2), 1)
    yield functools.partial(metric_learning.learn_scaling, _POINTS, labels, task, p, False)


_CALL_GROUPS = {
    "nearest": _iterate_nearest_calls,
    "radius": _iterate_radius_calls,
    "other": _iterate_other_calls,
    "learning": _iterate_learning_calls,
}


def list_jobs(dtypes: Iterable[Any], ps: Iterable[float], is_periodic: bool, groups: Iterable[str]) -> list[str]:
    names, ps = [get_storage_type(np.dtype(dtype)).name for dtype in dtypes], [as_real(p, "p", 1) for p in ps]
    return [f"{group},{name},{p},{int(is_periodic)}" for group in groups for p in ps for name in names]


def list_default_jobs() -> list[str]:
    """Return the jobs whose kernels an installation includes."""
    dtypes = "float64", "float32"
    return [
        *list_jobs(dtypes, [2], False, ["nearest", "radius", "other"]),
        *list_jobs(dtypes, [1, math.inf], False, ["nearest"]),
        *list_jobs(dtypes[:1], [1], False, ["learning"]),
    ]


def run_job(job: str) -> None:
    """A job is a group of calls with its arguments, or the path of an object file whose signature is to be compiled."""
    if job.endswith(cache.OBJECT_SUFFIX):
        cache.compile_into_cache(cache.read_signature(Path(job)))
        return
    group, dtype, p, is_periodic = job.split(",")
    for call in _CALL_GROUPS[group](_create_tree(dtype, is_periodic == "1"), float(p)):
        call()


def run_jobs(jobs: list[str], **environment: str) -> None:
    process_count = min(count_usable_cores(), _MAX_PROCESS_COUNT, len(jobs))
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_DISABLE_JIT"} | environment
    environment |= {compiler_process.IN_PROCESS_VARIABLE: "1"}
    command = [sys.executable, "-P", "-c", _PROGRAM.format(search_path=list(map(str, sys.path)))]
    processes = []
    try:
        for index in range(process_count):
            processes.append(subprocess.Popen([*command, *jobs[index::process_count]], env=environment))
        if any([process.wait() for process in processes]):  # noqa: C419
            raise RuntimeError("A compiler process failed. Its error is printed above.")
    finally:
        for process in processes:
            process.kill()


def compile_kernels(
    dtypes: Iterable[Any] = ("float64", "float32"), ps: Iterable[float] = (2,), periodic: bool = False
) -> None:
    """Compile every search for some types and distances into the user's cache, so that no later process waits.

    An installation already includes k-NN for p = 1, 2 and infinity, and all other searches for p = 2.

    Parameters
    ----------
    dtypes : iterable of data types
        The types of the points.
    ps : iterable of float
        The Minkowski distances. All other than 1, 2 and infinity share their code.
    periodic : bool
        Also compile for trees with a `boxsize`.

    Raises
    ------
    ValueError
        If a p is below 1.
    RuntimeError
        If a compiler process fails.
    """
    dtypes, ps = list(dtypes), list(ps)
    jobs = [
        job
        for is_periodic in {False, periodic}
        for job in list_jobs(dtypes, ps, is_periodic, ["nearest", "radius", "other"])
    ]
    run_jobs([*jobs, *list_jobs(["float64"], [2], False, ["learning"])])
