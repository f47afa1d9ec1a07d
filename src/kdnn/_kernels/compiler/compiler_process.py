"""Compile a variant in a child process.

Ctrl-C and forks then never meet Numba or LLVM, and the user's Numba settings and log handlers do not affect kdnn.
"""

import logging
import os
import pickle
import subprocess
import sys
import time

from kdnn._kernels.compiler import cpu_features, loader
from kdnn._kernels.compiler.signatures import Signature
from kdnn._kernels.compiler.sources import SOURCES

IN_PROCESS_VARIABLE = "KDNN_COMPILE_IN_PROCESS"

_SECONDS_BEFORE_LOGGING = 1.0
_logger = logging.getLogger("kdnn")
_has_logged_wait = False
# Imports the kernels from the parent's snapshot, not from wherever kdnn is installed now.
_CHILD_PROGRAM = """
import os, pathlib, pickle, sys, tempfile
output = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
search_path, sources, request = pickle.load(sys.stdin.buffer)
with tempfile.TemporaryDirectory() as directory:
    for name, text in {**sources, "../__init__.py": b""}.items():
        path = pathlib.Path(directory, "kdnn", "_kernels", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    sys.path[:] = [directory, *search_path]
    from kdnn._kernels.compiler.pipeline import compile_object
    pickle.dump(compile_object(*request), output)
output.flush()
os._exit(0)
"""


def _log_wait(signature: Signature) -> None:
    """The first wait of a process is a warning, which Python prints by default. Later ones are informational."""
    global _has_logged_wait
    level, _has_logged_wait = logging.INFO if _has_logged_wait else logging.WARNING, True
    name = signature.kernel_name.partition(":")[2]
    _logger.log(level, "kdnn is compiling the kernel %s, which takes a few seconds. See `kdnn compile --help`.", name)


def _start_child() -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {cpu_features.INSTRUCTION_SET_VARIABLE: cpu_features.INSTRUCTION_SET, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-B", "-P", "-c", _CHILD_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )


def _compile_in_child(signature: Signature, entry_symbol: str) -> tuple[bytes, list[str]] | None:
    """Return None if the child cannot start or fails."""
    request = pickle.dumps((list(map(str, sys.path)), SOURCES, (*signature, entry_symbol)))
    try:
        process = loader.call_uninterrupted(_start_child)
    except OSError:
        return None
    with process:
        try:
            try:
                output = process.communicate(request, _SECONDS_BEFORE_LOGGING)[0]
            except subprocess.TimeoutExpired:
                _log_wait(signature)
                output = process.communicate()[0]
        finally:
            process.kill()
    return pickle.loads(output) if process.returncode == 0 and output else None


def compile_variant(signature: Signature, entry_symbol: str) -> tuple[bytes, list[str]]:
    """Return the object code and the external symbols that it needs."""
    is_in_process = bool(os.environ.get(IN_PROCESS_VARIABLE))
    start_time = time.perf_counter()
    can_start_child = sys.executable and not getattr(sys, "frozen", False)
    result = _compile_in_child(signature, entry_symbol) if can_start_child and not is_in_process else None
    if result is None:
        # Without a child, as at a process limit. If the kernel is at fault, this raises Numba's own error.
        if not is_in_process:
            _log_wait(signature)
        from kdnn._kernels.compiler.pipeline import compile_object

        result = loader.call_uninterrupted(lambda: compile_object(*signature, entry_symbol))
    _logger.debug("Compiled %s in %.2f s.", entry_symbol, time.perf_counter() - start_time)
    return result
