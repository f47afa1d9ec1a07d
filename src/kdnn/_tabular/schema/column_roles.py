"""Infer which columns identify the rows, and which is the target.

An inference stands only on evidence that an ordinary table does not have by accident. Otherwise it raises an error that
names the flag. `docs/command-line.md` lists each rule.
"""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from kdnn._learning.labels import has_integer_classes
from kdnn._tabular.io.table import ID_NAME_PATTERN, InputError, Table, split_words
from kdnn._tabular.schema.column_types import NUMBER, infer_column_type, is_free_text
from kdnn._utils.text import quote_all, quote_text

CLASSIFY, REGRESS = "classify", "regress"

# Words of column names. The last word of a name decides for a counter, and any word for the other kinds.
_COUNTER_WORDS = frozenset(
    "# no nr num number index idx row rowid rownames unnamed obs key serial sno 编号 序号".split()
)
_MEASUREMENT_WORDS = frozenset(
    "x y z t time year yr month week day hour minute second period step epoch age level dose size".split()
)
_ATTRIBUTE_WORDS = frozenset("sex gender age year month day date season country state region city school store".split())
_TARGET_WORDS = frozenset("target label outcome".split())
_LIKELY_TARGET_WORDS = _TARGET_WORDS | frozenset(
    """class classe clase y result response species variety type category kind group grade status diagnosis survived
    churn attrition default fraud quality score rating price cost charges salary sales revenue profit""".split()
)
_MIN_COUNTER_LENGTH, _MIN_SERIAL_NUMBER = 30, 10_000
_MAX_SERIAL_CORRELATION = 0.2


@dataclass(frozen=True)
class ColumnOptions:
    """The flags about columns."""

    target: str | None = None
    id: str | None = None
    has_no_id: bool = False
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    task: str | None = None
    is_case_sensitive: bool | None = None
    latitude: str | None = None
    longitude: str | None = None


def _try_parse_integers(cells: pl.Series) -> np.ndarray | None:
    """Return a column's values if it is complete and all are whole numbers."""
    if cells.head(100).cast(pl.Float64, strict=False).has_nulls():
        return None
    values = cells.cast(pl.Float64, strict=False).to_numpy()
    return values if np.isfinite(values).all() and (values == np.floor(values)).all() else None


def find_named_ids(table: Table) -> list[str]:
    names = [name for name in table.columns if ID_NAME_PATTERN.search(name) and is_free_text(table.columns[name])]
    # Two rows or fewer cannot show that values are distinct.
    return names or [name for name in table.columns if ID_NAME_PATTERN.search(name) and len(table) <= 2]


def _make_id_error(table: Table, name: str) -> InputError:
    return InputError(
        f"{table.source}: {quote_text(name)} could number the rows or measure something. "
        f"Pass --id {quote_text(name)} for the first, or --no-id for the second."
    )


def _is_row_counter(table: Table, name: str) -> bool:
    """For the first column."""
    cells, words = table.columns[name], split_words(name)
    if len(cells) < 3 or _MEASUREMENT_WORDS.intersection(words):
        return False
    # pandas and R leave the header empty above their row names.
    is_unnamed = table.has_header and name == "1" and "2" not in table.columns
    values = _try_parse_integers(cells)
    if is_unnamed or (values is not None and _COUNTER_WORDS.intersection(words[-1:]) and len(words) <= 3):
        return cells.n_unique() == len(cells) and (is_unnamed or len(words) == 1 or np.ptp(values) < 2 * len(cells))  # type: ignore[arg-type]
    if values is None or np.ptp(values) != len(values) - 1 or (np.diff(np.sort(values)) != 1).any():
        return False
    if 1800 <= values.min() <= values.max() <= 2100:
        return False
    if len(values) < _MIN_COUNTER_LENGTH and not cells.cast(pl.String).str.contains(r"^0\d").any():
        raise _make_id_error(table, name)
    return True


