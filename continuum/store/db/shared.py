"""A store for several hosts: a schema in PostgreSQL, and blobs in a folder or a bucket."""

from __future__ import annotations

from contextlib import closing, suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from sqlalchemy import Connection, func, select, text, update

from continuum.concurrency import Worker
from continuum.errors import StoreError
from continuum.store.db import opening
from continuum.store.db.addresses import Server
from continuum.store.db.connections import FAILURES, Writing, cause_of
from continuum.store.db.invalidations import Stamp
from continuum.store.db.outage import Outage, Unreachable
from continuum.store.db.postgres import PATIENT_SECONDS, AdvisoryLock, PostgresChannel
from continuum.store.rows import budget
from continuum.store.schema import FORMAT_VERSION, header, segments
from continuum.store.tensors.shared_blobs import SharedBlobs, SharedFolder

TIMEOUT_SECONDS = 2.0
LEASE_SECONDS = 0.05
SWEEP_EVERY = timedelta(hours=1)

_RELATIONS = text(
    "SELECT relname FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid"
    " WHERE nspname = :schema"
)


class SharedDatabase:
    path: Path | None = None
    num_replacements = 0

    def __init__(
        self, server: Server, *, readonly: bool, create: bool, tolerates_outages: bool
    ) -> None:
        self.name, self.readonly, self.tolerates_outages = server.name, readonly, tolerates_outages
        self._server, self._create = server, create
        if server.blobs and server.blobs.startswith("s3://"):
            import_module("continuum.store.tensors.bucket")  # says now if boto3 is missing
        seconds = server.timeout_seconds or (
            TIMEOUT_SECONDS if tolerates_outages else PATIENT_SECONDS
        )
        probe = self._set_up if tolerates_outages else None
        self.outage = Outage(f"the store {self.name}", "calls go on uncached", probe)
        self.finder = self.reader = PostgresChannel(server, self.outage, seconds, readonly=True)
        self.writer = PostgresChannel(server, self.outage, seconds, readonly=readonly)
        self.blobs = SharedBlobs(self.lock, seconds, tolerates_outages)
        self.stamp = Stamp(lease_seconds=LEASE_SECONDS)
        self._sweeper = Worker("continuum-sweeper", 2)
        try:
            self._set_up()
        except Unreachable as error:
            if not (tolerates_outages and create):
                raise
            self.outage.begin(error.cause)

    def _spare_channel(self) -> closing[PostgresChannel]:
        """For slow work, which must neither hold up calls nor be stopped by an outage."""
        outage = Outage(f"the store {self.name}")
        return closing(
            PostgresChannel(
                self._server, outage, PATIENT_SECONDS, readonly=self.readonly, tells_refusals=True
            )
        )

    # Opening

    def _set_up(self) -> None:
        """Any number of hosts may try at once. What is not ours is never written to."""
        try:
            with self._spare_channel() as channel:
                with channel.reading() as connection:
                    version = self._format_version(connection)
                    is_ready = version == FORMAT_VERSION or (version and self.readonly)
                    if is_ready and self._find_blobs(connection, may_move=False):
                        return
                if version is None and not self._create:
                    raise StoreError("there is no store at that address")
                with channel.transaction() as connection:
                    if not self._relations(connection):
                        connection.exec_driver_sql(f'CREATE SCHEMA "{self._server.schema}"')
                    if self._format_version(connection) != FORMAT_VERSION:
                        opening.migrate(connection)
                    self._find_blobs(connection, may_move=True)
        except Unreachable:
            raise
        except FAILURES as error:
            raise StoreError(f"{self.name} cannot be opened: {cause_of(error)}") from None

    def _relations(self, connection: Connection) -> set[str | None]:
        """Empty if the schema does not exist, and only None if it is empty."""
        return set(connection.scalars(_RELATIONS, {"schema": self._server.schema}))

    def _format_version(self, connection: Connection) -> str | None:
        relations = self._relations(connection) - {None}
        if not relations:
            return None
        if header.name not in relations:
            raise StoreError(
                f"its schema {self._server.schema!r} holds another program's tables; "
                "name a new one with ?schema="
            )
        return opening.known_version(opening.stored_version(connection), "it")

    def _find_blobs(self, connection: Connection, *, may_move: bool) -> bool:
        """All hosts must use one place. False if the store has yet to be told of this one."""
        own_id, known = connection.execute(select(header.c.id, header.c.blobs)).one()
        given = self._server.blobs or known
        # Under its own id, so that stores which share a place do not collect each other's blobs.
        location = f"{given}/{own_id}"
        is_folder = given is not None and not given.startswith("s3://")
        is_mounted_elsewhere = known and given != known and is_folder and Path(location).is_dir()
        if given != known and not is_mounted_elsewhere:
            if self.readonly or connection.scalar(select(segments.c.name).limit(1)):
                raise StoreError(f"its tensors are in {known or 'no place'}, not in {given}")
            if not may_move:
                return False
            if is_folder:
                SharedFolder(Path(location)).create()
            connection.execute(update(header).values(blobs=given))
        self.blobs.settle(location if given else None)
        return True

    # In use

    @property
    def is_unreachable(self) -> bool:
        return self.outage.cause is not None

    @property
    def num_outages(self) -> int:
        return self.outage.count + self.blobs.outage.count

    def lock(self, name: str) -> AdvisoryLock:
        return AdvisoryLock(self.reader, name)

    def _orphans(self, channel: PostgresChannel) -> set[str]:
        """A writer holds its blob's lock from before the write until after the commit. So a blob
        that is listed, then found unlocked, and then found to have no row, will never get one.
        """
        names, held = self.blobs.names(), channel.held_locks()
        with channel.reading() as connection:
            names -= set(connection.scalars(select(segments.c.name)))
        return {name for name in names if channel.lock_number(name) not in held}

    def count_orphans(self) -> int:
        return len(self._orphans(self.reader)) if self.blobs.location else 0

    def collect_orphans(self, *, wait: bool) -> None:
        """Listing a bucket is slow: unasked, one host does it in an hour, behind its calls."""
        if not self.blobs.location:
            return
        if wait:
            self.blobs.delete(self._orphans(self.reader))
            return
        due = update(header).where(header.c.swept_at < func.now() - SWEEP_EVERY)
        with suppress(*FAILURES):
            with self.writer.transaction(Writing.BESIDE) as connection:
                is_our_turn = connection.execute(due.values(swept_at=func.now())).rowcount
            if is_our_turn:
                self._sweeper.submit(self._sweep, tuple)

    def _sweep(self) -> None:
        with suppress(*FAILURES), self._spare_channel() as channel:
            self.blobs.delete(self._orphans(channel))

    def has_place(self, *, create: bool) -> bool:
        return True

    def recover_files(self) -> None:
        """They are the server's."""

    report_accident = recover_files

    def compact(self) -> None:
        """The server's autovacuum does it."""

    erase_deleted = compact

    def size_bytes(self) -> int:
        with self.reader.reading() as connection:
            return budget.file_bytes(connection) + budget.table_bytes(connection, segments)

    def close(self) -> None:
        self._sweeper.flush()
        for part in (self.outage, self.blobs.outage, self.reader, self.writer):
            part.close()
