"""The build hook that puts compiled kernels in a wheel. If it fails, the wheel is pure and kernels compile on demand.

By default it compiles for this processor. KDNN_WHEEL_INSTRUCTION_SETS lists others, such as "avx2,avx512".
"""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
from kdnn import _precompile
from kdnn._kernels.compiler import cache, cpu_features
_precompile.run_jobs(_precompile.list_default_jobs())
host_paths = sorted(cache.get_cache_directory().glob(f"*{cache.OBJECT_SUFFIX}"))
for name in set(sys.argv[2:]) - {cpu_features.INSTRUCTION_SET}:
    _precompile.run_jobs(list(map(str, host_paths)), **{cpu_features.INSTRUCTION_SET_VARIABLE: name})
"""
# That of the wheels of Numba, which kdnn needs in any case.
_MANYLINUX = "manylinux_2_28"


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._directory = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        instruction_sets = list(filter(None, os.environ.get("KDNN_WHEEL_INSTRUCTION_SETS", "").split(",")))
        command = [sys.executable, "-B", "-P", "-c", _PROGRAM, os.path.join(self.root, "src"), *instruction_sets]
        if subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": self._directory.name}).returncode:
            if instruction_sets:
                raise RuntimeError(f"The kernels could not be compiled for {instruction_sets}.")
            self.app.display_warning("kdnn's kernels could not be compiled now, and will be on first use.")
            return
        for path in Path(self._directory.name).glob("kdnn/*.kernel"):
            build_data["force_include"][str(path)] = f"kdnn/_kernels/objects/{path.name}"
        build_data |= {"pure_python": False, "infer_tag": True}
        if instruction_sets and platform.libc_ver()[0] == "glibc":
            interpreter = f"cp{sys.version_info.major}{sys.version_info.minor}"
            build_data["tag"] = f"{interpreter}-{interpreter}{sys.abiflags}-{_MANYLINUX}_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._directory.cleanup()
