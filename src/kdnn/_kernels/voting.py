"""Weighted votes and means over CSR lists of neighbors, nearest first.

Each kernel can also write its result after every neighbor, which is the result for each smaller k. Empty `weights`
stand for equal ones, and an empty output is not written.
"""

import numpy as np

from kdnn._kernels.compiler.decorators import MethodTuple, inline_function, jit_methods
from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import allocate, free, get_pointer

NO_CLASS = -1


@jit_methods
class VoteCounter(MethodTuple):
    """Counts one query's votes. If all of their weights are 0, each counts as 1."""

    totals: Pointer  # by class, as are the next two
    vote_counts: Pointer
    tiebreaks: Pointer
    class_weights: Pointer
    nearest_wins: bool

    def count_entries(
        self, labels: Pointer, weights: Pointer, count: int, running_argmax: Pointer
    ) -> tuple[int, float]:
        """Return the winner and the sum of `totals`, and write the winner after each entry."""
        winner, total_weight, has_weight = NO_CLASS, 0.0, False
        for entry in range(count):
            label = labels[entry]
            weight = weights[entry] * self.class_weights[label] if self.class_weights[label] else 0.0
            if not self.vote_counts[label]:
                self.tiebreaks[label] = entry if self.nearest_wins else label
            self.totals[label] += weight
            self.vote_counts[label] += 1.0
            total_weight += weight
            has_weight |= weight != 0
            winner = label if winner == NO_CLASS else winner
            # For weights of 0 or more, only the class that gained a vote can become the winner.
            scores = self.totals if has_weight else self.vote_counts
            wins_tie = (scores[label] == scores[winner]) & (self.tiebreaks[label] < self.tiebreaks[winner])
            winner = label if (scores[label] > scores[winner]) | wins_tie else winner
            running_argmax[entry] = winner
        if has_weight:
            return winner, total_weight
        for entry in range(count):
            self.totals[labels[entry]] = self.vote_counts[labels[entry]]
        return winner, float(count)

    def clear_class(self, label: int) -> None:
        self.totals[label] = self.vote_counts[label] = 0.0


@inline_function
def create_vote_counter(class_weights: np.ndarray, nearest_wins: bool) -> VoteCounter:
    """The caller frees `totals`."""
    class_count = class_weights.size
    totals = allocate(np.float64, 3 * class_count)
    for index in range(2 * class_count):
        totals[index] = 0.0
    vote_counts, tiebreaks = get_pointer(totals, class_count), get_pointer(totals, 2 * class_count)
    return VoteCounter(totals, vote_counts, tiebreaks, get_pointer(class_weights, 0), nearest_wins)


@inline_function
def find_max_length(offsets: np.ndarray, start: int, stop: int) -> int:
    max_length = 0
    for row in range(start, stop):
        max_length = max(max_length, offsets[row + 1] - offsets[row])
    return max_length


@parallel_kernel
def count_votes(
    start: int,
    stop: int,
    control: int,
    offsets: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    class_weights: np.ndarray,
    nearest_wins: bool,
    winners: np.ndarray,
    running_argmax: np.ndarray,
    probabilities: np.ndarray,
) -> int:
    """`probabilities` must start as zeros."""
    counter, max_length = create_vote_counter(class_weights, nearest_wins), find_max_length(offsets, start, stop)
    row_labels, ones = allocate(np.int64, 2 * max_length), allocate(np.float64, max_length)
    for entry in range(max_length):
        ones[entry] = 1.0
    for row in range(start, stop):
        offset, count = offsets[row], offsets[row + 1] - offsets[row]
        for entry in range(count):
            row_labels[entry] = get_pointer(labels, 0)[get_pointer(ids, offset)[entry]]
        row_weights = get_pointer(weights, offset) if weights.size else ones
        prefixes = get_pointer(running_argmax, offset) if running_argmax.size else get_pointer(row_labels, max_length)
        winners[row], total_weight = counter.count_entries(row_labels, row_weights, count, prefixes)
        for entry in range(count):
            label = row_labels[entry]
            if probabilities.size and counter.vote_counts[label]:
                probabilities[row, label] = counter.totals[label] / total_weight
            counter.clear_class(label)
    free(counter.totals)
    free(row_labels)
    free(ones)
    return 0


@parallel_kernel
def compute_means(
    start: int,
    stop: int,
    control: int,
    offsets: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    means: np.ndarray,
    running_means: np.ndarray,
) -> int:
    """The mean of an empty list is NaN."""
    for row in range(start, stop):
        total = total_weight = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            weight = get_pointer(weights, 0)[entry] if weights.size else 1.0
            total += weight * get_pointer(targets, 0)[get_pointer(ids, 0)[entry]]
            total_weight += weight
            if running_means.size:
                get_pointer(running_means, 0)[entry] = total / total_weight
        means[row] = total / total_weight
    return 0


@parallel_kernel
def compute_mean_reachability(
    start: int,
    stop: int,
    control: int,
    distances: np.ndarray,
    ids: np.ndarray,
    kth_distances: np.ndarray,
    means: np.ndarray,
) -> int:
    """Write each row's mean of max(distance, the neighbor's k-th distance), for the local outlier factor."""
    k = ids.shape[1]
    for row in range(start, stop):
        total = 0.0
        for entry in range(row * k, (row + 1) * k):
            total += max(get_pointer(distances, 0)[entry], get_pointer(kth_distances, 0)[get_pointer(ids, 0)[entry]])
        means[row] = total / k
    return 0
