"""The Triton kernel of every search: one query in each lane, with a trail of bits for its stack.

A lane's bound is the (key, id) that a point must precede. For k-NN it is the last of K sorted pairs, which tuples keep
in registers. With USES_FILTER, distances are first measured in float32, and only the undecided ones in float64.
"""

import triton
import triton.language as tl

from kdnn.gpu._build_kernels import INF, NO_ID
from kdnn.gpu._distance import (
    accumulate_axes,
    compute_box_differences,
    compute_key,
    compute_key_bound,
    compute_point_differences,
    from_bits,
    to_distance,
)

NEAREST, COUNT, LIST = (tl.constexpr(index) for index in range(3))
MIN_KEY = tl.constexpr(-(2**63) + 1)

# Exceeds the relative error of a float32 distance over 16 axes, where nothing overflows or underflows.
_FILTER_MARGIN = tl.constexpr(2.0**-18)


@triton.jit
def _is_before(key, point_id, other_key, other_id):
    return (key < other_key) | ((key == other_key) & (point_id < other_id))


@triton.jit
def _is_any(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _find_lowest_bit(bits):
    return tl.maximum(((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, 0)


@triton.jit
def _measure_offsets(differences, METRIC: tl.constexpr, USES_FILTER: tl.constexpr):
    """Return the float32 estimate, or else the key."""
    return accumulate_axes(differences, METRIC) if USES_FILTER else compute_key(differences, METRIC)


@triton.jit
def _compute_cutoffs(key, USES_FILTER: tl.constexpr):
    """A measure below the first result certainly precedes `key`, and one above the second certainly does not."""
    if USES_FILTER:
        estimate = from_bits(tl.maximum(key, 0)).to(tl.float32)
        return estimate * (1 - _FILTER_MARGIN), estimate * (1 + _FILTER_MARGIN)
    else:
        return key, key


@triton.jit
def _pop_sibling(node, trail, is_popping):
    """Move to the deepest pending sibling. Bit i of `trail` marks one that is i levels up; node 0 means finished."""
    shift = _find_lowest_bit(trail)
    sibling = tl.where(trail == 0, 0, (node >> shift) ^ 1)
    return tl.where(is_popping, sibling, node), tl.where(is_popping, (trail >> shift) & -2, trail)


@triton.jit
def _descend_to_leaves(
    boxes, min_ids, first_leaf, query, exact_query, node, trail, is_resumed, bound_key, bound_id,
    D: tl.constexpr, METRIC: tl.constexpr, USES_FILTER: tl.constexpr,
):  # fmt: skip
    """Advance every lane to its next leaf, or to node 0. A resumed lane tests `node`, any other also its sibling."""
    low_cutoff, high_cutoff = _compute_cutoffs(bound_key, USES_FILTER)
    is_active = node > 0
    while _is_any(is_active):
        pair = tl.maximum(node & -2, 2)
        left = _measure_offsets(compute_box_differences(boxes, pair, query, D), METRIC, USES_FILTER)
        right = _measure_offsets(compute_box_differences(boxes, pair + 1, query, D), METRIC, USES_FILTER)
        goes_right = tl.where(is_resumed, (node & 1) == 1, right < left)
        is_sibling_pending = (tl.where(goes_right, left, right) <= high_cutoff).to(tl.int32)
        trail = tl.where(is_active & ~is_resumed, trail * 2 + is_sibling_pending, trail)
        child, measure = pair + goes_right.to(tl.int32), tl.where(goes_right, right, left)
        is_needed = measure <= high_cutoff
        # At the bound itself the smallest id decides, which keeps duplicate points from being visited.
        if _is_any(is_active & is_needed & (measure >= low_cutoff)):
            key = compute_key(compute_box_differences(boxes, child, exact_query, D), METRIC)
            is_needed = _is_before(key, tl.load(min_ids + child), bound_key, bound_id)
        is_resumed = is_active & ~is_needed
        goes_down = is_active & is_needed & (child < first_leaf)
        node = tl.where(is_active, tl.where(goes_down, child * 2, child), node)
        node, trail = _pop_sibling(node, trail, is_resumed)
        is_active = goes_down | (is_resumed & (node > 0))
    return node, trail


@triton.jit
def _insert_sorted(keys, ids, key, point_id, K: tl.constexpr):
    new_keys, new_ids = (), ()
    displaced_key, displaced_id = key, point_id
    for rank in tl.static_range(K):
        is_shifted = _is_before(key, point_id, keys[rank], ids[rank])
        new_keys = new_keys + (tl.where(is_shifted, displaced_key, keys[rank]),)
        new_ids = new_ids + (tl.where(is_shifted, displaced_id, ids[rank]),)
        displaced_key, displaced_id = tl.where(is_shifted, keys[rank], key), tl.where(is_shifted, ids[rank], point_id)
    return new_keys, new_ids


@triton.jit(
    do_not_specialize=["first_leaf", "point_count", "query_count", "radius_stride", "k", "first_rank", "rank_count"]
)
def search_tree(
    points, ids, boxes, min_ids, first_leaf, point_count,
    queries, rows, query_count, radii, radius_stride,
    distances, result_ids, result_keys, cursors, k, first_rank, rank_count,
    D: tl.constexpr, LEAF_SIZE: tl.constexpr, METRIC: tl.constexpr, USES_FILTER: tl.constexpr,
    MODE: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Search for `queries[rows]`, or if `queries` is None for each point among the others, with `rows` as their ids.

    NEAREST writes `rank_count` <= K columns of the k, from `first_rank` on. For k above K it takes several launches,
    and `result_keys` and `cursors` carry each row's last key and id from one to the next.
    COUNT writes each row's count to `cursors`. LIST writes its points from there on, unordered, with their keys.
    """
    positions = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), query_count - 1)
    is_query = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK) < query_count
    row = tl.load(rows + positions).to(tl.int64)
    query, exact_query = (), ()
    for axis in tl.static_range(D):
        values = tl.load(points + positions * D + axis) if queries is None else tl.load(queries + row * D + axis)
        exact_query = exact_query + (values.to(tl.float64),)
        query = query + (values if USES_FILTER else values.to(tl.float64),)
    radius = tl.load(radii + row * radius_stride)
    initial_key, min_key = compute_key_bound(radius, METRIC), tl.full([BLOCK], MIN_KEY, tl.int64)
    # Unused ranks come first, so that the last is always the bound.
    best_keys, best_ids = (), ()
    for rank in tl.static_range(K):
        best_keys = best_keys + (tl.where(rank < K - rank_count, min_key, initial_key),)
        best_ids = best_ids + (tl.full([BLOCK], NO_ID, tl.int32),)
    previous_key, cursor = min_key, tl.zeros([BLOCK], tl.int64)
    if MODE != COUNT and cursors is not None:
        cursor = tl.load(cursors + row)
        if MODE == NEAREST:
            previous_key = tl.load(result_keys + row)
    previous_cutoff, _ = _compute_cutoffs(previous_key, USES_FILTER)
    node, trail = tl.where(is_query & (radius >= 0), 2, 0), tl.zeros([BLOCK], tl.int32)
    is_resumed = node < 0
    while _is_any(node > 0):
        node, trail = _descend_to_leaves(
            boxes, min_ids, first_leaf, query, exact_query, node, trail, is_resumed, best_keys[K - 1], best_ids[K - 1],
            D, METRIC, USES_FILTER,
        )  # fmt: skip
        start = tl.maximum(node - first_leaf, 0).to(tl.int64) * LEAF_SIZE
        _, cutoff = _compute_cutoffs(best_keys[K - 1], USES_FILTER)
        candidates = tl.zeros([BLOCK], tl.int32)
        for offset in tl.range(LEAF_SIZE, loop_unroll_factor=4 if D <= 4 else 1):
            measure = _measure_offsets(compute_point_differences(points, start + offset, query, D), METRIC, USES_FILTER)
            candidates |= ((measure <= cutoff) & (measure >= previous_cutoff)).to(tl.int32) << offset
        candidates = tl.where(node > 0, candidates, 0)
        # Each lane takes its own next candidate, so the slow part runs once for each of the fullest lane's.
        while _is_any(candidates != 0):
            position = start + _find_lowest_bit(candidates)
            key, point_id = (
                compute_key(compute_point_differences(points, position, exact_query, D), METRIC),
                tl.load(ids + position),
            )
            is_valid = (candidates != 0) & (point_id != NO_ID)
            candidates &= candidates - 1
            if MODE == NEAREST:
                if queries is None:
                    is_valid &= point_id != row
                if cursors is not None:
                    is_valid &= _is_before(previous_key, cursor, key, point_id)
                key, point_id = tl.where(is_valid, key, initial_key), tl.where(is_valid, point_id, NO_ID)
                best_keys, best_ids = _insert_sorted(best_keys, best_ids, key, point_id, K)
            else:
                distance = to_distance(key, METRIC)
                is_valid &= distance <= radius
                if MODE == LIST:
                    tl.store(distances + cursor, distance, mask=is_valid)
                    tl.store(result_ids + cursor, point_id.to(tl.int64), mask=is_valid)
                    tl.store(result_keys + cursor, key, mask=is_valid)
                cursor += is_valid.to(tl.int64)
        is_resumed = node > 0
        node, trail = _pop_sibling(node, trail, is_resumed)
    if MODE == COUNT:
        tl.store(cursors + row, cursor, mask=is_query)
    elif MODE == NEAREST:
        for rank in tl.static_range(K):
            distance = to_distance(best_keys[rank], METRIC)
            is_found = (best_ids[rank] != NO_ID) & (distance <= radius)
            offsets = row * k + (first_rank + rank - K + rank_count)
            is_stored = is_query & (offsets >= row * k + first_rank)
            tl.store(distances + offsets, tl.where(is_found, distance, INF), mask=is_stored)
            tl.store(result_ids + offsets, tl.where(is_found, best_ids[rank], point_count).to(tl.int64), mask=is_stored)
        if cursors is not None:
            tl.store(result_keys + row, best_keys[K - 1], mask=is_query)
            tl.store(cursors + row, best_ids[K - 1].to(tl.int64), mask=is_query)
