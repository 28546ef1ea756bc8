"""Connections to PostgreSQL that never wait long, and the locks that the server keeps for them."""

from __future__ import annotations

import math
import os
import re
import select
import socket
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
import sqlalchemy
from psycopg.conninfo import make_conninfo
from sqlalchemy import BigInteger, Connection, bindparam, func
from sqlalchemy.exc import DBAPIError

from continuum.errors import StoreError
from continuum.keys import digest
from continuum.store.db.addresses import Server
from continuum.store.db.connections import Channel, Writing, cause_of, interrupt_behind
from continuum.store.db.outage import Outage
from continuum.store.db.statements import Statement

PATIENT_SECONDS = 60.0
_TURN_PAUSES = (0, 0.002, 0.004, *[0.008] * 25)
# With these, either side gives up on a host that has vanished within about half a minute.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}

# A failed connection has only words, and libpq's ping would hold the GIL while it waits. A refusal
# that is not recognised is taken for an outage, whose warning gives its cause.
_REFUSAL = re.compile(r"FATAL|password|invalid |certificate|does not support SSL")
_PASSING = re.compile(r"too many|connection slots|database system is|terminating")
_BARRED = (psycopg.OperationalError, psycopg.ProgrammingError)

_NUMBER = bindparam("number", type_=BigInteger)
_TRY_LOCK = Statement(sqlalchemy.select(func.pg_try_advisory_lock(_NUMBER)))
_UNLOCK = Statement(sqlalchemy.select(func.pg_advisory_unlock(_NUMBER)))
_HELD_LOCKS = (
    "SELECT classid::bigint << 32 | objid::bigint FROM pg_locks"
    " WHERE locktype = 'advisory' AND objsubid = 1"
)


class _Driver(psycopg.Connection[Any]):
    """Hangs up on a silent server. No setting does: a frozen server's kernel still answers TCP."""

    patience_seconds = PATIENT_SECONDS
    has_timed_out = False

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg sends in whether the socket is ready, ten times a second if it is not."""
        try:
            wanted, heard_at = next(exchange), time.monotonic()
            while True:
                if is_ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.patience_seconds:
                    self.has_timed_out = True
                    with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as line:
                        line.shutdown(socket.SHUT_RDWR)  # libpq then fails as on any broken line
                wanted = exchange.send(is_ready)
        except StopIteration as end:
            return end.value

    def has_unsolicited_data(self) -> bool:
        """All that the server says to an idle client of ours is that it is closing the line."""
        if sys.platform == "win32":
            return bool(select.select([self.fileno()], [], [], 0)[0])
        line = select.poll()
        line.register(self.fileno(), select.POLLIN)
        return bool(line.poll(0))

    def disown(self) -> None:
        """In a forked child: lets go of the parent's socket without a word to the server."""
        if not self.closed:
            nowhere = os.open(os.devnull, os.O_RDWR)
            os.dup2(nowhere, self.fileno(), inheritable=False)
            os.close(nowhere)


