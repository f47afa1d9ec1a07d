"""Ctrl-C, forks, threads and thread counts."""

import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.processes import requires_posix, run_program

from kdnn import KDTree
from kdnn._parallel import thread_count
from kdnn._utils import cgroups, memory


@pytest.fixture
def set_alarm():
    """Return a function that makes `handler` run after some seconds."""
    previous_handler = signal.getsignal(signal.SIGALRM)

    def start_timer(seconds, handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    yield start_timer
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous_handler)


@requires_posix
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "search",
    [
        lambda tree, queries: tree.query(queries, p=3),
        lambda tree, queries: tree.query(queries, algorithm="scan"),
        lambda tree, queries: tree.query(queries, algorithm="tree"),
        lambda tree, queries: tree.query_ball_point(queries, 2, return_length=True),
    ],
    ids=["traversal", "scan", "packets", "radius"],
)
def test_ctrl_c_stops_a_search_that_would_take_many_minutes(set_alarm, rng, search, workers):
    points = rng.random((400_000, 40), np.float32)
    search(KDTree(points[:3000]), points[:200])
    tree = KDTree(points, workers=workers)
    set_alarm(0.7, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        search(tree, 1 - points)
    assert_array_equal(tree.query(points[:200])[1], np.arange(200))


@requires_posix
@pytest.mark.parametrize("workers", [1, 3])
def test_ctrl_c_during_a_rebuild_leaves_the_tree_as_it_was(set_alarm, rng, workers):
    points = rng.random((6_000_000, 2))
    tree = KDTree(points[:2999], workers=workers)
    tree.insert(points[2999])
    set_alarm(0.05, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tree.insert(points)
    assert tree.insert(points[0]) == 3000
    assert_array_equal(tree.query(points[:3000])[1], np.arange(3000))


@requires_posix
def test_a_signal_handler_can_query_but_not_update_the_tree_that_it_interrupts(set_alarm, rng):
    points = rng.random((100_000, 30))
    tree, nested_ids = KDTree(points, workers=2), []
    tree.query(points[:9], p=3), tree.query(points[:300])

    def use_tree(signal_number, frame):
        nested_ids.extend(tree.query(points[:300])[1])
        tree.insert(points[0])

    set_alarm(0.1, use_tree)
    with pytest.raises(RuntimeError, match="signal handler"):
        tree.query(1 - points, p=3)
    assert nested_ids == list(range(300)) and len(tree) == len(points)


@requires_posix
def test_a_forked_child_can_query_and_update_while_the_parent_is_busy():
    program = """
import os, threading, numpy as np, kdnn
points = np.random.default_rng(0).random((100_000, 3))
tree, is_finished = kdnn.KDTree(points, workers=2), []
tree.remove(tree.insert(points[0])); tree.query(points)
def use_tree():
    while not is_finished:
        tree.query(points); tree.remove(tree.insert(points[:9] + 1))
thread = threading.Thread(target=use_tree); thread.start()
for _ in range(5):
    if not (child := os.fork()):
        tree.insert([2, 2, 2])
        os._exit(int((tree.query(points)[1] != np.arange(len(points))).any()))
    print(os.waitpid(child, 0)[1], end="")
is_finished.append(True)
"""
    assert run_program(program) == "00000"


def test_joblib_workers_accept_memory_mapped_input(rng):
    points = rng.random((20_000, 3))
    search = joblib.delayed(lambda tree, x: (KDTree(x).query(x)[1], tree.query(x)[1], isinstance(x, np.memmap)))
    for built_ids, copied_ids, is_mapped in joblib.Parallel(2, max_nbytes=1000)(
        search(KDTree(points), points) for _ in range(2)
    ):
        assert is_mapped
        assert_array_equal([built_ids, copied_ids], [np.arange(20_000)] * 2)


def test_queries_see_whole_inserts_only(rng):
    tree, is_finished = KDTree(rng.random((5000, 2))), threading.Event()

    def collect_counts():
        counts = set()
        while not is_finished.is_set():
            batch_counts = tree.query_ball_point(np.zeros((300, 2)), 2, return_length=True, workers=2)
            assert len(set(batch_counts)) == 1
            counts |= {batch_counts[0], len(tree.query_box([0, 0], [1, 1])), len(tree)}
        return counts

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(collect_counts) for _ in range(2)]
        try:
            for _ in range(150):
                tree.insert(rng.random((50, 2)))
                tree.query_within([[0, 0], [1, 1]], 0.1)
        finally:
            is_finished.set()
    assert {count % 50 for future in futures for count in future.result()} == {0}


def test_callers_that_compete_for_the_pool_get_the_serial_results(rng):
    points = rng.random((70_000, 3))

    def search_points(workers):
        tree = KDTree(points, workers=workers)
        return (
            tree.query(points[::9], 3),
            tree.query_pairs(0.02, output_type="ndarray"),
            tree.query_within(points[::50], 0.03).ids,
        )

    expected = search_points(1)
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(search_points, [2, 3, 7, 40] * 6):
            np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(("workers", "expected_count"), [(1, 0), (3, 2)])
def test_one_pool_serves_every_kind_of_work(workers, expected_count):
    program = f"""
import threading, numpy as np, kdnn
from kdnn._parallel.worker_pool import count_started_workers
points = np.random.default_rng(0).random((50_000, 6))
tree = kdnn.KDTree(points, workers={workers})
tree.query(points), tree.query(points[:500], algorithm="scan"), tree.query_within(points, 0.1), tree.query_pairs(0.1)
print(count_started_workers(), threading.active_count())
"""
    assert run_program(program) == f"{expected_count} 1"


def test_omp_num_threads_caps_the_default(monkeypatch):
    monkeypatch.setattr(thread_count, "count_usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [thread_count.resolve_thread_count(workers) for workers in (None, -1, 5)] == [3, 8, 5]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/parent/child",
            {
                "parent/cpu.max": "50000 100000",
                "parent/memory.max": "256000000",
                "parent/memory.current": "200000000",
                "parent/memory.stat": "anon 5\ninactive_file 30000000\nactive_file 14000000",
                "parent/child/cpu.max": "max 100000",
                "parent/child/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/outside\n2:cpu,cpuacct:/docker/outside\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "256000000",
                "memory/memory.usage_in_bytes": "200000000",
                "memory/memory.stat": "total_inactive_file 30000000\ntotal_active_file 14000000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_a_container_are_respected(tmp_path, monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT_POINT", tmp_path)
    assert (thread_count.count_usable_cores.__wrapped__(), memory.get_available_memory()) == (1, 100e6)
    with pytest.raises(MemoryError, match=r"needs 0\.16 GB, and 0\.10 GB is free"):
        KDTree([[0.0]]).query(np.zeros((10_000, 1)), 1000)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "absent")
    assert cgroups.read_cpu_limit() == cgroups.read_available_memory() == math.inf
