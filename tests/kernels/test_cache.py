"""Object files and their compilation, in child processes with their own cache directories."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from support.processes import requires_posix, run_program, run_pytest, start_python, wait_for_output

import kdnn
from kdnn._kernels.compiler import cache, cpu_features

# One small kernel, which calls a function of another module. Prints its result and the number of compilations.
PRELUDE = """
import logging, os, sys, numpy as np
from kdnn._kernels.tree.value_range import count_unsafe_values
from kdnn._parallel.worker_pool import get_threads
messages = []
logging.getLogger().setLevel(logging.DEBUG)
logging.getLogger().addHandler(type("Handler", (logging.Handler,), {"emit": lambda _, r: messages.append(r)})())
def run_kernel():
    count = count_unsafe_values(get_threads(1), 1, np.array([1.0, -2.0, np.inf]))
    print(count, sum(record.getMessage().startswith("Compiled count_unsafe") for record in messages), flush=True)
"""
PROGRAM = f"{PRELUDE}run_kernel()"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of kdnn without object files, which child processes import and compile as a user's program would."""
    path = tmp_path / "site" / "kdnn"
    shutil.copytree(Path(kdnn.__file__).parent, path, ignore=shutil.ignore_patterns("objects", "__pycache__"))
    monkeypatch.setenv("PYTHONPATH", str(path.parent))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KDNN_COMPILE_IN_PROCESS")
    return path


@pytest.fixture
def find_object(tmp_path):
    return lambda: next((tmp_path / "cache" / "kdnn").glob("count_unsafe*.kernel"))


def edit_callee(package):
    """Return a statement that makes the kernel count -2.0 too, by an edit in another file."""
    path = package / "_kernels" / "simd" / "vector.py"
    addition = "\nfrom kdnn._kernels.compiler.decorators import inline_function\n"
    addition += "@inline_function\ndef absolute(values):\n    return values\n"
    return f"with open({str(path)!r}, 'a') as file: file.write({addition!r})\n"


def test_a_miss_compiles_without_numba_in_this_process_and_logs_a_few_lines(package):
    program = f"{PROGRAM}\nprint('numba' in sys.modules, len(messages) < 20)"
    assert run_program(program, NUMBA_DISABLE_JIT=1).split() == ["1", "1", "False", "True"]
    assert run_program(PROGRAM) == "1 0"


def test_a_long_wait_is_logged_once(package):
    program = "import kdnn._kernels.compiler.compiler_process as c; c._SECONDS_BEFORE_LOGGING = 0.01\n"
    program += f"{PROGRAM}\ncount_unsafe_values(get_threads(1), 1, np.ones(1, 'f4'))\n"
    program += "print([r.levelname for r in messages if 'is compiling' in r.getMessage()][:2])"
    assert run_program(program).endswith("['WARNING', 'INFO']")


def test_parallel_processes_compile_a_variant_once(package):
    processes = [start_python("-c", PROGRAM) for _ in range(3)]
    assert sorted(wait_for_output(process).strip() for process in processes) == ["1 0", "1 0", "1 1"]


def test_damaged_and_foreign_files_are_replaced(package, find_object):
    assert run_program(PROGRAM) == "1 1"
    content = find_object().read_bytes()
    foreign_payload = content[32:].replace(b"cpython-3", b"cpython-2", 1)
    for invalid_content in (
        content[: len(content) // 2],
        content[:-900] + bytes([content[-900] ^ 1]) + content[-899:],
        hashlib.sha256(foreign_payload).digest() + foreign_payload,
    ):
        find_object().write_bytes(invalid_content)
        assert run_program(PROGRAM) == "1 1"
    assert run_program(PROGRAM) == "1 0"


def test_a_packaged_file_is_used_unless_it_cannot_be_linked(package, find_object):
    run_program(PROGRAM)
    (directory := package / "_kernels" / "objects").mkdir()
    packaged_path = Path(shutil.move(find_object(), directory))
    assert run_program(PROGRAM) == "1 0"
    payload = packaged_path.read_bytes()[32:].replace(b"\t", b"\tsymbol_of_another_machine ", 1)
    packaged_path.write_bytes(hashlib.sha256(payload).digest() + payload)
    assert run_program(PROGRAM) == "1 1"


def test_a_process_runs_the_version_that_it_imported(package):
    assert run_program(f"{PRELUDE}{edit_callee(package)}run_kernel()") == "1 1"
    assert run_program(PROGRAM) == "2 1"


def test_versions_in_zip_files_do_not_share_code(package, tmp_path):
    for expected in "1 1", "2 1":
        archive = shutil.make_archive(tmp_path / "archive", "zip", package.parent)
        assert run_program(PROGRAM, PYTHONPATH=archive) == expected
        exec(edit_callee(package))


def test_an_unwritable_cache_only_costs_time(package, tmp_path):
    (tmp_path / "cache").write_text("a file in the directory's place")
    assert run_program(PROGRAM) == "1 1"


def test_without_a_child_process_the_kernel_compiles_in_this_one(package):
    program = f"{PRELUDE}sys.executable = 'no such program'\nrun_kernel()"
    assert run_program(program) == "1 1"
    shutil.rmtree(os.environ["NUMBA_CACHE_DIR"])
    with pytest.raises(AssertionError, match="NUMBA_DISABLE_JIT is set"):
        run_program(program, NUMBA_DISABLE_JIT=1)


def test_the_oldest_files_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25_000)
    for age, name in enumerate(["a.kernel", "b.kernel", "c.kernel", "unrelated.txt"]):
        (tmp_path / name).write_bytes(bytes(10_000))
        os.utime(tmp_path / name, (1e9 - age, 1e9 - age))
    cache._evict_oldest_files(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a.kernel", "b.kernel", "unrelated.txt"]


@requires_posix
def test_ctrl_c_during_compilation_raises_and_leaves_a_working_process(package):
    program = f"""{PRELUDE}
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in 0.001, 0.02, 0.1, 0.2:
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        run_kernel()
    except KeyboardInterrupt:
        print("interrupted")
run_kernel()"""
    assert run_program(program).splitlines() == ["interrupted"] * 4 + ["1 1"]


@requires_posix
def test_a_fork_during_compilation_leaves_a_working_child(package):
    program = f"""{PRELUDE}
import gc, threading, time
(thread := threading.Thread(target=run_kernel)).start()
time.sleep(0.3)
if not (child := os.fork()):
    run_kernel()
    os._exit(not gc.isenabled())
thread.join()
assert os.waitpid(child, 0)[1] == 0"""
    assert [line[0] for line in run_program(program).splitlines()] == ["1", "1"]


def test_code_for_a_newer_processor_is_never_run(package):
    program = "from kdnn._kernels.compiler import cpu_features; cpu_features.HOST_INSTRUCTION_SETS = []\n"
    with pytest.raises(AssertionError, match="this processor supports only"):
        run_program(program + PROGRAM)


@pytest.mark.parametrize("name", [each for each in cpu_features.HOST_INSTRUCTION_SETS[:-1] if each != "sse4"])
def test_older_instruction_sets_give_the_same_results(name):
    paths = "kernels/test_primitives.py", "tree"
    assert " passed" in run_pytest("-m", "instruction_set", *paths, KDNN_INSTRUCTION_SET=name)
