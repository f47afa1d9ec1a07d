"""A readers-writer lock around an index, which no KeyboardInterrupt can leave held.

CPython runs signal handlers after a call returns, at the start of a function, and at a backward jump. So each
acquisition here is inside its `try`, and each `finally` starts with the one C call that undoes it, which is harmless
if the acquisition never happened. `with lock:` does not have this property in Python 3.14.
"""

import collections
import contextlib
import os
import time
import weakref
from _thread import RLock, get_ident
from collections.abc import Callable
from typing import Any

from kdnn._tree.index import Index
from kdnn._tree.updates import Update

_POLL_SECONDS = 5e-5


def _call_locked[Result](lock: RLock, function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        # Not contextlib.suppress, whose Python calls could be interrupted before the release.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass


class LockedIndex:
    """Readers register themselves. A writer holds the lock, blocks new readers, and waits for those registered."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.version = 0
        self._lock = RLock()
        self._is_writing = False
        self._reader_threads: dict[object, int] = {}
        _call_locked(_registry_lock, _registry.add, self)

    def read_shared[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(index, *arguments)`."""
        reader_token = object()
        try:
            self._reader_threads[reader_token] = get_ident()
            if self._is_writing:
                del self._reader_threads[reader_token]
                # A nested read must not wait for a writer that waits for the outer read.
                if get_ident() in self._reader_threads.copy().values():
                    return function(self.index, *arguments)
                _call_locked(self._lock, self._reader_threads.__setitem__, reader_token, get_ident())
            return function(self.index, *arguments)
        finally:
            self._reader_threads.pop(reader_token, None)

    def read_exclusively[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For a function that may create the update tables, which only one thread may do."""
        return _call_locked(self._lock, lambda: function(self.index, *arguments))

    def _run_update(self, update: Update) -> None:
        if self._is_writing or (self._reader_threads and get_ident() in self._reader_threads.copy().values()):
            raise RuntimeError("A signal handler cannot update a tree while it interrupts a call on that tree.")
        index = self.index
        try:
            self._is_writing = True
            while self._reader_threads:
                time.sleep(_POLL_SECONDS)
            self.version += 1
            index.clear_cache()
            self.index = update.apply_to(index)
        except BaseException:
            self.index = update.undo_changes(index)
            raise
        finally:
            self._is_writing = False

    def apply_update(self, update: Update) -> None:
        _call_locked(self._lock, self._run_update, update)


_registry: weakref.WeakSet[LockedIndex] = weakref.WeakSet()
_registry_lock = RLock()
_locks_held_for_fork: collections.deque[RLock] = collections.deque()


def _acquire_all_locks() -> None:
    """Wait for updates in other threads, which would otherwise stay half done in the child."""
    _registry_lock.acquire()
    for locked_index in list(_registry):
        _locks_held_for_fork.append(locked_index._lock)
        locked_index._lock.acquire()


def _release_all_locks() -> None:
    # An interrupt may have ended `_acquire_all_locks` before it got its last lock.
    with contextlib.suppress(RuntimeError):
        try:
            while _locks_held_for_fork:
                _locks_held_for_fork.popleft().release()
        finally:
            _registry_lock.release()


def _reset_in_child() -> None:
    for locked_index in _registry:
        locked_index._reader_threads.clear()
    _release_all_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_reset_in_child)