def find_ids(table: Table, options: ColumnOptions, reserved_names: list[str], min_other_count: int) -> list[str]:
    """Return the columns that identify rows, the one to output first. `reserved_names` have another role."""
    if options.has_no_id:
        return []
    names = [name for name in table.columns if name not in reserved_names]
    ids = [name for name in dict.fromkeys([*find_named_ids(table), *table.index_names]) if name in names]
    if options.id is not None:
        return list(dict.fromkeys([table.require_column(options.id, "for --id"), *ids]))
    first_name = next(iter(table.columns))
    is_possible = first_name in names and first_name not in ids and len(table.columns) - len(ids) > min_other_count
    if is_possible and _is_row_counter(table, first_name):
        ids.append(first_name)
    # In capitals, USERID cannot be told from AMOUNT_PAID.
    for name in (name for name in names if name.endswith("ID") and name not in ids):
        if table.columns[name].n_unique() == len(table) > 2:
            if infer_column_type(table, name)[1] is None:
                ids.append(name)
            elif not ids and _try_parse_integers(table.columns[name]) is not None:
                raise _make_id_error(table, name)
    return ids


def is_serial_number(table: Table, name: str, targets: np.ndarray) -> bool:
    """Return True for a first column of large, distinct, irregular integers that is unrelated to the target."""
    is_named_otherwise = table.has_header and not {*_COUNTER_WORDS, "code"}.intersection(split_words(name)[-1:])
    values = (
        None if is_named_otherwise or len(table) < _MIN_COUNTER_LENGTH else _try_parse_integers(table.columns[name])
    )
    if values is None or values.min() < _MIN_SERIAL_NUMBER or np.mean(values % 10 == 0) > 0.3:
        return False
    other_cells = (cells.cast(pl.Float64, strict=False) for other, cells in table.columns.items() if other != name)
    if pl.Series(values).n_unique() < 0.9 * len(values) or any(
        (cells.abs() >= values.min()).any() for cells in other_cells
    ):
        return False
    correlation = pl.select(pl.corr(pl.Series("x", values), pl.Series("y", targets), method="spearman")).item()
    return not abs(correlation) > max(_MAX_SERIAL_CORRELATION, 2 / len(values) ** 0.5)


def find_missing_columns(train: Table, test: Table | None, names: list[str]) -> list[str]:
    """Return those of `names` that TEST lacks, or else those that it leaves empty."""
    if test is None or not (train.has_header and test.has_header):
        return []
    matches = {name: test.find_column(name) for name in names}
    absent_names = [name for name, match in matches.items() if match is None]
    return absent_names or [name for name, match in matches.items() if not test.columns[match or ""].count()]


def _count_classes(table: Table, name: str) -> int:
    """Return the number of distinct values if the column could hold class labels, and otherwise 0."""
    kind, column = infer_column_type(table, name)
    cells = table.columns[name].drop_nulls()
    has_classes = not is_free_text(cells) if column is None else kind == NUMBER and has_integer_classes(column.values)
    return count if has_classes and (count := cells.n_unique()) > 1 else 0


def _measure_mismatch(train_cells: pl.Series, test_cells: pl.Series) -> float:
    """Return the fraction of TEST's cells that are unlike those of a column of TRAIN."""
    numbers, test_cells = train_cells.cast(pl.Float64, strict=False), test_cells.drop_nulls()
    if not len(test_cells):
        return 0
    if 2 * numbers.count() <= train_cells.count() or not numbers.count():
        return float(test_cells.cast(pl.String).is_in(train_cells.cast(pl.String).implode()).not_().sum()) / len(
            test_cells
        )
    low, high = float(numbers.min()), float(numbers.max())  # type: ignore[arg-type]
    is_similar = test_cells.cast(pl.Float64, strict=False).is_between(low - (high - low) / 4, high + (high - low) / 4)
    return 1 - float(is_similar.sum()) / len(test_cells)


def _check_alignment(train: Table, test: Table, target: str) -> None:
    """Columns are matched by position, and TEST has one fewer. Its values must not show that another is missing."""
    train_columns, test_columns = list(train.columns.values()), list(test.columns.values())
    mismatches = [
        np.array(list(map(_measure_mismatch, train_columns[shift:], test_columns)), float) for shift in (0, 1)
    ]
    # By the position of the missing column.
    totals = np.concatenate([[0], mismatches[0].cumsum()]) + np.concatenate([mismatches[1][::-1].cumsum()[::-1], [0]])
    if totals[list(train.columns).index(target)] > totals.min() + 0.4:
        raise InputError(
            f"{test.source} seems to lack the column {quote_text(list(train.columns)[totals.argmin()])} of "
            f"{train.source}, not the last. Name the column to predict with --target."
        )


