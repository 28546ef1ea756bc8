"""A store on one machine: a SQLite file with a folder beside it, or SQLite in memory."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from sqlalchemy import select

from continuum.errors import StoreError, warn
from continuum.store import budget, opening, schema
from continuum.store.blobs import Blobs, FolderBlobs, MemoryBlobs
from continuum.store.connections import FAILURES, SqliteChannel
from continuum.store.locks import ByteLock, Lock, LockFile, NoLock
from continuum.store.notices import Stamp, map_stamp


class LocalDatabase:
    rides_outages = is_away = False
    num_outages = 0

    def __init__(
        self,
        path: Path | None,
        disk_bytes: int,
        *,
        readonly: bool = False,
        blobs: Blobs | None = None,
    ) -> None:
        """Takes a file that is ready, or None for memory. See `open`."""
        self.path, self.name, self.readonly = path, str(path or "memory"), readonly
        self._folder = FolderBlobs.beside(path) if path and not blobs else None
        self.blobs = blobs or self._folder or MemoryBlobs()
        self._lock_file: LockFile | None = None
        self.finds_at_once = False
        if readonly:
            self.finder = self.reader = self.writer = SqliteChannel(path, readonly=True)
        elif path:
            # The rest of the log's room is for the commit that passes this mark.
            full_log = budget.log_bytes(disk_bytes) // 4
            pragmas = [
                "synchronous=NORMAL",  # a commit outlives the process, though not a power cut
                "secure_delete=ON",
                f"wal_autocheckpoint={max(1, full_log // opening.PAGE_BYTES)}",
                f"journal_size_limit={full_log}",
            ]
            self.writer = SqliteChannel(path, pragmas=pragmas)
            self.finder, self.reader = SqliteChannel(path), SqliteChannel(path)
            # In any other mode, as a copy made with VACUUM INTO has, a reader waits for writers.
            with suppress(*FAILURES), self.finder.driver() as driver:
                self.finds_at_once = driver.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        else:
            self.finder = self.reader = self.writer = SqliteChannel(None)
            opening.initialise(self.writer)
        self.stamp: Stamp = (
            map_stamp(self._folder.folder, readonly) if self._folder else Stamp(bytearray(8))
        )

    @classmethod
    def open(cls, path: Path | None, disk_bytes: int, *, readonly: bool, create: bool) -> Self:
        if not create and (path is None or opening.format_version(path) is None):
            raise StoreError(f"there is no store at {path or 'that address'}")
        if path and not readonly:
            opening.prepare(path)
            if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
                warn(f"the store {path} is read-only; calls go on without being stored")
                readonly = True
        return cls(path, disk_bytes, readonly=readonly)

    def lock(self, name: str) -> Lock:
        if self._folder is None:
            return NoLock()
        file = self._lock_file = self._lock_file or LockFile.at(self._folder.folder / "calls.lock")
        return ByteLock(file, name)

    def _live_names(self) -> set[str]:
        with self.reader.reading() as connection:  # a failure must not look like no rows
            return set(connection.scalars(select(schema.segments.c.name)))

    def count_orphans(self) -> int:
        return len(self._folder.orphans(self._live_names())) if self._folder else 0

    def collect_orphans(self, *, wait: bool) -> None:
        if self._folder:
            with suppress(*FAILURES):
                self._folder.collect(self._live_names, wait=wait)

    def compact(self) -> None:
        """Gives the file's free pages back to the disk, and empties the log."""
        with suppress(*FAILURES), self.writer.driver() as driver:
            driver.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def size_bytes(self) -> int:
        assert self.path and self._folder
        total = 0
        for file in (self.path, Path(f"{self.path}-wal"), *self._folder.folder.glob("*")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def close(self) -> None:
        self._lock_file = None
        for channel in (self.finder, self.reader, self.writer):
            channel.close()
