"""Predict one output from weighted neighbors: a class by their vote, or a number by their mean."""

from typing import NamedTuple

import numpy as np

from kdnn._kernels.voting import compute_means, count_votes
from kdnn._learning.weighting import WeightedNeighbors
from kdnn._neighborhoods import expand_row_indices
from kdnn._parallel.worker_pool import get_threads
from kdnn._validation import as_contiguous

TIE_RULES = ("first", "nearest")

_NO_LABELS, _NO_PROBABILITIES, _NO_MEANS = np.zeros(0, np.int64), np.zeros((0, 0)), np.zeros(0)


class WeightedVote(NamedTuple):
    labels: np.ndarray  # the class index of each training row
    class_weights: np.ndarray
    ties: str = "first"

    def _count_votes(
        self, neighbors: WeightedNeighbors, running_argmax: np.ndarray, probabilities: np.ndarray, workers: int | None
    ) -> np.ndarray:
        winners = np.empty(len(neighbors.offsets) - 1, np.int64)
        labels, class_weights = as_contiguous(self.labels, np.int64), as_contiguous(self.class_weights, np.float64)
        arguments = *neighbors[:3], labels, class_weights, self.ties == "nearest", winners, running_argmax
        count_votes(get_threads(workers, len(winners)), len(winners), *arguments, probabilities)
        return winners

    def predict(self, neighbors: WeightedNeighbors, workers: int | None = None) -> np.ndarray:
        """Return each query's class index, or NO_CLASS if it has no neighbor."""
        winners = self._count_votes(neighbors, _NO_LABELS, _NO_PROBABILITIES, workers)
        if neighbors.has_negative_weights:
            # As in scikit-learn: the largest positive total wins, or else the first class.
            rows, labels = expand_row_indices(neighbors.offsets), self.labels[neighbors.ids]
            totals = np.zeros((len(winners), len(self.class_weights)))
            np.add.at(totals, (rows, labels), neighbors.weights * self.class_weights[labels])
            signed_rows = rows[neighbors.weights < 0]
            winners[signed_rows] = np.maximum(totals, 0).argmax(axis=1)[signed_rows]
        return winners

    def predict_prefixes(self, neighbors: WeightedNeighbors, workers: int | None = None) -> np.ndarray:
        """Return the prediction after each neighbor."""
        running_argmax = np.empty_like(neighbors.ids)
        self._count_votes(neighbors, running_argmax, _NO_PROBABILITIES, workers)
        return running_argmax

    def predict_probabilities(self, neighbors: WeightedNeighbors, workers: int | None = None) -> np.ndarray:
        probabilities = np.zeros((len(neighbors.offsets) - 1, len(self.class_weights)))
        self._count_votes(neighbors, _NO_LABELS, probabilities, workers)
        return probabilities


class WeightedMean(NamedTuple):
    targets: np.ndarray

    def _compute_means(self, neighbors: WeightedNeighbors, running: np.ndarray, workers: int | None) -> np.ndarray:
        means, targets = np.empty(len(neighbors.offsets) - 1), as_contiguous(self.targets, np.float64)
        compute_means(get_threads(workers, len(means)), len(means), *neighbors[:3], targets, means, running)
        return means

    def predict(self, neighbors: WeightedNeighbors, workers: int | None = None) -> np.ndarray:
        """Return each query's mean, or NaN if it has no neighbor."""
        return self._compute_means(neighbors, _NO_MEANS, workers)

    def predict_prefixes(self, neighbors: WeightedNeighbors, workers: int | None = None) -> np.ndarray:
        running_means = np.empty(len(neighbors.ids))
        self._compute_means(neighbors, running_means, workers)
        return running_means


type Aggregator = WeightedVote | WeightedMean
