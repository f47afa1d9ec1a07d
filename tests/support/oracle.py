"""Brute force in NumPy, and point clouds to test it on. Nothing here comes from kdnn."""

import math

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal


def iterate_axis_distances(points, queries, boxsize=None):
    points, queries = np.asarray(points, float), np.asarray(queries, float)
    for axis, length in enumerate(np.broadcast_to(0 if boxsize is None else boxsize, points.shape[1])):
        if length:
            axis_distance = np.abs(queries[:, axis, None] % length % length - points[:, axis])
            yield np.minimum(axis_distance, length - axis_distance)
        else:
            yield np.abs(queries[:, axis, None] - points[:, axis])


def compute_distances(points, queries, p=2, boxsize=None):
    # Axis by axis: ndarray.sum adds pairwise, and rounds differently.
    total = np.zeros((len(queries), len(points)))
    for axis_distance in iterate_axis_distances(points, queries, boxsize):
        total = (
            np.maximum(total, axis_distance)
            if p == np.inf
            else total + (axis_distance * axis_distance if p == 2 else axis_distance**p)
        )
    return total, np.sqrt(total) if p == 2 else total if p in (1, np.inf) else total ** (1 / p)


def query_nearest(points, queries, k, p=2, boxsize=None, mask=None, upper_bound=np.inf, exclude_self=False):
    reduced, distances = compute_distances(points, queries, p, boxsize)
    is_excluded = (distances >= upper_bound) | (False if mask is None else ~mask)
    if exclude_self:
        np.fill_diagonal(is_excluded, True)
    reduced, distances = (
        np.pad(np.where(is_excluded, np.inf, each), ((0, 0), (0, k)), constant_values=np.inf)
        for each in (reduced, distances)
    )
    ids = np.argsort(reduced, axis=1, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, ids, axis=1)
    return distances, np.where(distances < np.inf, ids, len(points))


def query_within(points, queries, radii, p=2, boxsize=None, mask=None):
    """Return the ids and distances for each query, nearest first."""
    reduced, distances = compute_distances(points, queries, p, boxsize)
    is_inside = (distances <= np.reshape(radii, (-1, 1))) & (True if mask is None else mask)
    order = np.argsort(reduced, axis=1, kind="stable")
    lists = [ids[row_mask[ids]] for ids, row_mask in zip(order, is_inside, strict=True)]
    return [(ids, row[ids]) for ids, row in zip(lists, distances, strict=True)]


def assert_same(actual, expected):
    assert_array_equal(np.reshape(actual[1], expected[1].shape), expected[1])
    assert_array_equal(np.reshape(actual[0], expected[0].shape), expected[0])


def _make_outliers(rng, n, d):
    points = rng.random((n, d))
    points[rng.random(n) < 3 / max(n, 1)] *= 1e25
    return points


KINDS = {
    "uniform": lambda rng, n, d: rng.random((n, d)),
    "lattice": lambda rng, n, d: rng.integers(0, 4, (n, d)).astype(float),
    "decimal grid": lambda rng, n, d: 6e5 + rng.integers(0, 30, (n, d)) / 100,
    "identical": lambda rng, n, d: np.ones((n, d)),
    "large offset": lambda rng, n, d: 1e9 + rng.normal(size=(n, d)),
    "tight clusters": lambda rng, n, d: 1e6 * rng.integers(0, 3, (n, 1)) + 1e-4 * rng.random((n, d)),
    "outliers": _make_outliers,
    "mixed scales": lambda rng, n, d: rng.random((n, d)) * 10.0 ** (np.arange(d) % 5 * 6 - 12),
    "tiny": lambda rng, n, d: 1e-30 * (1 + rng.random((n, d))),
    "many magnitudes": lambda rng, n, d: 2.0 ** rng.integers(-100, 100, (n, 1)) * (1 + rng.random((n, d))),
    "sorted line": lambda rng, n, d: np.sort(rng.random((n, 1)), axis=0).repeat(d, axis=1),
}


@st.composite
def draw_clouds(draw, sizes=(0, 1, 15, 17, 256, 300, 1500), dimensions=(1, 2, 3, 5, 17, 70), dtypes=("f4", "f8")):
    """Return points, queries from the same distribution with some of the points among them, and a generator."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    make_points = KINDS[draw(st.sampled_from(sorted(KINDS)))]
    n, d = draw(st.sampled_from(sizes)), draw(st.sampled_from(dimensions))
    points = make_points(rng, n, d).astype(draw(st.sampled_from(dtypes)))
    return points, np.concatenate([make_points(rng, draw(st.sampled_from([1, 7, 150])), d), points[::40]]), rng


exact_ps = st.sampled_from([2, 2, 1, np.inf])


def compute_exact_distances(points, queries):
    """Return the p=2 distance of each pair, extreme coordinates included, and whether it is a plain sum."""
    with np.errstate(all="ignore"):
        sums = compute_distances(points, queries)[0]
        is_plain = (sums >= 2.0**-1000) & (sums < np.inf)
        differences = np.asarray(queries, float)[:, None] - np.asarray(points, float)
    # math.hypot neither overflows nor underflows, and is correct to an ulp.
    scaled = np.array([[math.hypot(*each) for each in row] for row in differences])
    return np.where(is_plain, np.sqrt(sums), scaled), is_plain
