"""Verifies every row and blob of a store, and drops what is damaged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import orjson
from sqlalchemy import (
    ColumnElement,
    Integer,
    RowMapping,
    Table,
    and_,
    delete,
    insert,
    literal_column,
    select,
    tuple_,
)

from continuum.context.spec import StateSpec
from continuum.errors import StoreError
from continuum.store import budget, opening
from continuum.store.blobs import FolderBlobs
from continuum.store.connections import FAILURES, SqliteChannel, Writing, cause_of
from continuum.store.reading import Reader
from continuum.store.schema import is_intact, metadata, segments, states
from continuum.store.shared_blobs import SharedBlobs
from continuum.store.store import Store

_ROWID = literal_column("rowid", Integer).label("rowid")
_BATCH = 256


@dataclass
class Findings:
    checked: Counter[str] = field(default_factory=Counter)
    """Rows, by table."""
    problems: list[str] = field(default_factory=list)
    orphans: int = 0
    """Blobs that a killed writer left. They do no harm, and are collected in time."""
    fixed: bool = False


def check(
    store: Store, *, fix: bool = False, on_row: Callable[[], object] = lambda: None
) -> Findings:
    findings = Findings()
    verdict = _file_verdict(store) if store.path else "ok"
    if verdict != "ok":
        findings.problems.append(f"the SQLite file is damaged: {verdict}")
        if not fix:
            return findings
    try:
        if verdict != "ok":
            _rebuild(store)
        if fix and isinstance(store.blobs, SharedBlobs) and store.blobs.location:
            store.blobs.place().create()  # in case the folder itself was lost
        _check_rows(store, findings, fix, on_row)
    except FAILURES as error:
        raise StoreError(f"{store.name} could not be checked: {cause_of(error)}") from error
    findings.fixed = fix and bool(findings.problems)
    return findings


def _file_verdict(store: Store) -> object:
    try:
        with store.writer.reading() as connection:
            return connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()
    except FAILURES as error:
        return cause_of(error)


def _server_rows(store: Store, table: Table) -> Iterator[RowMapping]:
    query = first = select(table).order_by(*table.primary_key).limit(_BATCH)
    while True:
        with store.writer.reading() as connection:
            rows = connection.execute(query).mappings().all()
        if not rows:
            return
        yield from rows
        last = tuple(rows[-1][column.name] for column in table.primary_key)
        query = first.where(tuple_(*table.primary_key) > last)


def _identify(table: Table, row: RowMapping) -> tuple[object, ColumnElement[bool]]:
    """What to call a row, and how to find it again."""
    if "rowid" in row:
        return row["rowid"], _ROWID.op("=")(row["rowid"])
    name = row[next(iter(table.primary_key)).name]
    condition = and_(*(column == row[column.name] for column in table.primary_key))
    return name.hex() if isinstance(name, bytes) else name, condition


def _file_rows(store: Store, table: Table) -> Iterator[RowMapping]:
    """Every readable row, with its rowid. Unreadable stretches are stepped over."""
    last, stride = 0, 0
    while last < 2**62:
        query = select(_ROWID, table).where(last < _ROWID).order_by(_ROWID)
        try:
            with store.writer.reading() as connection:
                rows = connection.execute(query.limit(1 if stride else _BATCH)).mappings().all()
        except FAILURES:
            last, stride = last + stride, stride + 1 + stride // 16
            continue
        if not rows:
            return
        yield from rows
        last, stride = max(last + 1, rows[-1]["rowid"]), 0


def _check_rows(store: Store, findings: Findings, fix: bool, on_row: Callable[[], object]) -> None:
    bad_rows: list[tuple[Table, ColumnElement[bool]]] = []
    owners: dict[str, RowMapping] = {}
    items: list[RowMapping] = []
    for table in metadata.sorted_tables:
        for row in (_file_rows if store.path else _server_rows)(store, table):
            findings.checked[table.name] += 1
            if not is_intact(table, row):
                name, condition = _identify(table, row)
                findings.problems.append(f"row {name} of {table.name} fails its checksum")
                bad_rows.append((table, condition))
            elif table is segments:
                owners[row["name"]] = row
            elif table is states:
                items.append(row)
    bad_segments = _unsound_segments(store, owners, items, on_row)
    findings.problems += [f"segment {name} {why}" for name, why in bad_segments.items()]
    findings.orphans = store.database.count_orphans()
    if fix:
        with store.writer.transaction(Writing.AT_LENGTH) as connection:
            for table, condition in bad_rows:
                connection.execute(delete(table).where(condition))
            budget.drop_segments(connection, bad_segments)
        store.collect_orphans(wait=True)
        store.database.compact()


def _unsound_segments(
    store: Store,
    owners: dict[str, RowMapping],
    items: list[RowMapping],
    on_row: Callable[[], object],
) -> dict[str, str]:
    items.sort(key=lambda row: (row["segment"], row["offset_bytes"]))
    reader, faults, listed_bytes = Reader(store.blobs, items), dict[str, str](), Counter[str]()
    known = {row["key"] for row in items if not row["is_checkpoint"]}
    known |= {StateSpec(*orjson.loads(o["spec"])).root_key(o["namespace"]) for o in owners.values()}
    for number, row in enumerate(items):
        on_row()
        name, data = row["segment"], reader.read(number)
        listed_bytes[name] += len(data or b"")
        if name not in owners:
            faults[name] = "has lost its own row"
        elif data is None:
            faults[name] = "is missing, cut short or altered"
        elif row["parent_key"] not in known:
            faults.setdefault(name, "has lost its prefix")
    for name, owner in owners.items():
        if listed_bytes[name] != owner["size_bytes"]:
            faults.setdefault(name, "has lost rows")
    # Another process may have added or evicted a segment while the tables were being read.
    now = {row["name"] for row in store.rows(select(segments.c.name))}
    return {name: why for name, why in faults.items() if (name in now) == (name in owners)}


def _rebuild(store: Store) -> None:
    """Copies the intact rows to a new file, and that over the old in one transaction."""
    assert store.path
    with FolderBlobs.beside(store.path).writing():
        draft = opening.create_beside(store.path)
        try:
            with closing(SqliteChannel(draft)) as target:
                with target.transaction() as connection:
                    for table in metadata.sorted_tables:
                        for row in filter(
                            lambda row: is_intact(table, row), _file_rows(store, table)
                        ):
                            values = {column.name: row[column.name] for column in table.columns}
                            connection.execute(insert(table).prefix_with("OR IGNORE"), values)
                with target.driver() as source, store.writer.driver() as destination:
                    source.backup(destination)
        finally:
            draft.unlink()
