"""The kernel sources as they were at import time.

The cache key is their digest, and the compiler process imports this snapshot. An upgrade on disk therefore cannot
give a running program the machine code of another version.
"""

import hashlib
import importlib.resources
from collections.abc import Iterator
from typing import Any


def _read_directory(directory: Any, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in directory.iterdir():
        if entry.name.endswith(".py"):
            yield prefix + entry.name, entry.read_bytes()
        elif entry.name not in ("__pycache__", "objects") and entry.is_dir():
            yield from _read_directory(entry, f"{prefix}{entry.name}/")


KERNEL_DIRECTORY = importlib.resources.files("kdnn._kernels")
# By path relative to the kernel directory, which may be inside a zip file.
SOURCES = dict(sorted(_read_directory(KERNEL_DIRECTORY, "")))
SOURCE_DIGEST = hashlib.sha256(b"\0".join(path.encode() + b"\0" + text for path, text in SOURCES.items())).hexdigest()
