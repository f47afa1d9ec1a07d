"""What an engine is, and the search that it is given."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kdnn._kernels.collectors.nearest import NeighborOutput
from kdnn._kernels.parallel.tasks import Threads
from kdnn._kernels.traversal.single_query import search_queries
from kdnn._search.query_batch import QueryBatch
from kdnn._tree.index import Index


@dataclass(slots=True)
class Search:
    """One batch of queries, with the collector of its results."""

    index: Index
    batch: QueryBatch
    mask: np.ndarray
    threads: Threads
    traversal: Any  # a DepthFirstTraversal or a RangeTraversal
    collector: Any
    output: NeighborOutput | None = None  # the collector's, in a k-NN search

    @property
    def k(self) -> int:
        return self.output.k if self.output else 0

    def run_traversal(self, traversal: Any, batch: QueryBatch) -> int:
        """Return the number of leaves visited."""
        tree, queries = self.index.tree, batch.to_arrays()
        return search_queries(
            self.threads, batch.size, tree, batch.metric, traversal, self.collector, self.mask, queries, 1
        )


class Engine(Protocol):
    """Every engine gives the same exact results."""

    def is_supported(self, search: Search) -> bool: ...

    def estimate_cost(self, search: Search, cost_to_beat: float) -> float:
        """Return the nanoseconds per query on one thread. Above `cost_to_beat`, any larger value will do.

        This may search for a sample of the queries, and leave incomplete results in their rows.
        """

    def run_search(self, search: Search) -> None: ...
