"""A table that has been read, the options for reading one, and errors that point into it."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from kdnn._utils.text import quote_all, quote_text

MAX_COLUMN_COUNT = 20_000
MAX_CELL_BYTES = 1 << 20
# Sums of squares of larger numbers could overflow.
MAX_MAGNITUDE = 1e150
# In upper case; any case matches.
DEFAULT_MISSING_CODES = ("NA", "N/A", "NAN", "NULL", "?", "#N/A")
# The word "id" at the end of a column name: alone, after a delimiter, or in camel case.
ID_NAME_PATTERN = re.compile(r"(?i:(^|[\s_.-])id)$|Id$|[^A-Z]ID$")
TOO_LARGE_HINT = "Split the file, or keep fewer columns."


class InputError(ValueError):
    """An error that the user can correct. The message gives its location and the correction."""


@dataclass(frozen=True)
class ReadOptions:
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    has_header: bool | None = None
    decimal: str | None = None  # "point" or "comma"
    dates: str | None = None  # "day-first", "month-first" or "year-first"
    first_year: int | None = None  # of the hundred that two-digit years stand for
    missing_codes: tuple[str, ...] | None = None
    # Whether columns of fractions must stay text too, as ids and labels do.
    keeps_text: bool = False
    # The header of the table that this one is matched with; empty if that has none.
    reference_header: tuple[str, ...] | None = None


def normalize_name(name: str) -> str:
    """Return the key that all spellings of one column name share."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def split_words(name: str) -> list[str]:
    """Return the words of a column name in lower case, split at camel case too."""
    return re.findall(r"[^\W\d_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower())


def check_column_count(source: str, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. Keep fewer.")


def _select_rows(columns: dict[str, pl.Series], rows: pl.Series) -> dict[str, pl.Series]:
    return dict(zip(columns, pl.DataFrame(list(columns.values())).select(pl.all().gather(rows)), strict=True))


@dataclass(frozen=True)
class Table:
    """Columns of trimmed text or of numbers, with null for missing values and no empty row.

    The series have generated names, since Polars would take a user's `*` or `^x$` for a pattern.
    """

    source: str
    columns: dict[str, pl.Series]
    raw_columns: dict[str, pl.Series]  # with the missing-value codes as they were typed
    line_numbers: np.ndarray  # of each row in the file, from 1
    row_numbers: np.ndarray  # from 1, counting the empty rows between others
    has_header: bool
    options: ReadOptions
    messages: list[str] = field(default_factory=list)
    line_label: str = "line"
    separator: str | None = None
    # What the file's format declares: row labels, and categories.
    index_names: tuple[str, ...] = ()
    categorical_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.line_numbers)

    def format_location(self, row: int, column_name: str | None = None) -> str:
        line = f"{self.source}, {self.line_label} {self.line_numbers[row]}"
        return line if column_name is None else f"{line}, column {quote_text(column_name)}"

    def to_frame(self) -> pl.DataFrame:
        return pl.DataFrame(list(self.columns.values()))

    def _replace_rows(self, rows: pl.Series, line_numbers: np.ndarray, row_numbers: np.ndarray) -> Table:
        columns, raw_columns = _select_rows(self.columns, rows), _select_rows(self.raw_columns, rows)
        return replace(
            self, columns=columns, raw_columns=raw_columns, line_numbers=line_numbers, row_numbers=row_numbers
        )

    def filter_rows(self, is_kept: np.ndarray) -> Table:
        if is_kept.all():
            return self
        rows = np.flatnonzero(is_kept)
        return self._replace_rows(pl.Series(rows), self.line_numbers[rows], self.row_numbers[rows])

    def restore_empty_rows(self) -> Table:
        if self.row_numbers[-1] == len(self):
            return self
        row_numbers = np.arange(1, self.row_numbers[-1] + 1)
        rows = np.searchsorted(self.row_numbers, row_numbers)
        nullable_rows = pl.Series(rows).set(pl.Series(self.row_numbers[rows] != row_numbers), None)
        return self._replace_rows(nullable_rows, self.line_numbers[rows], row_numbers)

    def rename_columns(self, new_names: dict[str, str]) -> Table:
        """Keep only the columns that are keys of `new_names`."""
        columns = {new_name: self.columns[name] for name, new_name in new_names.items()}
        return replace(
            self, columns=columns, raw_columns={new: self.raw_columns[old] for old, new in new_names.items()}
        )

    @functools.cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(normalize_name(name), []).append(name)
        return names

    def find_column(self, name: str) -> str | None:
        matches = self._names_by_key.get(normalize_name(name), [])
        return name if name in self.columns else matches[0] if len(matches) == 1 else None

    def require_column(self, name: str, purpose: str) -> str:
        if (match := self.find_column(name)) is not None:
            return match
        similar_keys = difflib.get_close_matches(normalize_name(name), self._names_by_key, 1)
        hint = f"It has {quote_all(self.columns)}."
        if similar_keys:
            hint = f"Did you mean {quote_text(self._names_by_key[similar_keys[0]][0])}?"
        raise InputError(f"{self.source} has no column {quote_text(name)} {purpose}. {hint}")

    def require_columns(self, names: Iterable[str], flag: str) -> list[str]:
        """Each name may also be several, joined by commas."""
        parts = [part for name in names for part in ([name] if self.find_column(name) else name.split(","))]
        return list(dict.fromkeys(self.require_column(part, f"for {flag}") for part in parts))

    @functools.cached_property
    def decimal_marks(self) -> set[str]:
        """The marks, of "point" and "comma", that some number in the table can only have as its decimal mark."""
        step = len(self) // 1000 + 1
        sample = pl.concat([cells.gather_every(step).cast(pl.String) for cells in self.columns.values()])

        def has_decimal_mark(mark: str) -> bool:
            pattern = rf"^[-+]?(0{mark}\d+|\d{{4,}}{mark}\d+|[\d.,]*\d{mark}(\d\d?|\d{{4,}}))$"
            return (sample.str.contains(pattern) & ~sample.str.contains(f"{mark}.*{mark}")).any()

        return {name for name, mark in (("point", r"\."), ("comma", ",")) if has_decimal_mark(mark)}
