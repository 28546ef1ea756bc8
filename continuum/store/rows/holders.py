"""Checks that every piece is there, and counts its holders again, in a scratch file of any size."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing

from sqlalchemy import Connection, RowMapping, Table, delete, select, update

from continuum.store.rows.chunks import Piece
from continuum.store.rows.pieces import clear, roots
from continuum.store.schema import SHARED_COLUMNS, pieces

Rows = Callable[[Table], Iterator[RowMapping]]
"""The intact rows of a table, all as of one moment."""

_TABLES = """
    CREATE TABLE stored (key PRIMARY KEY, holders) WITHOUT ROWID;
    CREATE TABLE held (key, by_table, by_id, by_column, by_key);
"""
_LOST = "SELECT * FROM held WHERE key NOT IN (SELECT key FROM stored)"
_MISCOUNTED = """
    SELECT key, count(by_table) AS counted FROM stored LEFT JOIN held USING (key)
    GROUP BY key HAVING counted IS NOT holders OR NOT counted
"""


def audit(rows: Rows, fix: Connection | None) -> list[str]:
    """The problems. Given a transaction, it mends them; a reply outlives its lost request."""
    with closing(sqlite3.connect("")) as scratch:
        _tally(scratch, rows)
        counts = {
            "references lead to a lost piece of a request": _LOST,
            "pieces have the wrong count of holders": _MISCOUNTED,
        }
        found = {
            fault: scratch.execute(f"SELECT count(*) FROM ({query})").fetchone()[0]
            for fault, query in counts.items()
        }
        if fix is not None and any(found.values()):
            _mend(scratch, fix)
        return [f"{count} {fault}" for fault, count in found.items() if count]


def _tally(scratch: sqlite3.Connection, rows: Rows) -> None:
    scratch.executescript(_TABLES)
    add_holder = "INSERT INTO held VALUES (?, ?, ?, ?, ?)"
    for row in rows(pieces):
        scratch.execute("INSERT OR IGNORE INTO stored VALUES (?, ?)", (row["key"], row["holders"]))
        members = Piece(row["is_group"], row["data"]).members
        scratch.executemany(add_holder, ((k, "pieces", None, None, row["key"]) for k in members))
    for table, names in SHARED_COLUMNS.items():
        for row in rows(table):
            held = ((k, table.name, row["id"], n, None) for n in names for k in roots([row[n]]))
            scratch.executemany(add_holder, held)
    scratch.executescript("CREATE INDEX a ON held (key); CREATE INDEX b ON held (by_key)")


def _mend(scratch: sqlite3.Connection, connection: Connection) -> None:
    def drop(key: bytes) -> None:
        connection.execute(delete(pieces).where(pieces.c.key == key))
        scratch.execute("DELETE FROM stored WHERE key = ?", [key])
        scratch.execute("DELETE FROM held WHERE by_key = ?", [key])

    # A group that lacks a member must go too, or a later request would take it for whole.
    while broken := scratch.execute(f"{_LOST} AND by_key NOT NULL LIMIT 1000").fetchall():
        for *_, key in broken:
            drop(key)
    for _, name, number, column, _ in scratch.execute(_LOST):
        table = pieces.metadata.tables[name]
        for row in connection.execute(select(table).filter_by(id=number)).mappings().all():
            clear(connection, table, row, [column])
    while wrong := scratch.execute(f"{_MISCOUNTED} LIMIT 100000").fetchall():
        for key, counted in wrong:
            connection.execute(update(pieces).filter_by(key=key).values(holders=counted))
            scratch.execute("UPDATE stored SET holders = ? WHERE key = ?", (counted, key))
            if not counted:
                drop(key)
