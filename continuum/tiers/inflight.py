"""Lets one of several identical calls go to the backend while the others wait for its reply."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from continuum.concurrency import Cancellation, ForkSafe
from continuum.errors import StoreError

if TYPE_CHECKING:
    from continuum.store.database import Database
    from continuum.store.locks import Lock

FIRST_POLL_SECONDS, POLL_SECONDS = 0.005, 0.05
STALLED_SECONDS = 2.0
"""A stream left unread for this long loses its claim; its reader may be the one waiting."""


class Claim:
    __slots__ = ("key", "paused_at", "released", "shared_lock")

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.released = threading.Event()
        self.shared_lock: Lock | None = None
        self.paused_at: float | None = None


class CallsInFlight(ForkSafe):
    """Threads wait on an event, and processes and hosts on a lock that dies with its holder."""

    def __init__(self, database: Database | None = None) -> None:
        super().__init__()
        self._database = database
        self._claims: dict[bytes, Claim] = {}

    def claim(self, key: bytes, cancellation: Cancellation, on_wait: Callable[[], object]) -> Claim:
        """Waits for its turn. Look the reply up again afterwards, and `release` in any case."""
        claim, database = Claim(key), self._database
        while (holder := self._claims.setdefault(key, claim)) is not claim:
            if database and database.is_away:  # there will be no stored reply to wait for
                return claim
            on_wait()
            cancellation.check()
            holder.released.wait(POLL_SECONDS)
            if (paused_at := holder.paused_at) and time.monotonic() - paused_at > STALLED_SECONDS:
                self.release(holder)
        try:
            if database:
                lock, pause = database.lock(f"call-{key.hex()}"), FIRST_POLL_SECONDS
                while not lock.try_acquire():
                    on_wait()
                    cancellation.check()
                    time.sleep(pause := min(1.5 * pause, POLL_SECONDS))
                claim.shared_lock = lock
        except (OSError, StoreError):
            pass  # with no lock to be had, other processes may repeat the call
        except BaseException:
            self.release(claim)
            raise
        return claim

    def release(self, claim: Claim) -> None:
        with self.lock:
            if self._claims.get(claim.key) is claim:
                try:
                    if claim.shared_lock:
                        claim.shared_lock.release()
                finally:
                    del self._claims[claim.key]
        claim.released.set()

    def after_fork(self) -> None:
        self._claims = {}
