"""Numbers as people type them: either decimal mark, thousands separators, currency signs, brackets and units."""

from typing import NamedTuple

import numpy as np
import polars as pl

from kdnn._tabular.io.table import DEFAULT_MISSING_CODES, MAX_MAGNITUDE, InputError, Table
from kdnn._utils.text import quote_text

_NUMBER_AND_UNIT_PATTERN = r"^([-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)(%| ?[°\pL][\pL/²³°]{0,11}[23]?| %)?$"
# The decimal mark and the thousands separator of each format.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_THOUSANDS_POINT_PATTERN = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
# The format of a column whose points are known to be decimal marks, and which has no comma.
_PLAIN = "plain"


class ParsedColumn(NamedTuple):
    values: np.ndarray  # NaN where a cell is missing or invalid
    invalid_rows: np.ndarray
    parseable_count: int  # the cells that are valid in some format, unit or currency
    format: str = ""  # the decimal mark or the order of a date, if the cells determine it
    unit: str = ""
    currency: str = ""


def match_missing_numbers(cells: pl.Series) -> pl.Series:
    """Among numbers and dates these mean a missing value, whatever --missing lists."""
    return cells.str.head(5).str.to_uppercase().is_in(["-", *DEFAULT_MISSING_CODES]).fill_null(True)


def _split_units(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the digits with their sign and marks, and the unit after them."""
    text = (
        cells.str.normalize("NFKC")
        .str.replace_all(r"[−–]", "-")
        .str.replace_all(r"\s*\p{Sc}\s*", "")
        .str.replace(r"^\((.*)\)$|^(.*\d)-$", "-${1}${2}")
    )
    is_grouped = text.str.contains(r"^[-+]?\d{1,3}([ '’]\d{3})+(\D|$)")
    text = text.str.replace_all(r"[ '’](\d{3})", "${1}").zip_with(is_grouped.fill_null(False), text)
    digits, units = text.str.extract_groups(_NUMBER_AND_UNIT_PATTERN).struct.unnest()
    return digits, units.str.strip_chars().fill_null("")


def _parse_digits(digits: pl.Series, number_format: str) -> pl.Series:
    mark, group = _MARKS[number_format]
    pattern = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})([{mark}]\d*)?([eE].*)?$"
    values = digits.str.replace_all(group, "", literal=True).str.replace(mark, ".", literal=True)
    return values.cast(pl.Float64, strict=False).set(~digits.str.contains(pattern).fill_null(True), None)


def match_numbers(cells: pl.Series) -> pl.Series:
    digits, _ = _split_units(cells)
    return _parse_digits(digits, "point").is_not_null() | _parse_digits(digits, "comma").is_not_null()


def to_parsed_column(
    cells: pl.Series, values: pl.Series, parseable_count: int | None = None, **notation: str
) -> ParsedColumn:
    array = values.to_numpy()
    is_unparsed = ~(np.abs(array) <= MAX_MAGNITUDE)
    if not is_unparsed.any():
        return ParsedColumn(array, np.zeros(0, np.int64), len(array), **notation)
    rows = np.flatnonzero(is_unparsed)
    is_missing = match_missing_numbers(cells.gather(rows).cast(pl.String)).to_numpy()
    parseable_count = len(array) - len(rows) if parseable_count is None else parseable_count
    return ParsedColumn(np.where(is_unparsed, np.nan, array), rows[~is_missing], parseable_count, **notation)


def _may_have_thousands_points(table: Table, digits: pl.Series) -> bool:
    """For a column without commas whose every point could be either mark, as in 1.150."""
    if table.separator == ";" and "point" not in table.decimal_marks:
        return True
    # A program writes either all decimals or none of the trailing zeros, and 980 would be far from 1.15.
    is_whole = ~digits.str.contains(".", literal=True)
    magnitudes = digits.filter(is_whole).cast(pl.Float64, strict=False).abs()
    magnitudes, fractions = magnitudes.filter(magnitudes > 0), digits.filter(~is_whole)
    return bool(len(magnitudes)) and (fractions.str.ends_with("0").any() or (magnitudes >= 100).all())


def _choose_format(table: Table, name: str, digits: pl.Series, known_format: str) -> str:
    if table.options.decimal:
        return table.options.decimal
    as_point, as_comma = (_parse_digits(digits, number_format) for number_format in _MARKS)
    if as_point.count() != as_comma.count():
        return "point" if as_point.count() > as_comma.count() else "comma"
    if table.decimal_marks == {"comma"}:
        return "comma"
    ambiguous_rows, has_commas = (as_point != as_comma).arg_true(), digits.str.contains(",", literal=True).any()
    if known_format in _MARKS:
        return known_format
    if not len(ambiguous_rows) or not (has_commas or (not known_format and _may_have_thousands_points(table, digits))):
        return "point"
    row = ambiguous_rows[0]
    raise InputError(
        f"{table.format_location(row, name)}: {quote_text(table.columns[name][row])} is ambiguous, as it could be "
        f"{as_comma[row]:.15g} or {as_point[row]:.15g}. Pass --decimal comma for the first, or --decimal point for "
        "the second."
    )


def _try_parse_plain(table: Table, cells: pl.Series) -> ParsedColumn | None:
    """The fast paths: every cell is a float literal whose mark is not in doubt."""
    values, decimal = cells.cast(pl.Float64, strict=False), table.options.decimal
    if values.null_count() == cells.null_count():
        fractions = cells.filter(cells.str.contains(".", literal=True))
        if decimal == "point" or not len(fractions):
            return to_parsed_column(cells, values, format=_PLAIN if len(fractions) else "")
        if not decimal and not fractions.str.contains(_THOUSANDS_POINT_PATTERN).all():
            return to_parsed_column(cells, values, format=_PLAIN)
    elif (decimal == "comma" or (not decimal and table.decimal_marks == {"comma"})) and not cells.str.contains(
        ".", literal=True
    ).any():
        values = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        if values.null_count() == cells.null_count():
            return to_parsed_column(cells, values, format="comma")
    return None


def parse_numbers(table: Table, name: str, known_format: str = "") -> ParsedColumn:
    """`known_format` decides what the column's own file leaves ambiguous."""
    cells = table.columns[name]
    if cells.dtype != pl.String:
        return to_parsed_column(cells, cells.cast(pl.Float64), format=_PLAIN if cells.dtype.is_float() else "")
    if (column := _try_parse_plain(table, cells)) is not None:
        return column
    digits, units = _split_units(cells)
    currencies = cells.str.extract(r"(\p{Sc})").str.normalize("NFKC")
    is_number = match_numbers(cells)
    unit, currency = (str(values.filter(is_number).drop_nulls().mode().min() or "") for values in (units, currencies))
    # Other units make a cell invalid. Capital letters after a number, as in the seat 12A, make it text.
    is_code = (units != unit) & (units + unit).str.contains(r"^[A-Z]+$")
    parseable_count = int((is_number & ~is_code).sum())
    digits = digits.set((units != unit) | (currencies != currency).fill_null(False), None)
    # A column of text needs no decimal mark, however its few numbers are written.
    number_format = (
        "point" if 2 * parseable_count < cells.count() else _choose_format(table, name, digits, known_format)
    )
    has_commas, has_points = (digits.str.contains(mark, literal=True).any() for mark in ",.")
    stored_format = number_format if has_commas or number_format == "comma" else _PLAIN if has_points else ""
    values = _parse_digits(digits, number_format)
    return to_parsed_column(cells, values, parseable_count, format=stored_format, unit=unit, currency=currency)
