"""Connections that are safe across threads and forks: what all have in common, and SQLite's."""

from __future__ import annotations

import sqlite3
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import SQLAlchemyError

from continuum.concurrency import ForkSafe
from continuum.errors import StoreError
from continuum.store.db.guard import Guard, identity
from continuum.store.db.statements import Statement

T = TypeVar("T")
BUSY_SECONDS = 30.0
# The driver fails to decode an error of SQLite's that quotes a damaged schema.
FAILURES = (SQLAlchemyError, sqlite3.Error, OSError, StoreError, UnicodeDecodeError)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def is_damage(error: BaseException) -> bool:
    """Of a SQLite file. Our statements are sound, so one that is refused has met a bad schema."""
    cause = getattr(error, "orig", None) or error
    code = getattr(cause, "sqlite_errorcode", 0)
    return isinstance(cause, UnicodeDecodeError) or code & 0xFF in _DAMAGE


def interrupt_behind(error: BaseException | None, handled: object) -> BaseException | None:
    """A driver that is interrupted may fail as it cleans up. `handled` came before it was used."""
    while isinstance(error, Exception) and error is not handled:
        error = error.__context__
    return None if error is handled else error


def cause_of(error: BaseException) -> str:
    """The driver's own first line, without the statement and its values."""
    return " ".join(str(getattr(error, "orig", None) or error).partition("\n")[0].split())


class Writing(Enum):
    IN_TURN = auto()
    """Under the store's write lock, so that ids rise in the order of their commits."""
    AT_LENGTH = auto()
    """The same, for statements that may take long."""
    BESIDE = auto()
    """Beside any other write but one that is made alone. It must try for the turn to share."""
    ALONE = auto()
    """At length, and with no write beside it."""


