"""Rearrange the results of a search."""

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function, kernel
from kdnn._kernels.parallel.tasks import CONTROL_SIZE, Threads, initialize_control, is_cancelled, parallel_kernel
from kdnn._kernels.simd.memory import allocate_on_stack, copy_values, get_pointer, prefetch

_PREFETCH_DISTANCE = 8


@inline_function
def _get_target(targets: np.ndarray, row: int) -> int:
    """Empty `targets` stand for the rows themselves. Rows past the end give the last target, for prefetching."""
    return get_pointer(targets, 0)[min(row, targets.size - 1)] if targets.size else row


@parallel_kernel
def drop_self_matches(
    start: int,
    stop: int,
    control: int,
    distances: np.ndarray,
    ids: np.ndarray,
    query_ids: np.ndarray,
    targets: np.ndarray,
    output_distances: np.ndarray,
    output_ids: np.ndarray,
) -> int:
    """Copy row i of `ids` and `distances` (k + 1 columns) to output row `targets[i]`, omitting `query_ids[i]`.

    If duplicate points displaced that id, omit the last column.
    """
    k = output_ids.shape[1]
    for row in range(start, stop):
        prefetch_offset = _get_target(targets, row + _PREFETCH_DISTANCE) * k
        for rank in range(0, min(k, 64) + 7, 8):
            prefetch(output_distances, prefetch_offset + min(rank, k - 1))
            prefetch(output_ids, prefetch_offset + min(rank, k - 1))
        source_distances, source_ids = get_pointer(distances, row * (k + 1)), get_pointer(ids, row * (k + 1))
        offset, query_id = _get_target(targets, row) * k, query_ids[row]
        skipped_count = 0
        for rank in range(k):
            skipped_count |= source_ids[rank] == query_id
            get_pointer(output_distances, offset)[rank] = source_distances[rank + skipped_count]
            get_pointer(output_ids, offset)[rank] = source_ids[rank + skipped_count]
    return 0


@inline_function
def _scatter_counts(
    start: int, stop: int, control: int, counts: np.ndarray, targets: np.ndarray, offsets: np.ndarray
) -> int:
    for row in range(start, stop):
        get_pointer(offsets, 1)[_get_target(targets, row)] = get_pointer(counts, 0)[row]
    return 0


@kernel
def compute_offsets(threads: Threads, counts: np.ndarray, targets: np.ndarray, offsets: np.ndarray) -> int:
    """Write the CSR offsets of lists in which row i becomes row `targets[i]`, and return the total length."""
    control = initialize_control(allocate_on_stack(np.int64, CONTROL_SIZE))
    threads.run_task(control, counts.size, False, _scatter_counts, (counts, targets, offsets))
    total = offsets[0] = 0
    for row in range(0 if is_cancelled(control) else counts.size):
        total += get_pointer(offsets, 1)[row]
        get_pointer(offsets, 1)[row] = total
    return total


@parallel_kernel
def gather_lists(
    start: int,
    stop: int,
    control: int,
    counts: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    offsets: np.ndarray,
    labels: np.ndarray,
    output: np.ndarray,
) -> int:
    """Copy the list of row i, at `starts[i]` in `values`, to `output` from `offsets[targets[i]]` on.

    All values are 64-bit words. Unless `labels` is empty, each is written as the pair (`labels[i]`, value).
    """
    width = 2 if labels.size else 1
    for row in range(start, stop):
        if targets.size:
            prefetch(offsets, _get_target(targets, row + 2 * _PREFETCH_DISTANCE))
            prefetch(output, offsets[_get_target(targets, row + _PREFETCH_DISTANCE)] * width)
        source = get_pointer(values, starts[row])
        target = get_pointer(output, offsets[_get_target(targets, row)] * width)
        if width == 1:
            copy_values(source, target, counts[row])
            continue
        for index in range(counts[row]):
            target[2 * index], target[2 * index + 1] = labels[row], source[index]
    return 0


@parallel_kernel
def write_records(
    start: int, stop: int, control: int, offsets: np.ndarray, ids: np.ndarray, values: np.ndarray, records: np.ndarray
) -> int:
    """Write CSR lists as records of three words: row, id and value. NumPy would take one pass for each field."""
    for row in range(start, stop):
        for index in range(offsets[row], offsets[row + 1]):
            record = get_pointer(records, 3 * index)
            record[0], record[1], record[2] = row, get_pointer(ids, 0)[index], get_pointer(values, 0)[index]
    return 0
