"""Load the pickles of version 0.1.0, which name modules that have moved and private classes that have changed.

An import finder serves each old module path, with only the classes that pickles name. A private
class resolves to a subclass of `_ReleasedObject`, which its owner's `__setstate__` converts to the current state.
"""

import importlib
import sys
import types
from typing import Any

_PUBLIC_CLASSES = {
    "kdnn.index.results": ("Neighborhoods",),
    "kdnn.neighbors.unsupervised": ("NearestNeighbors", "KNeighborsTransformer", "RadiusNeighborsTransformer"),
    "kdnn.neighbors.classifiers": ("KNeighborsClassifier", "RadiusNeighborsClassifier"),
    "kdnn.neighbors.regressors": ("KNeighborsRegressor", "RadiusNeighborsRegressor"),
    "kdnn.neighbors.cross_validated": ("KNeighborsClassifierCV", "KNeighborsRegressorCV"),
    "kdnn.neighbors.tree": ("KDTree",),
}
_EMBEDDING_KINDS = {"Space": "identity", "Linear": "linear", "Cosine": "cosine", "Haversine": "haversine"}
_PRIVATE_CLASSES = {
    "kdnn.neighbors.searches": ("EstimatorSearch", "HandedOver"),
    "kdnn.learn.search": ("TreeSearch",),
    "kdnn.learn.space": tuple(_EMBEDDING_KINDS),
}


class _ReleasedObject(types.SimpleNamespace):
    """Holds the attributes of an instance of a private class."""


class _ReleasedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _PUBLIC_CLASSES.get(self.__name__, ()):
            return getattr(importlib.import_module("kdnn" if name == "Neighborhoods" else "kdnn.neighbors"), name)
        if name in _PRIVATE_CLASSES.get(self.__name__, ()):
            return type(name, (_ReleasedObject,), {})
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class _ReleasedPathFinder:
    """An import finder and loader. Importing an old path first imports `kdnn`, which registers it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        is_package = name in ("kdnn.index", "kdnn.learn")
        if not is_package and name not in _PUBLIC_CLASSES and name not in _PRIVATE_CLASSES:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> types.ModuleType:
        return _ReleasedModule(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        """The module resolves its names on demand."""


def register_released_paths() -> None:
    sys.meta_path.append(_ReleasedPathFinder())


def _migrate_training_set(embedding: Any, tree: Any, rows: Any = None) -> dict[str, Any]:
    """Version 0.1.0 kept only mapped rows, so the rows are recovered from those, to rounding or up to their length."""
    import numpy as np

    kind = _EMBEDDING_KINDS[type(embedding).__name__]
    fields = {"kind": kind, "p": embedding.p}
    if kind == "linear":
        fields |= {"center": embedding.centre, "factors": (factors := embedding.factors)}
        if rows is None:
            rows = tree.data @ np.linalg.pinv(factors if factors.ndim == 2 else np.diag(factors)) + embedding.centre
    elif kind == "haversine":
        x, y, z = tree.data.T
        rows = np.column_stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
    elif kind == "cosine":
        rows = tree.data
    return {"embedding": fields, "tree": tree, "dtype": "<f8", "row_blocks": [] if rows is None else [rows]}


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    # Estimators of 0.1.0 lacked whichever of these two was not a parameter.
    state = {"n_neighbors": None, "radius": None} | state
    if "_search" not in state:
        return state
    engine = state.pop("_search").engine
    if hasattr(engine, "tree"):
        return state | {"_training_set": _migrate_training_set(engine.space, engine.tree)}
    fallback = {"model": engine.model, "rows": engine.rows, "dtype": engine.rows.dtype.str, "row_blocks": []}
    return state | {"_training_set": fallback}


def migrate_tree_state(state: dict[str, Any]) -> dict[str, Any]:
    if "_space" not in state:
        return state
    state = dict(state)
    embedding, tree, rows = state.pop("_space"), state.pop("_tree"), state.pop("_unmapped")
    parameters = {"p": embedding.p} | ({} if rows is None else {"w": embedding.factors**embedding.p})
    return state | {
        "_training_set": _migrate_training_set(embedding, tree, rows),
        "_metric": "minkowski",
        "_metric_parameters": parameters,
        "_leaf_size": 40,
        "_weights": None,
        "n_features_in_": tree.m,
    }
