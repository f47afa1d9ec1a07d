"""Infer from all of a column's cells whether it holds numbers, dates or categories."""

from typing import NamedTuple

import numpy as np
import polars as pl

from kdnn._tabular.io.dates import match_dates, parse_dates
from kdnn._tabular.io.numbers import ParsedColumn, match_missing_numbers, match_numbers, parse_numbers
from kdnn._tabular.io.table import MAX_MAGNITUDE, InputError, Table
from kdnn._utils.text import quote_all, quote_text

NUMBER, DATE, CATEGORY = "number", "date", "category"
PARSERS = {NUMBER: parse_numbers, DATE: parse_dates}
MISSING_KEY = ""

_SAMPLE_SIZE = 400
_MAX_CODED_CATEGORY_COUNT = 32
_CONVENTIONAL_MISSING_NUMBERS = (-99, -99.9, -99.99, -200, -999, -999.9, -999.25, -9999, -99999, -32768)


class Categories(NamedTuple):
    codes: np.ndarray
    keys: list[str]  # sorted
    labels: list[str]  # the most frequent spelling of each key
    merged_labels: list[tuple[str, str]]  # the other spellings, each with its label


def reject_invalid_cells(table: Table, name: str, kind: str, column: ParsedColumn, hint: str = "") -> None:
    if not len(column.invalid_rows):
        return
    row, other_count = int(column.invalid_rows[0]), len(column.invalid_rows) - 1
    cell = table.columns[name][row : row + 1].cast(pl.String)
    expected = f"a {kind} like the rest"
    if abs(cell.cast(pl.Float64, strict=False)[0] or 0) > MAX_MAGNITUDE:
        expected = f"a number up to {MAX_MAGNITUDE:g}"
    elif (column.unit or column.currency) and match_numbers(cell)[0]:
        expected = f"a number in {quote_text(column.currency + column.unit)} like the rest"
    raise InputError(
        f"{table.format_location(row, name)}: {quote_text(cell[0])} is not {expected}"
        f"{f' (nor are {other_count:,} more)' if other_count else ''}. Correct the cell, or list it in --missing{hint}."
    )


def reject_missing_number_codes(table: Table, name: str, values: np.ndarray) -> None:
    """Stop at a repeated value such as -999 that lies far below all others, unless --missing was given."""
    minimum = np.fmin.reduce(values)
    if table.options.missing_codes is not None or minimum not in _CONVENTIONAL_MISSING_NUMBERS:
        return
    rows = np.flatnonzero(values == minimum)
    if 1 < len(rows) < len(values) and np.count_nonzero(values < minimum / 2) == len(rows):
        raise InputError(
            f"{table.format_location(rows[0], name)}: {minimum:g} occurs {len(rows):,} times, far below every other "
            f"value, like a code for a missing value. Pass --missing={minimum:g} if it is one, and otherwise "
            "--missing=NA."
        )


def is_free_text(cells: pl.Series) -> bool:
    limit = max(cells.count() / 2, 2)
    # For a long column the estimate, which is within 2%, is much faster and nearly always decides.
    if len(cells) > 100_000 and abs((estimate := cells.approx_n_unique()) / limit - 1) > 0.2:  # type: ignore[operator]
        return bool(estimate > limit)  # type: ignore[operator]
    return cells.drop_nulls().n_unique() > limit


def _is_text_with_numbers(cells: pl.Series, column: ParsedColumn) -> bool:
    """Return True if the cells that are not numbers show that a column holds categories, and are not mistakes."""
    filled_count = int(np.count_nonzero(~np.isnan(column.values))) + len(column.invalid_rows)
    text_count, texts = filled_count - column.parseable_count, cells.gather(column.invalid_rows).cast(pl.String)
    if text_count <= 0:
        return False
    is_frequent = text_count > max(filled_count / 10, 1)
    # As 0, 1, 2 and "3+" are; or tickets such as 17599 and "PC 17599".
    is_coded = cells.n_unique() <= min(_MAX_CODED_CATEGORY_COUNT, len(cells) / 2) and (
        is_frequent or len(texts) >= 3 * texts.n_unique()
    )
    is_varied = is_frequent and texts.n_unique() > 2
    return filled_count < 4 or 2 * text_count > filled_count or is_coded or is_varied


