import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import oracle
from support.processes import run_program

import kdnn
from kdnn.gpu import KDTree, _tree

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
# The interpreter takes about a second for each search.
POINT_COUNT = 3000 if HAS_GPU else 120
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def assert_identical(actual, expected):
    if isinstance(expected, kdnn.Neighborhoods):
        actual, expected = (vars(each).values() for each in (actual, expected))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert type(actual_array) is type(expected_array)
        assert_array_equal(actual_array, expected_array, strict=True)


@pytest.mark.parametrize(("case", "kind"), list(enumerate(sorted(oracle.KINDS))))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_searches_match_brute_force(case, kind, dtype):
    rng = np.random.default_rng([case, dtype().itemsize])
    column_count, p, k = (
        rng.choice([1, 2, 3, 3, 16 if case % 4 == 0 else 5]),
        rng.choice([1, 2, 2, np.inf]),
        rng.choice([1, 3, 7]),
    )
    points = oracle.KINDS[kind](rng, POINT_COUNT, column_count).astype(dtype)
    queries = np.vstack([oracle.KINDS[kind](rng, 40, column_count).astype(dtype), points[::9]])
    tree, expected = KDTree(points), oracle.query_nearest(points, queries, k, p)
    oracle.assert_same(tree.query(queries, k, p), expected)
    radii = expected[0][:, -1]
    assert_identical(tree.query_within(queries, radii, p), kdnn.KDTree(points).query_within(queries, radii, p))


