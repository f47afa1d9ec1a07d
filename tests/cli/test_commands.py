import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from python_calamine import CalamineWorkbook
from sklearn.metrics.pairwise import haversine_distances
from sklearn.neighbors import KNeighborsRegressor
from support.tables import to_csv

from kdnn._tabular.io.reader import read_table
from kdnn._tabular.io.table import ReadOptions
from kdnn._tabular.model import model as model_module

EXAMPLES, FIXTURES = Path(__file__).parents[2] / "examples", Path(__file__).parents[1] / "fixtures"
TRAIN, TEST = (EXAMPLES / f"penguins_{part}.csv" for part in ("train", "test"))
PENGUINS = {"train": TRAIN.read_text(), "test": TEST.read_text()}
SIX = "x,y,label\n2,3,1\n5,4,1\n9,6,0\n4,7,1\n8,1,0\n7,2,0\n"
PROGRAM = [sys.executable, "-m", "kdnn"]


def test_predict_classifies_penguins(run_kdnn):
    result = run_kdnn("predict train.csv test.csv", **PENGUINS)
    # The source is sorted by species.
    expected = [[str(n), "Adelie" if n <= 152 else "Gentoo" if n <= 276 else "Chinstrap"] for n in range(11, 345, 20)]
    assert result.rows == [["id", "species"], *expected]
    for message in (
        "target: 'species' (classify, 3 classes)",
        "id: 'id'",
        "filled 8 cells",
        "commonest class gives 0.44",
    ):
        assert message in result.err


def test_probabilities_of_the_textbook_example(run_kdnn):
    result = run_kdnn(
        "predict a.csv b.csv -k 3 --weights uniform --scale none --probabilities -q", a=SIX, b="y,x\n6,6\n4,10\n"
    )
    assert [row[:2] for row in result.rows] == [["row", "label"], ["1", "1"], ["2", "0"]] and not result.err
    assert result.rows[0][2:] == ["probability_0", "probability_1"] and result.rows[2][2:] == ["1.0", "0.0"]


@pytest.mark.parametrize("flags", ["", "--p 1", "--metric chebyshev", "--metric cosine", "--metric mahalanobis"])
def test_regression_equals_the_default_model_built_by_hand(run_kdnn, rng, flags, monkeypatch):
    monkeypatch.setattr(model_module, "_VALUES_PER_STEP", 100)
    x, color, y = rng.normal(size=(260, 2)) * [1, 50], rng.choice(["red", "blue", "NA"], 260), rng.normal(size=260)
    x[::30, 0] = np.nan
    columns = {"a": x[:, 0], "b": x[:, 1], "color": color}
    if "mahalanobis" in flags or "chebyshev" in flags:
        color[:] = "red"
    files = {"a": to_csv(**{name: cells[:200] for name, cells in columns.items()}, y=y[:200])}
    files["b"] = to_csv(**{name: cells[200:] for name, cells in columns.items()})
    rows = run_kdnn(f"predict a.csv b.csv -k 4 --weights distance --no-learning {flags}", **files).rows
    x = np.where(np.isnan(x), np.nanmedian(x[:200], axis=0), x)
    x = (x - x[:200].mean(axis=0)) / x[:200].std(axis=0)
    x = np.column_stack([x, color[:, None] == np.unique(color)]) if len(set(color)) > 1 else x
    metric = {"": "l2", "1": "l1"}.get(flags.rpartition(" ")[2], flags.rpartition(" ")[2])
    parameters = {"V": np.cov(x[:200].T, bias=True)} if metric == "mahalanobis" else None
    model = KNeighborsRegressor(
        4, weights="distance", metric=metric, metric_params=parameters, algorithm="ball_tree" if parameters else "brute"
    )
    assert_allclose([float(row[1]) for row in rows[1:]], model.fit(x[:200], y[:200]).predict(x[200:]), atol=1e-6)


