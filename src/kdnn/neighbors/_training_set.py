"""The training rows of an estimator or a tree, with the searcher that their metric needs."""

import copy
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.metrics import DistanceMetric

from kdnn._learning.embeddings import create_embedding
from kdnn._learning.searcher import TreeSearcher, build_tree_searcher, restore_tree_searcher
from kdnn.neighbors._fallback import SklearnSearcher, build_sklearn_searcher, wrap_sklearn_model

_VECTOR_PARAMETERS = {"minkowski": "w", "seuclidean": "V"}
_EMBEDDED_METRICS = ("euclidean", "manhattan", "chebyshev", "haversine", "mahalanobis", *_VECTOR_PARAMETERS)


def resolve_metric(metric: Any, parameters: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the name and parameters of a `DistanceMetric` that has an embedding, and any other metric as it is."""
    if not isinstance(metric, DistanceMetric):
        return metric, parameters
    name = type(metric).__name__.partition("Distance")[0].lower()
    if name not in _EMBEDDED_METRICS:
        return metric, parameters
    p, vector, matrix = metric.__getstate__()
    parameters = {"p": p} if name == "minkowski" else {"VI": matrix} if name == "mahalanobis" else {}
    return name, parameters | ({_VECTOR_PARAMETERS[name]: vector} if name in _VECTOR_PARAMETERS and len(vector) else {})


def as_feature_rows(rows: Any, training_dtype: np.dtype) -> Any:
    """Round 64-bit integers to float64, as scikit-learn does. Times are counted in the training rows' unit."""
    kind = rows.dtype.kind
    if kind not in "Mm":
        return rows.astype(np.float64) if kind in "iu" and rows.dtype.itemsize == 8 else rows
    if np.isnat(rows).any():
        raise ValueError(f"Input X contains NaT in row {np.isnat(rows).any(axis=1).argmax()}.")
    unit, step = np.datetime_data(training_dtype if training_dtype.kind == kind else rows.dtype)
    durations = rows - np.zeros((), rows.dtype) if kind == "M" else rows
    return durations / np.timedelta64(step, unit)  # type: ignore[call-overload]


class TrainingSet:
    """Holds the rows themselves only if the searcher cannot return them."""

    def __init__(self, searcher: TreeSearcher | SklearnSearcher, dtype: np.dtype, row_blocks: list[np.ndarray]) -> None:
        self.searcher, self.dtype, self._row_blocks = searcher, dtype, row_blocks

    @classmethod
    def build(
        cls, rows: Any, metric: Any, parameters: dict[str, Any], fallback_options: dict[str, Any], workers: int | None
    ) -> Self:
        """`fallback_options` are the parameters of scikit-learn's `NearestNeighbors`, in case that is needed."""
        if not scipy.sparse.issparse(rows):
            features = as_feature_rows(rows, rows.dtype)
            if (embedding := create_embedding(*resolve_metric(metric, parameters), features)) is not None:
                searcher = build_tree_searcher(embedding, features, workers)
                return cls(searcher, rows.dtype, [] if embedding.preserves_rows else [features])
            return cls(build_sklearn_searcher(features, fallback_options), rows.dtype, [])
        return cls(build_sklearn_searcher(rows, fallback_options), rows.dtype, [])

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        searcher = (
            restore_tree_searcher(state) if "tree" in state else wrap_sklearn_model(state["model"], state["rows"])
        )
        return cls(searcher, np.dtype(state["dtype"]), list(state["row_blocks"]))

    def to_state(self) -> dict[str, Any]:
        """Return a state that names no private class."""
        return {**self.searcher.to_state(), "dtype": self.dtype.str, "row_blocks": self._row_blocks}

    def create_copy(self) -> Self:
        """Return a set that can grow without changing this one."""
        state = self.to_state()
        return self.from_state(state | ({"tree": copy.deepcopy(state["tree"])} if "tree" in state else {}))

    def add_rows(self, rows: Any, workers: int | None) -> None:
        features = as_feature_rows(rows, self.dtype)
        self.searcher.add_rows(features, workers)
        if self._row_blocks:
            self._row_blocks.append(features.toarray() if scipy.sparse.issparse(features) else features.copy())
        if self.dtype.kind not in "Mm":
            self.dtype = np.result_type(self.dtype, features.dtype)

    def get_rows(self) -> Any:
        if isinstance(self.searcher, SklearnSearcher):
            return self.searcher.rows
        if len(self._row_blocks) > 1:
            self._row_blocks = [np.concatenate(self._row_blocks)]
        if self._row_blocks:
            return self._row_blocks[0]
        return self.searcher.copy_mapped_rows().astype(np.float32 if self.dtype == np.float32 else float, copy=False)
