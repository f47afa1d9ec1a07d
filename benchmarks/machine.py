"""The hardware and the versions."""

import os
import platform
import textwrap
from importlib import metadata
from pathlib import Path

from llvmlite import binding

from benchmarks.report import Results
from kdnn._kernels.compiler.cpu_features import INSTRUCTION_SET

_PACKAGES = "numpy scipy scikit-learn pykdtree napf flannrust vesin faiss-cpu scikit-learn-intelex pandas dask"


def describe_machine(packages: str = _PACKAGES) -> str:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in packages.split() if name in installed)
    processor = f"{os.process_cpu_count()} logical cores ({binding.get_host_cpu_name()}, {INSTRUCTION_SET})"
    text = f"{processor}, {platform.system()}, Python {platform.python_version()}; {versions}."
    return textwrap.fill(text, 120, break_on_hyphens=False)


def run_section(directory: Path | None) -> Results:
    yield "machine", describe_machine()
