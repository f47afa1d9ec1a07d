"""The steps in docs/architecture.md for adding a metric or a collector are sufficient."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import extensions, oracle

from kdnn import KDTree
from kdnn._learning.searcher import build_tree_searcher
from kdnn._parallel.worker_pool import get_threads
from kdnn._search import query_batch, radius
from kdnn._search.engines.protocol import Search
from kdnn._tree.index import Index


def test_a_new_embedding_serves_both_kinds_of_search(rng):
    points, queries = rng.random((2, 300, 3))
    searcher = build_tree_searcher(extensions.HellingerEmbedding(), points, 1)
    distances, ids = oracle.query_nearest(np.sqrt(points), np.sqrt(queries), 4)
    oracle.assert_same(searcher.find_nearest(queries, 4, 1), (distances / 2, ids))
    neighborhoods = searcher.find_within(queries, distances[:, -1] / 2, radius.NEAREST_FIRST, 1)
    oracle.assert_same((neighborhoods.distances, neighborhoods.ids), (distances / 2, ids))


def test_a_new_metric_serves_both_kinds_of_search(rng, monkeypatch):
    monkeypatch.setattr(Index, "get_metric", lambda index, p: extensions.SumOfCubes(index.periods))
    points, queries = rng.random((2, 300, 3))
    tree, sums = KDTree(points), oracle.compute_distances(points, queries, 3)[0]
    distances, ids = tree.query(queries, 4, p=3)
    assert_array_equal(ids, sums.argsort()[:, :4])
    assert_allclose(distances, np.sort(sums)[:, :4])
    assert_array_equal(tree.query_within(queries, distances[:, -1], p=3).ids, ids.ravel())


def test_a_new_collector_runs_in_the_range_traversal(rng):
    points, queries = rng.random((2, 300, 3))
    threads, id_sums = get_threads(2), np.zeros(300, np.int64)
    index, collector = (
        Index.build(points, None, threads),
        extensions.IdSumCollector(query_batch.make_bounds(0.3), id_sums),
    )
    (batch,) = query_batch.split_queries(index, queries, 2, threads)
    search = Search(index, batch, query_batch.NO_MASK, threads, query_batch.RANGE_TRAVERSAL, collector)
    search.run_traversal(search.traversal, batch)
    assert_array_equal(id_sums, [ids.sum() for ids, _ in oracle.query_within(points, queries, 0.3)])
