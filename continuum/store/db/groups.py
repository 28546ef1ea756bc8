"""Group commit: what threads have queued behind one transaction shares the next.

Each system call and each statement hands the GIL on, and among busy threads it is slow to come
back. So a commit takes about as long for sixty rows as for one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from continuum.batches import batched_by_size
from continuum.concurrency import ForkSafe

T = TypeVar("T")
MAX_ITEMS = 256


class GroupCommit(ForkSafe, Generic[T]):
    """Whichever thread gets the lock leads. No thread hands over to another, or wakes it, so an
    interrupt in any of them strands none.
    """

    def __init__(self, size_of: Callable[[T], int], full_bytes: int) -> None:
        super().__init__()
        self._size_of, self._full_bytes = size_of, full_bytes
        self.after_fork()

    def after_fork(self) -> None:
        self._leading = threading.RLock()
        self._waiting: dict[object, list[T]] = {}

    def batches(self, items: Iterable[T]) -> Iterable[list[T]]:
        """Of a size to `join` with."""
        return batched_by_size(items, self._size_of, self._full_bytes, MAX_ITEMS)

    def join(self, own: list[T], commit: Callable[[list[T]], object]) -> None:
        """Returns once some thread's `commit` has had these items, even if it failed.

        A group begins with its leader's items, and only the leader hears of an error. So `commit`
        must note in each item what has become of it.
        """
        ticket = object()
        try:
            self._waiting[ticket] = own
            with self._leading:
                if self._waiting.pop(ticket, None):
                    commit(self._fill([*own]))
        finally:
            self._waiting.pop(ticket, None)

    def _fill(self, group: list[T]) -> list[T]:
        size_bytes = sum(map(self._size_of, group))
        for ticket, items in self._waiting.copy().items():
            size_bytes += sum(map(self._size_of, items))
            if size_bytes > self._full_bytes or len(group) + len(items) > MAX_ITEMS:
                break
            group += self._waiting.pop(ticket, [])
        return group
