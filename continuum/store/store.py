"""A store: rows, blobs, and what happens when reading or writing them fails."""

from __future__ import annotations

import os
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

from continuum.errors import StoreError, warn
from continuum.scope import Scope
from continuum.store import budget, opening, schema
from continuum.store.blobs import Blobs, FolderBlobs, MemoryBlobs
from continuum.store.connections import FAILURES, Channel, cause_of
from continuum.store.notices import Notices, map_stamp
from continuum.store.statements import Statement

T = TypeVar("T")
UNLIMITED = 2**62


class Store:
    """A read that fails finds nothing, and a write that fails is skipped, with one warning."""

    def __init__(
        self,
        path: Path | None,
        disk_bytes: int = UNLIMITED,
        *,
        readonly: bool = False,
        blobs: Blobs | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Takes a file that is ready, or None for a store in memory. See `open`."""
        self.path, self.disk_bytes, self.readonly, self.clock = path, disk_bytes, readonly, clock
        self.blobs = blobs or (FolderBlobs.beside(path) if path else MemoryBlobs())
        self.num_damaged = 0
        self.failure: str | None = None
        """Why a write last failed."""
        self._unchecked_bytes = 0
        self._uses: deque[bytes] = deque(maxlen=0 if readonly else 100_000)
        if readonly:
            self._reader = self.writer = Channel(path, readonly=True)
        elif path:
            # The rest of the log's room is for the commit that passes this mark.
            full_log = budget.log_bytes(disk_bytes) // 4
            pragmas = [
                "synchronous=NORMAL",  # a commit outlives the process, though not a power cut
                "secure_delete=ON",
                f"wal_autocheckpoint={max(1, full_log // opening.PAGE_BYTES)}",
                f"journal_size_limit={full_log}",
            ]
            self.writer = Channel(path, pragmas=pragmas)
            self._reader = Channel(path)
        else:
            self._reader = self.writer = Channel(None)
            opening.initialise(self.writer)
        stamp = (
            map_stamp(FolderBlobs.beside(path).folder, readonly)
            if path and not blobs
            else bytearray(8)
        )
        self.notices = Notices(self._reader, stamp)

    @classmethod
    def open(
        cls,
        location: str | os.PathLike[str],
        disk_bytes: int = UNLIMITED,
        *,
        readonly: bool = False,
        create: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> Self:
        path = opening.locate(location)
        if (readonly or not create) and (path is None or opening.format_version(path) is None):
            raise StoreError(f"there is no store at {path or 'that address'}")
        if path and not readonly:
            opening.prepare(path)
            if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
                warn(f"the store {path} is read-only; calls go on without being stored")
                readonly = True
        store = cls(path, disk_bytes, readonly=readonly, clock=clock)
        store.collect_orphans()
        # Looking first, so that opening need not wait for another process's write.
        with suppress(*FAILURES):
            with store._reader.reading() as connection:
                is_due = budget.Trim(connection, disk_bytes, clock()).is_due()
            if is_due:
                store.trim()
        return store

    # Reading

    def rows(self, query: Executable, **values: Any) -> Sequence[RowMapping]:
        try:
            with self._reader.reading() as connection:
                return connection.execute(query, values).mappings().all()
        except FAILURES:
            self.num_damaged += 1
            return []

    def fetch(self, statement: Statement, **values: Any) -> list[Any]:
        """Like `rows`, as plain tuples."""
        try:
            return self._reader.fetch(statement, values)
        except FAILURES:
            self.num_damaged += 1
            return []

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

    def size_bytes(self) -> int:
        """What its files take."""
        assert self.path
        files = [
            self.path,
            Path(f"{self.path}-wal"),
            *FolderBlobs.beside(self.path).folder.glob("*"),
        ]
        total = 0
        for file in files:
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    # Writing

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self.writer.lock:
            with self.writer.transaction() as connection:
                yield connection
            self.notices.announce()

    def write(self, change: Callable[[Connection], T], size_bytes: int = 0) -> T | None:
        """Commits a change of about this size. Returns None if that could not be done."""
        if self.readonly:
            return None
        try:
            with self._transaction() as connection:
                result = change(connection)
        except FAILURES as error:
            self.report_failure(error)
            return None
        self._unchecked_bytes += size_bytes
        if size_bytes and self._unchecked_bytes > min(self.disk_bytes // 512, 16 << 20):
            self.trim()
        return result

    def report_failure(self, error: BaseException) -> None:
        is_first, self.failure = self.failure is None, cause_of(error)
        if is_first:
            warn(f"cannot write to {self.path} ({self.failure}); calls go on without being stored")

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
        if trim := self.write(fit):
            self.blobs.delete(trim.dead_blobs)
            if trim.removed:
                self.compact()
        return trim.removed if trim else Counter()

    def make_room(self, size_bytes: int, spare: Collection[str]) -> bool:
        def evict(connection: Connection) -> tuple[bool, list[str]]:
            trim = budget.Trim(connection, self.disk_bytes, self.clock())
            return trim.make_room(size_bytes, spare), trim.dead_blobs

        has_room, dead_blobs = self.write(evict) or (False, [])
        self.blobs.delete(dead_blobs)
        return has_room

    def compact(self) -> None:
        """Gives the file's free pages back to the disk, and empties the log."""
        with suppress(*FAILURES), self.writer.driver() as driver:
            driver.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def collect_orphans(self, *, wait: bool = False) -> None:
        def live_names() -> set[str]:
            with self._reader.reading() as connection:  # a failure must not look like no rows
                return set(connection.scalars(select(schema.segments.c.name)))

        if isinstance(self.blobs, FolderBlobs) and not self.readonly:
            with suppress(*FAILURES):
                self.blobs.collect(live_names, wait=wait)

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
            raise StoreError(f"{self.path} is open read-only, so nothing in it can be forgotten")
        try:
            with self._transaction() as connection:
                names = select(schema.segments.c.name).where(covered(schema.segments))
                dead_blobs = budget.drop_segments(connection, connection.scalars(names).all())
                counts = {
                    table: connection.execute(delete(table).where(covered(table))).rowcount
                    for table in schema.metadata.sorted_tables
                    if "namespace" in table.c and table is not schema.segments
                }
                self.notices.post(connection, scope)
        except FAILURES as error:
            raise StoreError(f"nothing was forgotten in {self.path}: {cause_of(error)}") from error
        self.notices.deliver()
        self.blobs.delete(dead_blobs)
        self.compact()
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
        if self._unchecked_bytes or self._uses:
            self.trim()
        self._reader.close()
        self.writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
