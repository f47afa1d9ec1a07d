"""Learn a scaling under which neighbors predict the target well.

This is neighborhood components analysis with two restrictions that make its cost linear in the rows: each row is
predicted from its nearest candidates only, and each column has its own map. Adam optimizes the logarithms of the maps'
rises. All results depend only on the rows in their given order, and not on the number of threads.
"""

from typing import NamedTuple

import numpy as np

from kdnn._kernels.metric_learning import add_point_gradients, interpolate_positions, reduce_to_knots
from kdnn._kernels.simd.vector import WIDTH
from kdnn._learning.scaling import SEGMENT_COUNT, ColumnMaps, Scaling, create_range_maps
from kdnn._search.nearest import remove_self_matches
from kdnn._utils.ranges import ceil_divide
from kdnn.kdtree import KDTree

# Each round searches for new candidates and then takes some steps.
_ROUND_COUNT, _STEPS_PER_ROUND, _CANDIDATE_COUNT = 3, 12, 24
_BATCH_SIZE, _MAX_QUERY_COUNT, _MIN_QUERY_COUNT = 512, 2048, 256
_MAX_ROW_COUNT, _MAX_VALUE_COUNT, _MAX_SEARCH_VALUES = 20_000, 1_000_000, 400_000_000
_LEARNING_RATE, _SEGMENT_RATE_RATIO, _MOMENTUM_DECAY, _VARIANCE_DECAY = 0.25, 0.6, 0.8, 0.95
# Penalties on the squared logarithms, which fade as the number of rows grows.
_FEATURE_PENALTY, _SEGMENT_PENALTY = 0.3, 5.0
_RIDGE_PENALTIES = (1e-4, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100)
_MAX_RIDGE_COLUMNS = 400
# Columns that together have less than this fraction of the spread get no axis.
_NEGLIGIBLE_SPREAD = 0.01


class Task(NamedTuple):
    """What to predict, and from what."""

    class_weights: np.ndarray | None  # None for regression
    feature_indices: np.ndarray  # by column; the one-hot columns of a feature share their weight
    workers: int | None


