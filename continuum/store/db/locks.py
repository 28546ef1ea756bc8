"""Locks between processes, which the system frees when their holder dies.

They belong to an open file and not to the process, so no other use of the file can drop them.
"""

from __future__ import annotations

import fcntl
import math
import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Protocol, Self
from weakref import WeakSet

_MAX_PAUSE_SECONDS = 0.01
_open_files: WeakSet[FileIO] = WeakSet()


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
        mode = fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX
        while True:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            file = FileIO(self._path, "a", opener=lambda path, flags: os.open(path, flags, 0o600))
            try:
                _open_files.add(file)
                fcntl.flock(file, mode | fcntl.LOCK_NB)
                if self._is_in_place(file):  # else the last holder removed it: lock the next one
                    self._file = file
                    return True
            except BlockingIOError:
                return False
            finally:
                if self._file is not file:
                    file.close()

    def _is_in_place(self, file: FileIO) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(file.fileno()), self._path.stat())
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
                if not self._shared and self._is_in_place(file):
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


def _disown() -> None:
    """A child holds no lock. Its copy of a descriptor would keep its parent's alive."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_disown)
