"""The weights of neighbors, also where all rows at the k-th distance share the last votes.

Lists are in CSR form and nearest first. With ties, an entry stands for `counts[entry]` identical rows.
"""

import math

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, jit_function
from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.protocols import Pointer
from kdnn._kernels.simd.memory import allocate, free, get_pointer
from kdnn._kernels.voting import create_vote_counter, find_max_length

WEIGHTINGS = ("uniform", "distance", "gaussian", "triangular", "epanechnikov")
# The weightings from this index on are kernels: functions of the distance divided by a bandwidth.
FIRST_KERNEL = 2
# Distances that differ by less are tied. Scaling the columns rounds equal differences unequally.
TIE_TOLERANCE = 1e-9

_UNIFORM, _DISTANCE, _GAUSSIAN, _TRIANGULAR = range(4)


@inline_function
def _evaluate_kernel(weighting: int, ratio: float) -> float:
    if weighting == _GAUSSIAN:
        return math.exp(-ratio * ratio / 2)
    return 1 - ratio if weighting == _TRIANGULAR else 1 - ratio * ratio


@jit_function
def _apply_weighting(weighting: int, distances: Pointer, count: int, bandwidth: float, weights: Pointer) -> None:
    """Multiply `weights`. They stay as they are if the weighting would make all of them 0."""
    if weighting == _UNIFORM or not count:
        return
    if weighting == _DISTANCE:
        # Neighbors at distance 0 share the whole vote.
        has_exact_match = 1 / distances[0] == math.inf
        for entry in range(count):
            inverse = 1 / distances[entry]
            weights[entry] *= (1.0 if inverse == math.inf else 0.0) if has_exact_match else inverse
    elif bandwidth > 0 and _evaluate_kernel(weighting, distances[0] / bandwidth) > 0:
        for entry in range(count):
            weights[entry] *= _evaluate_kernel(weighting, distances[entry] / bandwidth)


@parallel_kernel
def compute_weights(
    start: int,
    stop: int,
    control: int,
    offsets: np.ndarray,
    distances: np.ndarray,
    bandwidths: np.ndarray,
    weighting: int,
    weights: np.ndarray,
) -> int:
    for row in range(start, stop):
        offset, count = offsets[row], offsets[row + 1] - offsets[row]
        for entry in range(count):
            get_pointer(weights, offset)[entry] = 1.0
        _apply_weighting(
            weighting, get_pointer(distances, offset), count, bandwidths[row], get_pointer(weights, offset)
        )
    return 0


@parallel_kernel
def equalize_ties(start: int, stop: int, control: int, offsets: np.ndarray, distances: np.ndarray) -> int:
    """Give each run of tied entries the distance of its first."""
    for row in range(start, stop):
        for entry in range(offsets[row] + 1, offsets[row + 1]):
            if distances[entry] <= distances[entry - 1] * (1 + TIE_TOLERANCE):
                distances[entry] = distances[entry - 1]
    return 0


@jit_function
def _share_votes(distances: Pointer, counts: Pointer, length: int, k: int, votes: Pointer) -> tuple[int, float]:
    """Write each entry's part of k votes. Return the number of entries that vote, and the (k + 1)-th distance."""
    tie_start = tie_stop = 0
    nearer_count = tied_count = 0.0
    while tie_stop < length and nearer_count + tied_count < k:
        nearer_count += tied_count
        tie_start, tied_count = tie_stop, 0.0
        while tie_stop < length and distances[tie_stop] == distances[tie_start]:
            votes[tie_stop] = counts[tie_stop]
            tied_count += counts[tie_stop]
            tie_stop += 1
    if nearer_count + tied_count <= k:
        return tie_stop, distances[min(tie_stop, length - 1)]
    for entry in range(tie_start, tie_stop):
        votes[entry] = counts[entry] * (k - nearer_count) / tied_count
    return tie_stop, distances[tie_start]


@parallel_kernel
def compute_shared_weights(
    start: int,
    stop: int,
    control: int,
    offsets: np.ndarray,
    distances: np.ndarray,
    counts: np.ndarray,
    k: int,
    weighting: int,
    weights: np.ndarray,
    voter_counts: np.ndarray,
) -> int:
    """`weights` must start as zeros. The first `voter_counts[row]` entries of a list are within the k-th distance."""
    for row in range(start, stop):
        offset, length = offsets[row], offsets[row + 1] - offsets[row]
        row_distances, row_weights = get_pointer(distances, offset), get_pointer(weights, offset)
        voter_counts[row], bandwidth = _share_votes(row_distances, get_pointer(counts, offset), length, k, row_weights)
        _apply_weighting(weighting, row_distances, voter_counts[row], bandwidth, row_weights)
    return 0


@parallel_kernel
def compute_losses(
    start: int,
    stop: int,
    control: int,
    offsets: np.ndarray,
    distances: np.ndarray,
    counts: np.ndarray,
    entry_targets: np.ndarray,
    true_targets: np.ndarray,
    class_weights: np.ndarray,
    ks: np.ndarray,
    weightings: np.ndarray,
    losses: np.ndarray,
) -> int:
    """Write `losses[row, k, weighting]`, each a pair.

    For classes, whose indices are the targets, that is the error (0 or 1) and the Brier score. Without
    `class_weights` it is the squared error twice.
    """
    counter, max_length = create_vote_counter(class_weights, True), find_max_length(offsets, start, stop)
    labels, votes = allocate(np.int64, 2 * max_length), allocate(np.float64, 2 * max_length)
    weights = get_pointer(votes, max_length)
    for row in range(start, stop):
        offset, length = offsets[row], offsets[row + 1] - offsets[row]
        row_distances, targets = get_pointer(distances, offset), get_pointer(entry_targets, offset)
        for entry in range(length if class_weights.size else 0):
            labels[entry] = int(targets[entry])
        for k_index in range(ks.size):
            count, bandwidth = _share_votes(row_distances, get_pointer(counts, offset), length, ks[k_index], votes)
            for column in range(weightings.size):
                for entry in range(count):
                    weights[entry] = votes[entry]
                _apply_weighting(weightings[column], row_distances, count, bandwidth, weights)
                total = total_weight = 0.0
                if class_weights.size:
                    winner, total_weight = counter.count_entries(
                        labels, weights, count, get_pointer(labels, max_length)
                    )
                    true_probability = counter.totals[int(true_targets[row])] / total_weight
                    for entry in range(count):
                        total += counter.totals[labels[entry]] ** 2
                        counter.clear_class(labels[entry])
                    losses[row, k_index, column, 0] = winner != true_targets[row]
                    losses[row, k_index, column, 1] = total / total_weight / total_weight + 1 - 2 * true_probability
                else:
                    for entry in range(count):
                        total += weights[entry] * targets[entry]
                        total_weight += weights[entry]
                    squared_error = (total / total_weight - true_targets[row]) ** 2
                    losses[row, k_index, column, 0] = losses[row, k_index, column, 1] = squared_error
    free(counter.totals)
    free(labels)
    free(votes)
    return 0
