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
    null,
    select,
    update,
)

from continuum.batches import batched
from continuum.store.db.statements import Change, KeyLookup
from continuum.store.rows.chunks import MIN_SHARED_BYTES, REFERENCE_BYTES, Piece, Reference, Tree
from continuum.store.schema import SHARED_COLUMNS, is_intact, pieces, sealed

_BATCH = 500
_ROW_BYTES = 80
_MAX_CACHED_BYTES = 16 << 20

_WANTED = pieces.c.key.in_(bindparam("keys", expanding=True))
_KEYS = KeyLookup(pieces.c.key)
_WHOLE = select(pieces).where(_WANTED)
_HELD = select(
    *pieces.c["key", "holders", "size_bytes"],
    case((pieces.c.is_group == 1, pieces.c.data), else_=null()).label("members"),
).where(_WANTED)
_INSERT, _DELETE = Change.insert(pieces), delete(pieces).where(_WANTED)
_COUNT = Change(
    update(pieces)
    .where(pieces.c.key == bindparam("which"))
    .values(holders=pieces.c.holders + bindparam("more"))
)


def _count(connection: Connection, changes: Mapping[bytes, int]) -> None:
    if changes:
        _COUNT.apply(connection, [{"which": key, "more": n} for key, n in changes.items()])


def trees_of(table: Table, row: Mapping[Any, Any]) -> dict[str, Tree]:
    """Of the columns that are worth sharing. It needs no lock, unlike `share`."""
    long = (name for name in SHARED_COLUMNS[table] if len(row[name]) >= MIN_SHARED_BYTES)
    return {name: Tree(row["namespace"], row[name]) for name in long}


def share(
    connection: Connection, rows: Sequence[tuple[dict[str, Any], Mapping[str, Tree]]]
) -> list[int]:
    """In its turn, puts references in rows that are yet to be sealed. Counts the new bytes of each.

    Many rows take no more statements than one.
    """
    stored = _stored(connection, [tree for _, trees in rows for tree in trees.values()])
    holders, new, new_bytes = Counter[bytes](), list[dict[str, Any]](), list[int]()
    for row, trees in rows:
        first = len(new)
        for name, tree in trees.items():
            row[name] = tree.reference.pack()
            row["size_bytes"] += REFERENCE_BYTES - tree.reference.length
            new += _new_rows(tree, stored, holders)
        new_bytes.append(sum(piece["size_bytes"] for piece in new[first:]))
    if new:
        counted = [sealed(pieces, **piece, holders=holders.pop(piece["key"])) for piece in new]
        _INSERT.apply(connection, counted)
    _count(connection, holders)
    return new_bytes


def _stored(connection: Connection, trees: Sequence[Tree]) -> set[bytes]:
    """From the roots down, and only as far as they are new."""
    level = {tree.reference.root: tree for tree in trees}
    asked, stored = set[bytes](), set[bytes]()
    while level:
        asked.update(level)
        stored |= _KEYS.stored(connection, level)
        level = {
            member: tree
            for key, tree in level.items()
            if key not in stored
            for member in tree.pieces[key].members
            if member not in asked
        }
    return stored


def _new_rows(tree: Tree, stored: set[bytes], holders: Counter[bytes]) -> list[dict[str, Any]]:
    """Adds their keys to `stored`, and to `holders` what they and the tree's row hold."""
    new, held = set[bytes](), [tree.reference.root]
    while held:
        holders[key := held.pop()] += 1
        if key not in stored:
            stored.add(key)
            new.add(key)
            held += tree.pieces[key].members
    return [
        {
            "key": key,
            "namespace": tree.namespace,
            "is_group": int(piece.is_group),
            "size_bytes": len(piece.data) + _ROW_BYTES,
            "data": piece.data,
        }
        for key, piece in tree.pieces.items()
        if key in new
    ]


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