def _fit_ridge(points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients at the best penalty, and each row's sum of terms as if it had been left out."""
    from threadpoolctl import threadpool_limits

    means, deviations = points.mean(axis=0), targets - targets.mean()
    # The rounding of a BLAS call can depend on its threads.
    with threadpool_limits(1):
        eigenvalues, eigenvectors = np.linalg.eigh((centered := points - means).T @ centered)
        rotated, inverses = centered @ eigenvectors, 1 / (np.maximum(eigenvalues, 0)[:, None] + _RIDGE_PENALTIES)
        coefficients = inverses * (deviations @ rotated)[:, None]
        residuals = (deviations[:, None] - rotated @ coefficients) / np.maximum(1 - np.square(rotated) @ inverses, 1e-9)
        best = np.square(residuals).sum(axis=0).argmin()
        coefficients = eigenvectors @ coefficients[:, best]
        return coefficients, deviations - residuals[:, best] + means @ coefficients


class _Optimizer:
    def __init__(self, maps: ColumnMaps, rows: np.ndarray, targets: np.ndarray, task: Task, p: float) -> None:
        self.knots, self.initial_rises, self.task, self.p = maps.knots, np.diff(maps.values), task, p
        self.targets = targets.astype(np.float64)
        self.sample_weight = np.ones(len(rows)) if task.class_weights is None else task.class_weights[targets]
        positions = ColumnMaps.from_rises(maps.knots, self.initial_rises > 0).map_rows(rows, task.workers)
        self.positions = np.minimum(positions, SEGMENT_COUNT - 1e-5).astype(np.float32)
        shape = 2, len(rows), ceil_divide(rows.shape[1], WIDTH) * WIDTH
        self.points, self.point_gradients = np.zeros(shape, np.float32)
        # Logarithms of the factor for all columns, for each feature, and for each segment.
        sizes = [1, task.feature_indices.max() + 1, self.initial_rises.size]
        self.parameters, self.momentum, self.variance = np.zeros((3, sum(sizes)))
        self.overall_log, self.feature_logs, self.segment_logs = np.split(self.parameters, np.cumsum(sizes[:2]))
        self.penalties = np.repeat([0, _FEATURE_PENALTY, _SEGMENT_PENALTY], sizes) / len(rows)
        self.rates = _LEARNING_RATE * np.repeat([1, 1, _SEGMENT_RATE_RATIO], sizes)
        self.step_count = 0

    def compute_rises(self) -> np.ndarray:
        column_logs = self.overall_log + self.feature_logs[self.task.feature_indices, None]
        return self.initial_rises * np.exp(column_logs + self.segment_logs.reshape(self.initial_rises.shape))

    def update_points(self, rows: np.ndarray) -> np.ndarray:
        rises = self.compute_rises()
        values = ColumnMaps.from_rises(self.knots, rises).values.astype(np.float32)
        interpolate_positions(self.positions, rows, values, self.points)
        return rises

    def find_candidates(self, queries: np.ndarray) -> np.ndarray:
        self.update_points(np.arange(len(self.points)))
        points, workers = self.points[:, : len(self.knots)], self.task.workers
        result = KDTree(points, workers=workers).query(
            points[queries], min(_CANDIDATE_COUNT + 1, len(points)), p=self.p
        )
        distances, ids = remove_self_matches(result, queries, workers)
        if not self.step_count:
            # Start where the tenth candidate has 1 / e of the weight of the first.
            spread = np.mean(distances[:, :10][:, -1] ** self.p - distances[:, 0] ** self.p)
            self.overall_log -= np.log(max(spread, 1e-3)) / self.p
        return ids

    def take_step(self, queries: np.ndarray, candidates: np.ndarray, used_rows: np.ndarray) -> None:
        rises, knot_gradients = self.update_points(used_rows), np.zeros(self.knots.shape, np.float32)
        options = self.task.class_weights is not None, self.p == 2
        add_point_gradients(
            self.points, queries, candidates, self.targets, self.sample_weight, *options, self.point_gradients
        )
        reduce_to_knots(self.positions, used_rows, self.point_gradients, knot_gradients)
        segment_gradients = knot_gradients[:, :0:-1].cumsum(axis=1)[:, ::-1] * rises / len(queries)
        feature_gradients = np.bincount(self.task.feature_indices, segment_gradients.sum(axis=1))
        gradient = np.concatenate([[feature_gradients.sum()], feature_gradients, segment_gradients.ravel()])
        gradient += self.penalties * self.parameters
        # The rate falls linearly over the last 40% of the steps.
        rates = self.rates * min(1, 2.5 * (1 - self.step_count / (_ROUND_COUNT * _STEPS_PER_ROUND)))
        self.step_count += 1
        self.momentum += (1 - _MOMENTUM_DECAY) * (gradient - self.momentum)
        self.variance += (1 - _VARIANCE_DECAY) * (gradient**2 - self.variance)
        momentum = self.momentum / (1 - _MOMENTUM_DECAY**self.step_count)
        self.parameters -= rates * momentum / (np.sqrt(self.variance / (1 - _VARIANCE_DECAY**self.step_count)) + 1e-9)


def _optimize_maps(maps: ColumnMaps, rows: np.ndarray, targets: np.ndarray, task: Task, p: float) -> ColumnMaps:
    optimizer, rng = _Optimizer(maps, rows, targets, task, p), np.random.default_rng(0)
    query_count = min(max(_MAX_SEARCH_VALUES // rows.size, _MIN_QUERY_COUNT), _MAX_QUERY_COUNT, len(rows))
    for _ in range(_ROUND_COUNT):
        queries, batches = rng.permutation(len(rows))[:query_count], []
        candidates = optimizer.find_candidates(queries)
        for batch in np.array_split(np.arange(query_count), ceil_divide(query_count, _BATCH_SIZE)):
            is_used = np.zeros(len(rows), np.bool_)
            is_used[candidates[batch]] = is_used[queries[batch]] = True
            batches.append((queries[batch], candidates[batch], np.flatnonzero(is_used)))
        for step in range(_STEPS_PER_ROUND):
            optimizer.take_step(*batches[step % len(batches)])
    rises = optimizer.compute_rises()
    return ColumnMaps.from_rises(maps.knots, rises / (rises.sum(axis=1).max() or 1))


def count_learning_rows(column_count: int) -> int:
    """Return how many of its first rows `learn_scaling` uses at most."""
    return min(_MAX_ROW_COUNT, max(_MAX_VALUE_COUNT // column_count, _MIN_QUERY_COUNT))


def learn_scaling(rows: np.ndarray, targets: np.ndarray, task: Task, p: float, changes_axes: bool) -> Scaling:
    """`rows`, at least two, are in random order, and `p` is 1 or 2.

    With `changes_axes`, negligible columns get no axis, and a linear prediction of a numeric or binary target gets one.
    """
    column_count = rows.shape[1]
    rows, targets = rows[: count_learning_rows(column_count)], targets[: count_learning_rows(column_count)]
    if task.class_weights is None:
        targets = targets / (np.abs(targets).max() or 1)
        targets = (targets - targets.mean()) / (targets.std() or 1)
    maps, terms = create_range_maps(rows), None
    has_ordered_targets = task.class_weights is None or len(task.class_weights) == 2
    if changes_axes and has_ordered_targets and 1 < column_count <= _MAX_RIDGE_COLUMNS:
        coefficients, sums = _fit_ridge(maps.map_rows(rows, task.workers), targets)
        terms = ColumnMaps(maps.knots, maps.values * coefficients[:, None])
        maps = ColumnMaps(*map(np.vstack, zip(maps, create_range_maps(sums[:, None]), strict=True)))
        rows = np.column_stack([rows, sums])
        task = task._replace(feature_indices=np.append(task.feature_indices, task.feature_indices.max() + 1))
    maps = _optimize_maps(maps, rows, targets, task, p)
    columns = np.arange(column_count)
    if changes_axes:
        spreads = maps.map_rows(rows, task.workers).std(axis=0)
        order = np.argsort(spreads[:column_count], kind="stable")
        negligible_count = np.count_nonzero(spreads[order].cumsum() <= _NEGLIGIBLE_SPREAD * spreads.sum())
        columns = np.sort(order[min(negligible_count, column_count - 1) :])
    sum_map = None if terms is None else ColumnMaps(maps.knots[-1:], maps.values[-1:])
    return Scaling(columns, ColumnMaps(maps.knots[columns], maps.values[columns]), terms, sum_map)
