"""Locks between processes, which the system frees when their holder dies."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

_held: set[FileLock] = set()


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
    """An exclusive holder removes the file as it lets go, so that none pile up.

    Every miss takes one, so its path stays a string: pathlib would cost more than the system calls.
    """

    def __init__(self, path: Path | str, *, shared: bool = False) -> None:
        self._path, self._shared = path, shared
        self._descriptor: int | None = None

    def acquire(self, *, wait: bool = True) -> bool:
        mode = (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        while True:
            self._descriptor = self._open()
            _held.add(self)
            try:
                fcntl.flock(self._descriptor, mode)
                with suppress(FileNotFoundError):  # the last holder removed it: lock the next one
                    if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):  # noqa: PTH116
                        return True
            except BaseException as error:
                self._close()
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self._close()

    def try_acquire(self) -> bool:
        return self.acquire(wait=False)

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            Path(self._path).parent.mkdir(mode=0o700, exist_ok=True)
            return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def release(self) -> None:
        if self._descriptor is not None and not self._shared:
            with suppress(OSError):
                os.unlink(self._path)  # noqa: PTH108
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


def _disown() -> None:
    """A child's copy of a descriptor would keep the lock alive after its holder's death."""
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_disown)
