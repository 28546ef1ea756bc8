"""A store on one machine: a SQLite file with a folder beside it, or SQLite in memory."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from sqlalchemy import select

from continuum.errors import StoreError, warn
from continuum.store import schema
from continuum.store.db import opening, salvage
from continuum.store.db.connections import BUSY_SECONDS, FAILURES, SqliteChannel, cause_of
from continuum.store.db.guard import Accident, identity
from continuum.store.db.invalidations import Stamp
from continuum.store.db.locks import KeptLock, Lock, NoLock
from continuum.store.rows import budget
from continuum.store.tensors.blobs import Blobs, FolderBlobs, MemoryBlobs

LEASE_SECONDS = 0.002
READER_SECONDS = 2.0
"""For how long a forgetting waits for a reader to let go of the log."""


class LocalDatabase:
    tolerates_outages = is_unreachable = False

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
        self.stamp = (
            Stamp(self._folder.folder / "notices.stamp", LEASE_SECONDS) if self._folder else Stamp()
        )
        self.num_outages = self.num_replacements = 0
        self._identity, self._unreported = identity(path) if path else None, ""
        self._idle_turn: KeptLock | None = None
        if readonly:
            self.finder = self.reader = self.writer = SqliteChannel(path, readonly=True)
        elif path:
            # The rest of the log's room is for the commit that passes this mark.
            full_log = budget.log_bytes(disk_bytes) // 4
            pragmas = [
                "journal_mode=WAL",  # a copy that VACUUM INTO made is not
                "synchronous=NORMAL",  # a commit outlives the process, though not a power cut
                "secure_delete=ON",
                f"wal_autocheckpoint={max(1, full_log // 2048)}",
                f"journal_size_limit={full_log}",
            ]
            self.writer = SqliteChannel(path, pragmas=pragmas, turn=self._turn)
            self.finder, self.reader = SqliteChannel(path), SqliteChannel(path)
        else:
            self.finder = self.reader = self.writer = SqliteChannel(None)
            opening.initialise(self.writer)

    @classmethod
    def open(cls, path: Path | None, disk_bytes: int, *, readonly: bool, create: bool) -> Self:
        if not create and (path is None or not opening.is_there(path)):
            raise StoreError(f"there is no store at {path or 'that address'}")
        if path and not readonly and (obstacle := _prepare(path)):
            warn(f"{obstacle}; calls go on without being stored")
            readonly = True
        return cls(path, disk_bytes, readonly=readonly)

    def lock(self, name: str) -> Lock:
        return self._folder.lock(name) if self._folder else NoLock()

    # Accidents

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Around every write. SQLite's own write lock is lost if the process reads the files."""
        if self._folder is None:
            yield
            return
        # Its file stays open between writes, but only once it is unlocked: if an interrupt gets
        # in the way of that, nothing keeps the lock alive.
        turn, self._idle_turn = self._idle_turn or self._folder.turn(BUSY_SECONDS), None
        try:
            turn.acquire()
            if accident := self._accident():
                self._recover(accident)
            yield
            if guard := self.writer.guard or self.finder.guard:
                guard.note_checkpoint()
            turn.unlock()
        except BaseException:
            turn.release()
            raise
        self._idle_turn = turn

    def _accident(self) -> Accident | None:
        assert self.path
        if (found := identity(self.path)) != self._identity or found is None:
            return Accident.REPLACED if found else Accident.DELETED
        guard = self.writer.guard or self.finder.guard
        return guard.accident() if guard and guard.identity == found else None

    def _recover(self, accident: Accident) -> None:
        """Goes on with what is at the path now, or with a new store if nothing is."""
        assert self.path
        if accident is not Accident.OVERWRITTEN:
            self.writer.checkpoint()  # it may only have been renamed
        if accident in (Accident.OVERWRITTEN, Accident.LOG_LOST):
            # Under another inode, for SQLite shares what it knows of a file within a process.
            with opening.drafting(self.path) as draft:
                shutil.copyfile(self.path, draft)
                opening.put_in_place(draft, self.path)
        elif guard := self.writer.guard or self.finder.guard:
            guard.remove_logs()
        opening.prepare_in_turn(self.path)
        self._reconnect()
        sequel = "a new one" if accident is Accident.DELETED else "the file that is there now"
        self._unreported = (
            f"the store {self.name} {accident.value} while open; calls go to {sequel}"
        )

    def _reconnect(self) -> None:
        assert self.path
        self.writer.disconnect()
        self.finder.is_outdated = self.reader.is_outdated = True
        self._identity = identity(self.path)
        self.num_outages = self.num_replacements = self.num_replacements + 1

    def has_place(self, *, create: bool) -> bool:
        if self._folder and self.path and identity(self.path) is None:
            if not create and not opening.is_there(self.path):
                return False
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return True

    def recover_files(self) -> None:
        if self._folder and not self.readonly and self._accident() and self.has_place(create=True):
            self.writer.drive(lambda driver: None)
        self.report_accident()

    def report_accident(self) -> None:
        if self._unreported:
            message, self._unreported = self._unreported, ""
            warn(message)

    # Upkeep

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
        with suppress(*FAILURES):
            self.writer.drive(lambda driver: _empty_log(driver, "PRAGMA incremental_vacuum"))

    def erase_deleted(self) -> None:
        if self.path is None:
            return self.compact()
        remains = "the forgotten rows are gone, but their text"
        try:
            was_read = self.writer.drive(self._rewrite)
        except FAILURES as error:
            return warn(
                f"{remains} may remain in {self.name} or its log, which cannot be cleared "
                f"({cause_of(error)}); forget again to clear them"
            )
        self.collect_orphans(wait=False)
        if was_read:
            warn(
                f"{remains} can be seen by a program that is reading {self.name}, until it closes "
                "it: that holds the old file and log, and a new file has taken their place"
            )
        if copies := salvage.kept_aside(self.path):
            warn(f"{remains} may remain in {copies[0]}, which `continuum check --fix` kept aside")
        return None

    def _rewrite(self, driver: sqlite3.Connection) -> bool:
        """Deleting zeroes a row, but not the copies that moving it between pages has left."""
        if _empty_log(driver) and _empty_log(driver, "VACUUM"):
            return False
        assert self.path
        with opening.drafting(self.path) as draft:
            driver.execute("VACUUM INTO ?", [str(draft)])
            opening.use_log(draft)
            opening.put_in_place(draft, self.path)
        self._reconnect()
        return True

    def size_bytes(self) -> int:
        assert self.path and self._folder
        total = 0
        for file in (self.path, Path(f"{self.path}-wal"), *self._folder.folder.glob("*")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def close(self) -> None:
        for channel in (self.finder, self.reader, self.writer):
            channel.close()
        with self.writer.lock:
            if self._idle_turn:
                self._idle_turn.release()


def _prepare(path: Path) -> str:
    """Says what, if anything, keeps a store that can be read from being written."""
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    if not is_writable and opening.format_version(path):
        return f"the store {path} is read-only"
    try:
        opening.prepare(path)
    except opening.Damaged:
        raise
    except StoreError as error:
        if opening.format_version(path) is None:
            raise
        return f"{path} cannot be migrated ({cause_of(error.__cause__ or error)})"
    return ""


def _empty_log(driver: sqlite3.Connection, first: str = "") -> bool:
    """False if a reader still needs it."""
    driver.executescript(f"{first}; PRAGMA busy_timeout={READER_SECONDS * 1000:.0f}")
    try:
        [(is_busy, *_)] = driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        driver.executescript(f"PRAGMA busy_timeout={BUSY_SECONDS * 1000:.0f}")
    return not is_busy
