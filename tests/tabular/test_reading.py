"""A file as people save it reads as the clean one does, or gets a message that names the cause."""

import csv
import datetime
import gzip
import io
import unicodedata

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from kdnn._tabular.io.reader import read_table
from kdnn._tabular.io.table import InputError, ReadOptions
from kdnn._tabular.schema.column_roles import ColumnOptions
from kdnn._tabular.schema.column_types import infer_column_type
from kdnn._tabular.schema.inference import infer_schema

HEADER = ["id", "price", "day", "town", "plan"]
DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(17 * row) for row in range(24)]
PRICES = [round((row - 5) * 411.37, 2) for row in range(24)]
TOWNS = ["Zürich", "St. John's", "Rome, NY"] * 8
ROWS = [[f"{n:03}", PRICES[n], DAYS[n], TOWNS[n], ["gold", "basic"][n % 2]] for n in range(24)]


def write_csv(rows=ROWS, header=HEADER, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return file.getvalue()


def change_column(column, change, **dialect):
    return write_csv([[*row[:column], change(row[column]), *row[column + 1 :]] for row in ROWS], **dialect)


def write_workbook(rows, first_row=0, first_column=0, notes_first=False):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy"}) as book:
        if notes_first:
            book.add_worksheet("Notes").write("A1", "Exported on Monday")
        sheet = book.add_worksheet("Data")
        for number, row in enumerate(rows, first_row):
            sheet.write_row(number, first_column, row)
    return file.getvalue()


def write_parquet():
    file = io.BytesIO()
    pl.DataFrame(ROWS, HEADER, orient="row").write_parquet(file)
    return file.getvalue()


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(str(tmp_path / "table"), ReadOptions(**options))

    return read_content


CLEAN = write_csv()
VARIANTS = {
    "clean": CLEAN,
    "CRLF": write_csv(lineterminator="\r\n"),
    "CR": write_csv(lineterminator="\r"),
    "no last line end": CLEAN[:-1],
    **{f"encoded as {name}": CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{f"separated by {sep!r}": write_csv(delimiter=sep) for sep in ";|\t "},
    "runs of spaces": "".join(f'  {a}   {b:<10} {c}  "{d}"   {e}  \n' for a, b, c, d, e in [HEADER, *ROWS]),
    "all quoted": write_csv(quoting=csv.QUOTE_ALL),
    "single quotes": write_csv(quotechar="'"),
    "sep line": "sep=;\n" + write_csv(delimiter=";"),
    "spaces around cells": write_csv(delimiter=";", quoting=csv.QUOTE_NONNUMERIC).replace(";", " ; "),
    "blank rows": "\n" + CLEAN.replace("\n005", "\n\n  \n,,,,\n005") + ",,,,\n\n",
    "trailing separator": write_csv().replace("\n", ",\n"),
    "trailing separator in the header only": CLEAN.replace("plan", "plan,"),
    "trailing separator in the rows only": write_csv().replace("\n", ",\n").replace("plan,", "plan"),
    "title rows": "Sales of 2020\nExported by,Finance\n\n" + CLEAN,
    "comment and footer": "# made on Monday\n" + CLEAN + "\nSource: the shop\n",
    "header case and spacing": write_csv(header=[" ID", "Price ", "DAY", "town", "Plan"]),
    "one decomposed accent": CLEAN.replace("ü", unicodedata.normalize("NFD", "ü"), 1),
    "one label in capitals": CLEAN.replace("gold", "GOLD", 1),
    "NUL after a text": CLEAN.replace("gold", "gold\0", 1),
    "decimal commas": change_column(1, lambda price: str(price).replace(".", ","), delimiter=";"),
    "quoted decimal commas": change_column(1, lambda price: str(price).replace(".", ",")),
    "thousands commas": change_column(1, lambda price: f"{price:,}"),
    "thousands points": change_column(1, lambda price: f"{price:,}".translate({44: 46, 46: 44}), delimiter=";"),
    "thousands spaces": change_column(
        1, lambda price: f"{price:,}".translate({44: 160, 46: 44, 45: "−"}), delimiter=";"
    ),
    "accounting": change_column(1, lambda price: f"${price:,}" if price >= 0 else f"(${-price:,})"),
    "units": change_column(1, lambda price: f"{price} kg"),
    **{
        f"dates as {form}": change_column(2, lambda day, form=form: day.strftime(form))
        for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%A, %B %d, %Y", "%Y年%m月%d日")
    },
    "dates with times": change_column(2, lambda day: f"{day}T02:00:00+02:00"),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": write_parquet(),
    "sheet": write_workbook([HEADER, *ROWS]),
    "sheet of text, off the corner": write_workbook(
        [["Sales"], [], HEADER, *(list(map(str, row)) for row in ROWS)], 2, 1
    ),
    "sheet after notes": write_workbook([HEADER, *ROWS], notes_first=True),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_each_variant_of_a_file_reads_as_the_clean_one(read_content, form):
    schema, rows = infer_schema(read_content(VARIANTS[form]), None, ColumnOptions(), [])
    assert [name.lower() for name in schema.names] == HEADER
    assert rows.ids.to_list() == [row[0] for row in ROWS]
    assert_array_equal(rows.features[0], PRICES)
    assert_allclose(rows.features[1], [(day - datetime.date(1970, 1, 1)).days for day in DAYS], rtol=0, atol=1e-9)
    assert [schema.features[2].labels[code] for code in rows.features[2]] == TOWNS
    assert [schema.target.labels[code] for code in rows.targets] == [row[-1] for row in ROWS]


REJECTED = {
    "line 2, column 'price': '1,234' is ambiguous": change_column(1, lambda price: "1,234"),
    "line 2, column 'day': the date '03/04/2020' is ambiguous": change_column(2, lambda day: "03/04/2020"),
    "line 2 looks like a row of units": write_csv([["", "EUR", "date", "", ""], *ROWS]),
    "line 26 looks like a totals row": CLEAN + "Total,1,,,\n",
    "line 7, column 'price': 'about 22' is not a number": CLEAN.replace(",0.0,", ",about 22,"),
    "line 7, column 'price': 'inf' is not a number": CLEAN.replace(",0.0,", ",inf,"),
    "line 8, column 'price': '1,5' is not a number": CLEAN.replace(",411.37,", ',"1,5",'),
    "line 9, column 'price': 'x'": CLEAN.replace(",0.0,", ",x,").replace("Rome, NY", "Rome\n\nNY", 1),
    "line 1, column '2': 'about 9'": write_csv(header=None).replace("-2056.85", "about 9"),
    "line 2, column 'day': '2020-02-31' is not a date": CLEAN.replace("2020-01-01", "2020-02-31"),
    "line 4 has 6 cells": CLEAN.replace('"Rome, NY"', "Rome, NY", 1),
    "line 25 has 3 cells": CLEAN[:-18],
    "two columns named 'day'": CLEAN.replace("town", "day"),
    "has a header, but no rows": write_csv([]),
    "is empty": "\n \n",
    "is not a table": b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n" + bytes(range(256)),
    "gzip file that is damaged": gzip.compress(CLEAN.encode())[:-20],
    "Parquet file that is damaged": write_parquet()[:-20],
    "cannot be read as an Excel workbook": write_workbook(ROWS)[:-200],
    "line 3 has a quote that is not closed": CLEAN.replace("basic", '"basic', 1),
    "line 2 is not UTF-8": CLEAN.encode("cp1252"),
    "a PLY point cloud": "ply\nformat ascii 1.0\nelement vertex 1\n",
    "a PCD point cloud": "# .PCD v0.7\nVERSION .7\nFIELDS x y z\nSIZE 4 4 4\n",
    "a LAS point cloud": b"LASF" + bytes(300),
    "OBJ point cloud or mesh": "# cube\n" + "v 0.5 1 2\n" * 8,
    "ARFF file that cannot be read": "@relation t\n@attribute a real\n@data\n1,2\n",
    "the limit is 20,000": ",".join("x" * 20_001),
    "the limit for a cell": CLEAN.replace("basic", "x" * (1 << 21), 1),
}


@pytest.mark.parametrize("message", REJECTED)
def test_what_is_ambiguous_or_broken_is_named(read_content, message):
    with pytest.raises(InputError, match=message):
        infer_schema(read_content(REJECTED[message]), None, ColumnOptions(), [])


def test_flags_resolve_what_is_ambiguous(read_content):
    content = "a;b\n1,234;03/04/2020\n2,500;05/04/2020\n"
    for decimal, dates, number, day in ("comma", "day-first", 1.234, 18355), ("point", "month-first", 1234, 18325):
        table = read_content(content, decimal=decimal, dates=dates)
        assert (infer_column_type(table, "a")[1].values[0], infer_column_type(table, "b")[1].values[0]) == (number, day)


def test_other_columns_show_the_decimal_mark(read_content):
    table = read_content("a;b;c\n1,234;0,5;1.200\n2,500;1,25;3.000\n")
    assert [infer_column_type(table, name)[1].values[0] for name in "abc"] == [1.234, 0.5, 1200]


def test_legacy_encodings_are_detected_and_named(read_content):
    table = read_content(
        ("编号,色泽,根蒂,好瓜\n" + "1,青绿,这个西瓜的味道很好,是\n2,乌黑,我们不喜欢这种水果,否\n" * 9).encode("gbk")
    )
    assert table.columns["色泽"][1] == "乌黑" and "read as GB" in table.messages[0]
    assert read_content(CLEAN.encode("cp1252"), encoding="cp1252").columns["town"][0] == "Zürich"


def test_what_counts_as_missing(read_content):
    labels = ["", "NA", "n/a", "NaN", "NULL", "?", "#N/A", "-"]
    table = read_content(
        "x,kind\n" + "".join(f"{cell},{cell or 'None'}\n" for cell in labels) + "1.5,None\n2,None\n" * 9
    )
    assert np.isnan(infer_column_type(table, "x")[1].values).sum() == len(labels)
    assert set(table.columns["kind"]) == {None, "None", "-"}


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("1.5,2,a\n2.5,3,b\n", "123"),
        ("x,y\n1,2\n", "xy"),
        ("c,s\nred,big\nred,small\n", "cs"),
        ("red,big\nred,small\nblue,big\n", "12"),
        ("0,1,2\n" + "0.5,0.25,1\n" * 30, "012"),
        ("x\n1\n2\n", "x"),
    ],
)
def test_the_header_rule(read_content, content, names):
    assert list(read_content(content).columns) == list(names)


def test_one_column_with_a_long_name(read_content):
    assert list(read_content("sepal length\n1\n2\n").columns) == ["sepal length"]


def test_an_invalid_cell_far_down_a_column_of_fractions_is_found(read_content):
    with pytest.raises(InputError, match="line 30002, column 'x': 'twelve'"):
        infer_column_type(read_content("x,y\n" + "".join(f"{row}.5,1\n" for row in range(30_000)) + "twelve,2\n"), "x")


def test_a_recurring_text_among_few_numbers_is_a_category(read_content):
    assert infer_column_type(read_content("n,y\n" + "0,a\n1,a\n2,a\n" * 20 + "3+,b\n" * 4), "n")[0] == "category"


def test_sheets_keep_every_digit_and_arrays_read(read_content):
    values = np.array([[1e-12, 0.1234567890123], [3.0, 2.5]])
    file = io.BytesIO()
    np.save(file, values.astype(">f8"))
    for content in write_workbook(values.tolist()), file.getvalue():
        table = read_content(content)
        assert_array_equal(np.column_stack([infer_column_type(table, name)[1].values for name in "12"]), values)


def test_a_distant_cell_is_rejected_before_the_sheet_is_loaded(read_content):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 2)
    with pytest.raises(InputError, match="Delete what lies outside"):
        read_content(file.getvalue())


@given(st.lists(st.text("ab,;\" \n\\é'", min_size=1), min_size=2, max_size=8), st.sampled_from(",;\t"))
def test_any_text_that_the_csv_module_writes_comes_back(tmp_path, cells, sep):
    rows = [[row, f"<{cell}>", row / 4] for row, cell in enumerate(cells * 3)]
    (tmp_path / "table").write_text(write_csv(rows, ["n", "text", "x"], delimiter=sep), encoding="utf-8")
    table = read_table(str(tmp_path / "table"), ReadOptions())
    assert table.columns["text"].to_list() == [row[1] for row in rows]
