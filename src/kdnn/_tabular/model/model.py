"""A fitted model of a table, and its predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kdnn._learning.aggregation import Aggregator, WeightedMean, WeightedVote
from kdnn._learning.labels import compute_class_weights
from kdnn._learning.tied_search import MergedIndex, SharedVote
from kdnn._neighborhoods import expand_row_indices
from kdnn._tabular.model.feature_space import FeatureSpace
from kdnn._tabular.model.preprocessing import count_axes
from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._tabular.schema.schema import Column, Dataset, Schema
from kdnn._utils.ranges import iterate_slices

_VALUES_PER_STEP = 1 << 21

# Called with an activity, the number of items done, and their total.
type Progress = Callable[[str, int, int], None]


def ignore_progress(activity: str, done_count: int, total_count: int) -> None:
    pass


def iterate_batches(
    dataset: Dataset, values_per_row: int, activity: str, progress: Progress
) -> Iterator[tuple[int, Dataset]]:
    """Yield slices of rows with their starts, so that memory stays constant and progress shows."""
    for rows in iterate_slices(dataset.row_count, max(_VALUES_PER_STEP // values_per_row, 1)):
        progress(activity, rows.start, dataset.row_count)
        yield rows.start, dataset.select_rows(rows)
    progress(activity, dataset.row_count, dataset.row_count)


@dataclass(frozen=True)
class SelectedParameters:
    """What validation chose. Scores are accuracy or R², or None where too few rows leave them undefined."""

    k: int
    weights: str
    score: float | None = None
    baseline: float | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)  # by weighting, a score for each of `ks`
    ks: list[int] = field(default_factory=list)
    scored_row_count: int = 0
    class_weight: str | None = None  # with "balanced", the scores are balanced accuracy
    has_tried_learning: bool = False
    importances: list[float] = field(default_factory=list)  # by feature, if the weights were learned


class PredictionBatch(NamedTuple):
    dataset: Dataset
    vote: SharedVote
    predictions: np.ndarray


def get_class_weights(schema: Schema, targets: np.ndarray, class_weight: str | None) -> np.ndarray | None:
    if schema.target is None or schema.task != CLASSIFY:
        return None
    class_count = len(schema.target.keys)
    return compute_class_weights(class_weight, np.arange(class_count), np.bincount(targets, minlength=class_count))


def build_index(
    space: FeatureSpace, dataset: Dataset, class_weights: np.ndarray | None, workers: int | None
) -> MergedIndex:
    points = space.compute_points(dataset, workers)
    return MergedIndex(points, dataset.targets, class_weights, space.create_embedding(points), workers)


@dataclass(frozen=True)
class Model:
    schema: Schema
    dataset: Dataset  # the training rows
    space: FeatureSpace
    index: MergedIndex
    parameters: SelectedParameters

    @property
    def target(self) -> Column:
        assert self.schema.target is not None
        return self.schema.target

    @property
    def aggregator(self) -> Aggregator:
        if self.index.class_weights is None:
            return WeightedMean(self.index.group_targets)
        return WeightedVote(self.index.group_targets, self.index.class_weights, "nearest")

    def iterate_predictions(
        self, dataset: Dataset, progress: Progress = ignore_progress, outputs_per_row: int = 0
    ) -> Iterator[PredictionBatch]:
        """`outputs_per_row` is the number of values that the caller creates for a row."""
        k, workers = self.parameters.k, self.index.workers
        values_per_row = k + count_axes(self.space.encoders) + outputs_per_row
        for _, batch in iterate_batches(dataset, values_per_row, "Predicting", progress):
            points = self.space.compute_points(batch, workers)
            for rows, vote in self.index.iterate_votes(points, k, self.parameters.weights):
                yield PredictionBatch(batch.select_rows(rows), vote, self.aggregator.predict(vote.neighbors, workers))

    def predict(self, dataset: Dataset) -> np.ndarray:
        return np.concatenate([batch.predictions for batch in self.iterate_predictions(dataset)])

    def predict_with_errors(
        self, dataset: Dataset, progress: Progress = ignore_progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """An error is in the target's unit, or is the fraction of the vote that went to other classes."""
        predictions, errors = [], []
        for batch in self.iterate_predictions(dataset, progress):
            predictions.append(batch.predictions)
            if self.index.class_weights is None:
                errors.append(np.abs(batch.predictions - batch.dataset.targets))
                continue
            offsets, groups, weights, _ = batch.vote.neighbors
            rows, labels = expand_row_indices(offsets), self.index.group_targets[groups]
            weights = weights * self.index.class_weights[labels]
            errors.append(
                np.bincount(rows, weights * (labels != batch.dataset.targets[rows])) / np.bincount(rows, weights)
            )
        return np.concatenate(predictions), np.concatenate(errors)
