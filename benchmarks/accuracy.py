"""The command line's default model against scikit-learn's default models, on the same folds."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn import ensemble, impute, metrics, neighbors, pipeline, preprocessing

from benchmarks.report import Results, format_table
from benchmarks.timing import time_call
from kdnn._tabular.io.reader import read_table
from kdnn._tabular.io.table import ReadOptions
from kdnn._tabular.model.fitting import ModelOptions, fit_model
from kdnn._tabular.schema.column_roles import CLASSIFY, ColumnOptions
from kdnn._tabular.schema.inference import infer_schema
from kdnn._tabular.schema.schema import Column, Dataset, Schema

# No constant or rule of the model was chosen on these.
HELD_OUT_NAMES = frozenset(
    """adult-test breast-cancer-wisconsin covertype glass ionosphere magic satimage stroke titanic_train
    winequality-red""".split()
)
_COLUMN_OPTIONS = {
    "abalone": ColumnOptions(target="9"),
    "breast_cancer_data": ColumnOptions(target="diagnosis"),
    "penguins": ColumnOptions(target="species"),
    "titanic3": ColumnOptions(target="survived", drop=("boat", "body")),
    "titanic_train": ColumnOptions(target="Survived"),
}
_READ_OPTIONS = {"AirQualityUCI": ReadOptions(missing_codes=("-200",))}
_FOLD_COUNT, _LARGE_ROW_COUNT, _LARGE_FOLD_COUNT, _MAX_CATEGORY_COUNT = 5, 5000, 2, 32

# Takes the training rows and the test rows, and returns predictions.
type Predictor = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _load_archive(path: Path) -> tuple[Schema, Dataset]:
    arrays = np.load(path)
    features = [values for values in arrays["X"].T.astype(float, order="C") if np.ptp(values)]
    classes, targets = np.unique(arrays["y"], return_inverse=True)
    target = Column("y", "category", keys=list(map(str, classes)))
    if len(classes) > 100:
        target, targets = Column("y", "number"), arrays["y"].astype(float)
    schema = Schema([], True, None, target, [Column(str(index), "number") for index in range(len(features))], {})
    return schema, Dataset(features, targets, pl.Series(np.arange(len(targets))))


def _iterate_tables(directory: Path) -> Iterator[tuple[str, Schema, Dataset]]:
    for path in sorted([*directory.glob("files/*"), *directory.glob("tables/*.npz")], key=lambda x: x.name.lower()):
        name = path.name.partition(".")[0]
        if path.suffix == ".npz":
            yield name, *_load_archive(path)
        elif not name.endswith("_test"):
            table = read_table(str(path), _READ_OPTIONS.get(name, ReadOptions()))
            yield name, *infer_schema(table, None, _COLUMN_OPTIONS.get(name, ColumnOptions()), [])[:2]


def _encode_features(schema: Schema, dataset: Dataset) -> np.ndarray:
    encoder = preprocessing.OneHotEncoder(sparse_output=False, max_categories=_MAX_CATEGORY_COUNT + 1)
    return np.hstack(
        [
            encoder.fit_transform(values[:, None]) if column.kind == "category" else values[:, None]
            for column, values in zip(schema.features, dataset.features, strict=True)
        ]
    )


def _create_predictors(schema: Schema, dataset: Dataset) -> dict[str, Predictor]:
    def predict_with_kdnn(options: ModelOptions, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return fit_model(schema, dataset.select_rows(train), options).predict(dataset.select_rows(test))

    def predict_with_sklearn(model: Any, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return model.fit(X[train], dataset.targets[train]).predict(X[test])

    X, suffix = _encode_features(schema, dataset), "Classifier" if schema.task == CLASSIFY else "Regressor"
    steps = impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler()
    models = {
        "k-NN": pipeline.make_pipeline(*steps, getattr(neighbors, f"KNeighbors{suffix}")(n_jobs=-1)),
        "Boosting": getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=0),
        "Forest": getattr(ensemble, f"RandomForest{suffix}")(n_jobs=-1, random_state=0),
    }
    return {
        "kdnn": partial(predict_with_kdnn, ModelOptions()),
        "`--no-learning`": partial(predict_with_kdnn, ModelOptions(is_learning_enabled=False)),
    } | {name: partial(predict_with_sklearn, model) for name, model in models.items()}


def _score_predictor(predict: Predictor, schema: Schema, dataset: Dataset) -> tuple[float, float]:
    """Return the score of all test folds together, and the shortest time of one."""
    folds = np.random.default_rng(0).permutation(dataset.row_count) % _FOLD_COUNT
    masks = [folds == fold for fold in range(_FOLD_COUNT if len(folds) < _LARGE_ROW_COUNT else _LARGE_FOLD_COUNT)]
    runs = [time_call(partial(predict, np.flatnonzero(~mask), np.flatnonzero(mask))) for mask in masks]
    times, predictions = zip(*runs, strict=True)
    compute_score = metrics.accuracy_score if schema.task == CLASSIFY else metrics.r2_score
    return compute_score(np.concatenate([dataset.targets[mask] for mask in masks]), np.hstack(predictions)), min(times)


def run_section(directory: Path | None) -> Results:
    if directory is None:
        return
    groups: dict[str, list[list[Any]]] = {"held out": [], "tuning": []}
    for name, schema, dataset in _iterate_tables(directory):
        predictors = _create_predictors(schema, dataset)
        results = {each: _score_predictor(predict, schema, dataset) for each, predict in predictors.items()}
        scores = [score for score, _ in results.values()]
        row = [name, f"{dataset.row_count:,}", *scores, results["Forest"][1] / results["kdnn"][1]]
        groups["held out" if name in HELD_OUT_NAMES else "tuning"].append(row)
    for group, rows in groups.items():
        if rows:
            means = ["*mean*", "", *map(statistics.fmean, list(zip(*rows, strict=True))[2:-1]), ""]
            cells = [[*row[:2], *(f"{score:.3f}" for score in row[2:-1]), row[-1]] for row in (*rows, means)]
            yield f"accuracy, {group}", format_table(["Table", "Rows", *results, "Speed against forest"], cells)
