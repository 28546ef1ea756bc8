"""What happens while a database or a bucket does not answer."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from continuum.concurrency import ForkSafe
from continuum.errors import StoreError, warn

PROBE_SECONDS = 1.0
QUIET_SECONDS = 60.0
"""A service that goes away again within this time is still in the same outage: no new warning."""

_log = logging.getLogger("continuum")


class Unreachable(StoreError):
    """A service cannot be reached. This says nothing of what it holds."""

    cause = ""


class Outage(ForkSafe):
    """Only the first use of a service that is away waits for it. Later ones fail at once, while
    a thread looks out for its return. With no `probe`, every use tries, and no one is warned.
    """

    def __init__(
        self, service: str, meanwhile: str = "", probe: Callable[[], object] | None = None
    ) -> None:
        super().__init__(lock_rank=4)
        self._service, self._meanwhile, self._probe = service, meanwhile, probe
        self.cause: str | None = None
        """None while the service is taken to be there."""
        self.count = 0
        self._quiet_until = 0.0
        self._is_watching = False
        self._closed = threading.Event()

    def check(self) -> None:
        if cause := self.cause:
            self._watch()  # a forked child has no thread yet
            raise self._error(cause)

    def begin(self, cause: str) -> Unreachable:
        """Notes that the service did not answer, and returns the error to raise."""
        with self.lock:
            is_new = self._probe is not None and self.cause is None
            if is_new:
                self.cause, self.count = cause, self.count + 1
                self._watch()
            is_due = is_new and time.monotonic() >= self._quiet_until
        if is_due:
            warn(f"{self._error(cause)}; {self._meanwhile} until it is back")
        return self._error(cause)

    def _error(self, cause: str) -> Unreachable:
        error = Unreachable(f"{self._service} cannot be reached ({cause})")
        error.cause = cause
        return error

    def _watch(self) -> None:
        with self.lock:
            if self.cause and not self._is_watching:
                threading.Thread(target=self._wait, name="continuum-outage", daemon=True).start()
                self._is_watching = True

    def _wait(self) -> None:
        assert self._probe
        heard = {self.cause}
        while not self._closed.wait(PROBE_SECONDS):
            try:
                self._probe()
            except Exception as error:
                # It may be back, but refuse us: that must not hide behind the first cause.
                if not isinstance(error, Unreachable | ConnectionError) and str(error) not in heard:
                    heard.add(str(error))
                    _log.warning("%s", error)
                continue
            with self.lock:
                self.cause, self._is_watching = None, False
                self._quiet_until = time.monotonic() + QUIET_SECONDS
            _log.info("%s is back", self._service)
            return

    def close(self) -> None:
        self._closed.set()

    def after_fork(self) -> None:
        was_closed, self._closed = self._closed.is_set(), threading.Event()
        self._is_watching = was_closed
