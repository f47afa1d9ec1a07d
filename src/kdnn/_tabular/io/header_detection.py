"""Find the header and the first row of data among a table's first rows."""

import re
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kdnn._tabular.io.dates import match_dates
from kdnn._tabular.io.numbers import match_numbers
from kdnn._tabular.io.table import DEFAULT_MISSING_CODES, InputError, ReadOptions, normalize_name
from kdnn._utils.text import quote_all

_SAMPLE_CELL_COUNT, _MAX_NUMBER_LENGTH = 20_000, 100


class HeaderLayout(NamedTuple):
    names: list[str] | None  # "" where a column has none
    start: int  # the first row of data
    title_count: int  # the rows with text above the table


def count_sample_rows(column_count: int) -> int:
    return max(_SAMPLE_CELL_COUNT // column_count, 40)


class _HeaderSample:
    """The rows that are not blank, as matrices of properties of their cells."""

    def __init__(self, frame: pl.DataFrame, options: ReadOptions) -> None:
        cells = pl.concat(frame.get_columns()).str.strip_chars().fill_null("")

        def to_matrix(values: pl.Series) -> np.ndarray:
            return values.to_numpy().reshape(frame.width, frame.height).T

        is_filled, prefixes = to_matrix(cells != ""), cells.str.head(_MAX_NUMBER_LENGTH)
        missing_codes = ["", "-", *DEFAULT_MISSING_CODES, *map(str.upper, options.missing_codes or ())]
        self.rows = np.flatnonzero(is_filled.any(axis=1))
        self.cells, self.filled_counts = to_matrix(cells)[self.rows], is_filled[self.rows].sum(axis=1)
        self.is_number = to_matrix(match_numbers(prefixes) | match_dates(prefixes))[self.rows]
        self.is_text = to_matrix(~prefixes.str.to_uppercase().is_in(missing_codes))[self.rows] & ~self.is_number
        lower_half = slice(len(self.rows) // 2, None)
        self.is_numeric_column = self.is_number[lower_half].sum(axis=0) > self.is_text[lower_half].sum(axis=0)
        # By row, within the numeric columns.
        self.has_text: Any = self.is_text[:, self.is_numeric_column].any(axis=1)
        self.has_number: Any = self.is_number[:, self.is_numeric_column].any(axis=1)
        lower_counts = sorted(self.filled_counts[lower_half].tolist()) or [0]
        self.is_wide: np.ndarray = 2 * self.filled_counts > lower_counts[len(lower_counts) // 2]

    def find_recurring_cells(self, row: int) -> np.ndarray:
        return (self.cells[row + 1 :] == self.cells[row]).any(axis=0) & (self.cells[row] != "")

    def is_data_with_invalid_cell(self, row: int) -> bool:
        """True for "about 5.1, 3.5, 1.4", although it has text above a numeric column."""
        invalid_cells = self.cells[row, self.is_text[row] & self.is_numeric_column]
        is_mostly_numeric = self.is_number[row].sum() > len(invalid_cells)
        is_mostly_numeric &= all(re.search(r"\s\d|^#|inf$", cell) for cell in invalid_cells)
        has_recurring_text = (self.find_recurring_cells(row) & self.is_text[row]).any()
        return bool(self.has_number[row] and (is_mostly_numeric or has_recurring_text))

    def is_units_row(self, row: int) -> bool:
        is_rule = self.filled_counts[row] > 1 and not any(cell.strip("-") for cell in self.cells[row])
        return bool(self.is_numeric_column.sum() > 1 and not self.has_number[row] and (self.has_text[row] or is_rule))

    def is_numbered_header(self, row: int) -> bool:
        """True if a row numbers its columns, as pandas does, or lists years next to a column of labels."""
        cells, is_text = self.cells[row, self.is_number[row]].tolist(), self.is_text[row]
        if len(cells) < 2 or len(self.rows) < 20 or not all(cell.isdecimal() and len(cell) < 5 for cell in cells):
            return False
        if is_text.any():
            differs = (
                not self.find_recurring_cells(row)[is_text].any() and self.find_recurring_cells(row + 1)[is_text].any()
            )
        else:
            differs = cells[0] == "0" and len(cells) > 2 and any("." in cell for cell in self.cells[row + 1])
        return bool(differs and (np.diff(list(map(int, cells))) == 1).all())


def _find_header_above_numbers(sample: _HeaderSample) -> int | None:
    is_data = sample.has_number & ~sample.has_text & sample.is_wide
    rows = np.flatnonzero(sample.has_text[: is_data.argmax() if is_data.any() else None])
    rows = rows[sample.is_wide[rows]]
    if not len(rows):
        return None
    widest_rows = rows[sample.filled_counts[rows] == sample.filled_counts[rows].max()]
    # Of equally wide rows, those that a blank line separates from the table are a preamble.
    preceding_blank_counts = sample.rows[widest_rows] - widest_rows
    return int(widest_rows[preceding_blank_counts.argmax()])


def _find_header_row(sample: _HeaderSample, first_row: int, options: ReadOptions) -> int | None:
    if options.has_header is False:
        return None
    reference_keys = set(map(normalize_name, options.reference_header or ()))
    match_count = sum(normalize_name(cell) in reference_keys for cell in sample.cells[first_row])
    if match_count > max(sample.filled_counts[first_row] / 2, 1):
        return first_row
    if sample.is_numeric_column.any():
        row = _find_header_above_numbers(sample)
        row = None if row is None or sample.is_data_with_invalid_cell(row) else row
        return first_row if row is None and (options.has_header or sample.is_numbered_header(first_row)) else row
    if options.has_header or (len(sample.rows) == 1 and options.reference_header is None):
        return first_row
    if options.reference_header is not None:
        return first_row if match_count else None
    return None if sample.find_recurring_cells(first_row).any() else first_row


def detect_header(
    frame: pl.DataFrame, line_numbers: np.ndarray, location: str, options: ReadOptions
) -> HeaderLayout | None:
    """Return None if every row is blank. `location` precedes a line number in an error message."""
    sample = _HeaderSample(frame, options)
    if not len(sample.rows):
        return None
    is_comment = np.array([row[0].startswith(("# ", "```")) for row in sample.cells]) & ~sample.has_number
    is_content = (sample.is_wide | (sample.has_number & ~sample.has_text)) & ~(is_comment & (sample.filled_counts == 1))
    first_row = int(is_content.argmax())
    header_row = _find_header_row(sample, int(sample.is_wide.argmax()) if options.has_header else first_row, options)
    if header_row is None:
        return HeaderLayout(None, int(sample.rows[first_row]), first_row)
    next_row = header_row + 1
    if next_row < len(sample.rows) and sample.is_units_row(next_row):
        raise InputError(
            f"{location} {line_numbers[sample.rows[next_row]]} looks like a row of units or a second header "
            f"({quote_all(filter(None, sample.cells[next_row]), 3)}). Keep one header row, and delete the other."
        )
    return HeaderLayout(sample.cells[header_row].tolist(), int(sample.rows[header_row]) + 1, header_row)
