"""The memo's rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, delete, insert, select, union_all

from continuum.calls import Reason
from continuum.scope import Scope
from continuum.store import schema
from continuum.store.db.connections import Writing
from continuum.store.db.outage import Unreachable
from continuum.store.db.statements import Statement
from continuum.store.rows import budget, pieces, records
from continuum.store.rows.chunks import Tree
from continuum.store.rows.pieces import PieceReader
from continuum.store.schema import questions, replies, sealed, tombstones
from continuum.store.store import Store
from continuum.stored import StoredReply

_REPLY = tuple(c.name for c in replies.c if c.info["sealed"] or c.name == "checksum")
_FIELDS_OF = itemgetter(*StoredReply._fields)
_TOMBSTONE = ("key", "reason", "checksum")
_wanted = select(bindparam("key", type_=LargeBinary).label("key")).subquery()
_LOOK_UP = Statement(
    select(tombstones.c.id, *tombstones.c[_TOMBSTONE], *replies.c[_REPLY])
    .select_from(_wanted)
    .outerjoin(replies, replies.c.key == _wanted.c.key)
    .outerjoin(tombstones, replies.c.id.is_(None) & (tombstones.c.key == _wanted.c.key))
)
"""The reply, or else each time that it left, or else one row of nulls: a miss is one query."""
_KEYS = bindparam("keys", type_=LargeBinary, expanding=True)
_KNOWN = union_all(*(select(t.c.key).where(t.c.key.in_(_KEYS)) for t in (replies, questions)))
_DROP_QUESTION = delete(questions).where(
    questions.c.key == bindparam("key"), questions.c.created_at < bindparam("now")
)


def _entry(row: Mapping[Any, Any]) -> StoredReply:
    values = {**row, "reply": records.unfold(row["reply"])}
    return StoredReply._make(_FIELDS_OF(values))


class ReplyRows:
    def __init__(self, store: Store) -> None:
        self.store = store

    def get(self, key: bytes) -> StoredReply | Reason:
        """With its request as it is stored; see `whole`."""
        try:
            rows = self.store.fetch(_LOOK_UP, key=key)
        except Unreachable as error:
            self.store.tolerate(error)
            return Reason.UNAVAILABLE
        reason, newest = Reason.FIRST_SEEN if rows else Reason.DAMAGED, 0
        for found in rows:
            if found[-1] is not None:
                row = dict(zip(_REPLY, found[-len(_REPLY) :], strict=True))
                # A damaged index could lead to another key's row, which would pass its checksum.
                is_sound = self.store.verify(replies, row) and row["key"] == key
                if is_sound and row["prompt_ids"]:
                    row["prompt_ids"] = PieceReader(self.store.intact).read(row["prompt_ids"])
                return _entry(row) if is_sound else Reason.DAMAGED
            if (number := found[0]) and number > newest:
                row = dict(zip(_TOMBSTONE, found[1:], strict=False))
                if self.store.verify(tombstones, row):
                    reason, newest = Reason(row["reason"]), number
        return reason

    def whole(self, entry: StoredReply) -> StoredReply:
        """With its request put together, which a hit has no need of. Empty, if a piece is lost."""
        return entry._replace(request=PieceReader(self.store.intact).read(entry.request))

    def put(self, entries: Sequence[StoredReply]) -> None:
        # One that cannot fit must not push out all the others on its way.
        entries = [entry for entry in entries if entry.size_bytes < self.store.disk_bytes // 2]
        size_bytes = sum(entry.size_bytes for entry in entries)
        new = [(entry, pieces.trees_of(replies, entry._asdict())) for entry in entries]
        # Nearly every reply is new, so that hosts need not wait for a turn to store theirs.
        add = partial(self._add, *new[0]) if len(new) == 1 else None
        if not add or self.store.write(add, size_bytes, Writing.BESIDE) is False:
            self.store.write(partial(self._replace, new), size_bytes)

    def _add(self, entry: StoredReply, trees: Mapping[str, Tree], connection: Connection) -> bool:
        if connection.scalar(_KNOWN, {"keys": [entry.key]}) is not None:
            return False
        # While another host keeps the turn, the row holds its request whole.
        trees = trees if trees and self.store.writer.try_turn(connection) else {}
        connection.execute(insert(replies), sealed(replies, **_row(entry, trees, connection)))
        return True

    def _replace(
        self, new: Sequence[tuple[StoredReply, Mapping[str, Tree]]], db: Connection
    ) -> None:
        latest = {entry.key: (entry, trees) for entry, trees in new}
        known = set(db.scalars(_KNOWN, {"keys": list(latest)}))
        if rows := [sealed(replies, **_row(*latest[k], db)) for k in latest if k not in known]:
            db.execute(insert(replies), rows)
        for entry, trees in (latest[key] for key in latest if key in known):
            # A session with no semantic tier must not leave the old reply to those with one.
            older = {"key": entry.key, "now": entry.created_at}
            was_served_loosely = db.execute(_DROP_QUESTION, older).rowcount
            if self.store.replace(db, replies, **_row(entry, trees, db)) or was_served_loosely:
                self.store.invalidations.post(db, Scope("key", entry.key.hex()))

    def _read(self, rows: Iterator[Mapping[Any, Any]]) -> Iterator[StoredReply]:
        reader = PieceReader(self.store.intact)
        for row in rows:
            yield _entry(
                {**row, **{n: reader.read(row[n]) for n in schema.SHARED_COLUMNS[replies]}}
            )

    def of_namespace(self, namespace: str, newest_first: bool = False) -> Iterator[StoredReply]:
        own = replies.c.namespace == namespace
        return self._read(self.store.scan(replies, own, newest_first=newest_first))

    def __iter__(self) -> Iterator[StoredReply]:
        return self._read(self.store.scan(replies))

    def totals(self) -> tuple[int, int]:
        """The bytes include all pieces, of which history alone may hold a few."""
        count, size_bytes = self.store.totals(replies)
        has_pieces = count and schema.pieces in self.store.tables()
        return count, size_bytes + (self.store.totals(schema.pieces)[1] if has_pieces else 0)


def _row(entry: StoredReply, trees: Mapping[str, Tree], connection: Connection) -> dict[str, Any]:
    folded = entry._replace(reply=records.fold(entry.reply))
    row = {**folded._asdict(), "size_bytes": folded.size_bytes}
    new_bytes = pieces.share(connection, row, trees) + row["size_bytes"]
    return row | budget.standing(connection, replies, entry.saves_tokens, new_bytes)
