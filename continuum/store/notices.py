"""Tells every process that has the store open what to drop from its memory."""

from __future__ import annotations

from collections.abc import Callable

from sqlalchemy import Connection, delete, func, insert, select

from continuum.concurrency import ForkSafe
from continuum.scope import Scope
from continuum.store.connections import FAILURES, Channel
from continuum.store.schema import is_intact, notices, sealed

NUM_KEPT = 256


class Notices(ForkSafe):
    def __init__(self, channel: Channel) -> None:
        super().__init__(lock_rank=0)
        self._channel = channel
        self._listeners: list[Callable[[Scope], object]] = []
        self._version: tuple[int, int] | None = None
        self._last_heard = 0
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

    def has_unheard_forgetting(self, connection: Connection) -> bool:
        query = select(notices.c.id).where(notices.c.id > self._last_heard, notices.c.kind != "key")
        return connection.scalar(query.limit(1)) is not None

    def deliver(self, *, force: bool = False) -> None:
        """Passes new notices on. When nothing was committed, that costs a few microseconds."""
        try:
            if self._channel.version() == self._version and not force:
                return
            with self.lock:
                version = self._channel.version()
                query = (
                    select(notices).where(notices.c.id > self._last_heard).order_by(notices.c.id)
                )
                with self._channel.reading() as connection:
                    rows = connection.execute(query).mappings().all()
                for row in rows:
                    is_whole = row["id"] == self._last_heard + 1 and is_intact(notices, row)
                    # What a missed notice said is unknown, so everything goes.
                    scope = Scope(row["kind"], row["subject"]) if is_whole else Scope("all")
                    for listener in self._listeners:
                        listener(scope)
                    self._last_heard = row["id"]
                self._version = version
        except FAILURES:
            pass  # the next call tries again
