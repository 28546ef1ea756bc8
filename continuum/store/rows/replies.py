"""The memo's rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import Connection, LargeBinary, bindparam, delete, select

from continuum.calls import Reason
from continuum.scope import Origin, Scope, current_origin
from continuum.store import schema
from continuum.store.db.connections import FAILURES, Writing
from continuum.store.db.groups import GroupCommit
from continuum.store.db.outage import Unreachable
from continuum.store.db.statements import Change, KeyLookup, Statement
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
_KEYS = KeyLookup(replies.c.key, questions.c.key)
_INSERT = Change.insert(replies)
_DROP_QUESTION = delete(questions).where(
    questions.c.key == bindparam("key"), questions.c.created_at < bindparam("now")
)


class _Fate(Enum):
    UNTRIED = auto()
    """Also if its group has failed, or the group's leader was interrupted."""
    ADDED = auto()
    KNOWN = auto()
    """Its key has a row already, which is yet to be replaced."""
    DROPPED = auto()
    """It has been forgotten, or has failed by itself."""


@dataclass(slots=True, eq=False)
class _New:
    entry: StoredReply
    trees: Mapping[str, Tree]
    origin: Origin | None
    size_bytes: int
    fate: _Fate = _Fate.UNTRIED


def _entry(row: Mapping[Any, Any]) -> StoredReply:
    values = {**row, "reply": records.unfold(row["reply"])}
    return StoredReply._make(_FIELDS_OF(values))


class ReplyRows:
    def __init__(self, store: Store) -> None:
        self.store = store
        full_bytes = budget.batch_bytes(store.disk_bytes)
        self._groups = GroupCommit[_New](attrgetter("size_bytes"), full_bytes)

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
        origin = current_origin.get()
        if len(entries) == 1:
            self.put_each([(entries[0], origin)])
        elif new := self._prepare((entry, origin) for entry in entries):
            self.store.write(partial(self._replace, new), sum(one.size_bytes for one in new))

    def put_each(self, entries: Iterable[tuple[StoredReply, Origin | None]]) -> None:
        """The replies of calls. They share transactions, also with those of other threads, but
        not their fate: each is stored unless it fails by itself, or its own origin is forgotten.
        """
        for batch in self._groups.batches(self._prepare(entries)):
            self._groups.join(batch, self._commit)
            for one in batch:
                if one.fate is _Fate.UNTRIED:
                    self._commit([one])
                if one.fate is _Fate.KNOWN:
                    write = partial(self.store.write, partial(self._replace, [one]), one.size_bytes)
                    one.origin.run(write) if one.origin else write()
            self.store.count_written(
                sum(one.size_bytes for one in batch if one.fate is _Fate.ADDED)
            )

    def _prepare(self, entries: Iterable[tuple[StoredReply, Origin | None]]) -> list[_New]:
        return [
            _New(entry, pieces.trees_of(replies, entry._asdict()), origin, size_bytes)
            for entry, origin in entries
            # One that cannot fit must not push out all the others on its way.
            if (size_bytes := entry.size_bytes) < self.store.disk_bytes // 2
        ]

    def _commit(self, group: list[_New]) -> None:
        """If a group fails, each of its members is tried alone, and only then is there an error."""
        try:
            # Nearly every reply is new, so that hosts need not wait for a turn to store theirs.
            fates = self.store.commit(partial(self._add, group), Writing.BESIDE) or {}
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Warning):
                return
            if not isinstance(error, FAILURES):
                raise
            self.store.report_failure(error)
            fates = {}
        for one in group:
            one.fate = fates.get(one, _Fate.DROPPED)

    def _add(self, group: list[_New], db: Connection) -> dict[_New, _Fate]:
        """Inserts those with new keys. Of several with one key, the first is the new one."""
        admitted = list(compress(group, self.store.admits(db, [one.origin for one in group])))
        stored = _KEYS.stored(db, (one.entry.key for one in admitted))
        new = {one.entry.key: one for one in reversed(admitted) if one.entry.key not in stored}
        if new:
            # While another host keeps the turn, the rows hold their requests whole.
            shares = any(one.trees for one in new.values()) and self.store.writer.try_turn(db)
            # In one order on every host, or two that add the same keys could deadlock.
            _INSERT.apply(db, _rows([new[key] for key in sorted(new)], db, shares))
        return dict.fromkeys(admitted, _Fate.KNOWN) | dict.fromkeys(new.values(), _Fate.ADDED)

    def _replace(self, new: Sequence[_New], db: Connection) -> None:
        latest = {one.entry.key: one for one in new}
        known = _KEYS.stored(db, latest)
        if unknown := [one for key, one in latest.items() if key not in known]:
            _INSERT.apply(db, _rows(unknown, db))
        for one in (one for key, one in latest.items() if key in known):
            # A session with no semantic tier must not leave the old reply to those with one.
            older = {"key": one.entry.key, "now": one.entry.created_at}
            was_served_loosely = db.execute(_DROP_QUESTION, older).rowcount
            if self.store.replace(db, replies, **_rows([one], db)[0]) or was_served_loosely:
                self.store.invalidations.post(db, Scope("key", one.entry.key.hex()))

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


def _rows(new: Sequence[_New], db: Connection, shares: bool = True) -> list[dict[str, Any]]:
    """Sealed. Their pieces are written, and need the turn, if they are to share any."""
    folded = (one.entry._replace(reply=records.fold(one.entry.reply)) for one in new)
    rows = [{**entry._asdict(), "size_bytes": entry.size_bytes} for entry in folded]
    trees = (one.trees if shares else {} for one in new)
    shared_bytes = pieces.share(db, list(zip(rows, trees, strict=True)))
    lowest = budget.floor(db, replies)
    for one, row, new_bytes in zip(new, rows, shared_bytes, strict=True):
        row |= budget.standing(lowest, one.entry.saves_tokens, new_bytes + row["size_bytes"])
    return [sealed(replies, **row) for row in rows]