def test_k_is_chosen_by_leave_one_out(run_kdnn, rng):
    x, y = rng.random((120, 2)), rng.normal(size=120)
    y += 4 * x[:, 0]
    grid = [(k, weights) for k in range(1, 51) for weights in ("uniform", "distance")]
    errors = [np.square(KNeighborsRegressor(k, weights=w).fit(x, y).predict(None) - y).sum() for k, w in grid]
    message = run_kdnn("fit a.csv -o model --scale none", a=to_csv(a=x[:, 0], b=x[:, 1], y=y)).err
    assert "k = {}, {} weights".format(*grid[np.argmin(errors)]) in message
    assert f"R² {1 - min(errors) / (120 * y.var()):.3f}" in message


def test_ids_and_labels_come_out_as_typed(run_kdnn):
    train = "user_id,x,code\n" + "".join(f"{n:03},{n}.5,{'007' if n < 5 else '1.0'}\n" for n in range(10))
    rows = run_kdnn("predict a.csv b.csv -k 1 --neighbors", a=train, b="X,User ID,extra\n0.5,0042,z\n9.5,1e3,z\n").rows
    assert rows[1:] == [["0042", "007", "000", "0.0", "007"], ["1e3", "1.0", "009", "0.0", "1.0"]]


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx", "out.parquet"])
def test_names_that_polars_takes_for_patterns(run_kdnn, output):
    pl.DataFrame({"*": list("pqrs"), "^x$": [1.5, 2.5, 8.5, 9.5], "^y$": ["a", "a", None, "b"]}).write_parquet("a")
    assert run_kdnn(f"predict a b.csv --id * -k 1 --neighbors -o {output}", b="*,^x$\nt,9\n").status == 0
    assert read_table(output, ReadOptions(has_header=True)).columns["^y$"].to_list() == ["b"]


def test_pattern_names_in_ties_explanations_and_reports(run_kdnn):
    table = "^i$,^x$,^z$,^y$\n" + "".join(f"r{row},{row % 3},{row % 2},{'ab'[row % 4 > 0]}\n" for row in range(12))
    for command in (
        "predict a.csv a.csv --neighbors -k 1",
        "explain a.csv --point 1,1",
        "evaluate a.csv --report r.html",
    ):
        assert "a" in run_kdnn(f"{command} --id ^i$ --target ^y$", a=table).out


def test_headerless_tables_go_by_position(run_kdnn):
    train = "".join(f"{'ab'[n > 4]} {n}.5 0.25\n" for n in range(10))
    assert run_kdnn("predict a.csv b.csv --target 1", a=train, b="9.0 0.25\n").rows == [["row", "1"], ["1", "b"]]


@pytest.mark.parametrize("flags", ["", "--probabilities --neighbors"])
def test_a_saved_model_gives_the_same_bytes(run_kdnn, flags):
    assert run_kdnn("fit train.csv --target species --scale robust -o m.kdnn", **PENGUINS).status == 0
    direct = run_kdnn(f"predict train.csv test.csv --scale robust {flags}")
    assert direct.rows and run_kdnn(f"predict m.kdnn test.csv {flags}").out == direct.out
    run_kdnn("predict m.kdnn test.csv -k 3").assert_rejected("-k was fixed")
    Path("m.kdnn").write_bytes(Path("m.kdnn").read_bytes()[:-99])
    run_kdnn("predict m.kdnn test.csv").assert_rejected("m.kdnn", "cut short")


def test_the_model_of_format_1_opens(run_kdnn):
    commands = f"'{FIXTURES / 'model-v1.kdnn'}' test.csv", "train.csv test.csv -k 3 --weights distance --no-learning"
    outputs = (run_kdnn(f"predict {command} --neighbors", **PENGUINS).out.encode() for command in commands)
    assert_frame_equal(*map(pl.read_csv, outputs), rel_tol=1e-12)


