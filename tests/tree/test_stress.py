"""Thread limits, interrupts, floating-point modes and container limits. These use the public interface only."""

import platform
import shutil
import subprocess

import pytest
from support.processes import requires_linux, requires_posix, run_program

THREAD_LIMIT_PROGRAM = """
import os, resource, threading, numpy as np, psutil, kdnn
rng = np.random.default_rng(0)
tree, queries = kdnn.KDTree(rng.random((50_000, 3)), workers=1), rng.random((600, 3))
expected, mismatches, start = tree.query(queries, 200, workers=2)[1], [], threading.Event()
def run_queries():
    start.wait()
    for _ in range(334):
        ids = tree.query(queries, 200, workers=4)[1]
        mismatches.append(not np.array_equal(ids, expected))
        ids[:] = -1  # A reused buffer must not hold the right result by accident.
threads = [threading.Thread(target=run_queries) for _ in range(3)]
for thread in threads:
    thread.start()
process = psutil.Process()
initial_bytes = process.memory_info().rss
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
if os.getuid() == 0:
    os.setuid(65534)  # The limit does not apply to root.
start.set()
for thread in threads:
    thread.join()
print(sum(mismatches), len(mismatches), process.memory_info().rss - initial_bytes < 100e6)
"""

INTERRUPT_PROGRAM = """
import faulthandler, random, signal, threading, numpy as np, kdnn
points = np.random.default_rng(0).random((20_000, 3))
tree, extra_points = kdnn.KDTree(points, workers=2), points[:40] + 2
def update_tree():
    if len(tree) > len(points):
        tree.remove(tree.ids[len(points):])
    tree.insert(extra_points)
calls = [
    lambda: tree.query(points[0]),
    lambda: tree.query(points[:120], 200),
    lambda: tree.query_within(points[:700], 0.03),
    update_tree,
]
def check_tree():
    for call in calls:
        call()
    assert (tree.query(points)[1] == np.arange(len(points))).all()
    checks.append(len(tree))
checks = []
check_tree(), check_tree()
random.seed(0)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in calls:
    for _ in range(2500):
        faulthandler.dump_traceback_later(30, exit=True)
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
            while True:
                call()
        except KeyboardInterrupt:
            pass
        assert len(tree) - len(points) in (0, len(extra_points)), "an update was half done"
    thread = threading.Thread(target=check_tree)
    thread.start()
    thread.join()
print(len(checks))
"""

INTERRUPTED_REMOVAL_PROGRAM = """
import signal, time, numpy as np, kdnn
points = np.random.default_rng(0).random((600_000, 3))
ids, lost_count, interrupt_count = np.random.default_rng(1).permutation(len(points))[:90_000], 0, 0
signal.signal(signal.SIGALRM, signal.default_int_handler)
kdnn.KDTree(points[:1000]).insert(points[0])
for share in [None, None, *np.linspace(0.3, 0.9, 10)]:
    tree = kdnn.KDTree(points)
    tree.points(0)
    start_time, is_returned = time.perf_counter(), []
    try:
        signal.setitimer(signal.ITIMER_REAL, share * duration if share else 0)
        is_returned.append(tree.remove(ids))
        signal.setitimer(signal.ITIMER_REAL, 0)
        duration = duration if share else time.perf_counter() - start_time
    except KeyboardInterrupt:
        interrupt_count += not is_returned
        lost_count += not is_returned and not np.array_equal(tree.data, points)
print(interrupt_count > 0, lost_count)
"""

FLUSH_TO_ZERO_PROGRAM = """
import ctypes, faulthandler, sys, kdnn
tree = kdnn.KDTree([[1.0, 2], [1, 2], [3, 4]])
def search_tree():
    return tree.query_ball_point([1, 2], 0), tree.query_pairs(0), tree.count_neighbors(tree, [0, 1e-200]).tolist(), \\
        tree.query([1, 2], 2, distance_upper_bound=0)[1].tolist()
expected = search_tree()
ctypes.CDLL(sys.argv[1])
assert sys.float_info.min / 2 == 0
faulthandler.dump_traceback_later(20, exit=True)
print(search_tree() == expected, expected)
"""
FLUSH_TO_ZERO_SOURCE = """
#include <xmmintrin.h>
__attribute__((constructor)) static void flush(void) { _mm_setcsr(_mm_getcsr() | 0x8040); }
"""

ADDRESS_LIMIT_PROGRAM = """
import resource, numpy as np, psutil, kdnn
points = np.zeros((4000, 1))
tree = kdnn.KDTree(points, workers=1)
tree.query(points, 20)
limit = psutil.Process().memory_info().vms + 200_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    tree.query(points, 4000)
except MemoryError as error:
    print(error)
"""


@requires_linux
def test_results_are_right_at_the_thread_limit():
    assert run_program(THREAD_LIMIT_PROGRAM) == "0 1002 True"


@requires_posix
def test_ten_thousand_interrupts_leave_the_tree_usable_from_any_thread():
    assert run_program(INTERRUPT_PROGRAM) == "6"


@requires_posix
def test_an_interrupted_removal_removes_nothing():
    assert run_program(INTERRUPTED_REMOVAL_PROGRAM) == "True 0"


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cc"), reason="needs a C compiler for x86-64")
def test_radius_zero_works_when_subnormals_are_flushed(tmp_path):
    library_path = tmp_path / "flush.so"
    subprocess.run(
        ["cc", "-xc", "-shared", "-fPIC", "-", "-o", library_path], input=FLUSH_TO_ZERO_SOURCE.encode(), check=True
    )
    assert run_program(FLUSH_TO_ZERO_PROGRAM, library_path) == "True ([0, 1], {(0, 1)}, [5, 5], [3, 3])"


@requires_linux
def test_the_memory_check_respects_an_address_space_limit():
    assert "needs 0.26 GB, and 0.20 GB is free" in run_program(ADDRESS_LIMIT_PROGRAM)
