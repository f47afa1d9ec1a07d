"""Turn the cells below a header into a table: trim them, drop what is blank, and reject what does not belong."""

import re
from collections import Counter

import numpy as np
import polars as pl

from kdnn._tabular.io.header_detection import HeaderLayout
from kdnn._tabular.io.table import DEFAULT_MISSING_CODES, MAX_CELL_BYTES, InputError, ReadOptions, Table
from kdnn._utils.text import format_count, quote_text

_TOTAL_PATTERN = r"(?i)^((grand |sub-?)?totals?|totaal|totale|sum|summe|gesamt|average|mean|итого|[合总總][计計])\b:?$"
# What a spreadsheet appends when it saves a file that it split at another separator.
_ONLY_SEPARATORS_PATTERN = r"^[,;]+$"
_MAX_FOOTER_LENGTH = 20


def _trim_cells(frame: pl.DataFrame) -> pl.DataFrame:
    """Empty cells become null. Fixed-width exports pad with NUL."""
    text = pl.col(pl.String).str.strip_chars().str.strip_chars("\0")
    return frame.with_columns(text).with_columns(pl.col(pl.String).replace("", None))


def _clear_missing_codes(frame: pl.DataFrame, codes: tuple[str, ...]) -> pl.DataFrame:
    """A numeric code also matches with zeros after a decimal mark."""
    numeric_codes = [code for code in codes if re.fullmatch(r"-?\d+(\.\d+)?", code)]
    patterns = [
        re.escape(code).replace(r"\.", "[.,]") + ("0*" if "." in code else "([.,]0*)?")
        if code in numeric_codes
        else pl.escape_regex(code)
        for code in codes
    ]
    text, numbers = pl.col(pl.String), pl.selectors.numeric()
    is_missing = text.str.contains(f"(?i)^({'|'.join(patterns)})$")
    frame = frame.with_columns(pl.when(~is_missing).then(text).name.keep(), pl.selectors.float().fill_nan(None))
    if not numeric_codes:
        return frame
    return frame.with_columns(
        pl.when(~numbers.cast(pl.Float64).is_in(list(map(float, numeric_codes)))).then(numbers).name.keep()
    )


def _count_filled_cells(frame: pl.DataFrame) -> np.ndarray:
    if not any(frame.null_count().row(0)):
        return np.full(len(frame), frame.width, np.int32)
    return frame.select(pl.sum_horizontal(pl.all().is_not_null())).to_series().to_numpy()


def _name_columns(header: list[str] | None, indices: list[int], source: str) -> list[str]:
    names = [" ".join(header[index].split()) if header else "" for index in indices]
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source} has two columns named {quote_text(duplicates[0])}. Rename one of them.")
    used_names = set(names)
    return [name or (f"column {n}" if str(n) in used_names else str(n)) for n, name in enumerate(names, 1)]


def _check_cell_counts(
    table: Table, frame: pl.DataFrame, header: list[str] | None, header_cell_count: int, cell_counts: np.ndarray
) -> None:
    """A lost or extra separator would shift cells into the wrong columns."""
    expected_count = header_cell_count if header else int(np.bincount(cell_counts).argmax())
    named_count = max(number for number, name in enumerate(header, 1) if name) if header else expected_count
    is_too_long = cell_counts > expected_count
    if is_too_long.any():
        is_too_long &= _count_filled_cells(frame[:, named_count:]) > 0
    is_too_short = np.zeros(len(cell_counts), bool)
    for index in range(int(cell_counts.min()), named_count):
        # Some programs omit the empty cells at the end of a row, which is accepted for a mostly empty column.
        if 2 * frame[:, index].count() >= len(frame):
            is_too_short |= cell_counts <= index
    for is_invalid, hint in (
        (is_too_long, "Put quotes around cells that hold the separator, or name every column."),
        (is_too_short, "Complete the row, or delete it."),
    ):
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cells = format_count(int(cell_counts[row]), "cell")
            raise InputError(
                f"{table.format_location(row)} has {cells}, where the table has {named_count} columns. {hint}"
            )


def _reject_totals_row(table: Table) -> None:
    frame = table.to_frame()
    tail = frame.tail(3).select(pl.col(pl.String).str.contains(_TOTAL_PATTERN))
    for is_total in tail if len(table) > 3 else ():
        if is_total.any() and (cells := frame[is_total.name]).str.contains(_TOTAL_PATTERN).sum() == 1:
            row = len(table) - len(tail) + is_total.arg_true()[0]
            raise InputError(
                f"{table.format_location(row)} looks like a totals row ({quote_text(cells[row])}). Delete it."
            )


