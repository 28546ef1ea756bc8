"""Lets one of several identical calls go to the backend while the others wait for its reply."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from continuum.concurrency import ForkSafe
from continuum.errors import StoreError

if TYPE_CHECKING:
    from continuum.store.db.database import Database
    from continuum.store.db.locks import Lock

FIRST_POLL_SECONDS, POLL_SECONDS = 0.005, 0.05
STALLED_SECONDS = 2.0
"""A stream left unread for this long loses its claim; its reader may be the one waiting."""


class Claim:
    """Its owner makes it before taking it, so that no interrupt leaves it without one."""

    def __init__(self) -> None:
        self.key = b""
        self.waiters: list[threading.Lock] = []
        self.shared_lock: Lock | None = None
        self._paused_at: float | None = None

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        self._paused_at = None

    @property
    def has_stalled(self) -> bool:
        paused_at = self._paused_at
        return paused_at is not None and time.monotonic() - paused_at > STALLED_SECONDS


class CallsInFlight(ForkSafe):
    """Threads wait on a claim, and processes and hosts on a lock that dies with its holder."""

    def __init__(self, database: Database | None = None) -> None:
        super().__init__()
        self._database = database
        self._claims: dict[bytes, Claim] = {}

    def take(self, claim: Claim, key: bytes, on_wait: Callable[[], object]) -> None:
        """Waits for its turn. Look the reply up again afterwards, and `release` in any case."""
        claim.key, database, pause = key, self._database, FIRST_POLL_SECONDS
        while (holder := self._claims.setdefault(key, claim)) is not claim:
            if database and database.is_unreachable:  # there will be no stored reply to wait for
                return
            on_wait()
            (is_released := threading.Lock()).acquire()
            holder.waiters.append(is_released)
            if not is_released.acquire(timeout=POLL_SECONDS):
                with suppress(ValueError):
                    holder.waiters.remove(is_released)
            if holder.has_stalled:
                self.release(holder)
        with suppress(OSError, StoreError):  # with no lock, other processes may repeat the call
            if database:
                claim.shared_lock = lock = database.lock(f"call-{key.hex()}")
                while not lock.try_acquire():
                    on_wait()
                    time.sleep(pause := min(1.5 * pause, POLL_SECONDS))

    def release(self, claim: Claim) -> None:
        """May be repeated, also after it was interrupted."""
        with self.lock:
            if self._claims.get(claim.key) is claim:
                if claim.shared_lock:
                    claim.shared_lock.release()
                del self._claims[claim.key]
        with suppress(IndexError):
            while True:
                claim.waiters.pop().release()

    def after_fork(self) -> None:
        self._claims = {}
