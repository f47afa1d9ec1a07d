"""Turn an exception into one line and an exit status."""

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from kdnn._utils.text import escape_control_characters

BAD_INPUT, INTERRUPTED, CLOSED_PIPE = 2, 130, 141


def report_error(message: str, status: int) -> int:
    with contextlib.suppress(OSError):
        print(f"kdnn: {escape_control_characters(message)}", file=sys.stderr, flush=True)
    return status


def _discard_output() -> None:
    """Python would otherwise flush the rest at exit, and report that error too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _report_os_error(error: OSError) -> int:
    if error.filename is not None:
        hint = " Check the path." if isinstance(error, FileNotFoundError | IsADirectoryError) else ""
        return report_error(f"{error.filename}: {error.strerror}.{hint}", BAD_INPUT)
    _discard_output()
    # Windows reports a closed pipe as an invalid argument.
    if isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL):
        return CLOSED_PIPE
    return report_error(f"could not read or write: {error.strerror or error}.", BAD_INPUT)


def handle_errors(command: Callable[..., None]) -> Callable[..., int]:
    @functools.wraps(command)
    def run_command(**arguments: Any) -> int:
        try:
            command(**arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return report_error("interrupted.", INTERRUPTED)
        except OSError as error:
            return _report_os_error(error)
        except (ValueError, MemoryError, ImportError) as error:
            return report_error(str(error) or "out of memory. Use fewer rows or columns.", BAD_INPUT)
        except BaseException as error:
            # Polars's errors share no base class with its panics.
            if not type(error).__module__.startswith(("polars", "pyo3_runtime")):
                raise
            cause = str(error).partition("\n")[0]
            return report_error(f"a table could not be read or written ({cause}). Save it as plain CSV.", BAD_INPUT)
        return 0

    return run_command
