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
        self.released: threading.Event | None = None
        """Made by the first to wait. If that is just too late, its wait times out."""
        self.shared_lock: Lock | None = None
        self.paused_at: float | None = None


class CallsInFlight(ForkSafe):
    """Threads wait on an event, and processes and hosts on a lock that dies with its holder."""

    def __init__(self, database: Database | None = None) -> None:
        super().__init__()
        self._database = database
        self._claims: dict[bytes, Claim] = {}

    def try_claim(self, key: bytes) -> Claim | None:
        """None if it is another's turn. Else as `claim`."""
        claim = Claim(key)
        if self._claims.setdefault(key, claim) is not claim:
            return None
        return claim if self._exclude_processes(claim, lambda: False) else None

    def claim(self, key: bytes, cancellation: Cancellation, on_wait: Callable[[], object]) -> Claim:
        """Waits for its turn. Look the reply up again afterwards, and `release` in any case."""
        claim, database, pause = Claim(key), self._database, FIRST_POLL_SECONDS
        while (holder := self._claims.setdefault(key, claim)) is not claim:
            if database and database.is_away:  # there will be no stored reply to wait for
                return claim
            on_wait()
            cancellation.check()
            holder.released = holder.released or threading.Event()
            holder.released.wait(POLL_SECONDS)
            if (paused_at := holder.paused_at) and time.monotonic() - paused_at > STALLED_SECONDS:
                self.release(holder)

        def tries_again() -> bool:
            nonlocal pause
            on_wait()
            cancellation.check()
            time.sleep(pause := min(1.5 * pause, POLL_SECONDS))
            return True

        self._exclude_processes(claim, tries_again)
        return claim

    def _exclude_processes(self, claim: Claim, tries_again: Callable[[], bool]) -> bool:
        """If it gives up or raises, the claim is released."""
        try:
            if self._database:
                lock = self._database.lock(f"call-{claim.key.hex()}")
                while not lock.try_acquire():
                    if not tries_again():
                        self.release(claim)
                        return False
                claim.shared_lock = lock
        except (OSError, StoreError):
            pass  # with no lock to be had, other processes may repeat the call
        except BaseException:
            self.release(claim)
            raise
        return True

    def release(self, claim: Claim) -> None:
        with self.lock:
            if self._claims.get(claim.key) is claim:
                try:
                    if claim.shared_lock:
                        claim.shared_lock.release()
                finally:
                    del self._claims[claim.key]
        if claim.released:
            claim.released.set()

    def after_fork(self) -> None:
        self._claims = {}
