"""For each rule of the reader, an ordinary file that would defeat a guess gives the right result or names a flag."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook
from support.tables import to_csv

FIXTURES = Path(__file__).parents[1] / "fixtures"


def create_table(header, *columns):
    """Each column is a text with its cells separated by spaces."""
    rows = zip(*(column.split() for column in columns), strict=True)
    return "".join(f"{line}\n" for line in [*filter(None, [header]), *map(",".join, rows)])


def create_labels(labels):
    return create_table("x,y", " ".join(f"{row}.5" for row in range(len(labels.split()))), labels)


# TRAIN, TEST, and the output with -k 1.
CORRECT_CASES = {
    "a target that ends in ID": (
        create_table("AGE,VISITS,AMOUNT_PAID", "23 35 47", "1.5 2.5 4.0", "120 340 560"),
        "AGE,VISITS\n46,4\n",
        "row,AMOUNT_PAID 1,560.0",
    ),
    "consecutive x": (
        create_table("x,y,c", "1 2 3 4 5 6", "5 1 4 5 1 4", "A A A B B B"),
        "x,y\n6,5\n1,4\n",
        "row,c 1,B 2,A",
    ),
    "consecutive years": (
        create_table("season,rain,sales", "2015 2016 2017 2018", "3.1 2.2 2.4 3.3", "100 120 140 160"),
        "season,rain\n2019,3.1\n",
        "row,sales 1,160.0",
    ),
    "a named counter": (create_table("No,x,y", "1 2 3 4", "1.5 1.7 5.5 5.7", "a a b b"), "No,x\n4,1.6\n", "No,y 4,a"),
    "ids with a point": (
        create_table("id,x,y", "1.1 1.2 2.1 2.2", "1.5 1.7 5.5 5.7", "a a b b"),
        "id,x\n3.10,1.6\n",
        "id,y 3.10,a",
    ),
    "an id that is a missing code": (
        create_table("id,x,y", "DE FR ZA BW", "1.5 1.7 5.5 5.7", "a a b b"),
        "id,x\nNA,5.6\n",
        "id,y NA,b",
    ),
    "an empty row": (
        create_table("x,z,y", "1.5 1.6 1.7 5.5", "2.5 2.5 2.6 7.5", "a a a b"),
        "x,z\n1.6,2.5\n,\n\n5.6,7.6\n,\n",
        "row,y 1,a 2,a 3,b",
    ),
    "a column of separators": ("T;AH;;,,,\n13,6;0,75;;\n11,9;0,25;;,,\n;;;,,,\n", "T\n12\n", "row,AH 1,0.25"),
    "a header like zlib's": (create_table("x^2,y", "1.5 1.7 5.5 5.7", "a a b b"), "x^2\n5.6\n", "row,y 1,b"),
    "three decimals": (create_table("x,y", "1.5 5.5 9.5", "1.150 2.375 3.000"), "x\n1\n", "row,y 1,1.15"),
    "one label in capitals": (create_labels("yes yes YES no no no"), "x\n2.5\n", "row,y 1,yes"),
    "seats": (create_table("seat,y", "12A 12B 14C 12A 12B 14C", "a b b a b b"), "seat\n12A\n", "row,y 1,a"),
    "ARFF": (
        "% c\n@RELATION t\n@attribute 'a b' real\n@attribute n string\n@attribute c {1,'é 2'}\n"
        "@data\n1,p,1\n5,q,'é 2'\n6,r,'é 2'\n",
        "a b\n5\n",
        "row,c 1,é 2",
    ),
}
# TRAIN, TEST, words of the error, the flags that resolve it, and then the output with -k 1.
AMBIGUOUS_CASES = {
    "a short counter": (
        create_table("guest,x,y", "1 2 3 4", "1.5 1.7 5.5 5.7", "a a b b"),
        "guest,x\n9,1.6\n",
        ["'guest'", "--id", "--no-id"],
        {"--id guest": "guest,y 9,a", "--no-id": "row,y 1,b"},
    ),
    "capitals that end in ID": (
        create_table("x,USERID,y", "1.5 1.7 5.5 5.7", "70 12 55 31", "a a b b"),
        "x,USERID\n1.6,55\n",
        ["'USERID'", "--no-id"],
        {"--id USERID": "USERID,y 55,a"},
    ),
    "thousands points with semicolons": (
        "x;rent\n45;1.050\n90;1.150\n10;2.000\n",
        "x\n91\n",
        ["'1.050'", "--decimal"],
        {"--decimal comma": "row,rent 1,1150.0", "--decimal point": "row,rent 1,1.15"},
    ),
    "thousands points among integers": (
        "x,rent\n45,980\n90,1.150\n10,700\n",
        "x\n91\n",
        ["--decimal"],
        {"--decimal comma": "row,rent 1,1150.0"},
    ),
    "a legacy encoding": (
        create_labels("£100 £110 £500").encode("cp1252"),
        "x\n1.4\n",
        ["line 2", "--encoding"],
        {"--encoding cp1252": "row,y 1,110.0"},
    ),
    "genotypes": (
        create_labels("AABB AABB aabb aabb AaBb AaBb other other"),
        "x\n2.5\n5.5\n",
        ["'AaBb'", "--case-sensitive"],
        {"--case-sensitive": "row,y 1,aabb 2,AaBb", "--ignore-case": "row,y 1,AABB 2,AABB"},
    ),
    "classes that differ only in case": (create_labels("RRR RRR rrr rrr"), "x\n3\n", ["--case-sensitive"], {}),
    "no header, and the target first": (
        create_table("", "18.5 15.2 31.5 33.1", "130 165 65 53", "3504 3693 1773 1795"),
        "60,1770\n160,3600\n",
        ["the column '1'", "--target"],
        {"--target 1": "row,1 1,31.5 2,15.2"},
    ),
    "a century": (
        create_table("day,y", "12/31/68 1/1/69 6/15/99", "a a b"),
        "day\n12/30/68\n",
        ["'12/31/68'", "--first-year"],
        {"--first-year 1930": "row,y 1,a"},
    ),
    "a year first": (
        create_table("day,y", "24-01-05 24-01-15 24-02-20 24-03-28", "a a b b"),
        "day\n24-03-01\n",
        ["--dates year-first"],
        {"--dates year-first": "row,y 1,b"},
    ),
    "currencies": (create_table("p,y", "$10 $12 ¥1500 $900", "a a a b"), "p\n$9\n", ["'¥1500'", "'$'"], {}),
    "another currency in TEST": (create_table("p,y", "$10 $12 $900", "a a b"), "p\n¥9\n", ["'¥'", "'$'"], {}),
    "units": (create_table("m,y", "5kg 7kg 300g 9kg 800g", "a a a b a"), "m\n9kg\n", ["'300g'", "'kg'"], {}),
    "text among prices": (
        create_labels("100 120 POA 160 180 POA 220 240"),
        "x\n0\n",
        ["'POA'", "--missing"],
        {"--missing POA": "row,y 1,100.0"},
    ),
    "North America": (
        create_labels("NA NA EU EU AS"),
        "x\n0\n",
        ["'NA'", "--missing"],
        {"--missing=''": "row,y 1,NA", "--missing NA": "row,y 1,EU"},
    ),
    "a numeric missing code": (
        create_labels("-200 -200.0 3.5 4.25 NA 5.5"),
        "x\n0\n",
        ["-200", "--missing"],
        {"--missing=-200": "row,y 1,3.5", "--missing=NA": "row,y 1,-200.0"},
    ),
}


def to_line(result):
    return " ".join(map(",".join, result.rows))


@pytest.mark.parametrize("case", CORRECT_CASES)
def test_correct_without_flags(run_kdnn, case):
    train, test, expected = CORRECT_CASES[case]
    assert to_line(run_kdnn("predict a.csv b.csv -k 1", a=train, b=test)) == expected


@pytest.mark.parametrize("case", AMBIGUOUS_CASES)
def test_ambiguity_names_the_flag_that_resolves_it(run_kdnn, case):
    train, test, words, expected_by_flags = AMBIGUOUS_CASES[case]
    run_kdnn("predict a.csv b.csv -k 1", a=train, b=test).assert_rejected(*words)
    for flags, expected in expected_by_flags.items():
        assert to_line(run_kdnn(f"predict a.csv b.csv -k 1 {flags}")) == expected


def test_a_saved_model_keeps_the_reading_flags(run_kdnn):
    train = create_table("day,x,y", "12/31/68 1/1/69 6/15/99 6/16/99", "1 1 -200 1.5", "AABB AABB aabb aabb")
    assert run_kdnn("fit a.csv -o m -k 1 --first-year 1930 --missing=-200 --case-sensitive", a=train).status == 0
    result = run_kdnn("predict m b.csv", b="day,x\n12/30/68,-200\n")
    assert to_line(result) == "row,y 1,AABB" and "filled 1 cell" in result.err


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("gender:MF", "stroke:01", "stroke"),
        ("job:abcde", "subscribed:01", "subscribed"),
        ("rooms:1234", "wealth:ab", "wealth"),
        ("cut:abc", "price:", "price"),
        ("label:0123", "pixel:", "label"),
        ("species:abc", "year:789", None),
        ("bird:abc", "sex:MF", None),
        ("purchased:01", "married:01", None),
        ("gender:MF", "weight:", None),
    ],
)
def test_the_target_without_a_test_table(run_kdnn, rng, first, last, expected):
    columns = {}
    for name, _, values in (each.partition(":") for each in (first, "a:", "b:", last)):
        columns[name] = rng.choice(list(values), 30) if values else rng.random(30)
    result = run_kdnn("fit a.csv -o model", a=to_csv(**columns))
    if expected is None:
        result.assert_rejected("--target")
    else:
        assert f"target: '{expected}'" in result.err


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"x": range(9), "target": [0, 1, 1] * 3, "z": np.arange(9) / 7}, "by its name"),
        ({"x": range(9), "y": [0, 1, 1] * 3, "notes": ["late", *[None] * 8]}, "cells are empty"),
        ({"x": range(9), "y": [0, 1, 1] * 3, "name": list("abcdefghi")}, "texts differ"),
    ],
)
def test_an_unlikely_last_column_is_not_the_target(run_kdnn, columns, words):
    run_kdnn("fit a.csv -o model", a=to_csv(**columns)).assert_rejected(words, "--target")


@pytest.mark.parametrize("is_related", [False, True])
def test_a_sample_number_is_an_id_unless_it_predicts_the_target(run_kdnn, rng, is_related):
    numbers, x = rng.integers(60_000, 1_400_000, 200), rng.integers(1, 11, 200)
    labels = 2 + 2 * (numbers > 700_000 if is_related else x > 5)
    table = to_csv(a=numbers, b=x, c=labels).partition("\n")[2]
    metrics = json.loads(run_kdnn("evaluate a.csv --json --folds 2", a=table).out)
    assert (metrics["id"], metrics["features"]) == ((None, ["1", "2"]) if is_related else ("1", ["2"]))


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("decimalLongitude,decimalLatitude", ""),
        ("longitud,latitud", ""),
        ("经度,纬度", ""),
        ("X,Y", "--latitude Y"),
        ("a,b", "--longitude a --latitude b"),
        ("a,b", "--columns b,a"),
    ],
)
def test_latitude_is_found_by_meaning(run_kdnn, header, flags):
    table = f"name,{header}\nLondon,-0.1276,51.5072\nParis,2.3522,48.8566\n"
    result = run_kdnn(f"neighbors a.csv -k 1 --metric haversine {flags}", a=table)
    assert result.rows[1][:3] == ["London", "1", "Paris"] and abs(float(result.rows[1][3]) - 343.5) < 0.1
    assert f"latitude: '{header.partition(',')[2]}'" in result.err


@pytest.mark.parametrize("flags", ["", "--columns X,Y"])
def test_latitude_is_never_taken_by_position(run_kdnn, flags):
    command = f"neighbors a.csv -k 1 --metric haversine {flags}"
    run_kdnn(command, a="X,Y\n-0.1276,51.5072\n2.3522,48.8566\n").assert_rejected("--latitude")
    assert "latitude: 'Y'" in run_kdnn(command, a="X,Y\n139.7,35.7\n2.3522,48.8566\n").err


def test_coordinates_match_across_files_by_meaning(run_kdnn):
    shops, houses = "name,lat,lon,size\nA,51.5,-0.12,5\nB,48.85,2.35,9\n", "name,longitude,latitude\nh1,-0.1,51.4\n"
    row = run_kdnn("neighbors a.csv b.csv -k 1 --metric haversine", a=shops, b=houses).rows[1]
    assert row[:3] == ["h1", "1", "A"] and round(float(row[3]), 1) == 11.2
    assert (
        to_line(run_kdnn("predict a.csv b.csv -k 1 --metric haversine --target size --task regress"))
        == "row,size 1,5.0"
    )


def test_explain_and_predict_agree_on_the_columns(run_kdnn, rng):
    table = to_csv(guest=range(1, 41), constant=[1] * 40, x=rng.random(40), y=rng.random(40), kind=["a", "b"] * 20)
    summaries = run_kdnn("explain a.csv --point 0.5,0.5", a=table).err, run_kdnn("fit a.csv -o model").err
    assert summaries[1].startswith(summaries[0]) and "features (numbers): 'x', 'y'\n" in summaries[0]


def test_a_search_leaves_out_the_target(run_kdnn):
    result = run_kdnn("neighbors a.csv -k 1 --target y", a=create_labels("0 90 1"))
    assert result.rows[1] == ["1", "1", "2", "1.0"]


def test_unescaped_output(run_kdnn):
    files = {"a": create_labels("+ve +ve -ve -ve"), "b": "x\n0\n"}
    assert to_line(run_kdnn("predict a.csv b.csv -k 1", **files)) == "row,y 1,'+ve"
    assert to_line(run_kdnn("predict a.csv b.csv -k 1 --no-escape")) == "row,y 1,+ve"


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ("11 12", [11, 12]),
        ("1.5 2", [1.5, 2]),
        ("007 8", ["007", "8"]),
        ("1.10 2", ["1.10", "2"]),
        ("1234567890123456001 2", None),
    ],
)
def test_a_sheet_holds_numbers_where_they_are_exact(run_kdnn, ids, expected):
    files = {"a": create_labels("0 0 1 1"), "b": create_table("id,x", ids, "0 9")}
    assert run_kdnn("predict a.csv b.csv -k 1 -o out.xlsx", **files).status == 0
    rows = CalamineWorkbook.from_path("out.xlsx").get_sheet_by_index(0, load_merged_cells=False).to_python()[1:]
    assert rows == [[each, label] for label, each in enumerate(expected or ids.split())]


def get_metrics(run_kdnn, path):
    result = run_kdnn(f"evaluate '{path}' --json --folds 2")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("index_name", "expected_id"), [(None, None), ("customer", "customer")])
def test_parquet_files_of_pandas(run_kdnn, rng, index_name, expected_id):
    frame = pd.DataFrame(
        {
            "month": pd.period_range("2020-01", periods=30, freq="M"),
            "time": pd.date_range("2020-01-01", periods=30, tz="+05:30"),
            "y": rng.random(30),
        }
    )
    frame.sample(20, random_state=0).rename_axis(index_name).to_parquet("a.parquet")
    metrics = get_metrics(run_kdnn, "a.parquet")
    assert (metrics["id"], metrics["features"], metrics["target"]) == (expected_id, ["month", "time"], "y")


def test_workbooks_and_wide_arrays(run_kdnn, rng):
    assert get_metrics(run_kdnn, FIXTURES / "excel-97.xls")["rows"] == 4
    assert "filled 1 cell" in run_kdnn(f"fit '{FIXTURES / 'spill-error.xlsx'}' -o model").err
    np.save("wide.npy", np.rec.fromarrays(rng.random((600, 4)), names=[f"column_{index}" for index in range(600)]))
    assert len(get_metrics(run_kdnn, "wide.npy")["features"]) == 599
    with xlsxwriter.Workbook("hidden.xlsx") as workbook:
        hidden, visible = workbook.add_worksheet(), workbook.add_worksheet()
        hidden.write_column(0, 0, ["secret", 9, 9, 9])
        visible.write_column(0, 0, ["x", 1, 4])
        visible.activate()
        hidden.hide()
    assert run_kdnn("neighbors hidden.xlsx").rows[1] == ["1", "1", "2", "3.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_a_full_disk_gets_one_line(run_kdnn, monkeypatch, name):
    monkeypatch.setattr("kdnn.cli.errors._discard_output", lambda: None)
    Path(name).symlink_to("/dev/full")
    run_kdnn(f"neighbors a.csv -o {name}", a="x\n1\n2\n").assert_rejected("No space left")


def test_an_error_of_polars_gets_one_line(run_kdnn, monkeypatch):
    monkeypatch.setattr(pl, "read_csv", lambda *_, **__: pl.Series(["x"]).cast(pl.Int8))
    run_kdnn("neighbors a.csv", a="x\n1\n2\n").assert_rejected("could not be read")


@pytest.mark.parametrize(
    ("command", "absent_flags"),
    [
        ("neighbors", "--task --weights --categorical --no-learning"),
        ("explain", "--scale --output"),
        ("fit", "--no-escape"),
    ],
)
def test_help_lists_only_the_flags_that_a_command_takes(run_kdnn, command, absent_flags):
    help_text = run_kdnn(f"{command} --help").out
    assert "--encoding" in help_text and not [flag for flag in absent_flags.split() if flag in help_text]
