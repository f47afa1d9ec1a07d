"""Run Python programs in child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parents[1]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def start_python(*arguments, **environment):
    """Standard error goes to standard output."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=TEST_DIRECTORY,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def wait_for_output(process, timeout=900):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_program(program, *arguments, **environment):
    """Return the output of `program`, without warnings or kdnn's log."""
    prelude = "import logging; logging.getLogger('kdnn').addHandler(logging.NullHandler())\n"
    return wait_for_output(start_python("-W", "ignore", "-c", prelude + program, *arguments, **environment)).strip()


def run_pytest(*arguments, **environment):
    return wait_for_output(start_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **environment))
