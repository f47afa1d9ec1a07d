"""A model as one file: its training rows and learned maps as arrays, the rest as JSON. Loading rebuilds the tree."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from kdnn._learning.scaling import ColumnMaps, Scaling
from kdnn._learning.weighting import WEIGHTINGS
from kdnn._tabular.model.feature_space import FeatureSpace, MetricOptions
from kdnn._tabular.model.model import Model, SelectedParameters, build_index, get_class_weights
from kdnn._tabular.model.preprocessing import FeatureEncoder, count_axes
from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._tabular.schema.coordinates import match_axis_names
from kdnn._tabular.schema.schema import Column, Dataset, Schema
from kdnn._utils import files

FORMAT_VERSION = 2

# The key in the file for each field. Keys are part of the format, and stay when a field is renamed. Those after a
# class's blank line are new in format 2; in format 1 their fields have the default.
_KEYS: dict[type, dict[str, str]] = {
    Schema: {
        "names": "names", "has_header": "had_header", "id_name": "id", "target": "target", "features": "features",
        "dropped": "dropped",

        "is_geographic": "is_geographic", "has_no_id": "has_no_id", "missing_codes": "missing_codes",
        "first_year": "first_year",
    },
    Column: {
        "name": "name", "kind": "kind", "format": "style", "unit": "unit", "keys": "keys", "labels": "spellings",

        "currency": "currency", "is_case_sensitive": "is_case_sensitive",
    },
    FeatureEncoder: {"categories": "kept", "fill_value": "fill", "center": "centre", "spread": "spread"},
    MetricOptions: {"metric": "metric", "p": "p", "scale": "scale"},
    SelectedParameters: {
        "k": "k", "weights": "weights", "score": "score", "baseline": "baseline", "curves": "curves", "ks": "ks",
        "scored_row_count": "rows_asked",

        "class_weight": "class_weight", "has_tried_learning": "has_tried_learning", "importances": "importances",
    },
}  # fmt: skip
_MAP_NAMES = ("maps", "terms", "sum_map")


def _to_json_object(value: Any) -> dict[str, Any]:
    return {key: getattr(value, name) for name, key in _KEYS[type(value)].items()}


def _from_json_object(cls: type, content: dict[str, Any]) -> Any:
    return cls(**{name: content[key] for name, key in _KEYS[cls].items() if key in content})


def _encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, default=_to_json_object).encode(), np.uint8)


def save_model(model: Model, path: files.FilePath) -> None:
    ids, space = model.dataset.ids, model.space
    metadata = {
        "schema": model.schema,
        "codings": space.encoders,
        "distance": space.options,
        "choice": model.parameters,
        "id_name": model.dataset.id_label,
    }
    arrays = {"facts": _encode_json(metadata), "targets": model.dataset.targets}
    arrays |= {f"feature_{index}": values for index, values in enumerate(model.dataset.features)}
    has_numeric_ids = ids.dtype.is_integer() and not ids.has_nulls()
    arrays |= {"ids": ids.to_numpy()} if has_numeric_ids else {"id_texts": _encode_json(ids.to_list())}
    if space.scaling is not None:
        arrays["scaling_columns"] = space.scaling.columns
        arrays |= {f"scaling_{name}": np.array(maps) for name in _MAP_NAMES if (maps := getattr(space.scaling, name))}
    files.save_archive(path, "model", FORMAT_VERSION, arrays)


def _load_scaling(arrays: dict[str, np.ndarray], axis_count: int) -> Scaling | None:
    """Kernels index these arrays, so their shapes are checked."""
    if (columns := arrays.get("scaling_columns")) is None:
        return None
    all_maps = [arrays.get(f"scaling_{name}") for name in _MAP_NAMES]
    for name, maps, row_count in zip(_MAP_NAMES, all_maps, (len(columns), axis_count, 1), strict=True):
        if maps is not None and (maps.ndim != 3 or maps.shape[:2] != (2, row_count) or maps.shape[2] < 2):
            raise ValueError(f"scaling_{name} has the shape {maps.shape}, but must map {row_count} columns")
    return Scaling(columns, *(None if maps is None else ColumnMaps(*maps) for maps in all_maps))  # type: ignore[arg-type]


def _check_consistency(schema: Schema, dataset: Dataset, parameters: SelectedParameters) -> None:
    """The vote uses classes as indices, so none is trusted."""
    assert schema.target is not None
    row_count, class_count = dataset.row_count, len(schema.target.keys)
    if any(values.shape != (row_count,) for values in (*dataset.features, dataset.targets)):
        raise ValueError(f"not every array has an entry for each of its {row_count} ids")
    if not 1 <= parameters.k <= row_count or parameters.weights not in WEIGHTINGS:
        raise ValueError(f"k={parameters.k} or weights={parameters.weights!r} is invalid for {row_count} rows")
    has_valid_targets = schema.task != CLASSIFY or np.isin(dataset.targets, np.arange(class_count)).all()
    if not has_valid_targets or len(schema.target.labels) != class_count:
        raise ValueError("it has rows of a class that it does not name")


def load_model(path: files.FilePath, workers: int | None) -> Model:
    with files.open_archive(path, "model", FORMAT_VERSION) as (version, arrays):
        metadata = json.loads(arrays["facts"].tobytes())
        schema, options = (
            _from_json_object(Schema, metadata["schema"]),
            _from_json_object(MetricOptions, metadata["distance"]),
        )
        columns = [_from_json_object(Column, content) for content in schema.features]
        names = [column.name for column in columns]
        order = list(range(len(columns)))
        if version == 1 and options.metric == "haversine":
            # Format 1 kept the columns in the order of the table.
            order, schema = (
                list(map(names.index, match_axis_names(names) or names)),
                replace(schema, is_geographic=True),
            )
        schema = replace(
            schema,
            features=[columns[index] for index in order],
            target=_from_json_object(Column, schema.target),
            missing_codes=None if schema.missing_codes is None else tuple(schema.missing_codes),
        )
        ids = pl.Series(arrays["ids"] if "ids" in arrays else json.loads(arrays["id_texts"].tobytes()))
        dataset = Dataset([arrays[f"feature_{index}"] for index in order], arrays["targets"], ids, metadata["id_name"])
        parameters = _from_json_object(SelectedParameters, metadata["choice"])
        _check_consistency(schema, dataset, parameters)
        encoders = [_from_json_object(FeatureEncoder, metadata["codings"][index]) for index in order]
        space = FeatureSpace(schema.features, encoders, options, _load_scaling(arrays, count_axes(encoders)))
        index = build_index(
            space, dataset, get_class_weights(schema, dataset.targets, parameters.class_weight), workers
        )
        return Model(schema, dataset, space, index, parameters)