def _is_last_more_likely(train: Table, names: list[str], first_class_count: int) -> bool:
    """The first column could hold class labels. Return True if there is evidence for the last all the same."""
    first_words, last_words = (set(split_words(name)) for name in (names[0], names[-1]))
    is_coordinate = last_words == {"y"} and "x" in map(str.lower, names)
    if last_words & _LIKELY_TARGET_WORDS and not is_coordinate:
        return bool(last_words & _TARGET_WORDS) or not first_words or not first_words <= _LIKELY_TARGET_WORDS
    if first_words & _LIKELY_TARGET_WORDS:
        return False
    last_class_count = _count_classes(train, names[-1])
    if not last_class_count or last_words & _ATTRIBUTE_WORDS:
        return False
    text_names = (name for name in names if infer_column_type(train, name)[1] is None)
    if first_words & _ATTRIBUTE_WORDS or next(text_names, None) == names[-1]:
        return True
    # A last column with the same two values as most others is just one more feature.
    last_values = set(train.columns[names[-1]].drop_nulls().unique())
    similar_count = sum(
        set(train.columns[name].drop_nulls().head(1000).unique()) <= last_values for name in names[1:-1]
    )
    return train.has_header and last_class_count == 2 < first_class_count and 2 * similar_count <= len(names) - 2


def _choose_last_column(train: Table, names: list[str]) -> str:
    named_targets = [name for name in names if re.fullmatch("|".join(_TARGET_WORDS), name, re.IGNORECASE)]
    if named_targets == names[:1] and not _LIKELY_TARGET_WORDS.intersection(split_words(names[-1])):
        return names[0]
    last_cells = train.columns[names[-1]]
    if named_targets and names[-1] not in named_targets:
        reason = f"or {quote_text(named_targets[0])}, by its name"
    elif 2 * last_cells.count() < len(train):
        reason = "but most of its cells are empty"
    elif len(train) > 4 and infer_column_type(train, names[-1])[1] is None and last_cells.n_unique() > 0.9 * len(train):
        reason = "but nearly all of its texts differ"
    elif (class_count := _count_classes(train, names[0])) and not _is_last_more_likely(train, names, class_count):
        reason = f"or {quote_text(names[0])}, which looks like a label too"
    else:
        return names[-1]
    raise InputError(
        f"{train.source}: the column to predict could be the last, {quote_text(names[-1])}, {reason}. "
        "Name it with --target."
    )


def _is_feature_candidate(table: Table, name: str) -> bool:
    return infer_column_type(table, name)[1] is not None or not is_free_text(table.columns[name])


def find_target(train: Table, test: Table | None, excluded_names: list[str]) -> str:
    names = [name for name, cells in train.columns.items() if name not in excluded_names and cells.count()]
    if len(names) < 2:
        raise InputError(
            f"{train.source} needs a column to predict and one to predict from, but has only "
            f"{quote_all(names) or 'ids'}. If its columns ran together, pass --sep."
        )
    missing_names = find_missing_columns(train, test, names)
    if len(missing_names) > 1:
        missing_names = [name for name in missing_names if _is_feature_candidate(train, name)]
    # A mostly empty column of remarks is no target, even if only TRAIN has it.
    if len(missing_names) == 1 and 2 * train.columns[missing_names[0]].count() >= len(train):
        return missing_names[0]
    if (
        test is not None
        and missing_names
        and names[-1] not in missing_names
        and test.find_column(missing_names[0]) is None
    ):
        raise InputError(
            f"{test.source} lacks the columns {quote_all(missing_names)} of {train.source}. "
            "Name the one to predict with --target, and add or --drop the others."
        )
    if test is not None and not (train.has_header and test.has_header) and len(test.columns) == len(train.columns) - 1:
        _check_alignment(train, test, names[-1])
    return _choose_last_column(train, names)
