"""A store: rows, blobs, and what happens when reading or writing them fails."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    RowMapping,
    Table,
    delete,
    false,
    func,
    insert,
    select,
)
from sqlalchemy.exc import IntegrityError

from continuum.errors import StoreError, warn
from continuum.scope import Scope
from continuum.store import budget, schema
from continuum.store.addresses import Location, Server, locate
from continuum.store.connections import FAILURES, Writing, cause_of
from continuum.store.database import Database
from continuum.store.local import LocalDatabase
from continuum.store.notices import Notices
from continuum.store.outage import Away
from continuum.store.statements import Statement

T = TypeVar("T")
UNLIMITED = 2**62
COLLECT_SECONDS = 3600.0


class Store:
    """A read that fails finds nothing, and a write that fails is skipped, with one warning.

    Unless it was opened to ride out outages, either raises `Away` while its database is.
    """

    def __init__(
        self,
        database: Database | Path | None,
        disk_bytes: int = UNLIMITED,
        *,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Also takes a file that is ready, or None for a store in memory. See `open`."""
        if database is None or isinstance(database, Path):
            database = LocalDatabase(database, disk_bytes)
        self.database, self.disk_bytes, self.clock = database, disk_bytes, clock
        self.name, self.path, self.readonly = database.name, database.path, database.readonly
        self._reader, self.writer, self.blobs = database.reader, database.writer, database.blobs
        self.num_damaged = 0
        self.failure: str | None = None
        """Why a write last failed, outages aside."""
        self._unchecked_bytes = 0
        self._next_collection = time.monotonic() + COLLECT_SECONDS
        self._uses: deque[bytes] = deque(maxlen=0 if self.readonly else 100_000)
        self.notices = Notices(database.finder, database.stamp)

    @classmethod
    def open(
        cls,
        location: Location,
        disk_bytes: int = UNLIMITED,
        *,
        blobs: Location | None = None,
        readonly: bool = False,
        create: bool = True,
        rides_outages: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> Self:
        place, create = locate(location, blobs), create and not readonly
        database: Database
        if isinstance(place, Server):
            from continuum.store.shared import SharedDatabase

            database = SharedDatabase(
                place, readonly=readonly, create=create, rides_outages=rides_outages
            )
        else:
            database = LocalDatabase.open(place, disk_bytes, readonly=readonly, create=create)
        store = cls(database, disk_bytes, clock=clock)
        store.collect_orphans()
        # Looking first, so that opening need not wait for another process's write.
        with suppress(*FAILURES):
            with store._reader.reading() as connection:
                is_due = budget.Trim(connection, disk_bytes, clock()).is_due()
            if is_due:
                store.trim()
        return store

    # Reading

    def ask(self, query: Executable, **values: Any) -> Sequence[RowMapping]:
        """Like `rows`, for those who must not take an outage for absence: it raises `Away`."""
        try:
            with self._reader.reading() as connection:
                return connection.execute(query, values).mappings().all()
        except Away:
            raise
        except FAILURES:
            self.num_damaged += 1
            return []

    def fetch(self, statement: Statement, **values: Any) -> list[Any]:
        """Like `ask`, for a lookup by key, as plain tuples."""
        try:
            return self.database.finder.fetch(statement, values)
        except Away:
            raise
        except FAILURES:
            self.num_damaged += 1
            return []

    def rows(self, query: Executable, **values: Any) -> Sequence[RowMapping]:
        try:
            return self.ask(query, **values)
        except Away as error:
            self.ride_out(error)
            return []

    def ride_out(self, error: Away) -> None:
        if not self.database.rides_outages:
            raise error

    def intact(self, table: Table, query: Executable, **values: Any) -> list[RowMapping]:
        """The whole rows that a query finds, less those that fail their checksum."""
        return [row for row in self.rows(query, **values) if self.verify(table, row)]

    def verify(self, table: Table, row: Mapping[Any, Any]) -> bool:
        is_intact = schema.is_intact(table, row)
        self.num_damaged += not is_intact
        return is_intact

    def scan(self, table: Table, *conditions: ColumnElement[bool]) -> Iterator[RowMapping]:
        """Every intact row of a numbered table, oldest first, a batch at a time."""
        query, last = select(table).where(*conditions).order_by(table.c.id).limit(512), 0
        while rows := self.rows(query.where(table.c.id > last)):
            yield from (row for row in rows if self.verify(table, row))
            last = rows[-1]["id"]

    def totals(self, table: Table) -> tuple[int, int]:
        """Entries and bytes. The entries of segments are their pages and checkpoints."""
        counted = schema.states if table is schema.segments else table
        measure = func.sum(table.c.num_steps) if table is schema.steps else func.count()
        count = select(measure).select_from(counted).correlate(None).scalar_subquery()
        rows = self.rows(select(count.label("count"), func.sum(table.c.size_bytes).label("bytes")))
        return (rows[0]["count"] or 0, int(rows[0]["bytes"] or 0)) if rows else (0, 0)

    # Writing

    @contextmanager
    def _transaction(self, writing: Writing) -> Iterator[Connection]:
        with self.writer.lock:
            with self.writer.transaction(writing) as connection:
                yield connection
            seconds_until_heard = self.notices.announce()
        if seconds_until_heard:
            time.sleep(seconds_until_heard)

    def write(
        self,
        change: Callable[[Connection], T],
        size_bytes: int = 0,
        writing: Writing = Writing.IN_TURN,
    ) -> T | None:
        """Commits a change of about this size. Returns None if that could not be done."""
        if self.readonly:
            return None
        try:
            try:
                with self._transaction(writing) as connection:
                    result = change(connection)
            except IntegrityError:  # another host added this key, without waiting for a turn
                with self._transaction(writing) as connection:
                    result = change(connection)
        except FAILURES as error:
            self.report_failure(error)
            return None
        self._unchecked_bytes += size_bytes
        if size_bytes and self._unchecked_bytes > min(self.disk_bytes // 512, 16 << 20):
            self.trim()
        return result

    def report_failure(self, error: BaseException) -> None:
        if isinstance(error, Away):
            self.ride_out(error)
            return
        is_first, self.failure = self.failure is None, cause_of(error)
        if is_first:
            warn(f"cannot write to {self.name} ({self.failure}); calls go on without being stored")

    def replace(self, connection: Connection, table: Table, **row: Any) -> bool:
        """Writes a sealed row in place of the one with its key; says whether there was one."""
        removed = connection.execute(delete(table).where(table.c.key == row["key"])).rowcount
        connection.execute(insert(table), schema.sealed(table, **row))
        return removed > 0

    def count_use(self, key: bytes) -> None:
        """Notes that a reply was served, for the next `save_uses`."""
        self._uses.append(key)

    def save_uses(self, connection: Connection) -> None:
        uses = Counter(self._uses.popleft() for _ in range(len(self._uses)))
        budget.touch(connection, schema.replies, uses)

    # Limits

    def trim(self) -> Counter[str]:
        """Drops what has expired or exceeds the budget, and counts it by table."""

        def fit(connection: Connection) -> budget.Trim:
            self.save_uses(connection)
            trim = budget.Trim(connection, self.disk_bytes, self.clock())
            trim.fit()
            return trim

        self._unchecked_bytes = 0
        if trim := self.write(fit, writing=Writing.AT_LENGTH):
            self.blobs.delete(trim.dead_blobs)
            if trim.removed:
                self.database.compact()
        if time.monotonic() > self._next_collection:
            self.collect_orphans()
        return trim.removed if trim else Counter()

    def make_room(self, size_bytes: int, spare: Collection[str]) -> bool:
        def evict(connection: Connection) -> tuple[bool, list[str]]:
            trim = budget.Trim(connection, self.disk_bytes, self.clock())
            return trim.make_room(size_bytes, spare), trim.dead_blobs

        has_room, dead_blobs = self.write(evict) or (False, [])
        self.blobs.delete(dead_blobs)
        return has_room

    def collect_orphans(self, *, wait: bool = False) -> None:
        self._next_collection = time.monotonic() + COLLECT_SECONDS
        if not self.readonly:
            self.database.collect_orphans(wait=wait)

    def forget(self, scope: Scope, step_id: str = "") -> int:
        """Deletes all that the scope covers, in every table, and counts the replies among it."""

        def covered(table: Table) -> ColumnElement[bool]:
            if scope.kind != "key":
                column = table.c.get(scope.kind)
                return false() if column is None else column == scope.subject
            same_key = table.c.key == bytes.fromhex(scope.subject) if "key" in table.c else false()
            same_step = table.c.step_id == step_id if step_id and "step_id" in table.c else false()
            return same_key | same_step if table in (schema.journal, schema.steps) else same_key

        if self.readonly:
            raise StoreError(f"{self.name} is open read-only, so nothing in it can be forgotten")
        try:
            with self._transaction(Writing.AT_LENGTH) as connection:
                names = select(schema.segments.c.name).where(covered(schema.segments))
                dead_blobs = budget.drop_segments(connection, connection.scalars(names).all())
                counts = {
                    table: connection.execute(delete(table).where(covered(table))).rowcount
                    for table in schema.metadata.sorted_tables
                    if "namespace" in table.c and table is not schema.segments
                }
                self.notices.post(connection, scope)
        except FAILURES as error:
            raise StoreError(f"nothing was forgotten in {self.name}: {cause_of(error)}") from error
        self.notices.deliver()
        self.blobs.delete(dead_blobs)
        self.database.compact()
        return max(counts[schema.replies], counts[schema.questions])

    def overwrite_with(self, source: Store) -> None:
        """Takes over another store's rows in one transaction, and tells all who have this open."""
        newest = select(schema.notices).order_by(schema.notices.c.id.desc()).limit(1)
        number = sum(row["id"] for row in self.rows(newest)) + 1
        with source.writer.transaction() as connection:
            notice = schema.sealed(schema.notices, id=number, kind="all", subject="")
            connection.execute(delete(schema.notices))
            connection.execute(insert(schema.notices), notice)
        with source.writer.driver() as new, self.writer.driver() as old:
            new.backup(old)
            self.notices.announce(always=True)

    def close(self) -> None:
        try:
            if self._unchecked_bytes or self._uses:
                self.trim()
        finally:
            self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
