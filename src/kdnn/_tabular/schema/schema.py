"""What a table's columns mean, and how to read another table in the same way."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from kdnn._tabular.io.numbers import match_missing_numbers
from kdnn._tabular.io.table import InputError, Table
from kdnn._tabular.schema.column_roles import CLASSIFY, REGRESS, find_named_ids
from kdnn._tabular.schema.column_types import (
    CATEGORY,
    MISSING_KEY,
    PARSERS,
    encode_categories,
    infer_column_type,
    reject_invalid_cells,
    reject_missing_number_codes,
)
from kdnn._utils.text import format_count, quote_all, quote_text

UNSEEN = -1
ROW_NUMBER_NAME = "row"


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    format: str = ""
    unit: str = ""
    currency: str = ""
    keys: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    is_case_sensitive: bool = False


@dataclass(frozen=True)
class Schema:
    names: list[str]
    has_header: bool
    id_name: str | None
    target: Column | None
    features: list[Column]
    dropped: dict[str, str]  # the reason for each name
    # Whether `features` are latitude and longitude, in that order.
    is_geographic: bool = False
    has_no_id: bool = False
    # The flags that any table for this schema is read with, unless it has its own.
    missing_codes: tuple[str, ...] | None = None
    first_year: int | None = None

    @property
    def task(self) -> str:
        return CLASSIFY if self.target and self.target.kind == CATEGORY else REGRESS

    @property
    def header(self) -> tuple[str, ...]:
        return tuple(self.names) if self.has_header else ()

    def list_unassigned_names(self) -> list[str]:
        assigned_names = {self.id_name, self.target and self.target.name, *self.dropped}
        return [name for name in self.names if name not in assigned_names]

    def align_columns(self, table: Table) -> Table:
        """If either table has no header, match by position: all columns, all but the target, or just the features."""
        if self.has_header and table.has_header:
            return table
        feature_names = {column.name for column in self.features}
        for names in (
            self.names,
            [name for name in self.names if self.target is None or name != self.target.name],
            [name for name in self.names if name in feature_names],
        ):
            if len(names) == len(table.columns):
                return table.rename_columns(dict(zip(table.columns, names, strict=True)))
        raise InputError(
            f"{table.source} has {format_count(len(table.columns), 'column')}, but the table it goes with has "
            f"{len(self.names)}. Give both a header, or the same columns in the same order."
        )


class Dataset(NamedTuple):
    """A table's features and target as arrays: numbers with NaN where missing, or the index of each category."""

    features: list[np.ndarray]
    targets: np.ndarray  # empty if there are none
    ids: pl.Series  # without a name, which Polars could take for a pattern
    id_label: str = ROW_NUMBER_NAME

    @property
    def row_count(self) -> int:
        return len(self.ids)

    def select_rows(self, rows: np.ndarray | slice) -> Dataset:
        targets = self.targets[rows] if len(self.targets) else self.targets
        return Dataset([values[rows] for values in self.features], targets, self.ids[rows], self.id_label)


def create_dataset(table: Table, features: list[np.ndarray], targets: np.ndarray, id_name: str | None) -> Dataset:
    if id_name is None:
        return Dataset(features, targets, pl.Series(table.row_numbers, dtype=pl.Int64))
    label = ROW_NUMBER_NAME if table.has_header and id_name == "1" else id_name
    return Dataset(features, targets, table.raw_columns[id_name].rename(""), label)


def _reject_na_label(table: Table, name: str) -> None:
    """NA is probably a class, such as North America, if the other labels are abbreviations too."""
    cells, raw_cells = table.columns[name], table.raw_columns[name]
    if table.options.missing_codes is None and (raw_cells == "NA").any() and cells.str.contains("^[A-Z]{2,5}$").all():
        raise InputError(
            f"{table.format_location((raw_cells == 'NA').arg_true()[0], name)}: 'NA' could be a class or a missing "
            "value. Pass --missing='' if it is a class, and otherwise --missing=NA."
        )


