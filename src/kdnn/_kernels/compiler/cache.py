"""Find a variant's object code in the package or in the user's cache; on a miss, compile and save it.

An object file is a SHA-256 checksum, one line of metadata, and the object code. The metadata repeats the whole key,
so a damaged, renamed or stale file is never run.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from kdnn._kernels.compiler import cpu_features, loader
from kdnn._kernels.compiler.signatures import Signature
from kdnn._kernels.compiler.sources import KERNEL_DIRECTORY, SOURCE_DIGEST

CACHE_VARIABLE = "NUMBA_CACHE_DIR"
OBJECT_SUFFIX = ".kernel"
# About ten times what one version of kdnn can compile for one instruction set.
MAX_CACHE_BYTES = 1 << 27

_CHECKSUM_BYTES = 32
_LOCK_TIMEOUT_SECONDS = 120
# The wrapper reads the C structures of tuples and arrays, so the code depends on the ABIs of Python and NumPy.
_PLATFORM = (
    llvm.get_process_triple(),
    sys.implementation.cache_tag,
    getattr(sys, "abiflags", ""),
    np.__version__.partition(".")[0],
    cpu_features.INSTRUCTION_SET,
    SOURCE_DIGEST,
)


def get_cache_directory() -> Path:
    if directory := os.environ.get(CACHE_VARIABLE):
        return Path(directory, "kdnn")
    import platformdirs

    return platformdirs.user_cache_path("kdnn", appauthor=False)


def _get_key(signature: Signature) -> str:
    return repr((tuple(signature), _PLATFORM))


def _get_entry_symbol(signature: Signature) -> str:
    """Also the stem of the object file's name."""
    name = signature.kernel_name.partition(":")[2]
    return f"{name}_{cpu_features.INSTRUCTION_SET}_{hashlib.sha256(_get_key(signature).encode()).hexdigest()[:24]}"


def _read_payload(path: Any, signature: Signature) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    is_valid = checksum == hashlib.sha256(payload).digest() and payload.startswith(f"{_get_key(signature)}\t".encode())
    return payload if is_valid else None


def read_signature(path: Path) -> Signature:
    import ast

    return Signature(*ast.literal_eval(path.read_bytes()[_CHECKSUM_BYTES:].partition(b"\t")[0].decode())[0])


def _evict_oldest_files(directory: Path) -> None:
    """Keep the directory within MAX_CACHE_BYTES. Each file counts as at least one disk block."""
    entries = [entry for entry in os.scandir(directory) if OBJECT_SUFFIX in entry.name]
    total_bytes = 0
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True):
        total_bytes += max(entry.stat().st_size, 4096)
        if total_bytes > MAX_CACHE_BYTES:
            os.unlink(entry)


@contextlib.contextmanager
def _lock_variant(path: Path) -> Iterator[None]:
    """Let one process at a time compile a variant. Where no lock is possible, each compiles for itself."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=_LOCK_TIMEOUT_SECONDS))
        yield


def compile_into_cache(signature: Signature) -> bytes:
    """Return the variant's payload from the cache directory, compiling it first if it is not there."""
    path = get_cache_directory() / f"{_get_entry_symbol(signature)}{OBJECT_SUFFIX}"
    if payload := _read_payload(path, signature):
        return payload
    with _lock_variant(path):
        if payload := _read_payload(path, signature):
            return payload
        from kdnn._kernels.compiler.compiler_process import compile_variant

        object_code, external_symbols = compile_variant(signature, _get_entry_symbol(signature))
        payload = f"{_get_key(signature)}\t{' '.join(external_symbols)}\n".encode() + object_code
        # The checksum makes a partial write harmless, so no temporary file is needed.
        with contextlib.suppress(OSError):
            path.write_bytes(hashlib.sha256(payload).digest() + payload)
            _evict_oldest_files(path.parent)
        return payload


def _load_payload(signature: Signature, payload: bytes) -> loader.Variant:
    metadata, _, object_code = payload.partition(b"\n")
    external_symbols = metadata.decode().partition("\t")[2].split()
    return loader.Variant(signature, object_code, _get_entry_symbol(signature), external_symbols)


def load_variant(signature: Signature) -> loader.Variant:
    packaged_path = KERNEL_DIRECTORY / "objects" / f"{_get_entry_symbol(signature)}{OBJECT_SUFFIX}"
    if payload := _read_payload(packaged_path, signature):
        # Code from another machine's build may need a symbol that this one lacks.
        with contextlib.suppress(OSError):
            return _load_payload(signature, payload)
    return _load_payload(signature, compile_into_cache(signature))
