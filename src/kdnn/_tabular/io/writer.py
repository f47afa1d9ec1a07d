"""Write results completely or not at all. Text stays text, wherever it is opened."""

import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import polars as pl

from kdnn._tabular.io.table import InputError
from kdnn._utils.files import write_atomically
from kdnn._utils.text import escape_control_characters

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")

_FORMULA_PATTERN, _SIGNED_NUMBER_PATTERN = r"^[-=+@]", r"^[-+]([.,]?\d[\d.,]*([eE][-+]?\d+)?%?)?$"
# Text that Excel, which keeps 15 digits, would show unchanged if it were stored as a number.
_EXACT_NUMBER_PATTERN, _MAX_EXACT_DIGITS = r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9])$", 15
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_SHEET_CELL_LENGTH = 1_048_576, 16_384, 32_767


def _to_anonymous_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Polars would take some of users' names for patterns."""
    return pl.DataFrame({str(index): cells for index, cells in enumerate(columns)})


def _escape_formulas(cells: pl.Series) -> tuple[pl.Series, int]:
    if cells.dtype != pl.String or not (is_formula := cells.str.contains(_FORMULA_PATTERN)).any():
        return cells, 0
    is_formula = (is_formula & ~cells.str.contains(_SIGNED_NUMBER_PATTERN)).fill_null(False)
    return ("'" + cells).zip_with(is_formula, cells), int(is_formula.sum())


def _write_text(frames: Iterable[pl.DataFrame], file: BinaryIO, separator: str, escapes_formulas: bool) -> int:
    escaped_count = 0
    for index, frame in enumerate(frames):
        for part in map(
            _to_anonymous_frame, [frame] if index else [pl.DataFrame([frame.columns], orient="row"), frame]
        ):
            if escapes_formulas:
                columns, counts = zip(*map(_escape_formulas, part), strict=True)
                part, escaped_count = _to_anonymous_frame(columns), escaped_count + sum(counts)
            if file.isatty():
                part = part.with_columns(pl.col(pl.String).map_elements(escape_control_characters, pl.String))
            part.write_csv(buffer := io.BytesIO(), separator=separator, include_header=False)
            file.write(buffer.getbuffer())
    file.flush()
    return escaped_count


def _to_sheet_column(cells: pl.Series) -> pl.Series:
    """Return numbers if Excel holds all of the column's values exactly, and otherwise text."""
    if cells.dtype.is_float():
        return cells
    text = cells.cast(pl.String)
    is_exact = text.str.contains(_EXACT_NUMBER_PATTERN) & (text.str.count_matches(r"\d") <= _MAX_EXACT_DIGITS)
    return text.cast(pl.Float64) if is_exact.all() else text


def _serialize_workbook(frame: pl.DataFrame) -> io.BytesIO:
    import xlsxwriter

    columns = list(map(_to_sheet_column, _to_anonymous_frame(frame)))
    has_long_cell = any(
        (cells.str.len_chars() > _MAX_SHEET_CELL_LENGTH).any() for cells in columns if cells.dtype == pl.String
    )
    if frame.height >= _MAX_SHEET_ROWS or frame.width > _MAX_SHEET_COLUMNS or has_long_cell:
        raise InputError(f"The result, of {frame.height:,} rows, is too large for a sheet. Write .csv or .parquet.")
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        sheet = workbook.add_worksheet()
        for column_index, cells in enumerate(columns):
            sheet.write_string(0, column_index, frame.columns[column_index])
            write_cell = sheet.write_string if cells.dtype == pl.String else sheet.write_number
            for row, cell in enumerate(cells, 1):
                if cell is not None:
                    write_cell(row, column_index, cell)
    return buffer


def check_destination(
    path: str | None, input_paths: Iterable[str | None], suffixes: tuple[str, ...] = TABLE_SUFFIXES
) -> None:
    """Reject a bad output path before any work is done."""
    if path is None or path == "-":
        return
    if os.path.isfile(path):
        for source in filter(None, input_paths):
            if os.path.samestat(os.stat(path), os.fstat(0) if source == "-" else os.stat(source)):
                raise InputError(f"{path} is an input too, and would be overwritten. Choose another name.")
    if os.path.isdir(path):
        raise InputError(f"{path} is a directory. Name a file.")
    if not Path(path).parent.is_dir():
        raise InputError(f"There is no directory {Path(path).parent} to write {path} in. Create it first.")
    if suffixes and Path(path).suffix.lower() not in ("", *suffixes):
        raise InputError(f"Cannot write {path}: the name must end in {', '.join(suffixes)}.")


def write_table(frames: Iterable[pl.DataFrame], path: str | None, escapes_formulas: bool) -> int:
    """Return the number of cells that got an apostrophe, so that a spreadsheet does not run them as formulas."""
    if path is None or path == "-":
        return _write_text(frames, sys.stdout.buffer, ",", escapes_formulas)
    suffix = Path(path).suffix.lower()
    with write_atomically(path) as file:
        if suffix not in (".parquet", ".xlsx"):
            return _write_text(frames, file, "\t" if suffix == ".tsv" else ",", escapes_formulas)
        # Through a buffer, so that a full disk raises OSError and not an error of the library.
        if suffix == ".parquet":
            pl.concat(frames).write_parquet(buffer := io.BytesIO())
        else:
            buffer = _serialize_workbook(pl.concat(frames))
        file.write(buffer.getbuffer())
    return 0
