"""Locks between processes, which the system frees when their holder dies.

They belong to an open file and not to the process, so no other use of the file can drop them.
"""

from __future__ import annotations

import math
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from io import FileIO
from pathlib import Path
from typing import Protocol, Self
from weakref import WeakSet, finalize

from continuum.concurrency import at_fork

_MAX_PAUSE_SECONDS = 0.01
_open_files: WeakSet[FileIO] = WeakSet()
_REMOVES_OPEN_FILES = sys.platform != "win32"

if sys.platform == "win32":
    import portalocker

    def _lock(file: FileIO, shared: bool) -> None:
        mode = portalocker.LOCK_SH if shared else portalocker.LOCK_EX
        try:
            portalocker.lock(file, mode | portalocker.LOCK_NB)
        except portalocker.LockException:
            raise BlockingIOError from None

    def _unlock(file: FileIO) -> None:
        portalocker.unlock(file)

elif find_spec("fcntl"):
    import fcntl

    def _lock(file: FileIO, shared: bool) -> None:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _unlock(file: FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)

else:

    def _lock(file: FileIO, shared: bool) -> None:
        """A system with neither, such as WebAssembly, has no other processes."""

    def _unlock(file: FileIO) -> None:
        pass


class Lock(Protocol):
    def try_acquire(self) -> bool: ...

    def release(self) -> None: ...


class NoLock:
    """For a store that no other process can open."""

    def try_acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class FileLock:
    """An exclusive holder removes the file as it lets go."""

    def __init__(self, path: Path, *, shared: bool = False, timeout: float = math.inf) -> None:
        self._path, self._shared, self._timeout = path, shared, timeout
        self._file: FileIO | None = None

    def try_acquire(self) -> bool:
        while True:
            file = self._open()
            try:
                _lock(file, self._shared)
                if self._is_in_place(file):  # else the last holder removed it: lock the next one
                    self._file = file
                    return True
            except BlockingIOError:
                return False
            finally:
                if self._file is not file:
                    file.close()

    def _open(self) -> FileIO:
        # Windows locks no file that only appends.
        try:
            file = FileIO(self._path, "a+", opener=_open_private)
        except FileNotFoundError:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            file = FileIO(self._path, "a+", opener=_open_private)
        _open_files.add(file)
        return file

    def _is_in_place(self, file: FileIO) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(file.fileno()), os.stat(self._path))  # noqa: PTH116
        return False

    def acquire(self) -> None:
        deadline, pause = time.monotonic() + self._timeout, _MAX_PAUSE_SECONDS / 64
        while not self.try_acquire():
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held it for {self._timeout:g} s")
            time.sleep(pause := min(2 * pause, _MAX_PAUSE_SECONDS))

    def release(self) -> None:
        """May be repeated, also after it was interrupted."""
        if (file := self._file) and not file.closed:
            try:
                is_ours = not self._shared and self._is_in_place(file)
                if not _REMOVES_OPEN_FILES:  # which also spares the file of whoever comes next
                    file.close()
                if is_ours:
                    with suppress(OSError):
                        self._path.unlink()
            finally:
                file.close()

    close = release

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class KeptLock(FileLock):
    """For one who takes it again and again: making and removing a file is most of a short turn."""

    def __init__(self, path: Path, *, timeout: float = math.inf) -> None:
        super().__init__(path, timeout=timeout)
        self._kept: list[FileIO] = []
        finalize(self, _close_all, self._kept).atexit = False  # a session need not be closed

    def _open(self) -> FileIO:
        kept = self._kept.pop() if self._kept else None
        return kept if kept and not kept.closed else super()._open()  # a fork closes it

    def unlock(self) -> None:
        """Lets go, but keeps the file open and in place until `release`."""
        if (file := self._file) and not file.closed:
            self._kept.append(file)
            self._file = None
            _unlock(file)

    def release(self) -> None:
        for file in self._kept:
            with suppress(OSError, ValueError):  # only its holder may remove it
                _lock(file, shared=False)
                self._file = file
        super().release()
        _close_all(self._kept)

    close = release


def _close_all(files: list[FileIO]) -> None:
    while files:
        files.pop().close()


def _open_private(path: str, flags: int) -> int:
    for _ in range(0 if _REMOVES_OPEN_FILES else 100):
        with suppress(PermissionError):  # Windows says so while it is being removed
            return os.open(path, flags, 0o600)
        time.sleep(_MAX_PAUSE_SECONDS)
    return os.open(path, flags, 0o600)


def _disown() -> None:
    """A child holds no lock. Its copy of a descriptor would keep its parent's alive."""
    for file in list(_open_files):
        file.close()


at_fork(after_in_child=_disown)
