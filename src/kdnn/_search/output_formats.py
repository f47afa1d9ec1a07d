"""The forms in which SciPy's interface returns lists of neighbors."""

from typing import Any

import numpy as np

from kdnn._kernels.postprocess import write_records
from kdnn._kernels.python_objects import add_pairs_to_set
from kdnn._neighborhoods import Neighborhoods
from kdnn._parallel.worker_pool import get_threads
from kdnn._tree.construction import NO_INTEGERS
from kdnn._utils.memory import pause_garbage_collection

# The memory of each output type of `sparse_distance_matrix`, with that of its intermediate arrays.
BYTES_PER_MATRIX_ENTRY = {
    "dok_matrix": 200,
    "dok_array": 200,
    "dict": 200,
    "coo_matrix": 56,
    "coo_array": 56,
    "ndarray": 48,
}

# Creating objects cannot be interrupted, so it is done in steps. Small ints are shared by Python itself.
_PAIRS_PER_STEP, _MIN_CACHED_PAIR_COUNT = 1 << 18, 1024
_RECORD_TYPE = np.dtype([("i", np.int64), ("j", np.int64), ("v", np.float64)], align=True)


def to_pair_set(pairs: np.ndarray) -> set[tuple[int, int]]:
    pair_set: set[tuple[int, int]] = set()
    for start in range(0, len(pairs), _PAIRS_PER_STEP):
        rows = pairs[start : start + _PAIRS_PER_STEP]
        integer_cache = np.zeros(len(rows), np.int64) if len(rows) > _MIN_CACHED_PAIR_COUNT else NO_INTEGERS
        add_pairs_to_set(id(pair_set), rows, integer_cache)
    return pair_set


def to_matrix(neighborhoods: Neighborhoods, column_count: int, output_type: str, workers: int | None) -> Any:
    row_count, offsets = len(neighborhoods), neighborhoods.offsets
    records = np.empty(len(neighborhoods.ids), _RECORD_TYPE)
    columns = neighborhoods.ids, neighborhoods.distances.view(np.int64)
    write_records(get_threads(workers, row_count >> 8), row_count, offsets, *columns, records.view(np.int64))
    if output_type == "ndarray":
        return records
    if output_type == "dict":
        with pause_garbage_collection():
            keys = zip(records["i"].tolist(), records["j"].tolist(), strict=True)
            return dict(zip(keys, records["v"].tolist(), strict=True))
    import scipy.sparse

    coo_type = scipy.sparse.coo_matrix if output_type.endswith("matrix") else scipy.sparse.coo_array
    matrix = coo_type(
        (records["v"].copy(), (records["i"].copy(), records["j"].copy())), shape=(row_count, column_count)
    )
    matrix.has_canonical_format = True
    return matrix.todok() if output_type.startswith("dok") else matrix
