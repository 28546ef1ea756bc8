"""Locks between processes, which the system frees when their holder dies."""

from __future__ import annotations

import fcntl
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

from xxhash import xxh3_64_intdigest

_held: set[FileLock] = set()
_lock_files: weakref.WeakValueDictionary[tuple[int, int], LockFile] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class Lock(Protocol):
    def try_acquire(self) -> bool: ...

    def release(self) -> None: ...


class NoLock:
    """For a store that no other process can open."""

    def try_acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _open(path: Path) -> int:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


class FileLock:
    """An exclusive holder removes the file as it lets go."""

    def __init__(self, path: Path | str, *, shared: bool = False) -> None:
        self._path, self._shared = Path(path), shared
        self._descriptor: int | None = None

    def acquire(self, *, wait: bool = True) -> bool:
        mode = (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        while True:
            self._descriptor = _open(self._path)
            _held.add(self)
            try:
                fcntl.flock(self._descriptor, mode)
                with suppress(FileNotFoundError):  # the last holder removed it: lock the next one
                    if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                        return True
            except BaseException as error:
                self._close()
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self._close()

    def try_acquire(self) -> bool:
        return self.acquire(wait=False)

    def release(self) -> None:
        if self._descriptor is not None and not self._shared:
            with suppress(OSError):
                self._path.unlink()
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _held.discard(self)
        if descriptor is not None:
            os.close(descriptor)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class LockFile:
    """An empty file that stays open, each byte of which is a lock.

    Taking one costs a fifth of a `FileLock`. The system counts these locks by process, and drops
    them all when any descriptor of the file is closed, so a process opens each file once, by `at`.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.holders: dict[int, ByteLock] = {}
        """Those in this process, by byte."""
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def at(cls, path: Path) -> LockFile:
        with _opening:
            with suppress(FileNotFoundError, KeyError):
                status = path.stat()
                return _lock_files[status.st_dev, status.st_ino]
            file = cls(_open(path))
            status = os.fstat(file.descriptor)
            return _lock_files.setdefault((status.st_dev, status.st_ino), file)


class ByteLock:
    def __init__(self, file: LockFile, name: str) -> None:
        self._file, self._offset = file, xxh3_64_intdigest(name.encode()) >> 2

    def try_acquire(self) -> bool:
        if self._file.holders.setdefault(self._offset, self) is not self:
            return False
        try:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset)
        except BaseException as error:
            self.release()
            if isinstance(error, BlockingIOError | PermissionError):  # POSIX allows either
                return False
            raise
        return True

    def release(self) -> None:
        if self._file.holders.get(self._offset) is self:
            with suppress(OSError):
                fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN, 1, self._offset)
            del self._file.holders[self._offset]


def _disown() -> None:
    """A child holds no lock. Its copy of a descriptor would keep a `FileLock` alive."""
    for lock in list(_held):
        lock._close()
    for file in _lock_files.values():
        file.holders.clear()
    _opening.release()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_disown
)
