"""Infer the schema of a training table."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kdnn._learning.labels import has_integer_classes
from kdnn._tabular.io.numbers import ParsedColumn
from kdnn._tabular.io.table import ID_NAME_PATTERN, InputError, Table, split_words
from kdnn._tabular.schema import column_roles
from kdnn._tabular.schema.column_roles import CLASSIFY, REGRESS, ColumnOptions
from kdnn._tabular.schema.column_types import (
    CATEGORY,
    NUMBER,
    PARSERS,
    encode_categories,
    infer_column_type,
    is_free_text,
    reject_invalid_cells,
    reject_missing_number_codes,
)
from kdnn._tabular.schema.coordinates import find_geographic_columns
from kdnn._tabular.schema.schema import Column, Dataset, Schema, create_dataset, drop_rows_without_target
from kdnn._utils.text import format_count, join_items, quote_text

# A column with its values, or the reason to drop it.
type InferredColumn = tuple[Column, np.ndarray] | str

_NAME_WORDS = frozenset({"name", "nombre", "nom", "nome", "naam", "名称"})


def _to_numeric_column(table: Table, name: str, kind: str, parsed: ParsedColumn) -> tuple[Column, np.ndarray]:
    reject_missing_number_codes(table, name, parsed.values)
    return Column(name, kind, parsed.format, parsed.unit, parsed.currency), parsed.values


def _infer_categories(
    table: Table, name: str, options: ColumnOptions, messages: list[str]
) -> tuple[Column, np.ndarray]:
    categories = encode_categories(table, name, options.is_case_sensitive)
    if categories.merged_labels:
        (spelling, label), other_count = categories.merged_labels[0], len(categories.merged_labels) - 1
        suffix = f", and {format_count(other_count, 'other spelling')} likewise" if other_count else ""
        messages.append(f"in {quote_text(name)}, counted {quote_text(spelling)} as {quote_text(label)}{suffix}")
    column = Column(name, CATEGORY, keys=categories.keys, labels=categories.labels)
    return replace(column, is_case_sensitive=bool(options.is_case_sensitive)), categories.codes


def _infer_feature(
    table: Table, name: str, is_categorical: bool, options: ColumnOptions, messages: list[str]
) -> InferredColumn:
    cells = table.columns[name]
    if not cells.count():
        return "empty"
    kind, parsed = (CATEGORY, None) if is_categorical else infer_column_type(table, name)
    if parsed is not None:
        is_constant = not np.fmin.reduce(parsed.values) < np.fmax.reduce(parsed.values)
        return "constant" if is_constant else _to_numeric_column(table, name, kind, parsed)
    if not is_categorical and name not in table.categorical_names and is_free_text(cells):
        return "text, mostly distinct"
    column, codes = _infer_categories(table, name, options, messages)
    return (column, codes) if len(column.keys) > 1 else "constant"


def _infer_coordinate(table: Table, name: str, is_required: bool) -> InferredColumn:
    kind, parsed = infer_column_type(table, name)
    if is_required and parsed is None:
        kind, parsed = NUMBER, PARSERS[NUMBER](table, name)
        reject_invalid_cells(table, name, kind, parsed, ", or choose other columns")
    return (
        "not numbers"
        if parsed is None or not table.columns[name].count()
        else _to_numeric_column(table, name, kind, parsed)
    )


def _infer_target(table: Table, name: str, options: ColumnOptions, messages: list[str]) -> tuple[Column, np.ndarray]:
    task = options.task or (CLASSIFY if name in table.require_columns(options.categorical, "--categorical") else None)
    kind, parsed = (CATEGORY, None) if task == CLASSIFY else infer_column_type(table, name)
    if parsed is None and task != CLASSIFY and (task == REGRESS or is_free_text(table.columns[name])):
        # Many distinct numbers among some texts are a numeric target with mistakes, not classes.
        numbers = PARSERS[NUMBER](table, name)
        if task == REGRESS or (len(numbers.invalid_rows) and 2 * numbers.parseable_count > len(table)):
            reject_invalid_cells(table, name, NUMBER, numbers, ", or pass --task classify")
            kind, parsed = NUMBER, numbers
    if parsed is None or (task is None and kind == NUMBER and has_integer_classes(parsed.values)):
        return _infer_categories(table, name, options, messages)
    return _to_numeric_column(table, name, kind, parsed)


def _create_schema(table: Table, ids: list[str], dropped_names: list[str], options: ColumnOptions) -> Schema:
    return Schema(
        names=list(table.columns),
        has_header=table.has_header,
        id_name=next(iter(ids), None),
        target=None,
        features=[],
        dropped=dict.fromkeys(ids[1:], "another id") | dict.fromkeys(dropped_names, "as asked"),
        has_no_id=options.has_no_id,
        missing_codes=table.options.missing_codes,
        first_year=table.options.first_year,
    )


def _add_features(
    table: Table, schema: Schema, names: list[str], infer_column: Callable[[str], InferredColumn]
) -> tuple[Schema, list[np.ndarray]]:
    results = {name: infer_column(name) for name in names}
    dropped = schema.dropped | {name: reason for name, reason in results.items() if isinstance(reason, str)}
    features = [result for result in results.values() if not isinstance(result, str)]
    if not features:
        reasons = join_items(f"{quote_text(name)} ({reason})" for name, reason in dropped.items())
        hint = f": dropped {reasons}. See --categorical and --sep." if dropped else ". Add one, or see --sep."
        raise InputError(f"{table.source} has no column to measure distance by{hint}")
    columns, values = map(list, zip(*features, strict=True))
    return replace(schema, features=columns, dropped=dropped), values


def _add_geographic_features(
    table: Table, schema: Schema, listed_names: list[str], options: ColumnOptions
) -> tuple[Schema, list[np.ndarray]]:
    names = find_geographic_columns(table, listed_names or schema.list_unassigned_names(), options, bool(listed_names))
    unused = {name: "not a coordinate" for name in schema.list_unassigned_names() if name not in names}
    schema = replace(schema, dropped=schema.dropped | unused, is_geographic=True)
    return _add_features(table, schema, names, lambda name: _infer_coordinate(table, name, True))


def infer_schema(
    train: Table, test: Table | None, options: ColumnOptions, messages: list[str], is_geographic: bool = False
) -> tuple[Schema, Dataset]:
    """Return the schema for predictions, and the rows of `train` that have a target."""
    dropped_names = train.require_columns(options.drop, "--drop")
    categorical_names = train.require_columns(options.categorical, "--categorical")
    target_name = options.target and train.require_column(options.target, "for --target")
    # A later column that TEST lacks is no id, unless its name says so.
    missing_names = column_roles.find_missing_columns(train, test, list(train.columns))
    missing_names = [
        name for name in missing_names[-1:] if name != next(iter(train.columns)) and not ID_NAME_PATTERN.search(name)
    ]
    reserved_names = [*categorical_names, *dropped_names, *([target_name] if target_name else missing_names)]
    ids = column_roles.find_ids(train, options, reserved_names, 2)
    target_name = target_name or column_roles.find_target(train, test, [*ids, *dropped_names])
    if target_name in (*dropped_names, *ids):
        raise InputError(f"{quote_text(target_name)} is the target, so it cannot be dropped or be the id as well.")
    train = drop_rows_without_target(train, target_name, messages)
    target, targets = _infer_target(train, target_name, options, messages)
    first_name = next(iter(train.columns))
    is_unassigned = first_name not in (target_name, *reserved_names) and not ids and not options.has_no_id
    if is_unassigned and len(train.columns) > 2 and column_roles.is_serial_number(train, first_name, targets):
        ids = [first_name]
    schema = replace(_create_schema(train, ids, dropped_names, options), target=target)
    if is_geographic:
        schema, features = _add_geographic_features(train, schema, [], options)
    else:
        schema, features = _add_features(
            train,
            schema,
            schema.list_unassigned_names(),
            lambda name: _infer_feature(train, name, name in categorical_names, options, messages),
        )
    return schema, create_dataset(train, features, targets, schema.id_name)


def infer_search_schema(
    table: Table, options: ColumnOptions, listed_names: list[str], is_geographic: bool = False
) -> tuple[Schema, Dataset]:
    """Return a schema without a target. Its features are `listed_names`, or else all numeric columns."""
    listed_names = table.require_columns(listed_names, "--columns")
    dropped_names = table.require_columns([*options.drop, *filter(None, [options.target])], "--drop")
    ids = column_roles.find_ids(table, options, [*listed_names, *dropped_names], 2)
    if not ids and not options.has_no_id:
        names = [
            name for name in table.columns if _NAME_WORDS.intersection(split_words(name)) and name not in dropped_names
        ]
        ids = [name for name in names if table.columns[name].drop_nulls().n_unique() == len(table)][:1]
    schema = _create_schema(table, ids, dropped_names, options)
    if is_geographic:
        schema, features = _add_geographic_features(table, schema, listed_names, options)
    else:
        names = listed_names or schema.list_unassigned_names()
        schema, features = _add_features(
            table, schema, names, lambda name: _infer_coordinate(table, name, bool(listed_names))
        )
    return schema, create_dataset(table, features, np.zeros(0), schema.id_name)
