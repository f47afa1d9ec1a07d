"""Atomic file writes, and versioned archives of arrays."""

import contextlib
import os
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

type FilePath = str | os.PathLike[str]

_TEMPORARY_NAME = ".kdnn-{}.tmp"
_STALE_SECONDS = 3600
# What zipfile and NumPy raise when single bytes of an archive's or an array's header change.
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError)


def _open_unnamed_file(directory: Path) -> BinaryIO | None:
    """Return a file that the system deletes if this process is killed, or None where there is no such thing."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files of writers that were killed."""
    for path in directory.glob(_TEMPORARY_NAME.format("*")):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _STALE_SECONDS:
                path.unlink()


@contextlib.contextmanager
def write_atomically(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and on disk."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe must not be replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(_TEMPORARY_NAME.format(os.urandom(16).hex()))
    try:
        if (unnamed_file := _open_unnamed_file(target_path.parent)) is None:
            _remove_stale_files(target_path.parent)
        with unnamed_file or open(temporary_path, "xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, f"/proc/self/fd/{file.fileno()}" if unnamed_file else temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed_file:
                # The path is absolute, so src_dir_fd only selects linkat, which follows the link, instead of link.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, src_dir_fd=file.fileno())
        os.replace(temporary_path, target_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _get_version_key(kind: str) -> str:
    return f"kdnn_{kind}_version"


def save_archive(path: FilePath, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    with write_atomically(path) as file:
        np.savez(file, **{_get_version_key(kind): version, **arrays})


def is_archive_of_kind(path: FilePath, kind: str) -> bool:
    """Return whether a file, damaged or not, starts like an archive that `save_archive` wrote for `kind`."""
    with open(path, "rb") as file:
        prefix = file.read(80)
    return prefix.startswith(b"PK") and _get_version_key(kind).encode() in prefix


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # zipfile tests the checksum at the end of a member, which a damaged header could keep NumPy from reaching.
        if member.read(1):
            raise ValueError(f"{name} is longer than its header says")
    return array


@contextlib.contextmanager
def open_archive(path: FilePath, kind: str, max_version: int) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Yield the format version and the arrays. An error in reading them, or in the block, names the file."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if f"{_get_version_key(kind)}.npy" not in archive.namelist():
                    raise ValueError(f"it is an archive, but holds no kdnn {kind}")
                arrays = {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.namelist()}
            version = int(arrays.pop(_get_version_key(kind)))
            if version > max_version:
                raise ValueError(f"its format version {version} is newer than this kdnn's {max_version}; upgrade kdnn")
            yield version, arrays
        except ValueError as error:
            raise ValueError(f"Cannot load {os.fspath(path)} as a kdnn {kind}: {str(error).rstrip('.')}.") from None
        except (*_DAMAGE_ERRORS, TokenError) as error:
            cause = f"it is cut short, damaged, or another kind of file ({type(error).__name__}: {error})"
            raise ValueError(f"Cannot load {os.fspath(path)} as a kdnn {kind}: {cause}.") from None
