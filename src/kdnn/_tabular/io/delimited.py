"""CSV and its relatives. Polars parses standard CSV, and the csv module first rewrites any other dialect as that."""

import csv
import io
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from kdnn._tabular.io.cleaning import create_table
from kdnn._tabular.io.header_detection import HeaderLayout, count_sample_rows, detect_header
from kdnn._tabular.io.table import (
    ID_NAME_PATTERN,
    TOO_LARGE_HINT,
    InputError,
    ReadOptions,
    Table,
    check_column_count,
)
from kdnn._utils.memory import require_memory

_SEPARATORS, _NO_SEPARATOR = ",;|\t ", "\x1f"
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SAMPLE_LINE_COUNT, _SAMPLE_LENGTH = 50, 1 << 16
_QUOTE, _NEWLINE = b'"\n'
_COMMON_MISSING_CODES = ["NA", "N/A", "null", "NULL", "?"]


class _Dialect(NamedTuple):
    delimiter: str
    quotechar: str = '"'
    escapechar: str | None = None


def _detect_dialect(text: str, separator: str | None) -> _Dialect:
    separator = _SEPARATOR_NAMES.get(separator or "", separator)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\n'):
        raise InputError("--sep must be one ASCII character, or tab or space.")
    lines = text[:_SAMPLE_LENGTH].replace("\0", "").split("\n")
    # Padding would pass for the separator, and CleverCSV's time is quadratic in the length of a word.
    lines = [line for line in lines[:-1] or lines if line.strip(" ")][:_SAMPLE_LINE_COUNT]
    lines = [re.sub(r" *([,;|\t]) *|( ) +|(\w{40})\w+", r"\1\2\3", line.strip(" ")) for line in lines]
    sample = "\n".join(lines)
    # CleverCSV is slow to import, and has nothing to decide if just one separator is in every line.
    candidates = separator or "".join(mark for mark in _SEPARATORS if all(mark in line for line in lines))
    if len(candidates) == 1 and not re.search(r"(?m)(^|[,;|\t ])'|\\", sample) and (separator or candidates != " "):
        return _Dialect(candidates)
    import clevercsv

    dialect = clevercsv.Sniffer().sniff(sample, delimiters=separator or _SEPARATORS)
    if dialect is None:
        return _Dialect(separator or ",")
    # In one column, only the header may have several words.
    is_one_column = dialect.delimiter == " " and len(lines) > 1 and not any(" " in line for line in lines[1:])
    separator = separator or (not is_one_column and dialect.delimiter) or _NO_SEPARATOR
    return _Dialect(separator, "'" if dialect.quotechar == "'" else '"', "\\" if dialect.escapechar == "\\" else None)


def _is_standard(data: bytes, dialect: _Dialect) -> bool:
    """Return whether double quotes enclose only whole cells, and spaces are not padding between cells."""
    if dialect != _Dialect(dialect.delimiter):
        return False
    if dialect.delimiter == " " and any(padding in data for padding in (b"  ", b"\t", b"\n ", b" \n")):
        return False
    if b'"' not in data:
        return True
    characters = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(characters == _QUOTE)
    adjacent = np.concatenate([characters[quotes[::2] - 1], characters[quotes[1::2] + 1]])
    return len(quotes) % 2 == 0 and bool(np.isin(adjacent, [_QUOTE, _NEWLINE, ord(dialect.delimiter)]).all())


def _rewrite_as_standard(source: str, data: bytes, dialect: _Dialect) -> bytes:
    lines = io.StringIO(data.decode()).readlines()
    if dialect.delimiter == " ":
        lines = [line.expandtabs(1).strip(" \n") + "\n" for line in lines]
    csv.field_size_limit(min(len(data), 2**31 - 1))
    reader, output = csv.reader(lines, skipinitialspace=True, **dialect._asdict()), io.StringIO()
    writer, line_count = csv.writer(output, delimiter=dialect.delimiter, lineterminator="\n"), 0
    for record in reader:
        if reader.line_num > line_count + 1 or (record and record[-1].endswith("\n")):
            # An unclosed quote would silently take the following rows into one cell.
            try:
                list(
                    csv.reader(
                        lines[line_count : reader.line_num], skipinitialspace=True, strict=True, **dialect._asdict()
                    )
                )
            except csv.Error:
                raise InputError(f"{source}, line {line_count} has a quote that is not closed. Correct it.") from None
        writer.writerow(record)
        line_count = reader.line_num
    return output.getvalue().encode()


