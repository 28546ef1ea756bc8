"""The memo's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, RowMapping, bindparam, delete, select

from continuum.calls import Reason
from continuum.scope import Scope
from continuum.store import budget
from continuum.store.schema import departures, questions, replies
from continuum.store.store import Store
from continuum.stored import StoredReply

_BY_KEY = select(replies).where(replies.c.key == bindparam("key"))
_DEPARTURE = (
    select(departures).where(departures.c.key == bindparam("key")).order_by(departures.c.id)
)
_DROP_QUESTION = delete(questions).where(
    questions.c.key == bindparam("key"), questions.c.created_at < bindparam("now")
)


def _entry(row: RowMapping) -> StoredReply:
    return StoredReply(*(row[name] for name in StoredReply._fields))


class ReplyRows:
    def __init__(self, store: Store) -> None:
        self.store = store

    def get(self, key: bytes) -> StoredReply | Reason:
        for row in self.store.rows(_BY_KEY, key=key):
            # A damaged index could lead to another key's row, which would pass its checksum.
            is_sound = self.store.verify(replies, row) and row["key"] == key
            return _entry(row) if is_sound else Reason.DAMAGED
        gone = self.store.intact(departures, _DEPARTURE, key=key)
        return Reason(gone[-1]["reason"]) if gone else Reason.FIRST_SEEN

    def put(self, entries: Sequence[StoredReply]) -> None:
        def write(connection: Connection) -> None:
            for entry in entries:
                standing = budget.standing(
                    connection, replies, entry.saves_tokens, entry.size_bytes
                )
                row = {**entry._asdict(), "size_bytes": entry.size_bytes, **standing}
                # A session with no semantic tier must not leave the old reply to those with one.
                older = {"key": entry.key, "now": entry.created_at}
                was_served_loosely = connection.execute(_DROP_QUESTION, older).rowcount
                if self.store.replace(connection, replies, **row) or was_served_loosely:
                    self.store.notices.post(connection, Scope("key", entry.key.hex()))

        # One that cannot fit must not push out all the others on its way.
        entries = [entry for entry in entries if entry.size_bytes < self.store.disk_bytes // 2]
        self.store.write(write, sum(entry.size_bytes for entry in entries))

    def newest(self, namespace: str, count: int) -> list[StoredReply]:
        query = (
            select(replies).where(replies.c.namespace == namespace).order_by(replies.c.id.desc())
        )
        return [_entry(row) for row in self.store.intact(replies, query.limit(count))]

    def __iter__(self) -> Iterator[StoredReply]:
        return map(_entry, self.store.scan(replies))

    def totals(self) -> tuple[int, int]:
        return self.store.totals(replies)