class Channel(ForkSafe, ABC):
    """One connection, opened when needed and used by one thread at a time."""

    def __init__(self, url: str, **options: Any) -> None:
        self._engine = create_engine(url, creator=self._connect, poolclass=NullPool, **options)
        self._connection: Connection | None = None
        self._driver: Any = None
        self._closed = False
        self._turn: Callable[[], AbstractContextManager[object]] = nullcontext
        super().__init__(lock_rank=3)  # last: from here on, another thread's fork may find it

    @abstractmethod
    def _connect(self) -> Any:
        """Opens the driver's connection, and keeps it in `_driver`."""

    @abstractmethod
    def _is_stale(self) -> bool: ...

    @abstractmethod
    def _begin(self, connection: Connection, writing: Writing) -> None:
        """Takes the write lock at once: one taken halfway through could not be waited for."""

    def try_turn(self, connection: Connection) -> bool:
        """For a write beside others: whether it has the write lock, which it does not await."""
        return True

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

    @contextmanager
    def transaction(self, writing: Writing = Writing.IN_TURN) -> Iterator[Connection]:
        with self.lock, self._turn():
            try:
                with self.reading() as connection:
                    self._begin(connection, writing)
                    yield connection
                    connection.commit()
            except BaseException:
                self.disconnect()  # so that the next one starts afresh
                raise

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """For several queries that must see the same moment."""
        with self.lock:
            try:
                with self.reading() as connection:
                    is_sqlite = connection.dialect.name == "sqlite"
                    level = "" if is_sqlite else "ISOLATION LEVEL REPEATABLE READ"
                    connection.exec_driver_sql(f"BEGIN {level}")
                    yield connection
            finally:
                self.disconnect()

    @contextmanager
    def driver(self) -> Iterator[Any]:
        """For what SQLAlchemy has no words for."""
        with self.lock, self._turn(), self.reading():
            yield self._driver

    # The same as functions, which are safe wherever Ctrl-C falls

    def read(self, work: Callable[[Connection], T]) -> T:
        return self._within(self.reading, work)

    def fetch(self, statement: Statement, values: Mapping[str, Any]) -> list[Any]:
        return self.read(lambda connection: statement.run(self._driver, connection.dialect, values))

    def write(self, work: Callable[[Connection], T], writing: Writing = Writing.IN_TURN) -> T:
        return self._within(partial(self.transaction, writing), work)

    def drive(self, work: Callable[[Any], T]) -> T:
        return self._within(self.driver, work)

    def _within(
        self, block: Callable[[], AbstractContextManager[Any]], work: Callable[..., T]
    ) -> T:
        with self.lock:
            handled = sys.exception()
            try:
                with block() as given:
                    return work(given)
            except BaseException as error:
                if (interrupt := interrupt_behind(error, handled)) is None:
                    raise
                # One that falls in `__enter__` or `__exit__` leaves a block suspended, with its
                # locks, for as long as the traceback lives. A notebook keeps it.
                for each in (error, interrupt):
                    traceback.clear_frames(each.__traceback__)
                self.disconnect()
                raise interrupt from None

    def disconnect(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(Exception):  # an interrupt may have left it in any state
                    connection.close()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.disconnect()


class _Driver(sqlite3.Connection):
    def close(self) -> None:
        """SQLAlchemy calls it on an interrupt, which must not be the end of a store in memory."""
        with suppress(sqlite3.Error):
            self.rollback()


class SqliteChannel(Channel):
    """SQLite's locks do not survive a fork, so a file's connection is closed before each."""

    def __init__(
        self,
        path: Path | None,
        *,
        readonly: bool = False,
        pragmas: Sequence[str] = (),
        turn: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`turn` is held around each write, from before it connects."""
        self._path, self._readonly, self._pragmas = path, readonly, pragmas
        self._frozen_as: tuple[int, ...] | None = None
        self.guard: Guard | None = None
        self.is_outdated = False
        """Set by any thread, to have it connect again at its next use."""
        super().__init__("sqlite://")
        self._turn = turn

    def _idle_signature(self) -> tuple[int, ...] | None:
        """The file's signature, if no one has it open and it has no log to recover."""
        if self._path is None or any(
            Path(f"{self._path}-{log}").exists() for log in ("wal", "journal")
        ):
            return None
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _connect(self) -> Any:
        if self._path is None and self._driver:
            return self._driver
        self._close_driver()
        target, self.is_outdated = "file::memory:", False
        if self._path:
            # Even a reader makes -wal and -shm files, unless it is told that nothing changes.
            self._frozen_as = self._idle_signature() if self._readonly else None
            mode = "ro&immutable=1" if self._frozen_as else "ro" if self._readonly else "rw"
            target = f"{self._path.as_uri()}?mode={mode}"
        driver = self._driver = sqlite3.connect(
            target,
            BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=_Driver,
            uri=True,
        )
        driver.text_factory = lambda data: data.decode(errors="replace")  # the checksum will tell
        for pragma in (*self._pragmas, "schema_version"):
            driver.execute(f"PRAGMA {pragma}").fetchall()
        if self._path and driver.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            with suppress(FileNotFoundError):  # it has no log while it is frozen
                self.guard = None if self._frozen_as else Guard.join(self._path, self)
        return driver

    def _is_stale(self) -> bool:
        if self._frozen_as is not None:
            return self._frozen_as != self._idle_signature()
        if self.guard and self._path:
            self.guard.restore_index()
            if self._readonly and identity(self._path) != self.guard.identity:
                return True
        return self.is_outdated

    def _begin(self, connection: Connection, writing: Writing) -> None:
        if not connection.in_transaction():  # or its commit would not reach the driver
            connection.begin()
        self._driver.execute("BEGIN IMMEDIATE")

    def checkpoint(self) -> None:
        """Folds the log into the file that it is connected to, whatever is at the path now."""
        if self.guard:
            self.guard.restore_index()
            with suppress(*FAILURES):
                self._driver.executescript("PRAGMA wal_checkpoint")

    def _close_driver(self) -> None:
        if driver := self._driver:
            close = partial(sqlite3.Connection.close, driver)
            self.guard.leave(self, close) if self.guard else close()
            self._driver = self.guard = None

    def disconnect(self) -> None:
        with self.lock:
            if self.guard:
                self.guard.restore_index()
            super().disconnect()
            if self._path or self._closed:  # a store in memory ends with its connection
                self._close_driver()
            elif self._driver:
                self._driver.close()

    def before_fork(self) -> None:
        if self._path:
            self.disconnect()