def test_evaluate_scores_held_out_rows(run_kdnn, rng):
    figures = json.loads(run_kdnn("evaluate train.csv --target species --json", **PENGUINS).out)
    assert (figures["task"], figures["id"], figures["rows"], figures["dropped"]) == ("classify", "id", 327, {})
    assert figures["score"] == np.trace(figures["confusion"]) / 327 > 0.98 and round(figures["baseline"], 2) == 0.44
    # Labels that are noise, each row given twice: only a duplicate predicts them.
    noise = to_csv(x=np.tile(rng.random(200), 2), label=np.tile(rng.choice(list("abcd"), 200), 2))
    figures = json.loads(run_kdnn("evaluate a.csv --json", a=noise).out)
    assert figures["score"] > 0.85 and figures["score_without_twins"] < 0.5


def test_evaluate_on_a_test_table_with_a_new_class(run_kdnn):
    output = run_kdnn("evaluate a.csv b.csv -k 1", a=SIX, b="x,y,label\n2,3.5,1\n8,1.5,0\n8,2,2\n9,9,\n").out
    assert "3 rows: accuracy 0.667" in output and ["0", "0.500", "1.000", "1"] in map(str.split, output.splitlines())


def test_neighbors_lists_others_in_the_units_of_the_data(run_kdnn, monkeypatch):
    monkeypatch.setattr(model_module, "_VALUES_PER_STEP", 1)
    points = "id,x,y,name\nA,0,0,p\nB,3,4,q\nC,3,4,r\nD,,1,s\nE,9,12,t\n"
    assert [",".join(row) for row in run_kdnn("neighbors a.csv -k 1", a=points).rows] == [
        "query,rank,neighbor,distance", "A,1,B,5.0", "B,1,C,0.0", "C,1,B,0.0", "E,1,B,10.0",
    ]  # fmt: skip
    assert ["".join(row[:3]) for row in run_kdnn("neighbors a.csv --radius 5").rows[1:]] == [
        "A1B",
        "A2C",
        "B1C",
        "B2A",
        "C1B",
        "C2A",
    ]
    assert run_kdnn("neighbors a.csv b.csv --radius 1 --columns x", b="x\n100\n").rows == [
        ["query", "rank", "neighbor", "distance"]
    ]


def test_haversine_takes_degrees_and_gives_kilometers(run_kdnn):
    cities = "lon,lat,people\n2.35,48.85,2.1\n-0.12,51.5,8.9\n179.5,-17.1,0.1\n"
    rows = run_kdnn("neighbors a.csv b.csv -k 1 --metric haversine", a=cities, b="lat,lon\n-17,-179.5\n").rows
    expected = 6371.0088 * haversine_distances(np.radians([[-17.1, 179.5], [-17, -179.5]]))[0, 1]
    assert rows[1][2] == "3" and float(rows[1][3]) == pytest.approx(expected)
    run_kdnn("neighbors c.csv --metric haversine", c="lat,lon\n120.5,3\n1.5,2\n").assert_rejected("latitude beyond 90")


def test_explain_shows_the_tree_the_steps_and_the_vote(run_kdnn):
    output = run_kdnn("explain a.csv --point 3,4.5 --plot search.png", a=SIX).out
    for part in "(7, 2) splits x", "descend to (4, 7)", "cross y = 4", "1.8028", "Prediction: label = 1":
        assert part in output
    assert Path("search.png").read_bytes().startswith(b"\x89PNG")
    assert "Prediction: label = 0" in run_kdnn("explain a.csv --point 10,4 -k 3").out


