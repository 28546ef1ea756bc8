"""The memo's rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, delete, select

from continuum.calls import Reason
from continuum.scope import Scope
from continuum.store import budget
from continuum.store.connections import Writing
from continuum.store.outage import Away
from continuum.store.schema import departures, questions, replies, sealed
from continuum.store.statements import Addition, Statement, new_value
from continuum.store.store import Store
from continuum.stored import StoredReply

_REPLY = tuple(c.name for c in replies.c if c.info["sealed"] or c.name == "checksum")
_DEPARTURE = ("key", "reason", "checksum")
_wanted = select(bindparam("key", type_=LargeBinary).label("key")).subquery()
_LOOK_UP = Statement(
    select(departures.c.id, *departures.c[_DEPARTURE], *replies.c[_REPLY])
    .select_from(_wanted)
    .outerjoin(replies, replies.c.key == _wanted.c.key)
    .outerjoin(departures, replies.c.id.is_(None) & (departures.c.key == _wanted.c.key))
)
"""The reply, or else each time that it left, or else one row of nulls: a miss is one query."""
_ADD = Addition(replies, questions, priority=budget.reply_priority(new_value(replies.c.worth)))
_DROP_QUESTION = delete(questions).where(
    questions.c.key == bindparam("key"), questions.c.created_at < bindparam("now")
)


def _entry(row: Mapping[Any, Any]) -> StoredReply:
    return StoredReply(*(row[name] for name in StoredReply._fields))


class ReplyRows:
    def __init__(self, store: Store) -> None:
        self.store = store

    def get(self, key: bytes) -> StoredReply | Reason:
        try:
            rows = self.store.fetch(_LOOK_UP, key=key)
        except Away as error:
            self.store.ride_out(error)
            return Reason.UNAVAILABLE
        reason, newest = Reason.FIRST_SEEN, 0
        for found in rows:
            if found[-1] is not None:
                row = dict(zip(_REPLY, found[-len(_REPLY) :], strict=True))
                # A damaged index could lead to another key's row, which would pass its checksum.
                is_sound = self.store.verify(replies, row) and row["key"] == key
                return _entry(row) if is_sound else Reason.DAMAGED
            if (number := found[0]) and number > newest:
                row = dict(zip(_DEPARTURE, found[1:], strict=False))
                if self.store.verify(departures, row):
                    reason, newest = Reason(row["reason"]), number
        return reason

    def put(self, entries: Sequence[StoredReply]) -> None:
        # One that cannot fit must not push out all the others on its way.
        entries = [entry for entry in entries if entry.size_bytes < self.store.disk_bytes // 2]
        size_bytes = sum(entry.size_bytes for entry in entries)
        if len(entries) == 1:
            # Nearly every reply is new, so that hosts need not take turns to store theirs.
            [entry] = entries
            worth = budget.worth_of(entry.saves_tokens, size_bytes)
            row = sealed(replies, **entry._asdict(), size_bytes=size_bytes, worth=worth, uses=1)
            if self.store.write(partial(_ADD.run, row), size_bytes, Writing.AT_ONCE) is not False:
                return
        self.store.write(partial(self._replace, entries), size_bytes)

    def _replace(self, entries: Sequence[StoredReply], connection: Connection) -> None:
        for entry in entries:
            standing = budget.standing(connection, replies, entry.saves_tokens, entry.size_bytes)
            row = {**entry._asdict(), "size_bytes": entry.size_bytes, **standing}
            # A session with no semantic tier must not leave the old reply to those with one.
            older = {"key": entry.key, "now": entry.created_at}
            was_served_loosely = connection.execute(_DROP_QUESTION, older).rowcount
            if self.store.replace(connection, replies, **row) or was_served_loosely:
                self.store.notices.post(connection, Scope("key", entry.key.hex()))

    def of_namespace(self, namespace: str) -> Iterator[StoredReply]:
        return map(_entry, self.store.scan(replies, replies.c.namespace == namespace))

    def newest(self, namespace: str, count: int) -> list[StoredReply]:
        query = (
            select(replies).where(replies.c.namespace == namespace).order_by(replies.c.id.desc())
        )
        return [_entry(row) for row in self.store.intact(replies, query.limit(count))]

    def __iter__(self) -> Iterator[StoredReply]:
        return map(_entry, self.store.scan(replies))

    def totals(self) -> tuple[int, int]:
        return self.store.totals(replies)
