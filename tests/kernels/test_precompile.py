"""What is compiled ahead of time is what usual programs call."""

from pathlib import Path

import pytest
from support.processes import TEST_DIRECTORY, run_program

import kdnn
from kdnn import _precompile

EXAMPLES = TEST_DIRECTORY.parent / "examples"
PRELUDE = """
import sys, numpy as np, kdnn
from kdnn._kernels.compiler import compiler_process
def reject_compilation(signature, entry_symbol):
    raise AssertionError(f"not precompiled: {signature}")
compiler_process.compile_variant = reject_compilation
rng = np.random.default_rng(0)
"""
SEARCHES = """
for dtype in "f4", "f8":
    for shape in (50, 2), (150_000, 3), (3000, 70):
        points = rng.random(shape).astype(dtype)
        tree, r = kdnn.KDTree(points, workers=2), 0.01
        for queries in points[0], points[:30].astype(float), points[:5000].astype("f4"):
            for k in 1, 10, 40, [2, 3]:
                for p in 1, 2, np.inf:
                    tree.query(queries, k, p=p, distance_upper_bound=9, mask=np.ones(len(points), bool))
            tree.query_ball_point(queries, r), tree.query_ball_point(queries, r, return_length=True)
            tree.query_within(queries, r)
        tree.query_self(3), tree.query_pairs(r), tree.query_ball_tree(tree, r), tree.count_neighbors(tree, [r, 2 * r])
        tree.count_neighbors(tree, r, weights=np.ones(len(points))), tree.sparse_distance_matrix(tree, r)
        tree.query_box(points[0], points[0] + r)
        tree.remove(tree.insert(points[:20])), tree.remove(tree.insert(points))
assert "sklearn" not in sys.modules
"""
ESTIMATORS = """
from kdnn import neighbors as n
for dtype in "f4", "f8":
    X, y = rng.random((2000, 3)).astype(dtype), rng.integers(0, 3, 2000)
    for options in {}, {"p": 1, "weights": "distance"}, {"metric": "cosine"}:
        n.KNeighborsClassifier(**options).fit(X, y).predict_proba(X)
        n.KNeighborsRegressor(**options).fit(X, y).predict(X)
    n.RadiusNeighborsClassifier(0.1).fit(X, y).predict(X), n.kneighbors_graph(X, 3)
    n.KNeighborsClassifierCV().fit(X, y)
    n.LocalOutlierFactor().fit(X), n.KernelDensity().fit(X).score(X)
    n.BallTree(X[:, :2], metric="haversine").query(X[:, :2])
"""
COMMAND = f"""
from kdnn import cli
sys.argv = ["kdnn", "predict", {str(EXAMPLES / "penguins_train.csv")!r}, {str(EXAMPLES / "penguins_test.csv")!r}]
try:
    cli.main()
except SystemExit as exit:
    assert not exit.code and not {{"sklearn", "scipy", "pandas"}} & set(sys.modules)
"""


@pytest.mark.skipif(not (Path(kdnn.__file__).parent / "_kernels" / "objects").exists(), reason="an editable install")
@pytest.mark.parametrize("program", [SEARCHES, ESTIMATORS, COMMAND], ids=["searches", "estimators", "command"])
def test_an_installed_package_runs_common_programs_without_numba(program, tmp_path):
    output = run_program(f"{PRELUDE}{program}\nprint('numba' in sys.modules)", NUMBA_CACHE_DIR=tmp_path)
    assert output.endswith("False")


def test_the_compile_command_covers_the_requested_searches(run_kdnn, monkeypatch):
    jobs = []
    monkeypatch.setattr(_precompile, "run_jobs", jobs.extend)
    assert run_kdnn("compile --p 3 --periodic").status == 0
    assert {"radius,float32,3.0,1", "nearest,float64,3.0,0"} <= set(jobs)
    with pytest.raises(ValueError, match="p"):
        kdnn.compile_kernels(ps=[0.5])


def test_a_job_fills_the_cache_for_later_processes(tmp_path):
    _precompile.run_jobs(["nearest,float32,3.0,1"], NUMBA_CACHE_DIR=str(tmp_path))
    program = (
        "points = rng.random((999, 2), 'f4'); print(kdnn.KDTree(points, boxsize=1).query(points, 5, p=4)[1].shape)"
    )
    assert run_program(PRELUDE + program, NUMBA_CACHE_DIR=tmp_path) == "(999, 5)"
