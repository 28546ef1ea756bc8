"""Keeps the file, its log and the tensors within the disk budget.

Replies and segments are ranked by GreedyDual-Size-Frequency: an entry's priority is the lowest
one at its last use, plus its uses times the tokens that it saves for each byte. A reply's bytes
are its own and those of the pieces that were new with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from continuum.calls import Reason
from continuum.store.db.statements import Statement
from continuum.store.rows import pieces
from continuum.store.rows.chunks import Reference
from continuum.store.schema import (
    edges,
    evictions,
    facts,
    journal,
    memories,
    questions,
    replies,
    runs,
    sealed,
    segments,
    sizes,
    states,
    steps,
    tombstones,
)

MAX_STEPS = 100_000
MAX_FACTS = 4096
_SHARES = {
    steps: 1 / 16,
    runs: 1 / 64,
    journal: 1 / 4,
    memories: 1 / 8,
    edges: 1 / 32,
    questions: 1 / 4,
}
"""What these may take of a full store before anything else has to go."""
_TIERS = {replies: "memo", questions: "semantic", memories: "memory_graph"}
_EXPIRING = (replies, questions, memories)
_BATCH = 256


def log_bytes(disk_bytes: int) -> int:
    """The room left for SQLite's write-ahead log."""
    return min(disk_bytes // 4, max(disk_bytes // 16, 1 << 20), 8 << 20)


def batch_bytes(disk_bytes: int) -> int:
    """The most to write at once, so that a small store can make room in between."""
    return min(disk_bytes // 64, 1 << 20)


def file_bytes(connection: Connection) -> int:
    """What the rows take. In PostgreSQL, that leaves out its indexes and dead rows."""
    if connection.dialect.name == "postgresql":
        return table_bytes(connection, sizes)
    pages, free, page_bytes = (
        connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * page_bytes)


def table_bytes(connection: Connection, table: Table) -> int:
    return int(connection.scalar(select(func.sum(table.c.size_bytes))) or 0)


_children = segments.alias("children")
_LEAVES = select(segments).where(~exists().where(_children.c.parent == segments.c.name))
_LOWEST = {
    replies: Statement(select(func.min(replies.c.priority))),
    segments: Statement(
        _LEAVES.with_only_columns(segments.c.priority).order_by(segments.c.priority).limit(1)
    ),
}


def floor(connection: Connection, table: Table) -> float:
    """The lowest priority of what could be evicted."""
    [(lowest,)] = _LOWEST[table].within(connection, {}) or [(None,)]
    return lowest if isinstance(lowest, float) else 0.0


def standing(lowest: float, saves_tokens: int, size_bytes: int) -> dict[str, Any]:
    """The eviction columns of a new entry, given its table's `floor`."""
    worth = max(1, saves_tokens) / size_bytes
    return {"worth": worth, "uses": 1, "priority": lowest + worth}


def touch(connection: Connection, table: Table, uses: Mapping[Any, int]) -> None:
    if uses:
        total = table.c.uses + bindparam("more")
        name = table.c.name if table is segments else table.c.key
        change = update(table).where(name == bindparam("which"))
        connection.execute(
            change.values(uses=total, priority=floor(connection, table) + total * table.c.worth),
            [{"which": which, "more": more} for which, more in uses.items()],
        )


def drop_segments(connection: Connection, names: Iterable[str]) -> list[str]:
    """Deletes the rows of these segments and of all that rest on them; returns all their names."""
    dropped, waiting = set(), set(names)
    while waiting:
        batch = [waiting.pop() for _ in range(min(_BATCH, len(waiting)))]
        dropped.update(batch)
        children = connection.scalars(select(segments.c.name).where(segments.c.parent.in_(batch)))
        waiting |= set(children) - dropped
        connection.execute(delete(states).where(states.c.segment.in_(batch)))
        connection.execute(delete(segments).where(segments.c.name.in_(batch)))
    return list(dropped)


def keep_newest(connection: Connection, table: Table, count: int) -> None:
    newest = connection.scalar(select(func.max(table.c.id))) or 0
    pieces.delete_rows(connection, table, table.c.id <= newest - count)


def count_evictions(
    connection: Connection, counts: Mapping[str, int], now: float, disk_bytes: int
) -> None:
    for tier, count in counts.items():
        if count:
            row = sealed(evictions, happened_at=float(now), tier=tier, count=count)
            connection.execute(insert(evictions), row)
            keep_newest(connection, evictions, min(MAX_STEPS, disk_bytes // 4096))


@dataclass
class Trim:
    """One round of eviction, inside a transaction. Delete `dead_blobs` after its commit."""

    connection: Connection
    disk_bytes: int
    now: float
    dead_blobs: list[str] = field(default_factory=list)
    removed: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._segment_bytes = table_bytes(self.connection, segments)
        self._last_batch = Counter[Table]()
        self._limit = int((self.disk_bytes - log_bytes(self.disk_bytes)) * 0.99)

    def _excess(self) -> int:
        return file_bytes(self.connection) + self._segment_bytes - self._limit

    def is_due(self) -> bool:
        expiring = (select(t.c.id).where(t.c.expires_at <= self.now).limit(1) for t in _EXPIRING)
        return self._excess() > 0 or any(self.connection.scalar(query) for query in expiring)

    def make_room(self, size_bytes: int, spare: Collection[str]) -> bool:
        """Evicts tensors, but not those of `spare`, for new ones; or nothing, if in vain."""
        needed = select(func.sum(segments.c.size_bytes)).where(segments.c.name.in_(spare))
        self._limit -= size_bytes
        if file_bytes(self.connection) + (self.connection.scalar(needed) or 0) > self._limit:
            return False
        self._evict_segments(spare)
        return self._excess() <= 0

    def fit(self) -> None:
        """Tensors go before replies, and the journal, which guards side effects, goes last."""
        keep_newest(self.connection, steps, MAX_STEPS)
        keep_newest(self.connection, runs, MAX_STEPS)
        keep_newest(self.connection, facts, MAX_FACTS)
        self._expire()
        if self._excess() > 0:
            # So that the next write needs no round of its own.
            self._limit = int(self._limit * 0.98)
            for table, share in _SHARES.items():
                over = table_bytes(self.connection, table) - int(self.disk_bytes * share)
                while over > 0 and (freed := self._evict_rows(table, over)):
                    over -= freed
            self._limit_lone_requests()
            self._evict_segments(())
            for table in (replies, questions, memories, edges, runs, steps, journal):
                while (excess := self._excess()) > 0 and self._evict_rows(table, excess):
                    pass

    def _expire(self) -> None:
        for table in _EXPIRING:
            query = select(table.c.id, table.c.key).where(table.c.expires_at <= self.now)
            while rows := self.connection.execute(query.limit(_BATCH)).all():
                self._delete(table, rows, Reason.EXPIRED)

    def _evict_segments(self, spare: Collection[str]) -> None:
        query = _LEAVES.where(segments.c.name.not_in(spare)).order_by(segments.c.priority).limit(1)
        while self._excess() > 0 and (leaf := self.connection.execute(query).first()):
            self.dead_blobs += drop_segments(self.connection, [leaf.name])
            self._segment_bytes = table_bytes(self.connection, segments)
            self.removed[segments.name] += 1
            count_evictions(self.connection, {"layer_kv": 1}, self.now, self.disk_bytes)

    def _limit_lone_requests(self) -> None:
        """Holds the requests that only history has to its share, as if they shared nothing."""
        is_lone = ~exists().where(replies.c.key == steps.c.key)
        query = select(steps.c.id, *pieces.references(steps)).where(is_lone)
        room = self.disk_bytes * _SHARES[steps]
        for number, request in self.connection.execute(query.order_by(steps.c.id.desc())).all():
            if (reference := Reference.read(request)) and (room := room - reference.length) < 0:
                self._drop_requests(steps.c.id == number)

    def _drop_requests(self, condition: ColumnElement[bool]) -> None:
        for row in self.connection.execute(select(steps).where(condition)).mappings().all():
            pieces.clear(self.connection, steps, row, ["request"])

    def _evict_rows(self, table: Table, wanted_bytes: int) -> int:
        """Returns their own bytes. With their pieces they may free far more, or nothing more, so
        a batch starts as small as could do, and doubles for as long as it does not.
        """
        order = [table.c.priority, table.c.id] if table is replies else [table.c.id]
        columns = [table.c[n] for n in ("id", "key", "step_id", "size_bytes") if n in table.c]
        query = select(*columns, *pieces.references(table)).order_by(*order).limit(_BATCH)
        rows, own_bytes, shared_bytes = list[Any](), 0, 0
        for row in self.connection.execute(query).all():
            may_do = own_bytes + shared_bytes >= wanted_bytes
            if own_bytes >= wanted_bytes or (may_do and len(rows) >= 2 * self._last_batch[table]):
                break
            rows.append(row)
            own_bytes += max(1, row.size_bytes) if isinstance(row.size_bytes, int) else 1
            shared_bytes += sum(r.length for r in map(Reference.read, row[len(columns) :]) if r)
        self._last_batch[table] = len(rows)
        if table is replies and shared_bytes:  # or their steps would keep the pieces
            self._drop_requests(steps.c.step_id.in_({row.step_id for row in rows} - {""}))
        if rows:
            self._delete(table, rows, Reason.EVICTED)
        return own_bytes

    def _delete(self, table: Table, rows: Collection[Any], reason: Reason) -> None:
        pieces.delete_rows(self.connection, table, table.c.id.in_([row.id for row in rows]))
        self.removed[table.name] += len(rows)
        if reason is Reason.EVICTED and (tier := _TIERS.get(table)):
            count_evictions(self.connection, {tier: len(rows)}, self.now, self.disk_bytes)
        if table is replies:
            keys = [row.key for row in rows if isinstance(row.key, bytes)]
            if gone := [sealed(tombstones, key=key, reason=reason.value) for key in keys]:
                self.connection.execute(insert(tombstones), gone)
            keep_newest(self.connection, tombstones, min(MAX_STEPS, self.disk_bytes // 2048))
