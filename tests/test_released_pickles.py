import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import release_fixtures
from support.processes import run_program

ARCHIVE_PATH = Path(__file__).parent / "fixtures" / "pickles-0.1.0.zip"
ARCHIVE = zipfile.ZipFile(io.BytesIO(ARCHIVE_PATH.read_bytes()))
NAMES = [name.removesuffix(".pickle") for name in ARCHIVE.namelist() if name.endswith(".pickle")]
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle")


def assert_released_results(name, instance):
    expected_arrays = list(np.load(io.BytesIO(ARCHIVE.read(f"{name}.npz"))).values())
    if name == "zero_row_searcher":
        # All rows are at distance 1 from the zero row. 0.1.0 returned any five, against its documented order.
        expected_arrays[3][60] = range(5)
    for actual, expected in zip(release_fixtures.compute_results(name, instance), expected_arrays, strict=True):
        if expected.dtype.kind == "f":
            # NumPy's trigonometric and exponential functions differ in the last bit between processors.
            np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", NAMES)
def test_released_pickle_gives_its_results_also_when_pickled_again(name):
    content = ARCHIVE.read(f"{name}.pickle")
    assert_released_results(name, pickle.loads(content))
    assert_released_results(name, pickle.loads(pickle.dumps(pickle.loads(content))))


def test_new_pickles_give_the_released_results_and_name_only_public_modules():
    for name, instance in release_fixtures.make_objects().items():
        content = pickle.dumps(instance)
        modules = {text for _, text, _ in pickletools.genops(content) if str(text).startswith("kdnn")}
        assert modules <= {"kdnn", "kdnn.kdtree", "kdnn.neighbors", "kdnn.textbook"}
        assert_released_results(name, pickle.loads(content))


@pytest.mark.parametrize("name", ["neighborhoods", "searcher_cosine"])
def test_released_pickle_loads_before_kdnn_is_imported(name):
    program = "import pickle, sys, zipfile; print(type(pickle.loads(zipfile.ZipFile(sys.argv[1]).read(sys.argv[2]))))"
    assert "kdnn" in run_program(program, ARCHIVE_PATH, f"{name}.pickle")


@pytest.mark.parametrize("metric", ["euclidean", "weighted", "mahalanobis", "haversine", "canberra"])
def test_released_estimator_recovers_its_training_rows(metric):
    model = pickle.loads(ARCHIVE.read(f"searcher_{metric}.pickle"))
    np.testing.assert_allclose(model._fit_X, release_fixtures.POINTS)
