"""Which engine is chosen, and that each does its own work."""

import numpy as np
import pytest
from support import oracle

from kdnn import KDTree
from kdnn._search import nearest
from kdnn._search.engines import scan, selection, traversal

ENGINE_NAMES = {
    selection.TRAVERSAL_ENGINE: "traversal",
    selection.PACKET_ENGINE: "packet",
    selection.SCAN_ENGINE: "scan",
}


def record_results(monkeypatch, module, name):
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: results.append(function(*arguments)) or results[-1])
    return results


@pytest.mark.parametrize(
    ("shape", "query_count", "k", "expected"),
    [
        ((20_000, 3), 5000, 1, "packet"),
        ((20_000, 3), 5000, 10, "packet"),
        ((300_000, 3), 300, 10, "traversal"),
        ((20_000, 3), 500, 500, "traversal"),
        ((50_000, 6), 20_000, 5, "packet"),
        ((20_000, 64), 500, 10, "scan"),
        ((5000, 700), 50, 10, "scan"),
        ((5000, 64), 200, 4000, "traversal"),
    ],
)
def test_the_expected_engine_is_chosen(monkeypatch, rng, shape, query_count, k, expected):
    engines = record_results(monkeypatch, nearest, "select_engine")
    KDTree(rng.random(shape)).query(rng.random((query_count, shape[1])), k)
    assert [ENGINE_NAMES[engine] for engine in engines] == [expected]


def test_an_earlier_batch_does_not_affect_the_choice(monkeypatch, rng):
    centers = 100 * rng.normal(size=(3000, 48))
    points = centers[rng.integers(0, 3000, 60_000)] + rng.normal(size=(60_000, 48))
    tree, engines = KDTree(points), record_results(monkeypatch, nearest, "select_engine")
    for queries in 1000 * rng.normal(size=(100, 48)), points[:100], np.zeros((100, 48)) + rng.random((100, 1)):
        tree.query(queries)
    assert [ENGINE_NAMES[engine] for engine in engines[1:]] == ["traversal", "scan"]


@pytest.mark.parametrize("kind", ["uniform", "large offset", "mixed scales", "tiny", "outliers"])
@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_packets_rarely_fall_back(monkeypatch, rng, kind, p):
    results = record_results(monkeypatch, traversal, "run_packets")
    KDTree(oracle.KINDS[kind](rng, 5000, 3)).query(oracle.KINDS[kind](rng, 2000, 3), 5, p=p)
    assert len(results) == 1 and len(results[0][1]) <= 100


@pytest.mark.parametrize("kind", ["uniform", "large offset", "tiny", "outliers"])
@pytest.mark.parametrize(("k", "max_leaf_count"), [(5, 12), (40, 60)])
def test_the_scan_filters_out_most_leaves(monkeypatch, rng, kind, k, max_leaf_count):
    traversals = record_results(monkeypatch, scan, "_filter_batch")
    points, queries = oracle.KINDS[kind](rng, 20_000, 30), oracle.KINDS[kind](rng, 99, 30)
    KDTree(points, workers=1).query(queries, k, algorithm="scan")
    assert len(traversals) == 1 and 0 < np.median(traversals[0].lengths) <= max_leaf_count
