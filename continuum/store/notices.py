"""Tells every process that has the store open what to drop from its memory.

Notices are rows. Asking SQLite for new ones would cost a memo hit a third of its time, so their
writer also changes a few bytes of shared memory, and readers ask when those change. They ask now
and then anyway, in case a writer died in between.
"""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection, delete, func, insert, select

from continuum.concurrency import ForkSafe
from continuum.scope import Scope
from continuum.store.connections import FAILURES, Channel
from continuum.store.schema import is_intact, notices, sealed

NUM_KEPT = 256
POLL_SECONDS = 0.1
_STAMP_BYTES = 8


def map_stamp(folder: Path, readonly: bool) -> mmap.mmap | None:
    """None where the file can be neither made nor read; every look then goes to SQLite."""
    try:
        if not readonly:
            folder.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_RDONLY if readonly else os.O_RDWR | os.O_CREAT
        descriptor = os.open(folder / "notices.stamp", flags, 0o600)
        try:
            if not readonly and os.fstat(descriptor).st_size < _STAMP_BYTES:
                os.write(descriptor, bytes(_STAMP_BYTES))
            access = mmap.ACCESS_READ if readonly else mmap.ACCESS_WRITE
            return mmap.mmap(descriptor, _STAMP_BYTES, access=access)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None


class Notices(ForkSafe):
    def __init__(self, channel: Channel, stamp: mmap.mmap | bytearray | None) -> None:
        super().__init__(lock_rank=0)
        self._channel, self._stamp = channel, stamp
        self._listeners: list[Callable[[Scope], object]] = []
        self._seen_stamp, self._next_poll = b"", 0.0
        self._last_heard = 0
        self._has_posted = False
        try:
            with channel.reading() as connection:
                self._last_heard = connection.scalar(select(func.max(notices.c.id))) or 0
        except FAILURES:
            pass  # `deliver` starts from the first notice instead

    def listen(self, listener: Callable[[Scope], object]) -> None:
        self._listeners.append(listener)

    def post(self, connection: Connection, scope: Scope) -> None:
        row = sealed(notices, kind=scope.kind, subject=scope.subject)
        number = connection.execute(insert(notices), row).lastrowid
        connection.execute(delete(notices).where(notices.c.id <= number - NUM_KEPT))
        self._has_posted = True

    def announce(self, *, always: bool = False) -> None:
        """After a commit, and before the next transaction begins."""
        if (self._has_posted or always) and self._stamp is not None:
            self._stamp[:] = os.urandom(_STAMP_BYTES)
        self._has_posted = False

    def has_unheard_forgetting(self, connection: Connection) -> bool:
        query = select(notices.c.id).where(notices.c.id > self._last_heard, notices.c.kind != "key")
        return connection.scalar(query.limit(1)) is not None

    def deliver(self) -> None:
        """Passes new notices on to the listeners."""
        stamp = None if self._stamp is None else self._stamp[:]
        if stamp == self._seen_stamp and time.monotonic() < self._next_poll:
            return
        try:
            with self.lock:
                query = select(notices).where(notices.c.id > self._last_heard)
                with self._channel.reading() as connection:
                    rows = connection.execute(query.order_by(notices.c.id)).mappings().all()
                for row in rows:
                    is_whole = row["id"] == self._last_heard + 1 and is_intact(notices, row)
                    # What a missed notice said is unknown, so everything goes.
                    scope = Scope(row["kind"], row["subject"]) if is_whole else Scope("all")
                    for listener in self._listeners:
                        listener(scope)
                    self._last_heard = row["id"]
                self._seen_stamp, self._next_poll = (
                    bytes(stamp or b""),
                    time.monotonic() + POLL_SECONDS,
                )
        except FAILURES:
            pass  # the next call tries again
