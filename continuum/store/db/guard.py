"""Watches over a SQLite file and its log for as long as this process is connected to them.

SQLite's locks belong to the process, and are all dropped when it closes any descriptor of the file,
as a tool that reads its own folder does. The next process to leave would then take itself for the
last, and delete the log. So the same bytes are also locked by open file, where Linux offers that.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from importlib.util import find_spec
from io import FileIO
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary, finalize

from continuum.concurrency import ForkSafe

_READERS_OF_FILE, _USERS_OF_INDEX = (0x40000002, 510), (128, 1)
"""The first byte and the length of the locks that every connection holds."""

ReadAt = Callable[[int, int, int], bytes]
"""`os.pread`. It takes no seek, which matters as a forked child shares a file's position."""

_PREAD: ReadAt | None = getattr(os, "pread", None) if find_spec("fcntl") else None
"""Windows needs no guard: its locks belong to the open file, which no one can delete or replace."""

_guards: WeakValueDictionary[tuple[int, int], Guard] = WeakValueDictionary()
_joining = ForkSafe(lock_rank=4)


class Accident(Enum):
    DELETED = "was deleted"
    REPLACED = "was replaced"
    OVERWRITTEN = "was overwritten"
    LOG_LOST = "lost its log"


def identity(path: Path | str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino


class Guard:
    """One for each file: closing a second one's descriptors would drop SQLite's locks."""

    def __init__(self, path: Path, read_at: ReadAt) -> None:
        self._read_at, self._users = read_at, WeakSet[object]()
        self.identity = identity(path)
        self._logs = {log: identity(log) for log in (f"{path}-wal", f"{path}-shm")}
        self._file = FileIO(path)
        self._index = FileIO(f"{path}-shm", "r+" if os.access(f"{path}-shm", os.W_OK) else "r")
        self._index_bytes = 0
        self._last_seen = self._look()
        self._lock(holds=True)
        self.restore_index()
        for file in (self._file, self._index):  # a program need not close its session
            finalize(self, file.close).atexit = False

    @classmethod
    def join(cls, path: Path, user: object) -> Guard | None:
        """After the user has connected to the file, which is in WAL mode, and read from it."""
        if _PREAD is None:
            return None
        with _joining.lock:
            status = path.stat()
            if (guard := _guards.get(key := (status.st_dev, status.st_ino))) is None:
                guard = _guards[key] = cls(path, _PREAD)
            guard._users.add(user)
            return guard

    def leave(self, user: object, disconnect: Callable[[], object]) -> None:
        with _joining.lock:
            self._users.discard(user)
            is_last = not self._users and not self._file.closed
            if is_last and not self._is_overwritten():  # SQLite may now fold the log into the file
                self._lock(holds=False)
            disconnect()
            if is_last:
                _guards.pop(self.identity or (0, 0), None)
                self._file.close()
                self._index.close()

    def _lock(self, holds: bool) -> None:
        if sys.platform == "linux":
            import fcntl

            kind = fcntl.F_RDLCK if holds else fcntl.F_UNLCK
            for file, span in ((self._index, _USERS_OF_INDEX), (self._file, _READERS_OF_FILE)):
                with suppress(OSError):  # not every file system has such locks
                    request = struct.pack("hhqqi4x", kind, os.SEEK_SET, *span, 0)
                    fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)

    def restore_index(self) -> None:
        """SQLite has it mapped, and would die of a cut. Zeros make it read the log again."""
        size_bytes = self._index_bytes if self._index.closed else self._index.seek(0, os.SEEK_END)
        if size_bytes < self._index_bytes:
            self._index.truncate(0)
            self._index.truncate(self._index_bytes)
        self._index_bytes = max(size_bytes, self._index_bytes)

    def accident(self) -> Accident | None:
        """For one who has found the file still at its path."""
        with _joining.lock:
            if self._file.closed:
                return None
            if self._is_overwritten():
                return Accident.OVERWRITTEN
            is_lost = any(identity(log) != own for log, own in self._logs.items())
            return Accident.LOG_LOST if is_lost else None

    def note_checkpoint(self) -> None:
        """After a write: if it ended in a checkpoint, notes how that has left the file."""
        with _joining.lock:
            if not self._file.closed and self._checkpoints() != self._last_seen[0]:
                self._last_seen = self._look()

    def remove_logs(self) -> None:
        """They would be applied to whatever file has taken this one's place."""
        for log, own in self._logs.items():
            if identity(log) == own:
                Path(log).unlink(missing_ok=True)

    def _is_overwritten(self) -> bool:
        """Only a checkpoint changes the file, and it leaves a trace in the log's index."""
        checkpoints, content = seen = self._look()
        if checkpoints and checkpoints == self._last_seen[0] and content != self._last_seen[1]:
            return True
        self._last_seen = seen
        return False

    def _look(self) -> tuple[bytes, object]:
        before, descriptor = self._checkpoints(), self._file.fileno()
        content = os.fstat(descriptor).st_size, self._read_at(descriptor, 100, 0)
        return before if before == self._checkpoints() else b"", content

    def _checkpoints(self) -> bytes:
        """The log's salt and how much of it is in the file; empty while that is changing."""
        header = self._read_at(self._index.fileno(), 136, 0)
        salt, done, begun = header[32:40], header[96:100], header[128:132]
        return salt + done if done == begun else b""
