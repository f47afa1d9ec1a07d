"""Kernels that expose one primitive each. The cache key covers only kdnn's sources, so clear it after an edit here."""

import numpy as np

from kdnn._kernels.compiler.decorators import kernel
from kdnn._kernels.parallel.atomics import atomic_load, compare_exchange, fetch_add
from kdnn._kernels.parallel.tasks import coarse_parallel_kernel, parallel_kernel
from kdnn._kernels.simd import elementary, memory, vector
from kdnn._kernels.simd.dot_product import add_pair_products
from kdnn._kernels.simd.memory import get_pointer, load, store
from kdnn._kernels.simd.selection import select_key
from kdnn._kernels.simd.sorting import sort_by_id, sort_pairs


@kernel
def compress_lanes(values: np.ndarray, mask_bits: int, output: np.ndarray):
    memory.compress_store(output, 0, load(values, 0), mask_bits)
    return vector.count_bits(vector.to_bits(vector.from_bits(mask_bits)))


@kernel
def split_lanes(values: np.ndarray, mask_bits: int, output: np.ndarray):
    store(output, 0, memory.permute(memory.load_half(values, 0), memory.get_split_order(mask_bits)))


@kernel
def copy_lanes(values: np.ndarray, count: int, output: np.ndarray):
    store(output, 0, memory.load_first(values, 0, count, -1))
    memory.store_masked(output, 48, load(values, 0), (1 << min(count, 16)) - 1)
    memory.copy_values(get_pointer(values, 0), get_pointer(output, 96), count)


@kernel
def rearrange_lanes(values: np.ndarray, indices: np.ndarray, output: np.ndarray):
    store(output, 0, memory.gather(values, get_pointer(indices, 0), 2))
    store(output, 16, vector.shift_up(load(values, 0), 7))
    output[32] = vector.reduce_min(load(values, 0))
    output[33] = vector.reduce_max(load(values, 0))
    output[34] = vector.reduce_sum(load(values, 0))


@kernel
def apply_elementary_functions(values: np.ndarray, output: np.ndarray):
    for start in range(0, values.size, 16):
        x = load(values, start)
        store(output, start, elementary.compute_exp2(x * -60.0))
        store(output, start + values.size, elementary.compute_log2(x))
        store(output, start + 2 * values.size, elementary.compute_power(x, 2.5))
        store(output, start + 3 * values.size, elementary.compute_sine(x * (np.pi / 2)))
        store(output, start + 4 * values.size, elementary.compute_arcsine(x))


@kernel
def multiply_pairs(pairs: np.ndarray, output: np.ndarray):
    store(output, 0, add_pair_products(load(pairs, 0), pairs[16], load(output, 0)))


@kernel
def select_rank(keys: np.ndarray, size: int, rank: int, counts: np.ndarray):
    scratch = memory.allocate(np.float32, 2 * size)
    key, counts[0], counts[1] = select_key(get_pointer(keys, 0), size, rank, scratch, size)
    memory.free(scratch)
    return np.float64(key)


@kernel
def sort_keys(keys: np.ndarray, tiebreaks: np.ndarray, size: int):
    sort_pairs(get_pointer(keys, 0), get_pointer(tiebreaks, 0), size, np.float64, np.int64)


@kernel
def sort_ids(ids: np.ndarray, values: np.ndarray, size: int):
    sort_by_id(get_pointer(ids, 0), get_pointer(values, 0), size)


@parallel_kernel
def visit_items(start: int, stop: int, control: int, visits: np.ndarray, counters: np.ndarray):
    words = get_pointer(counters, 0)
    for item in range(start, stop):
        visits[item] += 1
        fetch_add(words, 0, 1)
        value = atomic_load(words, 1)
        while not compare_exchange(words, 1, value, value + 1):
            value = atomic_load(words, 1)
    return stop - start


@coarse_parallel_kernel
def allocate_in_task(start: int, stop: int, control: int, size: int):
    memory.free(memory.allocate(np.float64, size))
    return stop - start
