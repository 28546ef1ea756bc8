"""A store: rows, blobs, and what happens when reading or writing them fails."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    RowMapping,
    Table,
    delete,
    func,
    insert,
    literal,
    select,
)
from sqlalchemy.exc import IntegrityError

from continuum.batches import batched_by_size
from continuum.errors import StoreError, warn
from continuum.scope import Origin, Scope, current_origin
from continuum.store import schema
from continuum.store.db import opening
from continuum.store.db.addresses import Location, Server, locate
from continuum.store.db.connections import FAILURES, Writing, cause_of, is_damage
from continuum.store.db.database import Database
from continuum.store.db.invalidations import Invalidations
from continuum.store.db.local import LocalDatabase
from continuum.store.db.outage import Unreachable
from continuum.store.db.statements import Statement
from continuum.store.rows import budget, forgettings, pieces
from continuum.store.rows.forgettings import Fence

T = TypeVar("T")
UNLIMITED = 2**62
COLLECT_SECONDS = 3600.0
_SCAN_BYTES = 4 << 20


class Store:
    """A read that fails finds nothing, and a write that fails is skipped, with one warning.

    Unless it was opened to tolerate outages, either raises `Unreachable` while its database is.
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
        self._has_met_damage = False
        self.invalidations = Invalidations(database, self._recover_files)
        self.reopen: Callable[[], Store] | None = None
        """Opens the same store again, to be read after this one has been closed."""

    @classmethod
    def open(
        cls,
        location: Location,
        disk_bytes: int = UNLIMITED,
        *,
        blobs: Location | None = None,
        readonly: bool = False,
        create: bool = True,
        tolerates_outages: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> Self:
        place, create = locate(location, blobs), create and not readonly
        database: Database
        if isinstance(place, Server):
            from continuum.store.db.shared import SharedDatabase

            database = SharedDatabase(
                place, readonly=readonly, create=create, tolerates_outages=tolerates_outages
            )
        else:
            database = LocalDatabase.open(place, disk_bytes, readonly=readonly, create=create)
        store = cls(database, disk_bytes, clock=clock)
        if place is not None:
            address = location if isinstance(place, Server) else place
            store.reopen = partial(
                cls.open, address, readonly=True, tolerates_outages=tolerates_outages
            )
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
        """Like `rows`, where an outage must not pass for absence: it raises `Unreachable`."""
        try:
            return self._reader.read(lambda db: db.execute(query, values).mappings().all())
        except FAILURES as error:
            return self._unread(error)

    def fetch(self, statement: Statement, **values: Any) -> list[Any]:
        """Like `ask`, for a lookup by key, as plain tuples."""
        try:
            return self.database.finder.fetch(statement, values)
        except FAILURES as error:
            return self._unread(error)

    def _unread(self, error: BaseException) -> list[Any]:
        if isinstance(error, Unreachable):
            raise error
        self.num_damaged += 1
        self._report_damage(error)
        return []

    def _report_damage(self, error: BaseException) -> None:
        if self.path and is_damage(error) and not self._has_met_damage:
            self._has_met_damage = True
            warn(str(opening.Damaged(self.path, cause_of(error))))

    def rows(self, query: Executable, **values: Any) -> Sequence[RowMapping]:
        try:
            return self.ask(query, **values)
        except Unreachable as error:
            self.tolerate(error)
            return []

    def tolerate(self, error: Unreachable) -> None:
        if not self.database.tolerates_outages:
            raise error

    def intact(self, table: Table, query: Executable, **values: Any) -> list[RowMapping]:
        """The whole rows that a query finds, less those that fail their checksum."""
        return [row for row in self.rows(query, **values) if self.verify(table, row)]

    def verify(self, table: Table, row: Mapping[Any, Any]) -> bool:
        is_intact = schema.is_intact(table, row)
        self.num_damaged += not is_intact
        return is_intact

    def scan(
        self, table: Table, *conditions: ColumnElement[bool], newest_first: bool = False
    ) -> Iterator[RowMapping]:
        """Every intact row of a numbered table, a few megabytes at a time."""
        number = table.c.id
        order = number.desc() if newest_first else number
        size = table.c.get("size_bytes", literal(0)).label("size_bytes")
        listing = select(number, size).where(*conditions).order_by(order).limit(512)
        sign, last = -1 if newest_first else 1, 2**63 - 1 if newest_first else 0
        while listed := self.rows(listing.where(number < last if newest_first else number > last)):
            for batch in batched_by_size(listed, _size_of, _SCAN_BYTES):
                ids = [row["id"] for row in batch]
                yield from self.intact(table, select(table).where(number.in_(ids)).order_by(order))
            if (listed[-1]["id"] - last) * sign <= 0:  # a damaged file could lead in circles
                return
            last = listed[-1]["id"]

    def tables(self) -> list[Table]:
        """Fewer than the schema's, if it is of an older format and only read."""
        with suppress(*FAILURES):
            return schema.tables_of(self._reader.read(opening.stored_version))
        return schema.metadata.sorted_tables

    def totals(self, table: Table) -> tuple[int, int]:
        """Entries and bytes. The entries of segments are their pages and checkpoints."""
        counted = schema.states if table is schema.segments else table
        measure = func.sum(table.c.num_steps) if table is schema.steps else func.count()
        count = select(measure).select_from(counted).correlate(None).scalar_subquery()
        rows = self.rows(select(count.label("count"), func.sum(table.c.size_bytes).label("bytes")))
        return (rows[0]["count"] or 0, int(rows[0]["bytes"] or 0)) if rows else (0, 0)

    # Writing

    def _recover_files(self) -> None:
        try:
            self.database.recover_files()
        except FAILURES as error:
            self.report_failure(error)

    def _commit(self, change: Callable[[Connection], T], writing: Writing) -> T:
        with self.writer.lock:
            result = self.writer.write(change, writing)
            seconds_until_heard = self.invalidations.announce()
        if seconds_until_heard:
            time.sleep(seconds_until_heard)
        return result

    def write(
        self,
        change: Callable[[Connection], T],
        size_bytes: int = 0,
        writing: Writing = Writing.IN_TURN,
    ) -> T | None:
        """Commits a change of about this size. Returns None if that could not be done.

        It is not done if its `Origin` has been forgotten.
        """
        origin = current_origin.get()

        def fenced(connection: Connection) -> T | None:
            return change(connection) if all(self.admits(connection, [origin])) else None

        try:
            result = self.commit(fenced, writing)
        except FAILURES as error:
            self.report_failure(error)
            return None
        self.count_written(size_bytes)
        return result

    def commit(self, change: Callable[[Connection], T], writing: Writing) -> T | None:
        """The bare `write`: it raises, and leaves `admits` and `count_written` to its caller.

        Only what was paid for, a write `BESIDE` others, brings a deleted store back: a program's
        folder may be gone for good.
        """
        if self.readonly or not self.database.has_place(create=writing is Writing.BESIDE):
            return None
        try:
            result = self._commit(change, writing)
        except IntegrityError:  # another host added this key, without waiting for a turn
            result = self._commit(change, writing)
        self.database.report_accident()
        return result

    def admits(self, connection: Connection, origins: Sequence[Origin | None]) -> list[bool]:
        """Whether each may still write, as this transaction sees what has been forgotten."""
        if own := [o for o in origins if o and o.store is self and not o.refused_for]:
            fence = Fence(connection, min(origin.invalidation for origin in own))
            for origin in own:
                origin.refused_for = fence.covering(origin)
        return [not (origin and origin.forgotten()) for origin in origins]

    def count_written(self, size_bytes: int) -> None:
        self._unchecked_bytes += size_bytes
        if size_bytes and self._unchecked_bytes > min(self.disk_bytes // 512, 16 << 20):
            self.trim()

    def report_failure(self, error: BaseException) -> None:
        if isinstance(error, Unreachable):
            self.tolerate(error)
            return
        is_first, self.failure = self.failure is None, cause_of(error)
        if is_first and is_damage(error):
            self._report_damage(error)
        elif is_first:
            warn(f"cannot write to {self.name} ({self.failure}); calls go on without being stored")

    def replace(self, connection: Connection, table: Table, **row: Any) -> bool:
        """Writes a sealed row in place of the one with its key; says whether there was one."""
        removed = pieces.delete_rows(connection, table, table.c.key == row["key"])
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

    def drop_tensors(self) -> None:
        names = [row["name"] for row in self.rows(select(schema.segments.c.name))]
        self.blobs.delete(self.write(partial(budget.drop_segments, names=names)) or ())

    def collect_orphans(self, *, wait: bool = False) -> None:
        self._next_collection = time.monotonic() + COLLECT_SECONDS
        if not self.readonly:
            self.database.collect_orphans(wait=wait)

    def forget(self, *scopes: Scope, step_ids: Mapping[str, str] | None = None) -> int:
        """Deletes all that the scopes cover, and counts the replies among it.

        `step_ids` has, by key, the step that made each reply.
        """
        if self.readonly:
            raise StoreError(f"{self.name} is open read-only, so nothing in it can be forgotten")

        def delete_all(connection: Connection) -> tuple[int, list[str]]:
            num_replies, dead_blobs = 0, list[str]()
            for scope in scopes:
                step_id = (step_ids or {}).get(scope.subject, "")
                num_replies += forgettings.delete_covered(connection, scope, step_id, dead_blobs)
                forgettings.add(connection, scope, self.invalidations.post(connection, scope))
            return num_replies, dead_blobs

        try:
            num_replies, dead_blobs = self._commit(delete_all, Writing.ALONE)
        except FAILURES as error:
            raise StoreError(f"nothing was forgotten in {self.name}: {cause_of(error)}") from error
        self.invalidations.deliver()
        self.blobs.delete(dead_blobs)
        try:
            self.database.erase_deleted()
        finally:
            time.sleep(self.invalidations.announce(always=True))  # the file may be a new one
        return num_replies

    def overwrite_with(self, source: Store) -> None:
        """Takes over another store's rows in one transaction, and tells all who have this open."""
        newest = select(schema.invalidations).order_by(schema.invalidations.c.id.desc()).limit(1)
        number = sum(row["id"] for row in self.rows(newest)) + 1
        with source.writer.transaction() as connection:
            invalidation = schema.sealed(schema.invalidations, id=number, kind="all", subject="")
            connection.execute(delete(schema.invalidations))
            connection.execute(insert(schema.invalidations), invalidation)
        with source.writer.driver() as new, self.writer.driver() as old:
            new.backup(old)
            time.sleep(self.invalidations.announce(always=True))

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


def _size_of(row: RowMapping) -> int:
    return row["size_bytes"] if isinstance(row["size_bytes"], int) else 0
