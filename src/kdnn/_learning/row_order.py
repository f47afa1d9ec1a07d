"""An order of rows that depends only on their values, so that nothing computed in it depends on the input's order."""

from collections.abc import Iterable

import numpy as np

from kdnn._kernels.row_operations import hash_rows
from kdnn._parallel.worker_pool import get_threads
from kdnn._validation import as_contiguous


def compute_row_hashes(blocks: Iterable[np.ndarray], row_count: int, workers: int | None) -> np.ndarray:
    """Each block is a column, or a matrix of columns."""
    hashes = np.zeros(row_count, np.uint64)
    for block in blocks:
        hash_rows(
            get_threads(workers, row_count), row_count, as_contiguous(block, np.float64).reshape(row_count, -1), hashes
        )
    return hashes


def sort_canonically(hashes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the order by (hash, target). Rows that are equal in both are interchangeable."""
    order = np.argsort(hashes)
    sorted_hashes = hashes[order]
    is_duplicate = sorted_hashes[1:] == sorted_hashes[:-1]
    if not is_duplicate.any():
        return order
    positions = np.flatnonzero(np.append(is_duplicate, False) | np.append(False, is_duplicate))
    rows, keys = order[positions], np.cumsum(np.append(True, ~is_duplicate)[positions]) << 32
    keys[np.argsort(targets[rows])] += np.arange(len(rows))
    order[positions] = rows[np.argsort(keys)]
    return order
