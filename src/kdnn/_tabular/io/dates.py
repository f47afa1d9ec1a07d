"""Dates in their common formats, as days since 1970."""

import polars as pl

from kdnn._tabular.io.numbers import ParsedColumn, to_parsed_column
from kdnn._tabular.io.table import InputError, Table
from kdnn._utils.text import quote_text

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: str(month) for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in range(3, 10)}
_TIME_PATTERN = (
    r"[t ,]+(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?\s*(?<half>[ap]m)?"
    r"\s*(?:z|utc|gmt)?(?:(?<sign>[-+])(?<hours>\d\d):?(?<minutes>\d\d)?)?$"
)
_YEAR_PATTERN = r"(?<y>\d{4}|\d\d)$"
_UNAMBIGUOUS_PATTERNS = (
    r"^(?<y>\d{4})[-/.年년] ?(?<m>\d\d?|[a-z]+)[-/.月월] ?(?<d>\d\d?)[日일.]?$",
    r"^(?<d>\d\d?)[-/. ]*(?<m>[a-z]+)[-/., ]*" + _YEAR_PATTERN,
    r"^(?<m>[a-z]+)[-/. ]*(?<d>\d\d?)[-/., ]+" + _YEAR_PATTERN,
)
_PATTERN_BY_ORDER = {
    "day-first": r"^(?<d>\d\d?)(?:[-/]|\. ?)(?<m>\d\d?)(?:[-/]|\. ?)" + _YEAR_PATTERN,
    # With points as separators, the month never comes first.
    "month-first": r"^(?<m>\d\d?)[-/](?<d>\d\d?)[-/]" + _YEAR_PATTERN,
    "year-first": r"^(?<y>\d\d)[-/.](?<m>\d\d?)[-/.](?<d>\d\d?)$",
}
_DETECTED_ORDERS = ("day-first", "month-first")
# Without --first-year, two-digit years are read as by POSIX, except those that are as likely in the 1900s.
_DEFAULT_FIRST_YEAR, _FIRST_AMBIGUOUS_YEAR = 1969, 1940


def _parse_day(text: pl.Expr, pattern: str, first_year: int) -> pl.Expr:
    year, month, day = (text.str.extract_groups(pattern).struct.field(part) for part in "ymd")
    full_year = first_year + (year.cast(pl.Int32, strict=False) - first_year) % 100
    year = pl.when(year.str.len_bytes() == 4).then(year).otherwise(full_year.cast(pl.String))
    return (
        pl.concat_str(year, month.replace(_MONTHS), day, separator="-")
        .str.to_date("%Y-%m-%d", strict=False)
        .cast(pl.Int32)
    )


def _parse_fraction_of_day(text: pl.Expr) -> pl.Expr:
    time = text.str.extract_groups(_TIME_PATTERN).struct
    hour, minute, second, offset_hours, offset_minutes = (
        time.field(part).cast(pl.Float64, strict=False).fill_null(0)
        for part in ("hour", "minute", "second", "hours", "minutes")
    )
    hour = pl.when(time.field("half").is_null()).then(hour).otherwise(hour % 12 + 12 * (time.field("half") == "pm"))
    offset = pl.when(time.field("sign") == "-").then(-1).otherwise(1) * (60 * offset_hours + offset_minutes)
    return (60 * (60 * hour + minute - offset) + second) / 86400


def _parse_in_orders(cells: pl.Series, orders: tuple[str, ...], first_year: int) -> dict[str, pl.Series]:
    text = pl.col("cell").str.normalize("NFKC").str.to_lowercase()
    date = text.str.replace(_TIME_PATTERN, "").str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+", "")
    parts = cells.unique().to_frame("cell").lazy()
    parts = parts.with_columns(date=date.str.replace(r"(\d)(st|nd|rd|th)\b", "${1}"), time=_parse_fraction_of_day(text))
    days = {
        order: pl.coalesce(
            _parse_day(pl.col("date"), each, first_year) for each in (*_UNAMBIGUOUS_PATTERNS, _PATTERN_BY_ORDER[order])
        )
        for order in orders
    }
    frame = parts.select("cell", **{order: day + pl.col("time") for order, day in days.items()}).collect()
    return {order: cells.replace_strict(frame["cell"], frame[order], return_dtype=pl.Float64) for order in orders}


def match_dates(cells: pl.Series) -> pl.Series:
    is_candidate = cells.str.contains(r"\d[-/.年년] ?\d\d?[-/.月월] ?\d|\pL{3}.*\d\d").fill_null(False)
    if not is_candidate.any():
        return is_candidate
    day_first, month_first = _parse_in_orders(cells, _DETECTED_ORDERS, _DEFAULT_FIRST_YEAR).values()
    return day_first.is_not_null() | month_first.is_not_null()


def _may_have_year_first(cells: pl.Series) -> bool:
    """True for 24-01-15 to 24-03-28, which as days first would be one day of the month in many years."""
    fields = cells.drop_nulls().unique().str.extract_groups(r"^(\d\d)[-/.]\d\d?[-/.](\d\d)\b").struct.unnest()
    first, last = (field.cast(pl.Int32, strict=False) for field in fields)
    is_possible = not first.has_nulls() and first.is_between(13, 27).all() and (last <= 31).all()
    return is_possible and last.n_unique() > 2 * first.n_unique()


def parse_dates(table: Table, name: str, known_format: str = "") -> ParsedColumn:
    """`known_format` is the order to use if the column's own cells leave it ambiguous."""
    cells, options = table.columns[name].cast(pl.String), table.options
    first_year, order = options.first_year or _DEFAULT_FIRST_YEAR, options.dates or ""
    order = order or (known_format if known_format == "year-first" else "")
    readings = _parse_in_orders(cells, tuple(dict.fromkeys([*_DETECTED_ORDERS, order or "day-first"])), first_year)
    day_first, month_first = readings["day-first"], readings["month-first"]
    parseable_count = day_first.fill_null(month_first).fill_null(readings[order or "day-first"]).count()
    if not order and not day_first.equals(month_first):
        if day_first.count() != month_first.count():
            order = "day-first" if day_first.count() > month_first.count() else "month-first"
        order = order or known_format
        if not order or (not known_format and _may_have_year_first(cells)):
            row = day_first.ne_missing(month_first).arg_true()[0]
            raise InputError(
                f"{table.format_location(row, name)}: the date {quote_text(cells[row])} is ambiguous, as no other "
                "shows which part comes first. Pass --dates day-first, --dates month-first or --dates year-first."
            )
    days = readings[order or "day-first"]
    is_late = (days >= (_FIRST_AMBIGUOUS_YEAR + 100 - 1970) * 365.25 - 1) & ~cells.str.contains(r"\d{4}")
    if options.first_year is None and is_late.any():
        row = is_late.arg_true()[0]
        raise InputError(
            f"{table.format_location(row, name)}: the year of {quote_text(cells[row])} is ambiguous, as it could be in "
            "the 1900s or the 2000s. Pass the earliest possible year, such as --first-year 1930."
        )
    return to_parsed_column(cells, days, parseable_count, format=order)
