"""k-NN in which all rows at the k-th distance share the vote, so that no order of the rows is preferred.

Identical training rows are merged into one point with a count, which keeps tables with few distinct values fast.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kdnn._kernels.weighting import TIE_TOLERANCE, WEIGHTINGS, compute_losses, compute_shared_weights, equalize_ties
from kdnn._learning.embeddings import Embedding
from kdnn._learning.row_order import compute_row_hashes
from kdnn._learning.searcher import build_tree_searcher
from kdnn._learning.weighting import WeightedNeighbors
from kdnn._neighborhoods import Neighborhoods, expand_row_indices, filter_entries, from_matrices, replace_rows
from kdnn._parallel.worker_pool import get_threads
from kdnn._search.radius import NEAREST_FIRST
from kdnn._utils.ranges import iterate_slices

_NO_CLASS_WEIGHTS = np.zeros(0)
_ENTRIES_PER_BATCH, _FIRST_BATCH_LENGTH, _MAX_GROWTH_FACTOR = 1 << 20, 1 << 10, 8


class SharedVote(NamedTuple):
    """The neighbors of some queries. Their ids are groups of `MergedIndex`."""

    neighbors: WeightedNeighbors
    distances: np.ndarray
    voter_counts: np.ndarray  # by query: the leading entries that are within the k-th distance


class MergedIndex:
    """A group is the training rows with one point and, if `class_weights` is given, one class."""

    def __init__(
        self,
        points: np.ndarray,
        targets: np.ndarray,
        class_weights: np.ndarray | None,
        embedding: Embedding,
        workers: int | None,
    ) -> None:
        self.targets, self.class_weights, self.workers = targets, class_weights, workers
        self.row_groups, first_rows = self._merge_rows(points)
        self.group_counts = np.bincount(self.row_groups).astype(np.float64)
        if class_weights is None:
            self.group_targets = np.bincount(self.row_groups, targets) / self.group_counts
        else:
            self.group_targets = targets[first_rows].astype(np.int64)
        self.searcher = build_tree_searcher(embedding, points[first_rows], workers)

    def _merge_rows(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return each row's group and one row of each group."""
        blocks = [points] if self.class_weights is None else [points, self.targets[:, None]]
        hashes = compute_row_hashes(blocks, len(points), self.workers)
        sorted_hashes = np.sort(hashes)
        is_first = np.append(True, sorted_hashes[1:] != sorted_hashes[:-1])
        if is_first.all():
            return np.arange(len(points)), slice(None)
        order, repeats = np.argsort(hashes), np.flatnonzero(~is_first)
        for step in iterate_slices(len(repeats), _ENTRIES_PER_BATCH // points.shape[1] + 1):
            rows, previous_rows = order[repeats[step]], order[repeats[step] - 1]
            for block in blocks:
                is_first[repeats[step]] |= (block.take(rows, 0) != block.take(previous_rows, 0)).any(axis=1)
        row_groups = np.empty(len(points), np.int64)
        row_groups[order] = np.cumsum(is_first) - 1
        return row_groups, order[is_first]

    def _search_with_ties(self, queries: np.ndarray, k: int) -> Neighborhoods:
        """Return every group up to the k-th row's distance, and the distance of the row after that."""
        group_count = min(k + 1 + k // 4, len(self.group_counts))
        distances, ids = self.searcher.find_nearest(queries, group_count, self.workers)
        lists = from_matrices(distances, ids)
        # Only these rows can have a tie, since k groups hold at least k rows.
        rows = np.flatnonzero(distances[:, -1] <= distances[:, min(k, group_count) - 1] * (1 + TIE_TOLERANCE))
        if len(rows) and group_count < len(self.group_counts):
            last_ranks = (self.group_counts[ids[rows]].cumsum(axis=1) >= k).argmax(axis=1)
            radii = distances[rows, last_ranks] * (1 + TIE_TOLERANCE)
            is_incomplete = distances[rows, -1] <= radii
            if is_incomplete.any():
                rows, radii = rows[is_incomplete], radii[is_incomplete]
                lists = replace_rows(
                    lists, rows, self.searcher.find_within(queries[rows], radii, NEAREST_FIRST, self.workers)
                )
        equalize_ties(get_threads(self.workers, len(lists)), len(lists), lists.offsets, lists.distances)
        return lists

    def _iterate_lists(self, queries: np.ndarray, k: int) -> Iterator[tuple[slice, Neighborhoods]]:
        """The number of ties in each batch sets the length of the next."""
        start, length = 0, min(_FIRST_BATCH_LENGTH, _ENTRIES_PER_BATCH // k + 1)
        while start < len(queries):
            rows = slice(start, start + length)
            lists = self._search_with_ties(queries[rows], k)
            yield rows, lists
            start += length
            length = min(length * _ENTRIES_PER_BATCH // len(lists.ids) + 1, _MAX_GROWTH_FACTOR * length)

    def iterate_votes(self, queries: np.ndarray, k: int, weighting: str) -> Iterator[tuple[slice, SharedVote]]:
        for rows, lists in self._iterate_lists(queries, k):
            weights, voter_counts = np.zeros(len(lists.ids)), np.empty(len(lists), np.int64)
            arguments = lists.offsets, lists.distances, self.group_counts[lists.ids], k, WEIGHTINGS.index(weighting)
            compute_shared_weights(get_threads(self.workers, len(lists)), len(lists), *arguments, weights, voter_counts)
            yield rows, SharedVote(WeightedNeighbors(lists.offsets, lists.ids, weights), lists.distances, voter_counts)

    def compute_leave_one_out_losses(
        self, training_rows: np.ndarray, points: np.ndarray, ks: Sequence[int], weightings: Sequence[str]
    ) -> np.ndarray:
        """Predict some training rows, whose points are given, from the others. See `compute_losses` for the result."""
        losses = np.empty((len(training_rows), len(ks), len(weightings), 2))
        grid = np.array(ks, np.int64), np.array(list(map(WEIGHTINGS.index, weightings)), np.int64)
        class_weights = _NO_CLASS_WEIGHTS if self.class_weights is None else self.class_weights
        for rows, lists in self._iterate_lists(points, max(ks) + 1):
            true_targets, query_indices = (
                self.targets[training_rows[rows]].astype(np.float64),
                expand_row_indices(lists.offsets),
            )
            counts, targets = self.group_counts[lists.ids], self.group_targets[lists.ids].astype(np.float64, copy=False)
            entries = np.flatnonzero(lists.ids == self.row_groups[training_rows[rows]][query_indices])
            counts[entries] -= 1
            if self.class_weights is None:
                targets[entries] += (targets[entries] - true_targets[query_indices[entries]]) / np.maximum(
                    counts[entries], 1
                )
            is_kept = counts > 0
            lists = filter_entries(lists, is_kept)
            arguments = lists.offsets, lists.distances, counts[is_kept], targets[is_kept], true_targets, class_weights
            compute_losses(get_threads(self.workers, len(lists)), len(lists), *arguments, *grid, losses[rows])
        return losses