def _reject_long_cells(table: Table) -> None:
    max_sizes = table.to_frame().select(pl.col(pl.String).str.len_bytes().max().fill_null(0)).to_dict(as_series=False)
    for name, cells in table.columns.items():
        if (size := max_sizes.get(cells.name, [0])[0]) > MAX_CELL_BYTES:
            raise InputError(
                f"{table.format_location(cells.str.len_bytes().arg_max() or 0, name)} holds {size:,} bytes, and the "
                f"limit for a cell is {MAX_CELL_BYTES:,}. Shorten it, or look for a quote that is not closed."
            )


def _count_footer_rows(frame: pl.DataFrame, line_numbers: np.ndarray, filled_counts: np.ndarray) -> int:
    """A footer is single cells of text in the first column, after a blank line or with a comment mark."""
    cells = next((cells for cells in frame if cells.count()), None)
    if cells is None or cells.dtype != pl.String or frame.width < 2 or filled_counts.max() < 2:
        return 0
    is_text = cells.tail(_MAX_FOOTER_LENGTH).str.contains(r"\pL.* |^#|^```").fill_null(False).to_numpy()
    is_note = is_text & (filled_counts[-_MAX_FOOTER_LENGTH:] == 1)
    count = 0 if is_note.all() else int(is_note[::-1].argmin())
    start = len(line_numbers) - count
    return count if count and (line_numbers[start] > line_numbers[start - 1] + 1 or cells[start][0] in "#`") else 0


def _drop_separator_column(frame: pl.DataFrame, header: list[str] | None) -> tuple[pl.DataFrame, list[str] | None]:
    """Clear a last column that holds only separators, its name included."""
    cells = frame[:, -1]
    if (
        cells.dtype != pl.String
        or (header and header[-1].strip(",;"))
        or not cells.str.contains(_ONLY_SEPARATORS_PATTERN).all()
    ):
        return frame, header
    return frame.with_columns(cells.clear(len(cells))), header and [*header[:-1], ""]


def create_table(
    source: str,
    frame: pl.DataFrame,
    layout: HeaderLayout,
    line_numbers: np.ndarray,
    options: ReadOptions,
    cell_counts: np.ndarray | None = None,
    needs_trimming: bool = True,
) -> Table:
    """For a text file, `cell_counts` has the number of cells of each record, those above the data included."""
    frame, header = _drop_separator_column(_trim_cells(frame) if needs_trimming else frame, layout.names)
    filled_counts = _count_filled_cells(frame)
    rows = np.flatnonzero(filled_counts)
    if not len(rows):
        raise InputError(f"{source} has {'a header, but ' if header else ''}no rows of data.")
    row_numbers = rows - rows[0] + 1
    if len(rows) < len(frame):
        # A blank line is not a row, but a record of empty cells is.
        if cell_counts is not None and frame.width > 1:
            row_numbers = np.cumsum((filled_counts > 0) | (cell_counts[layout.start :] > 1))[rows]
            row_numbers -= row_numbers[0] - 1
        frame, line_numbers = frame[rows], line_numbers[rows]
    messages = (
        [f"{source}: skipped {format_count(layout.title_count, 'line')} above the table"] if layout.title_count else []
    )
    if footer_count := _count_footer_rows(frame, line_numbers, filled_counts[rows]):
        kept = slice(-footer_count)
        frame, line_numbers, row_numbers, rows = frame[kept], line_numbers[kept], row_numbers[kept], rows[kept]
        messages.append(f"{source}: skipped {format_count(footer_count, 'line')} below the table")
    indices = [index for index, cells in enumerate(frame) if cells.count()]
    if header:
        indices = sorted({*indices, *(index for index, name in enumerate(header) if name)})
    else:
        # Columns are matched by position, so an empty one between others still counts.
        indices = list(range(indices[0] if cell_counts is None else 0, indices[-1] + 1))
    names, raw_frame = _name_columns(header, indices, source), frame[:, indices]
    missing_codes = DEFAULT_MISSING_CODES if options.missing_codes is None else options.missing_codes
    table = Table(
        source=source,
        columns=dict(zip(names, _clear_missing_codes(raw_frame, missing_codes), strict=True)),
        raw_columns=dict(zip(names, raw_frame, strict=True)),
        line_numbers=line_numbers,
        row_numbers=row_numbers,
        has_header=header is not None,
        options=options,
        messages=messages,
        line_label="row" if cell_counts is None else "line",
    )
    if cell_counts is not None:
        _check_cell_counts(table, frame, header, int(cell_counts[layout.start - 1]), cell_counts[layout.start :][rows])
    _reject_totals_row(table)
    _reject_long_cells(table)
    return table
