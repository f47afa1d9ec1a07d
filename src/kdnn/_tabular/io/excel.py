"""Excel workbooks."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from kdnn._tabular.io.cleaning import create_table
from kdnn._tabular.io.header_detection import count_sample_rows, detect_header
from kdnn._tabular.io.table import InputError, ReadOptions, Table, check_column_count
from kdnn._utils.memory import require_memory
from kdnn._utils.text import quote_all, quote_text

_TOO_LARGE_HINT = "Delete what lies outside the table, or save it as CSV."


def _select_sheet(source: str, workbook: CalamineWorkbook, requested: str | None) -> CalamineSheet:
    """Unless one is requested, return the first visible sheet with several rows and columns, or else the longest."""
    names = workbook.sheet_names
    if requested is None:
        sheets = []
        for metadata in workbook.sheets_metadata:
            if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
                sheets.append(workbook.get_sheet_by_name(metadata.name, load_merged_cells=False))
                if min(sheets[-1].width, sheets[-1].height) > 1:
                    return sheets[-1]
        if not sheets:
            raise InputError(f"{source} has no visible worksheet. Name one of {quote_all(names)} with --sheet.")
        return max(sheets, key=lambda sheet: sheet.height)
    matches = [name for name in names if name == requested] or [
        n for n in names if n.casefold() == requested.casefold()
    ]
    matches = matches or [name for number, name in enumerate(names, 1) if str(number) == requested]
    if not matches:
        raise InputError(f"{source} has no sheet {quote_text(requested)}. It has {quote_all(names)}.")
    return workbook.get_sheet_by_name(matches[0], load_merged_cells=False)


def _format_cell(value: Any) -> str | None:
    if isinstance(value, float | bool):
        return str(value).removesuffix(".0").lower()
    return None if value is None else str(value)


def _to_text(values: Sequence[Any]) -> pl.Series:
    return pl.Series(list(map(_format_cell, values)), dtype=pl.String)


def _to_column(values: Sequence[Any]) -> pl.Series:
    if not set(map(type, values)) <= {float, int, type(None)}:
        return _to_text(values)
    numbers = pl.Series(values, dtype=pl.Float64, strict=False)
    return numbers.cast(pl.Int64) if ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all() else numbers


def read_workbook(source: str, data: bytes, options: ReadOptions) -> Table:
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = _select_sheet(source, workbook, options.sheet)
    except CalamineError as error:
        hint = _TOO_LARGE_HINT if "limit" in str(error) else "Save it again as .xlsx or CSV, without a password."
        raise InputError(f"{source} cannot be read as an Excel workbook ({error}). {hint}") from None
    check_column_count(source, sheet.width)
    require_memory(64.0 * sheet.width * sheet.height, f"A sheet of {source}", _TOO_LARGE_HINT)
    columns = list(zip(*sheet.to_python(empty_as_none=True), strict=True))
    line_numbers, layout = np.arange(sheet.height) + (sheet.start or (0, 0))[0] + 1, None
    if columns:
        sample = {str(index): _to_text(cells[: count_sample_rows(len(columns))]) for index, cells in enumerate(columns)}
        layout = detect_header(pl.DataFrame(sample), line_numbers, f"{source}, row", options)
    if layout is None:
        raise InputError(f"The sheet {quote_text(sheet.name)} of {source} is empty.")
    frame = pl.DataFrame({f"column_{index}": _to_column(cells[layout.start :]) for index, cells in enumerate(columns)})
    table = create_table(source, frame, layout, line_numbers[layout.start :], options)
    if len(workbook.sheet_names) > 1 and options.sheet is None:
        names = quote_all(workbook.sheet_names)
        table.messages.append(f"{source}: read the sheet {quote_text(sheet.name)} of {names}; see --sheet")
    return table
