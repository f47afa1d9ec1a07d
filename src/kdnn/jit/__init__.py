"""Importing this module lets a `kdnn.KDTree` be passed to a function compiled with `numba.njit`, `prange` included.

There the tree has the attributes `n` and `m`, a `len`, and these methods for one query `x`, an array or a tuple:

- `query(x, k=1, eps=0, p=2, distance_upper_bound=inf)` returns the arrays `(distances, ids)`, of length k.
- `query_within(x, r, p=2)` returns the arrays `(distances, ids)`, nearest first.
- `query_into(x, distances, ids, p=2, distance_upper_bound=inf)` fills two arrays, whose length is k.
- `query_within_into(x, r, distances, ids, p=2)` returns the number of points, and writes them if they all fit.

The last two allocate nothing for up to 500 neighbors. A call sees the tree as it was when the call began.

Examples
--------
>>> import numba
>>> import kdnn.jit
>>> @numba.njit
... def find_nearest(tree, x):
...     return tree.query(x, 2)[1]
>>> find_nearest(kdnn.KDTree([[0, 0], [5, 5], [1, 1]]), (4.0, 4.0))
array([1, 2])
"""

from kdnn.jit import _methods  # noqa: F401

__all__: list[str] = []
