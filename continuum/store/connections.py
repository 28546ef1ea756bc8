"""Connections to the SQLite file that are safe across threads and forks."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import SQLAlchemyError

from continuum.concurrency import ForkSafe
from continuum.errors import StoreError
from continuum.store.statements import Statement

BUSY_SECONDS = 30.0
FAILURES = (SQLAlchemyError, sqlite3.Error, OSError, StoreError)


def cause_of(error: BaseException) -> str:
    """The driver's own words, without SQLAlchemy's copy of the statement and its values."""
    return str(getattr(error, "orig", None) or error)


class Channel(ForkSafe):
    """One connection, opened when needed and used by one thread at a time.

    SQLite's locks do not survive a fork, so a file's connection is closed before each.
    """

    def __init__(
        self, path: Path | None, *, readonly: bool = False, pragmas: Sequence[str] = ()
    ) -> None:
        super().__init__(lock_rank=3)
        self._path, self._readonly, self._pragmas = path, readonly, pragmas
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        self._connection: Connection | None = None
        self._driver: sqlite3.Connection | None = None
        self._frozen_as: tuple[int, ...] | None = None
        self._closed = False

    def _resting_state(self) -> tuple[int, ...] | None:
        """The file's signature, if no one has it open and it has no log to recover."""
        if self._path is None or any(
            Path(f"{self._path}-{log}").exists() for log in ("wal", "journal")
        ):
            return None
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _connect(self) -> sqlite3.Connection:
        target = "file::memory:"
        if self._path:
            # Even a reader makes -wal and -shm files, unless it is told that nothing changes.
            self._frozen_as = self._resting_state() if self._readonly else None
            mode = "ro&immutable=1" if self._frozen_as else "ro" if self._readonly else "rw"
            target = f"{self._path.as_uri()}?mode={mode}"
        driver = sqlite3.connect(
            target, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        driver.text_factory = lambda data: data.decode(errors="replace")  # the checksum will tell
        try:
            for pragma in self._pragmas:
                driver.execute(f"PRAGMA {pragma}").fetchall()
        except BaseException:
            driver.close()
            raise
        self._driver = driver
        return driver

    def _open(self) -> Connection:
        if self._closed:
            raise StoreError("the store has been closed")
        if self._frozen_as and self._frozen_as != self._resting_state():
            self.disconnect()
        if self._connection is None:
            self._connection = self._engine.connect()
        return self._connection

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.lock:
            yield self._open()

    def fetch(self, statement: Statement, values: Mapping[str, Any]) -> list[Any]:
        with self.lock:
            dialect = self._open().dialect
            return statement.run(self._driver, dialect, values)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Takes the write lock at once: one taken halfway through could not be waited for."""
        with self.lock:
            connection = self._open()
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
                connection.commit()
            except BaseException:
                with suppress(*FAILURES):
                    connection.rollback()
                if self._path:
                    self.disconnect()
                raise

    @contextmanager
    def driver(self) -> Iterator[sqlite3.Connection]:
        """For what SQLAlchemy has no words for."""
        with self.lock:
            self._open()
            assert self._driver
            yield self._driver

    def disconnect(self) -> None:
        with self.lock:
            connection, self._connection, self._frozen_as = self._connection, None, None
            if connection is not None:
                with suppress(*FAILURES):
                    connection.close()

    def close(self) -> None:
        with self.lock:
            self.disconnect()
            self._closed = True

    def before_fork(self) -> None:
        if self._path:
            self.disconnect()
