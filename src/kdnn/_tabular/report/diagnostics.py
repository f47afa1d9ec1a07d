"""The parts of a model that fit on a page: two of its features, and its worst predictions."""

from dataclasses import replace

import numpy as np
import polars as pl

from kdnn._tabular.model.evaluation import Evaluation
from kdnn._tabular.model.fitting import ModelOptions, fit_model
from kdnn._tabular.model.model import Model
from kdnn._tabular.report.frames import create_frame, decode_values
from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._tabular.schema.column_types import CATEGORY
from kdnn._tabular.schema.schema import Dataset

_WORST_ROW_COUNT, _MAX_FEATURE_COUNT, _TARGET_BIN_COUNT = 15, 8, 10


def _compute_explained_variance(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the fraction of a column's variance that lies between groups of rows."""
    is_present = ~np.isnan(values)
    values, groups = values[is_present] - values[is_present].mean(), groups[is_present]
    between = np.square(np.bincount(groups, values)) / np.maximum(np.bincount(groups), 1)
    return float(between.sum() / (np.square(values).sum() or 1))


def rank_feature_indices(model: Model) -> list[int]:
    """Order the features by their learned weights, or else the numeric ones by how much they vary with the target."""
    scores, groups = model.parameters.importances, model.dataset.targets
    if not scores:
        if model.schema.task != CLASSIFY:
            groups = np.searchsorted(np.quantile(groups, np.arange(1, _TARGET_BIN_COUNT) / _TARGET_BIN_COUNT), groups)
        pairs = zip(model.schema.features, model.dataset.features, strict=True)
        scores = [
            0 if column.kind == CATEGORY else _compute_explained_variance(values, groups) for column, values in pairs
        ]
    return sorted(range(len(scores)), key=lambda index: -scores[index])


class TwoFeatureModel:
    """A model with the same k on two numeric features, with the interface of an estimator."""

    def __init__(self, model: Model, indices: list[int]) -> None:
        schema = replace(model.schema, features=[model.schema.features[index] for index in indices])
        dataset = model.dataset._replace(features=[model.dataset.features[index] for index in indices])
        parameters, metric = model.parameters, model.space.options
        options = ModelOptions(
            k=parameters.k,
            weights=parameters.weights,
            metric="minkowski" if metric.metric == "cosine" else metric.metric,
            p=metric.p,
            scale=metric.scale,
            class_weight=parameters.class_weight,
            workers=model.index.workers,
        )
        self._model, self.names = fit_model(schema, dataset, options), [column.name for column in schema.features]
        points = np.column_stack(dataset.features)
        self.points = np.where(np.isnan(points), [encoder.fill_value for encoder in self._model.space.encoders], points)
        self.y_true = self._decode_targets(dataset.targets)
        if schema.task == CLASSIFY:
            self.classes_ = np.array(model.target.labels)

    @classmethod
    def try_create(cls, model: Model) -> TwoFeatureModel | None:
        indices = [index for index in rank_feature_indices(model) if model.schema.features[index].kind != CATEGORY]
        return cls(model, sorted(indices[:2])) if len(indices) > 1 else None

    def _decode_targets(self, values: np.ndarray) -> np.ndarray:
        return np.array(self._model.target.labels)[values] if self._model.schema.task == CLASSIFY else values

    def predict(self, points: np.ndarray) -> np.ndarray:
        if self._model.schema.is_geographic:
            points = points.clip(self.points.min(axis=0), self.points.max(axis=0))
        dataset = Dataset(list(points.T), np.zeros(0), pl.Series(np.arange(len(points))))
        return self._decode_targets(self._model.predict(dataset))


def list_worst_rows(evaluation: Evaluation) -> pl.DataFrame:
    """Return the rows with the largest error; for classes, the wrong predictions with the most votes."""
    model = evaluation.model
    rows = np.flatnonzero(evaluation.test_set.targets != evaluation.predictions)
    rows = rows[np.argsort(-evaluation.errors[rows], kind="stable")[:_WORST_ROW_COUNT]]
    dataset = evaluation.test_set.select_rows(rows)
    columns = [
        dataset.ids.rename(dataset.id_label),
        decode_values(model.target, dataset.targets).rename("true"),
        decode_values(model.target, evaluation.predictions[rows]).rename("predicted"),
    ]
    for index in sorted(rank_feature_indices(model)[:_MAX_FEATURE_COUNT]):
        column = model.schema.features[index]
        columns.append(decode_values(column, dataset.features[index], pl.Series([*column.labels, "(unseen)"])))
    return create_frame(columns)
