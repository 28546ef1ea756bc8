"""Verifies every row and blob of a store, and drops what is damaged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import orjson
from sqlalchemy import (
    ColumnElement,
    Connection,
    Integer,
    RowMapping,
    Table,
    and_,
    delete,
    literal_column,
    select,
    tuple_,
)

from continuum.context.spec import StateSpec
from continuum.errors import StoreError
from continuum.store import schema
from continuum.store.db import salvage
from continuum.store.db.addresses import Location
from continuum.store.db.connections import FAILURES, Writing, cause_of, is_damage
from continuum.store.db.opening import Damaged
from continuum.store.rows import budget, holders
from continuum.store.schema import is_intact, segments, states
from continuum.store.store import Store
from continuum.store.tensors.blobs import FolderBlobs
from continuum.store.tensors.reading import Reader
from continuum.store.tensors.shared_blobs import SharedBlobs

_ROWID = literal_column("rowid", Integer).label("rowid")
_SERVER_BATCH = 64


@dataclass
class Findings:
    checked: Counter[str] = field(default_factory=Counter)
    """Rows, by table."""
    problems: list[str] = field(default_factory=list)
    orphans: int = 0
    """Blobs that a killed writer left. They do no harm, and are collected in time."""
    fixed: bool = False
    kept_aside: str | None = None
    """The damaged file, if a new one has taken its place."""


def check_at(location: Location, *, fix: bool, on_row: Callable[[], object] = tuple) -> Findings:
    """Also of a file that is too damaged to be opened. Nothing is written to such a file."""
    findings = Findings()
    try:
        with Store.open(location, readonly=True) as store:
            if store.path and (fault := _file_fault(store)):
                raise Damaged(store.path, fault)
    except Damaged as damage:
        findings.problems.append(f"the SQLite file is damaged: {damage.cause}")
        if not fix:
            return findings
        try:
            with FolderBlobs.beside(damage.path).turn():
                findings.kept_aside = str(salvage.rebuild(damage.path))
        except FAILURES as error:
            raise StoreError(f"{damage.path} could not be mended: {cause_of(error)}") from error
    with Store.open(location, readonly=not fix, create=False) as store:
        return _check(store, findings, fix, on_row)


def _file_fault(store: Store) -> str:
    assert store.path
    try:
        with store.writer.reading() as connection:
            verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()
        with store.path.open("rb") as file:
            is_writable = file.read(19)[18] <= 2  # which SQLite's own check passes over
    except FAILURES as error:
        if not is_damage(error):
            raise StoreError(f"{store.name} could not be checked: {cause_of(error)}") from error
        return cause_of(error)
    if verdict != "ok":
        return " ".join(str(verdict).split())
    return "" if is_writable else "its header forbids writing"


def _check(store: Store, findings: Findings, fix: bool, on_row: Callable[[], object]) -> Findings:
    try:
        if fix and isinstance(store.blobs, SharedBlobs) and store.blobs.location:
            store.blobs.place().create()  # in case the folder itself was lost
        tables = store.tables()
        num_problems = len(findings.problems)
        with store.writer.snapshot() as connection:
            _check_rows(connection, tables, findings, fix=False)
        if fix and len(findings.problems) > num_problems:  # only now must other writers wait
            with store.writer.transaction(Writing.AT_LENGTH) as connection:
                _check_rows(connection, tables, Findings(), fix=True)
        bad_segments = dict(_unsound_segments(store, on_row))
        findings.problems += [f"segment {name} {why}" for name, why in bad_segments.items()]
        findings.orphans = store.database.count_orphans()
        if fix:
            store.writer.write(partial(budget.drop_segments, names=bad_segments), Writing.AT_LENGTH)
            store.collect_orphans(wait=True)
            store.database.compact()
    except FAILURES as error:
        raise StoreError(f"{store.name} could not be checked: {cause_of(error)}") from error
    findings.fixed = fix and bool(findings.problems)
    return findings


def _rows(connection: Connection, table: Table) -> Iterator[RowMapping]:
    if connection.dialect.name == "sqlite":
        yield from connection.execute(select(_ROWID, table)).mappings()
        return
    query = first = select(table).order_by(*table.primary_key).limit(_SERVER_BATCH)
    while rows := connection.execute(query).mappings().all():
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


def _check_rows(connection: Connection, tables: list[Table], findings: Findings, fix: bool) -> None:
    def intact_rows(table: Table) -> Iterator[RowMapping]:
        damaged = []
        for row in _rows(connection, table):
            findings.checked[table.name] += 1
            if is_intact(table, row):
                yield row
            else:
                name, condition = _identify(table, row)
                findings.problems.append(f"row {name} of {table.name} fails its checksum")
                damaged.append(condition)
        for condition in damaged if fix else ():
            connection.execute(delete(table).where(condition))

    if schema.pieces in tables:
        tables = [t for t in tables if t is not schema.pieces and t not in schema.SHARED_COLUMNS]
        findings.problems.extend(holders.audit(intact_rows, connection if fix else None))
    for table in tables:
        sum(1 for _ in intact_rows(table))


def _unsound_segments(store: Store, on_row: Callable[[], object]) -> Iterator[tuple[str, str]]:
    names = select(segments.c.name).union(select(states.c.segment))
    for name in [row["name"] for row in store.ask(names)]:
        # Again, since another process may have evicted it amid the reading.
        if _segment_fault(store, name, on_row) and (why := _segment_fault(store, name, tuple)):
            yield name, why


def _segment_fault(store: Store, name: str, on_row: Callable[[], object]) -> str:
    own = select(states).where(states.c.segment == name).order_by(states.c.offset_bytes)
    owners = store.intact(segments, select(segments).where(segments.c.name == name))
    items = store.intact(states, own)
    if not owners:
        return "has lost its own row" if items else ""
    reader, listed_bytes = Reader(store.blobs, items), 0
    for number in range(len(items)):
        on_row()
        if (data := reader.read(number)) is None:
            return "is missing, cut short or altered"
        listed_bytes += len(data)
    root = StateSpec(*orjson.loads(owners[0]["spec"])).root_key(owners[0]["namespace"])
    pages = {row["key"] for row in items if not row["is_checkpoint"]}
    for key in {row["parent_key"] for row in items} - pages - {root}:
        if not store.intact(states, select(states).filter_by(key=key, is_checkpoint=0)):
            return "has lost its prefix"
    return "" if listed_bytes == owners[0]["size_bytes"] else "has lost rows"
