"""Where segments of tensors are kept: a folder, or memory."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import Protocol

from continuum.store.db.locks import FileLock, KeptLock


class Blobs(Protocol):
    run_bytes: int
    """How much is worth reading at once; 0 where a read costs no more than its bytes."""

    @property
    def is_available(self) -> bool: ...

    def writing(self, name: str) -> AbstractContextManager[object]:
        """Held from a write until its commit, so that no one takes the blob for an orphan."""

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """All or nothing, and on the disk before it returns."""

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        """Comes up short if the blob is missing, cut or unreadable. May raise `Unreachable`."""

    def delete(self, names: Iterable[str]) -> None: ...


class MemoryBlobs:
    run_bytes, is_available = 0, True

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}

    def writing(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        self._blobs[name] = b"".join(chunks)

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        return self._blobs.get(name, b"")[offset_bytes : offset_bytes + size_bytes]

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._blobs.pop(name, None)


class FolderBlobs:
    run_bytes, is_available = 0, True

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def beside(cls, database: Path) -> FolderBlobs:
        return cls(database.with_name(database.name + ".tensors"))

    def lock(self, name: str) -> FileLock:
        return FileLock(self.folder / f"{name}.lock")

    def turn(self, timeout: float = math.inf) -> KeptLock:
        """Held by whoever writes to the file beside this folder, or replaces it."""
        return KeptLock(self.folder / "turn.lock", timeout=timeout)

    def writing(self, name: str = "") -> FileLock:
        return FileLock(self.folder / "write.lock", shared=True)

    def path(self, name: str) -> Path:
        # Names come from rows that may be damaged; none may lead out of the folder.
        return self.folder / f"{name if str(name).isalnum() else 'invalid'}.seg"

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        unfinished = self.path(name).with_suffix(".tmp")
        try:
            with open(unfinished, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path(name))
        except BaseException:
            with suppress(OSError):
                unfinished.unlink()
            raise

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        try:
            with self.path(name).open("rb", buffering=0) as file:
                file.seek(offset_bytes)
                return file.read(size_bytes)
        except OSError:
            return b""

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):  # what stays is an orphan, for the next collection
                self.path(name).unlink()

    def orphans(self, names: Collection[str]) -> list[Path]:
        """The files of interrupted writes, and the segments that are not among `names`."""
        files = self.folder.iterdir() if self.folder.is_dir() else ()
        return [
            f
            for f in files
            if f.suffix.startswith(".tmp") or (f.suffix == ".seg" and f.stem not in names)
        ]

    def collect(self, live_names: Callable[[], Collection[str]], *, wait: bool = False) -> None:
        """Removes what dead processes left. Unless told to wait, it gives way to a live writer."""
        if not self.folder.is_dir():
            return
        for path in self.folder.glob("call-*.lock"):
            with closing(self.lock(path.stem)) as lock:
                lock.try_acquire()
        with closing(self.lock("write")) as lock:
            if wait:
                lock.acquire()
            if wait or lock.try_acquire():
                for path in self.orphans(live_names()):
                    path.unlink(missing_ok=True)
