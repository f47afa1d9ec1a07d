import csv
import importlib.util
import io
import os
import shlex
import shutil
import signal
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from kdnn._search import nearest, small_calls
from kdnn._search.engines import selection, traversal

settings.register_profile(
    "kdnn", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("kdnn")

# Variants then share their compiled helper functions, which halves the time of a run with a cold cache.
os.environ.setdefault("KDNN_COMPILE_IN_PROCESS", "1")
# Without an NVIDIA driver, the kernels of kdnn.gpu run in Triton's interpreter.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
if not (importlib.util.find_spec("torch") and importlib.util.find_spec("triton")):
    collect_ignore = ["gpu"]
# A job that a shell starts in the background ignores Ctrl-C, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["traversal", "packet", "scan"])
def engine(request, monkeypatch):
    """Force one engine on every k-NN search that it supports. `test_engines.py` checks that each does its own work."""
    forced_engine = getattr(selection, f"{request.param.upper()}_ENGINE")
    searches = []

    def select_engine(search, algorithm):
        searches.append(search)
        is_usable = request.param == "scan" or forced_engine.is_supported(search)
        return forced_engine if is_usable else selection.TRAVERSAL_ENGINE

    monkeypatch.setattr(traversal, "MIN_PACKET_QUERY_COUNT", 1)
    monkeypatch.setattr(traversal, "_MAX_PACKET_AXES", 1000)
    monkeypatch.setattr(nearest, "select_engine", select_engine)
    monkeypatch.setattr(small_calls, "is_too_small_to_plan", lambda *arguments: False)
    yield request.param
    assert searches, "the forced engine was never selected"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.reader(io.StringIO(self.out)))

    def assert_rejected(self, *words):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def run_kdnn(tmp_path, monkeypatch, capfd):
    """Run a command in this process and in an empty directory. Keywords are files to write first, as NAME.csv."""
    from kdnn import cli
    from kdnn._kernels.compiler import compiler_process

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(cli, "gc", mock.Mock())
    monkeypatch.setattr(compiler_process, "_log_wait", lambda signature: None)

    def run_command(command, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setattr(sys, "argv", ["kdnn", *shlex.split(command)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code or 0, *capfd.readouterr())

    return run_command