@pytest.mark.parametrize("k", [12, 33, 256 if HAS_GPU else 70])
def test_large_k_with_ties_and_padding(rng, k):
    points = rng.integers(0, 4, (POINT_COUNT // 2, 2)).astype(np.float32)
    oracle.assert_same(KDTree(points).query_self(k), oracle.query_nearest(points, points, k, exclude_self=True))


@pytest.mark.parametrize("upper_bound", [-1, 0, 1, 2**0.5, np.nextafter(2**0.5, 2)])
def test_the_upper_bound_is_exclusive(rng, upper_bound):
    points = rng.integers(0, 9, (40, 2)).astype(np.float32)
    expected = oracle.query_nearest(points, points, 4, upper_bound=upper_bound)
    oracle.assert_same(KDTree(points).query(points, 4, distance_upper_bound=upper_bound), expected)


@pytest.mark.parametrize("p", [1, 2])
def test_extreme_coordinates_give_the_cpu_result(rng, p):
    points = rng.integers(-3, 4, (40, 2)) * rng.choice([5e-324, 1e-170, 1e-151, 1, 1e154, 5e307], (40, 1))
    actual, expected = KDTree(points), kdnn.KDTree(points)
    assert_identical(actual.query(points / 2, [1, 5, 32], p), expected.query(points / 2, [1, 5, 32], p=p))
    radii = np.abs(points).max(axis=1)
    assert_identical(actual.query_within(points, radii, p), expected.query_within(points, radii, p))


@pytest.mark.parametrize("points", [np.zeros((0, 2)), [[1, 2]], np.arange(32, dtype=np.int16).reshape(16, 2)[::-1]])
def test_shapes_and_types_equal_the_cpu_tree(points):
    actual, expected = KDTree(points), kdnn.KDTree(points)
    for x, k in ([1, 2], 1), ([1.5, 2], 2), (np.ones((2, 3, 2), np.float32), [2]), (np.zeros((0, 2)), 1):
        assert_identical(actual.query(x, k), expected.query(x, k))
        assert_identical(actual.query_within(x, 9, by_id=True), expected.query_within(x, 9, by_id=True))
    assert_identical(actual.query_self(1), expected.query_self(1))
    assert_identical(actual.query_within([[0, 0]] * 2, [-1, np.inf]), expected.query_within([[0, 0]] * 2, [-1, np.inf]))


class DlpackArray:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize(
    "convert", [lambda t: t.requires_grad_(), DlpackArray, lambda t: t.bfloat16(), lambda t: t.long()]
)
def test_tensors_stay_on_their_device(convert):
    points = torch.tensor([[0.0, 3, 9], [0, 4, 12]], device=DEVICE).T
    tree = KDTree(convert(points.clone()))
    lists = tree.query_within(convert(points.clone()), torch.tensor([5.0, 0, 10], device=DEVICE))
    results = [*tree.query(convert(points.clone()), [2]), *tree.query_self(1), lists.ids, lists[2]]
    assert {result.device for result in results} == {DEVICE}
    assert [result.flatten().tolist() for result in results] == [*[[5, 5, 10], [1, 0, 1]] * 2, [0, 1, 1, 2, 1], [2, 1]]


def test_batches_give_the_same_results_and_rows_in_errors(monkeypatch, rng):
    monkeypatch.setattr(_tree, "_MAX_BATCH_LENGTH", 7)
    points = rng.random((20, 2))
    actual, expected = KDTree(points), kdnn.KDTree(points)
    assert_identical(actual.query(points, 2), expected.query(points, 2))
    assert_identical(actual.query_within(points, points[:, 0]), expected.query_within(points, points[:, 0]))
    with pytest.raises(ValueError, match="row 20 has nan in column 1"):
        actual.query(np.vstack([points, [0, np.nan]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda cls: cls([[0, np.inf]]),
        lambda cls: cls([1, 2]),
        lambda cls: cls([[1j]]),
        lambda cls: cls([[2**53 + 1]]),
        lambda cls: cls([[0, 1]]).query([0]),
        lambda cls: cls([[0]]).query([0], 0),
        lambda cls: cls([[0]]).query([0], p=0.5),
        lambda cls: cls([[0]]).query_within([0], np.nan),
        lambda cls: cls([[0]]).query_within([[0]] * 2, [1, 2, 3]),
    ],
)
def test_errors_equal_the_cpu_tree(call):
    with pytest.raises((TypeError, ValueError)) as expected:
        call(kdnn.KDTree)
    with pytest.raises(expected.type) as actual:
        call(KDTree)
    assert str(actual.value) == str(expected.value)


def test_limits_name_the_cpu_tree():
    for call in (
        lambda: KDTree(np.zeros((1, 17))),
        lambda: KDTree([[0]]).query([0], 1025),
        lambda: KDTree([[0]]).query([0], p=3),
    ):
        with pytest.raises(ValueError, match=r"kdnn\.KDTree"):
            call()
    program = "import sys, kdnn; kdnn.KDTree; assert 'torch' not in sys.modules\n{}\n"
    program += "try: kdnn.gpu.KDTree([[0]])\nexcept Exception as e: print(e)"
    assert "finds none. Use kdnn.KDTree" in run_program(program.format(""), TRITON_INTERPRET=0, CUDA_VISIBLE_DEVICES="")
    output = run_program(program.format("sys.modules['torch'] = None"))
    assert '".[gpu]"' in output and "kdnn.KDTree" in output


@pytest.mark.parametrize("kind", ["outliers", "tight clusters", "many magnitudes"])
def test_leaves_stay_small_among_outliers_and_clusters(rng, kind):
    points = oracle.KINDS[kind](rng, 4000, 3)
    boxes = KDTree(points)._index.boxes[256 : 256 + 250].cpu().numpy()
    leaf_points = KDTree(points)._index.points[:4000:16].cpu().numpy()
    neighbor_distances = kdnn.KDTree(points).query(leaf_points, [16])[0][:, 0]
    assert np.median((-boxes[:, 3:] - boxes[:, :3]).max(axis=1) / neighbor_distances) < 4


def test_duplicates_are_pruned_by_id():
    """Without pruning, the interpreter would take minutes to visit every leaf."""
    points = np.ones((10**7 if HAS_GPU else 40_000, 1), np.float32)
    assert_array_equal(KDTree(points).query(points[:99] + 1, 3)[1], [[0, 1, 2]] * 99)


@requires_gpu
@pytest.mark.parametrize("kind", sorted(oracle.KINDS))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_clouds_give_the_cpu_result(rng, kind, dtype):
    points, queries = (oracle.KINDS[kind](rng, count, 3).astype(dtype) for count in (300_000, 50_000))
    assert_identical(KDTree(points).query(queries, 10), kdnn.KDTree(points).query(queries, 10))


@requires_gpu
def test_a_tree_can_be_searched_on_another_stream_and_a_huge_result_is_rejected():
    points = torch.rand((10**6, 3), device=DEVICE)
    tree = KDTree(points)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert not tree.query(points)[0].any()
    with pytest.raises(MemoryError, match=r"kdnn\.KDTree"):
        tree.query(points[:1].expand(10**8, 3), 1000)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_fused_arithmetic(capability):
    output = run_program(
        "from support import gpu_compilation; gpu_compilation.compile_kernels()", capability, TRITON_INTERPRET=0
    )
    assert output.split() == [
        "compute_hilbert_keys",
        "compute_statistics",
        "mark_crowded_cells",
        "merge_levels",
        "pack_leaves",
        "search_tree",
    ]
