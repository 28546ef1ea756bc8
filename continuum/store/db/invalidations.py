"""Tells every process that has the store open what to drop from its memory.

Invalidations are rows, and asking for new ones would cost a memo hit a third of its time or more.
So an answer holds for a short lease, and their writer waits that long before it returns. On one
machine it also changes the length of an empty file, and readers ask only when that has changed, or
now and then, in case a writer died in between.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, delete, func, insert, select

from continuum.concurrency import ForkSafe
from continuum.scope import Scope
from continuum.store.db.connections import FAILURES
from continuum.store.db.outage import Unreachable
from continuum.store.db.statements import Statement
from continuum.store.schema import invalidations, is_intact, sealed

if TYPE_CHECKING:
    from continuum.store.db.database import Database

NUM_KEPT = 256
POLL_SECONDS = 0.1

_SINCE = Statement(
    select(invalidations)
    .where(invalidations.c.id >= bindparam("last", type_=BigInteger))
    .order_by(invalidations.c.id)
)
_NEWEST = (
    select(invalidations.c.id, invalidations.c.checksum)
    .order_by(invalidations.c.id.desc())
    .limit(1)
)


class Stamp(NamedTuple):
    """How readers learn that there is an invalidation. A store in memory needs neither way."""

    path: Path | None = None
    lease_seconds: float = 0.0

    def read(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat() if self.path else None
        except OSError:
            return None
        return (status.st_size, status.st_mtime_ns) if status else None

    def change(self) -> None:
        if self.path:
            with suppress(OSError):
                self.path.touch(0o600)
                os.truncate(self.path, self.path.stat().st_size % 256 + 8)


class Invalidations(ForkSafe):
    def __init__(self, database: Database, on_poll: Callable[[], object]) -> None:
        super().__init__(lock_rank=0)
        self._database, self._stamp, self._on_poll = database, database.stamp, on_poll
        self._listeners: list[Callable[[Scope], object]] = []
        self._seen_stamp: object = None
        self._next_poll = self._lease_end = 0.0
        self.last_heard, self._last_checksum = 0, b""
        self._num_replacements = database.num_replacements
        self._has_posted = False
        self.is_behind = False
        """The database is away, so what memory holds may have been forgotten elsewhere."""
        if not database.readonly and self._stamp.read() is None:
            self._stamp.change()
        with suppress(*FAILURES):  # else all are delivered
            self._skip_to_newest()

    def _skip_to_newest(self) -> None:
        newest = self._database.finder.read(lambda connection: connection.execute(_NEWEST).first())
        self.last_heard, self._last_checksum = newest or (0, b"")

    def listen(self, listener: Callable[[Scope], object]) -> None:
        self._listeners.append(listener)

    def post(self, connection: Connection, scope: Scope) -> int:
        # Not from a sequence, whose gaps would look like missed invalidations.
        number = (connection.scalar(select(func.max(invalidations.c.id))) or 0) + 1
        row = sealed(invalidations, id=number, kind=scope.kind, subject=scope.subject)
        connection.execute(insert(invalidations), row)
        connection.execute(delete(invalidations).where(invalidations.c.id <= number - NUM_KEPT))
        self._has_posted = True
        return number

    def announce(self, *, always: bool = False) -> float:
        """After a commit, and before the next begins. Returns the seconds until all will know."""
        has_posted, self._has_posted = self._has_posted or always, False
        if has_posted:
            self._next_poll = self._lease_end = 0.0
            self._stamp.change()
        return self._stamp.lease_seconds * has_posted

    def has_unheard_forgetting(self, connection: Connection) -> bool:
        query = select(invalidations.c.id).where(
            invalidations.c.id > self.last_heard, invalidations.c.kind != "key"
        )
        return connection.scalar(query.limit(1)) is not None

    def deliver(self) -> None:
        """Passes new invalidations on to the listeners."""
        if time.monotonic() < self._lease_end:
            return
        with self.lock:
            now, database = time.monotonic(), self._database
            if now < self._lease_end:  # the thread that held the lock has asked for both
                return
            stamp, lease_seconds = self._stamp.read(), self._stamp.lease_seconds
            if stamp == self._seen_stamp and now < self._next_poll:
                self._lease_end = now + lease_seconds
                return
            self._on_poll()
            try:
                if (num_replacements := database.num_replacements) != self._num_replacements:
                    self._start_over()
                    self._num_replacements = num_replacements
                self._hear(database.finder.fetch(_SINCE, {"last": self.last_heard}))
            except FAILURES as error:  # the next call tries again
                self.is_behind = isinstance(error, Unreachable)
                return
            self._seen_stamp, self.is_behind = stamp, False
            self._lease_end = now + lease_seconds
            self._next_poll = now + (POLL_SECONDS if stamp or not lease_seconds else 0)

    def _start_over(self) -> None:
        self._skip_to_newest()
        self._tell(Scope("all"))

    def _hear(self, found: list[Any]) -> None:
        rows = [dict(zip(invalidations.c.keys(), row, strict=True)) for row in found]
        is_same_past = bool(rows) or not self.last_heard
        if rows and rows[0]["id"] == self.last_heard:
            is_same_past = rows.pop(0)["checksum"] == self._last_checksum
        if not is_same_past:  # the database has gone back in time, to a backup or a replica
            return self._start_over()
        for row in rows:
            is_whole = row["id"] == self.last_heard + 1 and is_intact(invalidations, row)
            # What a missed invalidation said is unknown, so everything goes.
            self._tell(Scope(row["kind"], row["subject"]) if is_whole else Scope("all"))
            self.last_heard, self._last_checksum = row["id"], row["checksum"]
        return None

    def _tell(self, scope: Scope) -> None:
        for listener in self._listeners:
            listener(scope)
