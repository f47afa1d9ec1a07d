"""Whole processes, each with an empty cache and on every core."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import kdnn
from benchmarks.datasets import generate_clusters, load_archives, load_clouds
from benchmarks.report import Results, format_table
from benchmarks.timing import compare_calls

_SCRIPTS, _EXAMPLES = Path(__file__).with_name("scripts"), Path(__file__).parents[1] / "examples"
_LARGE_ROW_COUNT, _TEST_ROW_COUNT = 2_000_000, 200_000


def _run_python(*arguments: Any) -> bytes:
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        return subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True).stdout


def _check_numbers(output: bytes, peer_output: bytes, peer_name: str) -> None:
    np.testing.assert_allclose(*(list(map(float, each.split())) for each in (output, peer_output)), rtol=1e-3)


def _compare_scripts(
    name: str, script: str, values: np.ndarray, modules: tuple[str, str], directory: Path
) -> list[Any]:
    np.save(path := directory / "values.npy", values)
    call, peer_call = (partial(_run_python, _SCRIPTS / script, module, path) for module in modules)
    return [name, *compare_calls(name, call, {modules[1].partition(".")[0]: peer_call}, _check_numbers).to_cells()]


def _compare_commands(name: str, train: Path, test: Path, directory: Path, *flags: str) -> list[Any]:
    paths = directory / "kdnn.csv", directory / "script.csv"

    def check_predictions(*outputs: Any) -> None:
        assert np.mean(pl.read_csv(paths[0])[:, 1].to_numpy() == pl.read_csv(paths[1])[:, 1].to_numpy()) > 0.9

    call = partial(_run_python, "-m", "kdnn", "predict", train, test, "-o", paths[0], *flags)
    peer_call = partial(_run_python, _SCRIPTS / "predict_with_sklearn.py", train, test, paths[1])
    return [name, *compare_calls(name, call, {"script": peer_call}, check_predictions).to_cells()]


def _write_large_tables(table: np.ndarray, train: Path, test: Path) -> None:
    """Resample the rows with 2% noise, and add a text id."""
    rng = np.random.default_rng(0)
    rows = rng.choice(table, _LARGE_ROW_COUNT + _TEST_ROW_COUNT)
    rows += rng.normal(0, 0.02 * table.std(axis=0), rows.shape)
    frame = pl.DataFrame(rows[:, :-1]).with_columns(label=np.where(rows[:, -1] > np.median(rows[:, -1]), "high", "low"))
    frame = frame.select(pl.format("R-{}", pl.int_range(pl.len())).alias("id"), pl.all())
    frame[:_LARGE_ROW_COUNT].write_csv(train, float_precision=4)
    frame[_LARGE_ROW_COUNT:].drop("label").write_csv(test, float_precision=4)


def _iterate_rows(data_directory: Path | None, directory: Path) -> Iterator[list[Any]]:
    cloud, sweep = (next(iter(load_clouds(data_directory, each).values())) for each in ("lidar_megaplot", "kitti*"))
    archives = load_archives(data_directory, "tables/power_plant").values()
    table = next((np.column_stack([each["X"], each["y"]]) for each in archives), generate_clusters(10_000, 5))
    name = f"five kinds of search, {len(cloud):,} points"
    yield _compare_scripts(name, "search_cloud.py", cloud, ("kdnn", "scipy.spatial"), directory)
    name = f"build and k=10, {len(sweep):,} points"
    yield _compare_scripts(name, "query_cloud.py", sweep, ("kdnn", "pykdtree.kdtree"), directory)
    name = f"three estimators, {len(table):,} rows"
    yield _compare_scripts(name, "fit_estimators.py", table, ("kdnn.neighbors", "sklearn.neighbors"), directory)
    penguins = _EXAMPLES / "penguins_train.csv", _EXAMPLES / "penguins_test.csv"
    yield _compare_commands("`kdnn predict`, penguins", *penguins, directory)
    _write_large_tables(table, train := directory / "train.csv", test := directory / "test.csv")
    yield _compare_commands(f"`kdnn predict`, {_LARGE_ROW_COUNT:,} rows", train, test, directory)
    flags = "--no-learning", "-k", "5", "--weights", "uniform"
    yield _compare_commands("the same, with the script's model", train, test, directory, *flags)


def run_section(data_directory: Path | None) -> Results:
    if not (Path(kdnn.__file__).parent / "_kernels" / "objects").exists():
        sys.exit("An editable install has no compiled kernels. Install with: pip install '.[bench]'")
    with tempfile.TemporaryDirectory() as directory:
        rows = list(_iterate_rows(data_directory, Path(directory)))
    yield "programs", format_table(["Program", "kdnn", "Peer", "Ratio"], rows)