def drop_rows_without_target(table: Table, name: str, messages: list[str]) -> Table:
    cells = table.columns[name]
    has_target = cells.is_not_null()
    if cells.dtype == pl.String:
        if cells.has_nulls():
            _reject_na_label(table, name)
        if match_missing_numbers(cells.drop_nulls().unique()).any() and infer_column_type(table, name)[0] != CATEGORY:
            has_target = ~match_missing_numbers(cells)
    if not has_target.any():
        raise InputError(f"{table.source} has no value in the column to predict, {quote_text(name)}. See --target.")
    if not has_target.all():
        count = format_count(len(has_target) - int(has_target.sum()), "row")
        first_line = f"{table.line_label} {table.line_numbers[has_target.arg_min() or 0]}"
        messages.append(f"{table.source}: skipped {count} without a target, from {first_line}")
    return table.filter_rows(has_target.to_numpy())


def _read_column(table: Table, column: Column, name: str, messages: list[str]) -> np.ndarray:
    if column.kind == CATEGORY:
        categories = encode_categories(table, name, column.is_case_sensitive)
        code_by_key = {key: code for code, key in enumerate(column.keys)}
        codes = np.array([code_by_key.get(key, UNSEEN) for key in categories.keys], np.int32)
        if unseen_labels := [categories.labels[index] or "(missing)" for index in np.flatnonzero(codes == UNSEEN)]:
            messages.append(f"in {quote_text(name)}, unseen in training: {quote_all(unseen_labels, 5)}")
        return codes[categories.codes]
    parsed = PARSERS[column.kind](table, name, column.format)
    reject_invalid_cells(table, name, column.kind, parsed)
    reject_missing_number_codes(table, name, parsed.values)
    for units in (parsed.unit, column.unit), (parsed.currency, column.currency):
        if parsed.parseable_count and units[0] != units[1] and (all(units) or "%" in units):
            actual, expected = (quote_text(unit) if unit else "no unit" for unit in units)
            raise InputError(
                f"{table.source}: {quote_text(name)} has {actual}, but had {expected} in training. Use one unit."
            )
    return parsed.values


def _require_target(table: Table, target: Column) -> str:
    return table.require_column(target.name, "with the true values to score against")


def apply_schema(schema: Schema, table: Table, messages: list[str], has_target: bool = False) -> Dataset:
    table = schema.align_columns(table)
    id_name = table.find_column(schema.id_name) if schema.id_name else None
    if id_name is None and not schema.has_no_id:
        id_name = next(
            (name for name in (*find_named_ids(table), *table.index_names) if name not in schema.names), None
        )
    targets = np.zeros(0)
    if has_target and schema.target:
        table = drop_rows_without_target(table, _require_target(table, schema.target), messages)
        targets = _read_column(table, schema.target, _require_target(table, schema.target), messages)
    elif id_name is None and schema.target:
        # Without an id, only its position ties a prediction to its row.
        table = table.restore_empty_rows()
    names = [table.require_column(column.name, "to match the other table") for column in schema.features]
    features = [
        _read_column(table, column, name, messages) for column, name in zip(schema.features, names, strict=True)
    ]
    return create_dataset(table, features, targets, id_name)


def add_test_classes(schema: Schema, table: Table) -> Schema:
    """Append any classes that only this table has, so that scores can name them."""
    target = schema.target
    if target is None or target.kind != CATEGORY:
        return schema
    table = schema.align_columns(table)
    categories = encode_categories(table, _require_target(table, target), target.is_case_sensitive)
    known_keys = {*target.keys, MISSING_KEY}
    new_labels = {
        key: label for key, label in zip(categories.keys, categories.labels, strict=True) if key not in known_keys
    }
    target = replace(target, keys=[*target.keys, *new_labels], labels=[*target.labels, *new_labels.values()])
    return replace(schema, target=target)
