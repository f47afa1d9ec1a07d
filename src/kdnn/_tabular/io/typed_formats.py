"""Formats that declare their column types: Parquet, NumPy and ARFF."""

import io
import json
import os
import re
from dataclasses import replace

import numpy as np
import polars as pl

from kdnn._tabular.io.cleaning import create_table
from kdnn._tabular.io.header_detection import HeaderLayout
from kdnn._tabular.io.table import (
    MAX_COLUMN_COUNT,
    TOO_LARGE_HINT,
    InputError,
    ReadOptions,
    Table,
    check_column_count,
)
from kdnn._utils.memory import require_memory
from kdnn._utils.text import quote_all

_MAX_NPY_HEADER_BYTES = 200 * MAX_COLUMN_COUNT


def _to_numbers_or_text(cells: pl.Series) -> pl.Series:
    if isinstance(cells.dtype, pl.Duration):
        return cells.dt.total_microseconds() / 1e6
    if isinstance(cells.dtype, pl.Datetime) and (cells.dtype.time_zone or "").startswith(("+", "-")):
        cells = cells.cast(pl.Int64).cast(pl.Datetime(cells.dtype.time_unit))
    return cells if cells.dtype.is_integer() or cells.dtype.is_float() else cells.cast(pl.String)


def _convert_columns(source: str, columns: dict[str, pl.Series], has_names: bool, options: ReadOptions) -> Table:
    check_column_count(source, len(columns))
    if not columns:
        raise InputError(f"{source} is empty.")
    columns = {name: cells.ext.storage() if cells.dtype.is_extension() else cells for name, cells in columns.items()}
    ignored = [
        name for name, cells in columns.items() if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object)
    ]
    if len(ignored) == len(columns):
        raise InputError(f"{source} holds only lists or binary data. Give each number a column of its own.")
    names = [name for name in columns if name not in ignored]
    frame = pl.DataFrame({f"column_{index}": _to_numbers_or_text(columns[name]) for index, name in enumerate(names)})
    layout = HeaderLayout(names if has_names else None, 0, 0)
    table = create_table(source, frame, layout, np.arange(1, len(frame) + 1), options)
    if ignored:
        table.messages.append(f"{source}: ignored the lists or binary data in {quote_all(ignored)}")
    return table


def read_parquet(source: str, data: bytes, options: ReadOptions) -> Table:
    # Polars otherwise panics on a time zone that is a fixed offset, which pandas writes.
    os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
    try:
        scan = pl.scan_parquet(io.BytesIO(data))
        cell_count = scan.select(pl.len()).collect().item() * len(scan.collect_schema())
        require_memory(24.0 * cell_count, f"Unpacking {source}", TOO_LARGE_HINT)
        columns = scan.collect().to_dict()
        pandas_metadata = json.loads(pl.read_parquet_metadata(io.BytesIO(data)).get("pandas", "{}"))
    except pl.exceptions.PolarsError, OSError, ValueError:
        raise InputError(f"{source} is a Parquet file that is damaged or cut short. Get it again.") from None
    index_names = [name for name in pandas_metadata.get("index_columns", ()) if isinstance(name, str)]
    # A generated name marks row positions, as are left after filtering or shuffling.
    columns = {name: cells for name, cells in columns.items() if not re.fullmatch(r"__index_level_\d+__", name)}
    # pandas stores its index last, where it would be taken for the target.
    columns = {name: columns[name] for name in index_names if name in columns} | columns
    table = _convert_columns(source, columns, True, options)
    return replace(table, index_names=tuple(filter(None, map(table.find_column, index_names))))


def read_npy(source: str, data: bytes, options: ReadOptions) -> Table:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False, max_header_size=_MAX_NPY_HEADER_BYTES)
    except ValueError, EOFError:
        raise InputError(f"{source} is damaged, or holds Python objects. Save a plain array of numbers.") from None
    if array.dtype.names and array.ndim == 1:
        arrays = {name: array[name] for name in array.dtype.names}
    elif array.ndim in (1, 2) and array.size:
        check_column_count(source, array[0].size)
        arrays = {str(index): values for index, values in enumerate(array.reshape(len(array), -1).T)}
    else:
        raise InputError(f"{source} holds an array of shape {array.shape}. Save one with a row per point.")
    columns = {}
    for name, values in arrays.items():
        if values.dtype.kind not in "fiubUS" or values.ndim > 1:
            raise InputError(f"{source} holds values of type {values.dtype}. Save real numbers or text.")
        dtype = {"f": np.float64, "S": str}.get(values.dtype.kind, values.dtype.newbyteorder("="))
        columns[name] = pl.Series(values.astype(dtype))
    return _convert_columns(source, columns, bool(array.dtype.names), options)


def read_arff(source: str, text: str, options: ReadOptions) -> Table:
    import arff

    try:
        dataset = arff.loads(text)
    except arff.ArffException as error:
        raise InputError(f"{source} is an ARFF file that cannot be read: {error} Save it as CSV.") from None
    if not dataset["data"]:
        raise InputError(f"{source} has a header, but no rows of data.")
    names = [name for name, _ in dataset["attributes"]]
    columns = dict(zip(names, map(pl.Series, zip(*dataset["data"], strict=True)), strict=True))
    table = _convert_columns(source, columns, True, options)
    nominal_names = (table.find_column(name) for name, kind in dataset["attributes"] if isinstance(kind, list))
    return replace(table, categorical_names=tuple(filter(None, nominal_names)))
