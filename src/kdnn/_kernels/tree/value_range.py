"""Count the coordinates that are not finite, or whose squared differences could overflow or underflow."""

import numpy as np

from kdnn._kernels.compiler.decorators import inline_function
from kdnn._kernels.parallel.tasks import parallel_kernel
from kdnn._kernels.protocols import Pointer, Vector
from kdnn._kernels.simd.memory import get_item_size, get_pointer, load, load_first
from kdnn._kernels.simd.vector import WIDTH, absolute, convert, count_bits, to_bits

# Two different values that are each 0 or within this range differ by more than 2**-500, and by less than 2**481.
MIN_SAFE_MAGNITUDE, MAX_SAFE_MAGNITUDE = 2.0**-446, 2.0**480
VALUES_PER_ITEM = 1024


@inline_function
def is_in_safe_range(magnitudes: Vector) -> Vector:
    """False for NaN and infinity too. It takes a vector, a scalar or, in Python, an array."""
    return (magnitudes <= MAX_SAFE_MAGNITUDE) & ((magnitudes >= MIN_SAFE_MAGNITUDE) | (magnitudes == 0))


@inline_function
def count_unsafe_in_buffer(values: Pointer, size: int) -> int:
    count = 0
    for start in range(0, size, WIDTH):
        vector = load(values, start) if start + WIDTH <= size else load_first(values, start, size - start, 0)
        count += WIDTH - count_bits(to_bits(is_in_safe_range(absolute(convert(vector, np.float64)))))
    return count


@parallel_kernel
def count_unsafe_values(start: int, stop: int, control: int, values: np.ndarray) -> int:
    """An item is VALUES_PER_ITEM values."""
    offset = start * VALUES_PER_ITEM
    size = min(stop * VALUES_PER_ITEM, values.size) - offset
    # Every finite float32 is safe, and testing it needs no conversion.
    if get_item_size(values) == 4:
        nonfinite_lanes = 0
        for index in range(offset, offset + size - WIDTH + 1, WIDTH):
            nonfinite_lanes |= ~to_bits(absolute(load(values, index)) < np.inf)
        if not nonfinite_lanes & (2**WIDTH - 1):
            offset, size = offset + (size & -WIDTH), size & (WIDTH - 1)
    return count_unsafe_in_buffer(get_pointer(values, offset), size)
