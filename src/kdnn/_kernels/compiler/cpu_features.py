"""The instruction sets that kernels are compiled for. One object file serves every processor that has its set."""

import os
import platform
from typing import NamedTuple

import llvmlite.binding as llvm

INSTRUCTION_SET_VARIABLE = "KDNN_INSTRUCTION_SET"


class InstructionSet(NamedTuple):
    llvm_cpu: str
    llvm_features: str
    required_features: str


_SSE4 = "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2"
_AVX2 = f"{_SSE4} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni"
# In ascending order: a processor that has one set has all the earlier ones.
INSTRUCTION_SETS = (
    {
        "baseline": InstructionSet("x86-64", "", ""),
        "sse4": InstructionSet("x86-64-v2", "", _SSE4),
        "avx2": InstructionSet("x86-64-v3", "", _AVX2),
        "avx512": InstructionSet("x86-64-v4", "+avx512vnni,-prefer-256-bit", _AVX512),
    }
    if llvm.get_process_triple().startswith("x86_64")
    else {"baseline": InstructionSet("generic", "", "")}
)


def find_host_instruction_sets() -> list[str]:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return ["baseline"]
    return [name for name, each in INSTRUCTION_SETS.items() if all(map(features.get, each.required_features.split()))]


def _select_instruction_set() -> str:
    name = os.environ.get(INSTRUCTION_SET_VARIABLE) or HOST_INSTRUCTION_SETS[-1]
    if name not in INSTRUCTION_SETS:
        raise ValueError(
            f"{INSTRUCTION_SET_VARIABLE} is {name!r}, but must be one of {list(INSTRUCTION_SETS)} on "
            f"{platform.machine()}."
        )
    return name


HOST_INSTRUCTION_SETS = find_host_instruction_sets()
# May exceed the host's sets, for cross-compilation. The loader refuses to run such code.
INSTRUCTION_SET = _select_instruction_set()
HAS_AVX512 = INSTRUCTION_SET == "avx512"
HAS_AVX2 = INSTRUCTION_SET in ("avx2", "avx512")