def test_text_stays_text_in_every_format(run_kdnn):
    labels = ["=1+1", "@x", "-", "-5", "+a"]
    train = to_csv(x=np.arange(10) + 0.5, label=labels * 2)
    result = run_kdnn("predict a.csv a.csv -k 1 --target label", a=train)
    assert [row[1] for row in result.rows[1:6]] == ["'=1+1", "'@x", "-", "-5", "'+a"]
    assert "apostrophe before 6 cells" in result.err
    for suffix in "xlsx", "parquet", "tsv":
        assert run_kdnn(f"predict a.csv a.csv -k 1 --target label -o out.{suffix}").status == 0
    assert [
        row[1]
        for row in CalamineWorkbook.from_path("out.xlsx").get_sheet_by_index(0, load_merged_cells=False).to_python()[1:]
    ] == labels * 2
    assert pl.read_parquet("out.parquet")["label"].to_list() == labels * 2
    assert Path("out.tsv").read_text() == result.out.replace(",", "\t")
    result = run_kdnn(
        "evaluate b.csv", b=train.replace("@x", "\x1b[31m[red]").replace("label", "la\x07bel") + "1.5,a\n" * 99
    )
    assert "\\x1b[31m[red]" in result.out and not {"\x1b", "\x07"} & set(result.out + result.err)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("predict nowhere.csv test.csv", ["nowhere.csv", "No such file"]),
        ("predict . test.csv", ["directory"]),
        ("predict train.csv test.csv --target specis", ["'specis'", "Did you mean 'species'?"]),
        ("predict train.csv six.csv --target species", ["six.csv has no column 'island'"]),
        ("predict train.csv test.csv -k 0", ["-k"]),
        ("predict train.csv test.csv -k 999", ["only 327 rows"]),
        ("predict train.csv test.csv --p 0.5", ["--p"]),
        ("predict train.csv test.csv --task regress", ["line 2, column 'species'"]),
        ("predict train.csv test.csv --target body_mass_g --drop species --probabilities", ["needs classes"]),
        ("predict train.csv test.csv --encoding klingon", ["klingon"]),
        ("predict train.csv test.csv --wieghts uniform", ["--weights"]),
        ("predict - -", ["standard input"]),
        ("predict train.csv", ["TEST"]),
        ("fit train.csv", ["--target", "'species'"]),
        ("neighbors six.csv -k 2 --radius 1", ["--radius"]),
        ("neighbors six.csv -k 6", ["only 5 rows"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_earlier_output(run_kdnn, command, words):
    run_kdnn(f"{command} -o old.csv", old="earlier", six=SIX, **PENGUINS).assert_rejected(*words)
    assert Path("old.csv").read_text() == "earlier" and len(os.listdir()) == 4


def test_no_input_is_overwritten(run_kdnn):
    os.symlink("test.csv", "link.csv")
    run_kdnn("predict train.csv test.csv -o link.csv", **PENGUINS).assert_rejected("overwritten")
    run_kdnn("fit train.csv --target species -o ./train.csv").assert_rejected("overwritten")
    run_kdnn("predict train.csv test.csv -o out.pdf").assert_rejected(".parquet")


def test_the_program_reads_a_pipe_and_loads_no_scikit_learn():
    command = [sys.executable, "-X", "importtime", "-m", "kdnn"]
    process = subprocess.run(
        [*command, "predict", TRAIN, "-"], input=TEST.read_bytes(), capture_output=True, check=True
    )
    assert process.stdout.count(b"\n") == 18 and not re.search(rb"sklearn|matplotlib|scipy|clevercsv", process.stderr)
    process = subprocess.run([*command, "predict", "--help"], capture_output=True, check=True)
    assert b"Examples:" in process.stdout and b"numpy" not in process.stderr


@pytest.fixture
def slow_command(tmp_path, rng):
    pl.DataFrame(rng.random((60_000, 2))).write_csv(tmp_path / "a.csv")
    return [*PROGRAM, "neighbors", tmp_path / "a.csv", "-k", "1000"]


def test_a_closed_pipe_ends_the_program_quietly(slow_command):
    with subprocess.Popen([*slow_command, "-q"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_earlier_output(slow_command, tmp_path):
    (tmp_path / "old.csv").write_text("earlier")
    screen, terminal = pty.openpty()
    environment, output = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen(
        [*slow_command, "-o", tmp_path / "old.csv"],
        stderr=terminal,
        env=environment,
    ) as process:
        os.close(terminal)
        while b"Searching" not in output:
            output += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"kdnn: interrupted." not in output:
            output += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 130 and b"Traceback" not in output
    assert (tmp_path / "old.csv").read_text() == "earlier" and len(os.listdir(tmp_path)) == 2