def infer_column_type(table: Table, name: str) -> tuple[str, ParsedColumn | None]:
    """Return a column's kind, with its values unless they are categories."""
    cells, kind = table.columns[name], NUMBER
    if name in table.categorical_names:
        return CATEGORY, None
    if cells.dtype == pl.String:
        sample = cells.drop_nulls().gather_every(cells.count() // _SAMPLE_SIZE + 1)
        sample = sample.filter(~match_missing_numbers(sample))
        if len(sample) and not sample.str.contains(r"\d").any():
            return CATEGORY, None
        if sample.cast(pl.Float64, strict=False).has_nulls() and 2 * match_numbers(sample).sum() <= len(sample):
            if 2 * match_dates(sample).sum() <= len(sample):
                return CATEGORY, None
            kind = DATE
    column = PARSERS[kind](table, name)
    if len(column.invalid_rows) and _is_text_with_numbers(cells, column):
        return CATEGORY, None
    reject_invalid_cells(table, name, kind, column, ", or pass --categorical or --drop for the column")
    return kind, column


def _compute_keys(labels: pl.Series, is_case_sensitive: bool) -> pl.Series:
    """Return what all spellings of one category share. Short codes, such as Aa and AA, keep their case."""
    keys = labels.str.normalize("NFKC").str.replace_all(r"\s+", " ").str.replace_many({"’": "'", "–": "-"})
    keys = keys.str.replace(r"^(.*[^.])\.$", "${1}").str.replace(r"^([-+]?\d+)[.,]0+$", "${1}")
    return (
        keys if is_case_sensitive else keys.str.to_lowercase().zip_with(keys.str.contains(r"(?i)^(...|no$|ok$)"), keys)
    )


def _reject_meaningful_case(counts: pl.DataFrame, location: str) -> None:
    """Case may distinguish categories if it varies within words, or if nothing else distinguishes them."""
    counts = counts.with_columns(cased_key=_compute_keys(counts["text"], True)).filter(pl.col("key") != MISSING_KEY)
    variants = counts.group_by("key", "cased_key").agg(pl.col("count").sum()).sort("key", "cased_key")
    has_one_key = variants["key"].n_unique() == 1
    variants = variants.filter((pl.col("count") > 1) | has_one_key).filter(pl.len().over("key") > 1)
    is_irregular = pl.col("cased_key").str.contains(r"\p{Ll}\p{Lu}|\p{Lu}\p{Lu}\p{Ll}")
    variants = variants.filter(
        is_irregular.any().over("key") | (has_one_key & (pl.col("count").min() > pl.col("count").sum() / 10))
    )
    if len(variants):
        raise InputError(
            f"{location} has {quote_all(variants['cased_key'], 3)}, which differ only in case. Pass --case-sensitive "
            "if they are different categories, and otherwise --ignore-case."
        )


def encode_categories(table: Table, name: str, is_case_sensitive: bool | None) -> Categories:
    """If `is_case_sensitive` is None, case is ignored unless it seems to carry meaning, which is an error."""
    cells = table.columns[name].cast(pl.String).fill_null(MISSING_KEY).rename("text")
    counts = cells.value_counts().sort("count", "text", descending=[True, False])
    counts = counts.with_columns(key=_compute_keys(counts["text"], bool(is_case_sensitive)))
    if is_case_sensitive is None and counts["key"].is_duplicated().any():
        _reject_meaningful_case(counts, f"{table.source}, column {quote_text(name)}")
    counts = counts.with_columns(code=pl.col("key").rank("dense") - 1, label=pl.col("text").first().over("key"))
    is_label = pl.col("text") == pl.col("label")
    labels, merged_labels = (
        counts.filter(is_label).sort("code"),
        counts.filter(~is_label).select("text", "label").rows(),
    )
    codes = cells.replace_strict(counts["text"], counts["code"], return_dtype=pl.Int32).to_numpy()
    return Categories(codes, labels["key"].to_list(), labels["label"].to_list(), merged_labels)
