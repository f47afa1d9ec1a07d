"""Integer ranges."""

from collections.abc import Iterator


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def iterate_slices(count: int, length: int, growth_factor: int = 1) -> Iterator[slice]:
    """Cover `range(count)`. The first slice has `length` items, and each next one `growth_factor` times as many."""
    start = 0
    while start < count:
        yield slice(start, min(start + length, count))
        start += length
        length *= growth_factor
