"""Lets one of several identical calls go to the backend while the others wait for its reply."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from continuum.concurrency import Cancellation, ForkSafe

if TYPE_CHECKING:
    from continuum.store.locks import FileLock

POLL_SECONDS = 0.01
STALLED_SECONDS = 2.0
"""A stream left unread for this long loses its claim; its reader may be the one waiting."""


class Claim:
    __slots__ = ("file_lock", "key", "paused_at", "released")

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.released = threading.Event()
        self.file_lock: FileLock | None = None
        self.paused_at: float | None = None


class CallsInFlight(ForkSafe):
    """Threads wait on an event, and processes on a lock that dies with its holder."""

    def __init__(self, file_lock: Callable[[str], FileLock] | None = None) -> None:
        super().__init__()
        self._file_lock = file_lock
        self._claims: dict[bytes, Claim] = {}

    def claim(self, key: bytes, cancellation: Cancellation, on_wait: Callable[[], object]) -> Claim:
        """Waits for its turn. Look the reply up again afterwards, and `release` in any case."""
        claim = Claim(key)
        while (holder := self._claims.setdefault(key, claim)) is not claim:
            on_wait()
            cancellation.check()
            holder.released.wait(5 * POLL_SECONDS)
            if (paused_at := holder.paused_at) and time.monotonic() - paused_at > STALLED_SECONDS:
                self.release(holder)
        try:
            if self._file_lock:
                lock = self._file_lock(f"call-{key.hex()}")
                while not lock.acquire(wait=False):
                    on_wait()
                    cancellation.check()
                    time.sleep(POLL_SECONDS)
                claim.file_lock = lock
        except OSError:
            pass  # with no lock to be had, other processes may repeat the call
        except BaseException:
            self.release(claim)
            raise
        return claim

    def release(self, claim: Claim) -> None:
        with self.lock:
            if self._claims.get(claim.key) is claim:
                if claim.file_lock:
                    claim.file_lock.release()
                del self._claims[claim.key]
        claim.released.set()

    def after_fork(self) -> None:
        self._claims = {}
