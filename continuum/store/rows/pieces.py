"""The pieces that requests and token ids share. Each counts the rows and groups that hold it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    RowMapping,
    Table,
    bindparam,
    case,
    delete,
    func,
    insert,
    null,
    select,
    update,
)

from continuum.batches import batched
from continuum.store.rows.chunks import MIN_SHARED_BYTES, REFERENCE_BYTES, Piece, Reference, Tree
from continuum.store.schema import SHARED_COLUMNS, is_intact, pieces, sealed

_BATCH = 500
_ROW_BYTES = 80
_MAX_CACHED_BYTES = 16 << 20

_WANTED = pieces.c.key.in_(bindparam("keys", expanding=True))
_KNOWN = select(pieces.c.key).where(_WANTED)
_WHOLE = select(pieces).where(_WANTED)
_HELD = select(
    *pieces.c["key", "holders", "size_bytes"],
    case((pieces.c.is_group == 1, pieces.c.data), else_=null()).label("members"),
).where(_WANTED)
_INSERT, _DELETE = insert(pieces), delete(pieces).where(_WANTED)
_COUNT = (
    update(pieces)
    .where(pieces.c.key == bindparam("which"))
    .values(holders=pieces.c.holders + bindparam("more"))
)


def _count(connection: Connection, changes: Mapping[bytes, int]) -> None:
    if changes:
        connection.execute(_COUNT, [{"which": key, "more": n} for key, n in changes.items()])


def trees_of(table: Table, row: Mapping[Any, Any]) -> dict[str, Tree]:
    """Of the columns that are worth sharing. It needs no lock, unlike `share`."""
    long = (name for name in SHARED_COLUMNS[table] if len(row[name]) >= MIN_SHARED_BYTES)
    return {name: Tree(row["namespace"], row[name]) for name in long}


def share(connection: Connection, row: dict[str, Any], trees: Mapping[str, Tree]) -> int:
    """In its turn, puts references in a row that is yet to be sealed. Counts the new bytes."""
    for name, tree in trees.items():
        row[name] = tree.reference.pack()
        row["size_bytes"] += REFERENCE_BYTES - tree.reference.length
    return sum(_add(connection, tree) for tree in trees.values())


def _add(connection: Connection, tree: Tree) -> int:
    """From the root down, and only as far as it is new."""
    level = {tree.reference.root}
    holders, new = Counter(level), list[bytes]()
    while level:
        for batch in batched(list(level), _BATCH):
            level -= set(connection.scalars(_KNOWN, {"keys": batch}))
        new += level
        members = [member for key in level for member in tree.pieces[key].members]
        level = set(members) - holders.keys()
        holders.update(members)
    order = {key: number for number, key in enumerate(tree.pieces)}
    rows = [
        sealed(
            pieces,
            key=key,
            namespace=tree.namespace,
            is_group=int(tree.pieces[key].is_group),
            holders=holders.pop(key),
            size_bytes=len(tree.pieces[key].data) + _ROW_BYTES,
            data=tree.pieces[key].data,
        )
        for key in sorted(new, key=order.__getitem__)
    ]
    if rows:
        connection.execute(_INSERT, rows)
    _count(connection, holders)
    return sum(row["size_bytes"] for row in rows)


def release(connection: Connection, keys: Iterable[bytes]) -> None:
    """Takes a holder from each, and deletes those that are left with none."""
    level = Counter(keys)
    while level:
        members = Counter[bytes]()
        for batch in batched(level, _BATCH):
            rows = connection.execute(_HELD, {"keys": batch}).all()
            # A damaged count keeps its piece until `check` has counted again.
            counted = [r for r in rows if isinstance(r.holders, int) and r.key in level]
            _count(connection, {r.key: -level[r.key] for r in counted if r.holders > level[r.key]})
            if unheld := [row for row in counted if row.holders <= level[row.key]]:
                connection.execute(_DELETE, {"keys": [row.key for row in unheld]})
            for row in unheld:
                members.update(Piece(isinstance(row.members, bytes), row.members).members)
        level = members


def references(table: Table) -> list[ColumnElement[Any]]:
    """The columns that may hold a reference; null where they are too long to."""
    columns = (table.c[name] for name in SHARED_COLUMNS.get(table, ()))
    return [case((func.length(c) == REFERENCE_BYTES, c)).label(c.name) for c in columns]


def roots(values: Iterable[object]) -> list[bytes]:
    return [reference.root for reference in map(Reference.read, values) if reference]


def delete_rows(connection: Connection, table: Table, condition: ColumnElement[bool]) -> int:
    """Deletes rows of any table, with the pieces that only they held, and counts them."""
    if table in SHARED_COLUMNS:
        rows = connection.execute(select(*references(table)).where(condition)).all()
        if not rows:
            return 0
        release(connection, roots(value for row in rows for value in row))
    return connection.execute(delete(table).where(condition)).rowcount


def clear(connection: Connection, table: Table, row: RowMapping, names: Collection[str]) -> None:
    """Empties these columns of a row, which keeps its reply or its record."""
    if is_intact(table, row):
        emptied: dict[str, Any] = dict(row) | dict.fromkeys(names, b"")
        emptied["size_bytes"] -= sum(len(row[name]) for name in names)
        connection.execute(update(table).where(table.c.id == row["id"]), sealed(table, **emptied))
        release(connection, roots(row[name] for name in names))


class PieceReader:
    """Puts values together again. It keeps the latest pieces, which the next is likely to share."""

    def __init__(self, find: Callable[..., Sequence[RowMapping]]) -> None:
        """`find` is `Store.intact`."""
        self._find, self._cached_bytes = find, 0
        self._cache: dict[bytes, Piece] = {}

    def read(self, value: bytes) -> bytes:
        """Empty if a piece is lost. Anything but a reference is its own value."""
        if (reference := Reference.read(value)) is None:
            return value
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._cache, self._cached_bytes = {}, 0
        cache, keys = self._cache, [reference.root]
        while True:
            for batch in batched(set(keys) - cache.keys(), _BATCH):
                for row in self._find(pieces, _WHOLE, keys=batch):
                    cache[row["key"]] = Piece(bool(row["is_group"]), row["data"])
                    self._cached_bytes += row["size_bytes"] + _ROW_BYTES
            if not cache.keys() >= set(keys):
                return b""
            if not any(cache[key].is_group for key in keys):
                return b"".join(cache[key].data for key in keys)
            keys = [member for key in keys for member in cache[key].members or [key]]
