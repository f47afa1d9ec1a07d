"""Find the columns and the rows of a table that give positions."""

import numpy as np

from kdnn._tabular.io.table import InputError, Table, split_words
from kdnn._tabular.schema.column_roles import ColumnOptions
from kdnn._tabular.schema.column_types import infer_column_type
from kdnn._tabular.schema.schema import Dataset, Schema
from kdnn._utils.text import format_count, quote_all

_AXIS_WORDS = (
    "lat latitude latitud latitudine breite breitengrad breedtegraad szerokość enlem широта 纬度 緯度 위도",
    "lon long lng longitude longitud longitudine länge laenge längengrad laengengrad lengtegraad długość boylam "
    "долгота 经度 經度 経度 경도",
)


def match_axis_names(names: list[str]) -> list[str]:
    """Return the names of latitude and longitude, or nothing unless exactly one name means each."""
    matches = [[name for name in names if set(words.split()).intersection(split_words(name))] for words in _AXIS_WORDS]
    return [matches[0][0], matches[1][0]] if list(map(len, matches)) == [1, 1] and matches[0] != matches[1] else []


def find_geographic_columns(table: Table, names: list[str], options: ColumnOptions, is_ordered: bool) -> list[str]:
    """Return latitude and longitude among `names`. `is_ordered` says that the user listed them, latitude first."""
    flags = {"--latitude": options.latitude, "--longitude": options.longitude}
    given = [name and table.require_column(name, f"for {flag}") for flag, name in flags.items()]
    if all(given):
        return list(filter(None, given))
    if not any(given) and (matches := match_axis_names(names)):
        return matches
    columns = {name: column for name in names if (column := infer_column_type(table, name)[1]) is not None}
    if len(columns) == 2:
        pair = list(columns)
        could_be_latitude = [not (np.abs(column.values) > 90).any() for column in columns.values()]
        if given[0] in pair or given[1] in pair:
            return pair if given[0] == pair[0] or given[1] == pair[1] else pair[::-1]
        if could_be_latitude[0] != could_be_latitude[1]:
            return pair if could_be_latitude[0] else pair[::-1]
        # In GIS software x is the longitude, and elsewhere it is often the latitude.
        if is_ordered and not {"x", "y"}.intersection(split_words(pair[0])):
            return pair
    raise InputError(
        f"{table.source}: the names and values of {quote_all(columns or names)} do not show which is the latitude and "
        "which the longitude. Name them with --latitude and --longitude."
    )


def align_geographic_columns(schema: Schema, table: Table) -> Table:
    """Rename the latitude and longitude of `table` to those of `schema`, if it spells them differently."""
    names = [column.name for column in schema.features]
    if not schema.is_geographic or all(map(table.find_column, names)):
        return table
    if not (matches := match_axis_names(list(table.columns))):
        return table
    new_names = dict(zip(matches, names, strict=True))
    if schema.has_header:
        return table.rename_columns({name: name for name in table.columns if name not in names} | new_names)
    # Columns will be matched by position.
    return table.rename_columns(dict(sorted(new_names.items(), key=lambda item: schema.names.index(item[1]))))


def drop_incomplete_rows(table: Table, dataset: Dataset, messages: list[str]) -> Dataset:
    """A point with a missing coordinate has no position, and imputing one would invent its neighbors."""
    is_complete = ~np.any([np.isnan(values) for values in dataset.features], axis=0)
    if is_complete.all():
        return dataset
    if not is_complete.any():
        raise InputError(f"Every row of {table.source} lacks a number. Choose fuller --columns.")
    count, first_line = format_count(int((~is_complete).sum()), "row"), table.line_numbers[is_complete.argmin()]
    messages.append(f"{table.source}: skipped {count} with a number missing, from {table.line_label} {first_line}")
    return dataset.select_rows(np.flatnonzero(is_complete))
