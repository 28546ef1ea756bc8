"""Connections that are safe across threads and forks: what all have in common, and SQLite's."""

from __future__ import annotations

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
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
    """The driver's own first line, without the statement and its values."""
    return " ".join(str(getattr(error, "orig", None) or error).partition("\n")[0].split())


class Writing(Enum):
    IN_TURN = auto()
    """Under the store's write lock, so that ids rise in the order of their commits."""
    AT_LENGTH = auto()
    """The same, for statements that may take long."""
    AT_ONCE = auto()
    """One statement, which commits by itself and takes no lock of ours."""


class Channel(ForkSafe, ABC):
    """One connection, opened when needed and used by one thread at a time."""

    def __init__(self, url: str, **options: Any) -> None:
        self._engine = create_engine(url, creator=self._connect, poolclass=NullPool, **options)
        self._connection: Connection | None = None
        self._driver: Any = None
        self._closed = False
        super().__init__(lock_rank=3)  # last: from here on, another thread's fork may find it

    @abstractmethod
    def _connect(self) -> Any:
        """Opens the driver's connection, and keeps it in `_driver`."""

    @abstractmethod
    def _is_stale(self) -> bool: ...

    @abstractmethod
    def _begin(self, connection: Connection, writing: Writing) -> None:
        """Takes the write lock at once: one taken halfway through could not be waited for."""

    def _abandon(self, connection: Connection) -> None:
        """After a failed write, so that the next one starts afresh."""
        self.disconnect()

    def _open(self) -> Connection:
        if self._closed:
            raise StoreError("the store has been closed")
        if self._connection is not None and self._is_stale():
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
    def transaction(self, writing: Writing = Writing.IN_TURN) -> Iterator[Connection]:
        with self.lock:
            connection = None
            try:
                with self.reading() as connection:
                    if writing is not Writing.AT_ONCE:
                        self._begin(connection, writing)
                    yield connection
                    connection.commit()
            except BaseException:
                if connection is not None:
                    self._abandon(connection)
                raise

    @contextmanager
    def driver(self) -> Iterator[Any]:
        """For what SQLAlchemy has no words for."""
        with self.reading():
            yield self._driver

    def disconnect(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(*FAILURES):
                    connection.close()

    def close(self) -> None:
        with self.lock:
            self.disconnect()
            self._closed = True


class SqliteChannel(Channel):
    """SQLite's locks do not survive a fork, so a file's connection is closed before each."""

    def __init__(
        self, path: Path | None, *, readonly: bool = False, pragmas: Sequence[str] = ()
    ) -> None:
        self._path, self._readonly, self._pragmas = path, readonly, pragmas
        self._frozen_as: tuple[int, ...] | None = None
        super().__init__("sqlite://")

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

    def _is_stale(self) -> bool:
        return self._frozen_as is not None and self._frozen_as != self._resting_state()

    def _begin(self, connection: Connection, writing: Writing) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _abandon(self, connection: Connection) -> None:
        with suppress(*FAILURES):
            connection.rollback()
        if self._path:  # a store in memory ends with its connection
            self.disconnect()

    def before_fork(self) -> None:
        if self._path:
            self.disconnect()