class PostgresChannel(Channel):
    """Raises `Unreachable` if the server cannot serve it. A fork leaves the parent its locks."""

    def __init__(
        self,
        server: Server,
        outage: Outage,
        timeout_seconds: float,
        *,
        readonly: bool = False,
        tells_refusals: bool = False,
    ) -> None:
        """With `tells_refusals`, a server that is up and says no gives a plain `StoreError`."""
        self._server, self._outage, self._tells_refusals = server, outage, tells_refusals
        self._timeout_seconds, self._readonly = timeout_seconds, readonly
        self._outages_before = 0
        self._is_in_use = False
        self._unlocks: list[tuple[_Driver, int]] = []
        super().__init__(
            "postgresql+psycopg://", isolation_level="AUTOCOMMIT", use_native_hstore=False
        )

    def _connect(self) -> _Driver:
        seconds = self._timeout_seconds
        defaults = {
            "connect_timeout": math.ceil(self._server.timeout_seconds or 2),
            "fallback_application_name": "continuum",
            "tcp_user_timeout": 30_000,
            **_KEEPALIVES,
        }
        options: dict[str, Any] = {**defaults, **self._server.options, "client_encoding": "UTF8"}
        settings = {
            "search_path": f'"{self._server.schema}"',
            "default_transaction_isolation": "read committed",
            "extra_float_digits": 3,  # checksums cover floats
            "lock_timeout": math.ceil(seconds * 800),  # a busy server must not look like none
            # A host that freezes in its turn to write loses the turn.
            "idle_in_transaction_session_timeout": math.ceil(seconds * 5000),
            "tcp_user_timeout": 30_000,
            **{f"tcp_{name}": value for name, value in _KEEPALIVES.items()},
            **({"default_transaction_read_only": "on"} if self._readonly else {}),
        }
        self._outages_before = self._outage.count
        driver = self._driver = self._open_driver(make_conninfo(**options))
        driver.patience_seconds = seconds
        driver.execute(
            "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[])"
            " AS settings (name, value)",
            [list(settings), list(map(str, settings.values()))],
        )
        return driver

    def _open_driver(self, conninfo: str) -> _Driver:
        try:
            return _Driver.connect(conninfo, autocommit=True)
        except psycopg.Error as error:
            cause = cause_of(error).removeprefix("connection failed: ")
        if self._tells_refusals and _REFUSAL.search(cause) and not _PASSING.search(cause):
            raise StoreError(cause)
        raise self._outage.begin(cause)

    def _is_stale(self) -> bool:
        driver = self._driver
        is_older = self._outages_before != self._outage.count
        return bool(driver.closed or is_older or driver.has_unsolicited_data())

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.lock:
            self._outage.check()
            self._is_in_use, handled = True, sys.exception()
            try:
                yield self._open()
            except (DBAPIError, psycopg.Error) as error:
                if interrupt_behind(error, handled):
                    raise
                driver = self._driver
                # A table that is locked, gone or forbidden says as little of its rows as silence.
                is_barred = isinstance(getattr(error, "orig", error), _BARRED)
                if driver.closed or (is_barred and self._readonly and not self._tells_refusals):
                    self.disconnect()
                    silence = f"no answer in {driver.patience_seconds:g} s"
                    cause = silence if driver.has_timed_out else cause_of(error)
                    raise self._outage.begin(cause) from None
                if isinstance(error, psycopg.Error):
                    raise StoreError(cause_of(error)) from error
                raise
            finally:
                if self._driver:
                    self._driver.patience_seconds = self._timeout_seconds
                self._unlock_due()

    def _begin(self, connection: Connection, writing: Writing) -> None:
        turn = f"SELECT pg_advisory_xact_lock({self.lock_number('write')})"
        presence = self.lock_number("beside")
        locks = {
            Writing.BESIDE: f"SELECT pg_advisory_xact_lock_shared({presence})",
            Writing.ALONE: f"{turn}; SELECT pg_advisory_xact_lock({presence})",
        }
        connection.exec_driver_sql(f"BEGIN; {locks.get(writing, turn)}")
        if writing in (Writing.AT_LENGTH, Writing.ALONE):
            self._driver.patience_seconds = max(PATIENT_SECONDS, self._timeout_seconds)

    def try_turn(self, connection: Connection) -> bool:
        attempt = f"SELECT pg_try_advisory_xact_lock({self.lock_number('write')})"
        for pause in _TURN_PAUSES:
            time.sleep(pause)
            if connection.exec_driver_sql(attempt).scalar():
                return True
        return False

    def disconnect(self) -> None:
        """Without a rollback, which would wait for a server that may be away."""
        with self.lock:
            if (connection := self._connection) is not None and not connection.invalidated:
                connection.invalidate()
            super().disconnect()

    def after_fork(self) -> None:
        if self._driver:
            self._driver.disown()
        self.disconnect()

    # Advisory locks, which end with the connection

    def lock_number(self, name: str) -> int:
        return int.from_bytes(digest("continuum", self._server.schema, name)[:8]) >> 1

    def held_locks(self) -> set[int]:
        """By any host."""
        with self.reading() as connection:
            return set(connection.exec_driver_sql(_HELD_LOCKS).scalars())

    def try_lock(self, number: int) -> _Driver | None:
        """The connection that now holds the lock, if no other did."""
        with self.lock:
            [(is_ours,)] = self.fetch(_TRY_LOCK, {"number": number})
            return self._driver if is_ours else None

    def unlock(self, holder: _Driver, number: int) -> None:
        with self.lock:
            self._unlocks.append((holder, number))
            # The garbage collector may end a stream, and so its call, amid this thread's query.
            if not self._is_in_use:
                self._unlock_due()

    def _unlock_due(self) -> None:
        self._is_in_use = True
        try:
            while self._unlocks:
                holder, number = self._unlocks.pop()
                if not holder.closed and not self._has_unlocked(holder, number):
                    self.disconnect()
                    if holder.has_timed_out:
                        self._outage.begin(f"no answer in {holder.patience_seconds:g} s")
        finally:
            self._is_in_use = False

    def _has_unlocked(self, holder: _Driver, number: int) -> bool:
        with suppress(psycopg.Error):
            if not self._outage.cause:
                return bool(_UNLOCK.run(holder, self._engine.dialect, {"number": number}))
        return False


class AdvisoryLock:
    """A lock among all hosts, which the server frees when its holder dies."""

    def __init__(self, channel: PostgresChannel, name: str) -> None:
        self._channel, self._number = channel, channel.lock_number(name)
        self._holder: _Driver | None = None

    def try_acquire(self) -> bool:
        self._holder = self._channel.try_lock(self._number)
        return self._holder is not None

    def release(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None:
            self._channel.unlock(holder, self._number)
