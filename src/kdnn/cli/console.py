"""Terminal output other than result tables: the summary, progress bars and small tables."""

import contextlib
import io
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from kdnn._utils.text import escape_control_characters

_PROGRESS_DELAY_SECONDS = 0.5


def print_lines(lines: Iterable[str]) -> None:
    """Write to standard output in UTF-8, whatever the locale."""
    text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def format_table(rows: list[list[str]]) -> list[str]:
    import rich.console
    import rich.table
    from rich.text import Text

    header, *body = ([Text(escape_control_characters(cell)) for cell in row] for row in rows)
    columns = (rich.table.Column(cell, justify="right" if index else "left") for index, cell in enumerate(header))
    table = rich.table.Table(*columns, box=None, pad_edge=False)
    for row in body:
        table.add_row(*row)
    rich.console.Console(file=(output := io.StringIO()), width=1 << 30, color_system=None).print(table)
    return output.getvalue().splitlines()


class Console:
    """Holds messages until the command has succeeded, so that a failure prints one line."""

    def __init__(self, is_quiet: bool) -> None:
        self.is_quiet = is_quiet
        self.messages: list[str] = []
        self.shows_progress = not is_quiet and sys.stderr.isatty()
        self._progress_bar: Any = None
        self._start_time = time.monotonic()

    def update_progress(self, activity: str, done_count: int, total_count: int) -> None:
        is_due = self.shows_progress and done_count and time.monotonic() > self._start_time + _PROGRESS_DELAY_SECONDS
        if self._progress_bar is None and is_due:
            import rich.console
            import rich.progress

            console = rich.console.Console(stderr=True)
            self._progress_bar = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
            self._progress_bar.add_task(activity)
            self._progress_bar.start()
        if self._progress_bar is not None:
            self._progress_bar.update(0, description=activity, completed=done_count, total=total_count)
            if done_count == total_count:
                self._stop_progress()

    def _stop_progress(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.stop()
        self._progress_bar = None

    @contextlib.contextmanager
    def defer_messages(self) -> Iterator[None]:
        if self.is_quiet:
            import logging

            logging.getLogger("kdnn").setLevel(logging.ERROR)
        try:
            yield
        finally:
            self._stop_progress()
        sys.stdout.flush()
        for message in () if self.is_quiet else dict.fromkeys(self.messages):
            print(escape_control_characters(message), file=sys.stderr, flush=True)