def _scan_records(data: bytes, separator: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each record's first line and number of cells. Polars reports neither, and pads short records."""
    marks = np.frombuffer(data.translate(None, bytes(set(range(256)) - {_QUOTE, _NEWLINE, ord(separator)})), np.uint8)
    first_lines = None
    if b'"' in data:
        is_unquoted = ~np.logical_xor.accumulate(marks == _QUOTE)
        first_lines = np.concatenate([[0], np.flatnonzero(is_unquoted[marks == _NEWLINE])[:-1] + 1])
        marks = marks[is_unquoted & (marks != _QUOTE)]
    cell_counts = np.diff(np.flatnonzero(marks == _NEWLINE), prepend=-1).astype(np.int32)
    return np.arange(len(cell_counts), dtype=np.uint32) if first_lines is None else first_lines, cell_counts


def _find_fraction_columns(sample: pl.DataFrame, layout: HeaderLayout, options: ReadOptions) -> dict[str, str]:
    """Return the columns to parse directly as floats, which takes a third of the time, each with a missing code."""
    if options.keeps_text or options.decimal == "comma":
        return {}
    if any(sample.select(pl.all().str.contains(r"\d,\d").any()).row(0)):
        return {}
    is_plain = pl.all().str.contains(r"^ *-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$") | pl.all().is_in(
        _COMMON_MISSING_CODES
    )
    is_fraction = pl.all().str.contains(r"\.\d*[1-9]") & ~pl.all().str.contains(r"^ *-?[1-9]\d{0,2}\.\d{3}$")
    is_selected = sample.select(is_plain.all() & is_fraction.any()).row(0, named=True)
    id_columns = {
        sample.columns[index] for index, name in enumerate(layout.names or ()) if ID_NAME_PATTERN.search(name)
    }
    codes = sample.select(pl.all().filter(pl.all().is_in(_COMMON_MISSING_CODES)).first()).row(0, named=True)
    return {name: codes[name] or "NA" for name in sample.columns if is_selected[name] and name not in id_columns}


def read_delimited(source: str, text: str, options: ReadOptions) -> Table:
    separator = options.separator
    if directive := re.match(r'"?sep=(.)"?[ ,;]*\n', text, re.IGNORECASE):
        separator, text = separator or directive[1], text[directive.end() - 1 :]
    dialect = _detect_dialect(text, separator)
    # The empty line 0 keeps Polars from taking a header such as "x^2" for the signature of a compressed file.
    data = b"".join([b"\n", text.encode(errors="replace"), b"" if text.endswith("\n") else b"\n"])
    if not _is_standard(data, dialect):
        data = _rewrite_as_standard(source, data, dialect)
    line_numbers, cell_counts = _scan_records(data, dialect.delimiter)
    column_count = int(cell_counts.max())
    check_column_count(source, column_count)
    require_memory(len(data) + 24.0 * column_count * len(line_numbers), f"Reading {source}", TOO_LARGE_HINT)

    line_numbers, cell_counts = line_numbers[1:], cell_counts[1:]

    def parse_records(start: int, count: int | None, float_columns: dict[str, str]) -> pl.DataFrame:
        names = (f"column_{index}" for index in range(column_count))
        return pl.read_csv(
            data,
            has_header=False,
            separator=dialect.delimiter,
            schema={name: pl.Float64 if name in float_columns else pl.String for name in names},
            skip_lines=int(line_numbers[start]),
            n_rows=count,
            null_values=float_columns or None,
            missing_columns="insert",
        )

    sample = parse_records(0, count_sample_rows(column_count), {})
    layout = detect_header(sample, line_numbers, f"{source}, line", options)
    if layout is None:
        raise InputError(f"{source} is empty.")
    if layout.start == len(line_numbers):
        raise InputError(f"{source} has a header, but no rows of data.")
    try:
        frame = parse_records(layout.start, None, _find_fraction_columns(sample[layout.start :], layout, options))
    except pl.exceptions.ComputeError:
        # A later cell is not a plain number, so the column types must be inferred from text.
        frame = parse_records(layout.start, None, {})
    needs_trimming = not text.isascii() or any(
        mark in data for mark in {b" ", b"\t", b"\0", b'"'} - {dialect.delimiter.encode()}
    )
    table = create_table(source, frame, layout, line_numbers[layout.start :], options, cell_counts, needs_trimming)
    return replace(table, separator=dialect.delimiter)
