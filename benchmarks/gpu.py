"""The GPU tree, with the data on the device and the build included. jztree and CuPy are compared if installed."""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kdnn.gpu
from benchmarks.datasets import generate_uniform, load_points, split_rows
from benchmarks.machine import describe_machine
from benchmarks.report import Results, append_means, format_duration, format_table
from benchmarks.timing import Call, measure_best_times

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_MAX_CUPY_POINT_COUNT = 10**6


def _search_with_kdnn(points: torch.Tensor, queries: torch.Tensor, k: int) -> Any:
    result = kdnn.gpu.KDTree(points).query(queries, k)
    torch.cuda.synchronize()
    return result


def _search_with_jztree(points: Any, queries: Any, k: int) -> Any:
    import jax
    import jztree

    return jax.block_until_ready(jztree.knn.knn.jit(points, k=k, part_query=queries))


def _search_with_cupy(points: Any, queries: Any, k: int) -> Any:
    from cupyx.scipy.spatial import KDTree

    result = KDTree(points).query(queries, k)
    points.device.synchronize()
    return result


def _iterate_peer_calls(points: np.ndarray, queries: np.ndarray, k: int) -> Iterator[tuple[str, Call]]:
    if importlib.util.find_spec("jztree"):
        arrays = map(importlib.import_module("jax.numpy").asarray, (points, queries))
        yield "jztree", partial(_search_with_jztree, *arrays, k)
    if importlib.util.find_spec("cupy") and len(points) <= _MAX_CUPY_POINT_COUNT:
        yield "CuPy", partial(_search_with_cupy, *map(importlib.import_module("cupy").asarray, (points, queries)), k)


def _compare_searches(points: np.ndarray, queries: np.ndarray, k: int) -> list[Any]:
    def search_on_cpu() -> Any:
        return kdnn.KDTree(points).query(queries, k)

    call = partial(_search_with_kdnn, torch.from_numpy(points).cuda(), torch.from_numpy(queries).cuda(), k)
    expected, peer_calls = search_on_cpu(), {}
    for tensor, array in zip(call(), expected, strict=True):
        assert np.array_equal(tensor.cpu().numpy(), array)
    for name, peer_call in _iterate_peer_calls(points, queries, k):
        try:
            distances = torch.from_dlpack(peer_call()[0]).cpu().numpy().reshape(expected[0].shape)
        except RuntimeError as error:
            print(f"{name} failed: {str(error)[:200]}")
            continue
        np.testing.assert_allclose(distances[::100], expected[0][::100], rtol=1e-4, atol=1e-6, err_msg=name)
        peer_calls[name] = peer_call
    seconds, *peer_times = measure_best_times(call, search_on_cpu, *peer_calls.values())
    ratios = {name: each / seconds for name, each in zip(["CPU", *peer_calls], peer_times, strict=True)}
    return [format_duration(seconds), *(ratios.get(name, "") for name in ("jztree", "CuPy", "CPU"))]


def run_section(directory: Path | None) -> Results:
    sets = {name: split_rows(each) for name, each in load_points(directory, "kitti_000000", "airborne_city").items()}
    for power in 5, 6, 7:
        sets[f"uniform 1e{power}"] = [generate_uniform(10**power, 3, seed, np.float32) for seed in (0, 1)]
    rows = [[name, k, *_compare_searches(*arrays, k)] for name, arrays in sets.items() for k in (1, 10, 30)]
    table = format_table(["Set", "k", "kdnn.gpu", "jztree", "CuPy", "kdnn on every core"], append_means(rows))
    yield "gpu", f"{torch.cuda.get_device_name()}, {describe_machine('torch triton jztree jax')}\n\n{table}"
