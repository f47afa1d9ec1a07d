"""The SIMD and atomic primitives and the scheduler, each against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import primitive_kernels as kernels

from kdnn._kernels.simd.dot_product import HAS_INT16_PRODUCTS
from kdnn._parallel.worker_pool import get_threads

pytestmark = pytest.mark.instruction_set


@given(st.integers(0, 2**16 - 1), st.sampled_from(["f4", "f8", "i4", "i8"]))
def test_compress_store_keeps_the_selected_lanes(mask_bits, dtype):
    values, output = np.arange(16, dtype=dtype) * 3, np.zeros(32, dtype)
    count = kernels.compress_lanes(values, mask_bits, output)
    assert_array_equal(output[:count], values[mask_bits >> np.arange(16) & 1 > 0])


def test_the_split_order_puts_the_other_lanes_last_in_reverse():
    values, output = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    for mask_bits in range(256):
        kernels.split_lanes(values, mask_bits, output)
        is_selected = mask_bits >> np.arange(8) & 1 > 0
        assert_array_equal(output, [*values[is_selected], *values[~is_selected][::-1]])


@pytest.mark.parametrize("count", [0, 1, 7, 15, 16, 40])
def test_partial_loads_and_stores_touch_only_their_lanes(count):
    values, output = np.arange(1.0, 41), np.zeros((3, 48))
    kernels.copy_lanes(values, count, output)
    columns = np.arange(48)
    assert_array_equal(output[0, :16], np.where(columns < count, columns + 1, -1)[:16])
    assert_array_equal(output[1], np.where(columns < min(count, 16), columns + 1, 0))
    assert_array_equal(output[2], np.where(columns < count, columns + 1, 0))


def test_reductions_gathers_and_shifts(rng):
    values, indices, output = rng.normal(size=64), rng.integers(0, 32, 16, np.int32), np.zeros(35)
    kernels.rearrange_lanes(values, indices, output)
    assert_array_equal(output[:34], [*values[2 * indices], 7, *values[:15], values[:16].min(), values[:16].max()])
    assert output[34] == pytest.approx(values[:16].sum())


def test_elementary_functions_match_numpy(rng):
    values, output = np.concatenate([rng.random(1596), [1e-300, 0.5, 1, 1e-5]]), np.zeros((5, 1600))
    kernels.apply_elementary_functions(values, output)
    expected = [np.exp2(-60 * values), np.log2(values), values**2.5, np.sin(values * np.pi / 2), np.arcsin(values)]
    assert_allclose(output, expected, rtol=3e-14, atol=1e-299)


@pytest.mark.skipif(not HAS_INT16_PRODUCTS, reason="needs AVX2")
def test_pair_products_are_exact(rng):
    pairs, output = rng.integers(-30_000, 30_000, (17, 2), np.int16), np.zeros(16, np.float32)
    kernels.multiply_pairs(pairs.view(np.float32).ravel(), output)
    assert_array_equal(output.view(np.int32), pairs[:16].astype(int) @ pairs[16].astype(int))


@given(st.integers(1, 3000), st.sampled_from([1, 3, 50, 10**6]), st.floats(0, 1, exclude_max=True))
def test_selection_and_sorting_match_numpy(size, value_count, quantile):
    values, rank = np.random.default_rng(size).integers(0, value_count, size), int(quantile * size)
    keys, counts = np.pad(values.astype(np.float32), (0, 32)), np.zeros(2, np.int64)
    key = kernels.select_rank(keys, size, rank, counts)
    assert (key, *counts) == (np.sort(values)[rank], (values < key).sum(), (values == key).sum())
    keys, tiebreaks = keys.astype(float), np.arange(size + 32)
    kernels.sort_keys(keys, tiebreaks, size)
    assert_array_equal(tiebreaks[:size], np.argsort(values, kind="stable"))


@given(st.integers(1, 700), st.sampled_from([1, 3, 400, 10**9]), st.sampled_from([0, 63, 2**40]))
def test_sorting_by_id_matches_numpy(size, spacing, first_id):
    rng = np.random.default_rng(size)
    ids, values = np.pad(first_id + rng.choice(size * spacing, size, replace=False), (0, 32)), rng.random(size + 32)
    expected = np.sort(ids[:size]), values[np.argsort(ids[:size])]
    kernels.sort_ids(ids, values, size)
    assert_array_equal((ids[:size], values[:size]), expected)


@pytest.mark.parametrize("workers", [1, 2, 9])
@pytest.mark.parametrize("item_count", [0, 1, 5, 300_000])
def test_the_scheduler_runs_each_item_once_and_atomics_lose_no_update(workers, item_count):
    visits, counters = np.zeros(item_count, np.int64), np.zeros(2, np.int64)
    assert kernels.visit_items(get_threads(workers), item_count, visits, counters) == item_count
    assert (visits == 1).all() and counters.tolist() == [item_count, item_count]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_failed_allocation_in_a_task_raises_memory_error(workers):
    with pytest.raises(MemoryError):
        kernels.allocate_in_task(get_threads(workers), 8, 2**58)
    assert kernels.allocate_in_task(get_threads(workers), 8, 100) == 8


def test_a_kernel_rejects_arrays_that_it_cannot_read():
    values, output = np.arange(32.0), np.zeros(32)
    kernels.compress_lanes(values, 1, output)
    for invalid_values in values[::2], values.astype(">f8"), values.tolist():
        with pytest.raises(TypeError, match="C-contiguous"):
            kernels.compress_lanes(invalid_values, 1, output)
