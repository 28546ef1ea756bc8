"""Cancellation, background work, and what a fork does to locks and threads."""

from __future__ import annotations

import _thread
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

from continuum.errors import Cancelled, describe, warn


class Cancellation:
    """Set by whoever no longer wants a call's reply; watched by whoever is making it."""

    __slots__ = ("_callbacks", "requested")

    def __init__(self) -> None:
        self.requested = False
        self._callbacks: list[Callable[[], object]] = []

    def request(self) -> None:
        self.requested = True
        for callback in list(self._callbacks):
            callback()

    def on_request(self, callback: Callable[[], object]) -> None:
        """The callback may run more than once, and on any thread."""
        self._callbacks.append(callback)
        if self.requested:
            callback()

    def check(self) -> None:
        if self.requested:
            raise Cancelled("the call was cancelled")


class ForkSafe:
    """An object with a `lock`, which a forked child finds free and in a consistent state.

    A fork takes all these locks by rising `lock_rank`, so whoever holds one may wait only for
    those of a higher rank.
    """

    def __init__(self, lock_rank: int = 1) -> None:
        self.lock, self.lock_rank = threading.RLock(), lock_rank
        with _registry_lock:
            _living.add(self)

    def before_fork(self) -> None:
        """Runs in the parent, with the lock held."""

    def after_fork(self) -> None:
        """Runs in the child, which has none of the parent's other threads."""


def start_thread(thread: threading.Thread) -> None:
    """`thread.start()`, which an interrupt can leave holding a lock that the new thread needs."""
    has_started, errors = threading.Lock(), list[RuntimeError]()

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            errors.append(error)
        finally:
            has_started.release()

    has_started.acquire()
    _thread.start_new_thread(start, ())
    has_started.acquire()
    if errors:
        raise errors[0]


class Worker(ForkSafe):
    """Runs tasks in order behind their callers. Its thread lives only while there are any."""

    def __init__(self, name: str, max_pending: int) -> None:
        super().__init__()
        self._name, self._max_pending = name, max_pending
        self._pending: deque[tuple[Callable[[], object], Callable[[], object]]] = deque()
        self._runner: threading.Thread | None = None
        self._waiters: list[threading.Lock] = []

    def submit(self, task: Callable[[], object], cleanup: Callable[[], object]) -> None:
        """Waits while the queue is full. `cleanup` follows the task, and may run twice."""
        self._wait_until(lambda: len(self._pending) < self._max_pending)
        with self.lock:
            # The thread comes first, so that no interrupt leaves a task without one.
            if self._runner is None:
                # Not a daemon: a program that never closes its session still gets its writes.
                thread = threading.Thread(target=self._run, name=self._name, daemon=False)
                start_thread(thread)
                self._runner = thread
            self._pending.append((task, cleanup))

    def flush(self) -> None:
        """Waits for the tasks submitted so far."""
        with self.lock:
            last = self._pending[-1] if self._pending else None
        self._wait_until(lambda: all(item is not last for item in self._pending))

    def _wait_until(self, holds: Callable[[], bool]) -> None:
        """On plain locks, since an interrupt can leave a `Condition` in disorder."""
        while True:
            with self.lock:
                if holds():
                    return
                (has_changed := threading.Lock()).acquire()
                self._waiters.append(has_changed)
            has_changed.acquire()

    def _run(self) -> None:
        while True:
            with self.lock:
                if self._runner is not threading.current_thread():
                    return
                if not self._pending:
                    self._runner = None
                    return
                task, cleanup = self._pending[0]
            try:
                task()
            except Exception as error:
                warn(f"{self._name} failed: {describe(error)}")
            cleanup()
            with self.lock:
                self._pending.popleft()
                while self._waiters:
                    self._waiters.pop().release()

    def after_fork(self) -> None:
        self._runner, self._waiters = None, []
        while self._pending:
            self._pending.pop()[1]()


_living: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
_registry_lock = threading.RLock()
_forking = threading.local()


def _prepare() -> None:
    with _registry_lock:
        _forking.held = sorted(_living, key=lambda member: (member.lock_rank, id(member)))
    for member in _forking.held:
        member.lock.acquire()
        member.before_fork()
    _registry_lock.acquire()


def _resume(in_child: bool) -> None:
    _registry_lock.release()
    for member in _forking.held:
        member.lock.release()
        if in_child:
            member.after_fork()
    _forking.held = []


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if register := getattr(os, "register_at_fork", None):
        register(**handlers)


at_fork(
    before=_prepare,
    after_in_parent=lambda: _resume(in_child=False),
    after_in_child=lambda: _resume(in_child=True),
)
