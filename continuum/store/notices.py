"""Tells every process that has the store open what to drop from its memory.

Notices are rows, and asking for new ones would cost a memo hit a third of its time or more. On one
machine their writer also changes a few bytes of shared memory, and readers ask when those change;
they ask now and then anyway, in case a writer died in between. Across hosts an answer holds for a
short lease, and the writer of a notice waits that long before it returns.
"""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, delete, func, insert, select

from continuum.concurrency import ForkSafe
from continuum.scope import Scope
from continuum.store.connections import FAILURES, Channel
from continuum.store.outage import Away
from continuum.store.schema import is_intact, notices, sealed
from continuum.store.statements import Statement

NUM_KEPT = 256
POLL_SECONDS = 0.1
_STAMP_BYTES = 8

_SINCE = Statement(
    select(notices)
    .where(notices.c.id >= bindparam("last", type_=BigInteger))
    .order_by(notices.c.id)
)
_NEWEST = select(notices.c.id, notices.c.checksum).order_by(notices.c.id.desc()).limit(1)


class Stamp(NamedTuple):
    """How readers learn that there is a notice. With neither, they ask at every call."""

    memory: mmap.mmap | bytearray | None
    lease_seconds: float = 0.0


def map_stamp(folder: Path, readonly: bool) -> Stamp:
    try:
        if not readonly:
            folder.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_RDONLY if readonly else os.O_RDWR | os.O_CREAT
        descriptor = os.open(folder / "notices.stamp", flags, 0o600)
        try:
            if not readonly and os.fstat(descriptor).st_size < _STAMP_BYTES:
                os.write(descriptor, bytes(_STAMP_BYTES))
            access = mmap.ACCESS_READ if readonly else mmap.ACCESS_WRITE
            return Stamp(mmap.mmap(descriptor, _STAMP_BYTES, access=access))
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return Stamp(None)


class Notices(ForkSafe):
    def __init__(self, channel: Channel, stamp: Stamp) -> None:
        super().__init__(lock_rank=0)
        self._channel, (self._stamp, self._lease_seconds) = channel, stamp
        self._listeners: list[Callable[[Scope], object]] = []
        self._seen_stamp: object = None
        self._next_poll = 0.0
        self._last_heard, self._last_checksum = 0, b""
        self._has_posted = False
        self.is_behind = False
        """The database is away, so what memory holds may have been forgotten elsewhere."""
        with suppress(*FAILURES), channel.reading() as connection:  # else all are delivered
            self._last_heard, self._last_checksum = connection.execute(_NEWEST).first() or (0, b"")

    def listen(self, listener: Callable[[Scope], object]) -> None:
        self._listeners.append(listener)

    def post(self, connection: Connection, scope: Scope) -> None:
        # Not from a sequence, whose gaps would look like missed notices.
        number = (connection.scalar(select(func.max(notices.c.id))) or 0) + 1
        row = sealed(notices, id=number, kind=scope.kind, subject=scope.subject)
        connection.execute(insert(notices), row)
        connection.execute(delete(notices).where(notices.c.id <= number - NUM_KEPT))
        self._has_posted = True

    def announce(self, *, always: bool = False) -> float:
        """After a commit, and before the next begins. Returns the seconds until all will know."""
        has_posted, self._has_posted = self._has_posted or always, False
        if has_posted:
            self._next_poll = 0.0
            if self._stamp is not None:
                self._stamp[:] = os.urandom(_STAMP_BYTES)
        return self._lease_seconds * has_posted

    def has_unheard_forgetting(self, connection: Connection) -> bool:
        query = select(notices.c.id).where(notices.c.id > self._last_heard, notices.c.kind != "key")
        return connection.scalar(query.limit(1)) is not None

    def may_have_news(self) -> bool:
        return self._stamp is None or self._stamp[:] != self._seen_stamp

    def deliver(self) -> None:
        """Passes new notices on to the listeners."""
        stamp = None if self._stamp is None else self._stamp[:]
        if stamp == self._seen_stamp and time.monotonic() < self._next_poll:
            return
        with self.lock:
            # The thread that held the lock may have asked for both.
            if stamp == self._seen_stamp and time.monotonic() < self._next_poll:
                return
            now = time.monotonic()
            try:
                self._hear(self._channel.fetch(_SINCE, {"last": self._last_heard}))
            except FAILURES as error:  # the next call tries again
                self.is_behind = isinstance(error, Away)
                return
            self._seen_stamp, self.is_behind = stamp, False
            self._next_poll = now + (self._lease_seconds if stamp is None else POLL_SECONDS)

    def _hear(self, found: list[Any]) -> None:
        rows = [dict(zip(notices.c.keys(), row, strict=True)) for row in found]
        is_same_past = bool(rows) or not self._last_heard
        if rows and rows[0]["id"] == self._last_heard:
            is_same_past = rows.pop(0)["checksum"] == self._last_checksum
        if not is_same_past:  # the database has gone back in time, to a backup or a replica
            self._tell(Scope("all"))
            self._last_heard = 0
            rows = []
        for row in rows:
            is_whole = row["id"] == self._last_heard + 1 and is_intact(notices, row)
            # What a missed notice said is unknown, so everything goes.
            self._tell(Scope(row["kind"], row["subject"]) if is_whole else Scope("all"))
            self._last_heard, self._last_checksum = row["id"], row["checksum"]

    def _tell(self, scope: Scope) -> None:
        for listener in self._listeners:
            listener(scope)
