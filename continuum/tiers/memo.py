"""Tier 3: the whole reply to exactly this request."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from continuum.batches import batched_by_size
from continuum.calls import Reason
from continuum.concurrency import ForkSafe
from continuum.metrics.totals import CacheTierStats
from continuum.scope import Origin, Scope, current_origin
from continuum.sizes import check_count, parse_size
from continuum.stored import ENTRY_OVERHEAD_BYTES, StoredReply

if TYPE_CHECKING:
    from continuum.store.rows.replies import ReplyRows
    from continuum.store.store import Store

_NUM_TOMBSTONES = 4096
_BATCH_BYTES = 1 << 20


class MemoTable(ForkSafe):
    """Replies by key, in memory. With `rows` behind it, memory holds the recently used ones."""

    def __init__(
        self,
        max_entries: int | None = None,
        memory: int | str = "256MB",
        *,
        rows: ReplyRows | None = None,
    ) -> None:
        super().__init__()
        self.max_entries = None if max_entries is None else check_count(max_entries, "max_entries")
        self.memory_bytes = parse_size(memory, "memory")
        self.held_bytes = 0
        self._rows, self._num_changes = rows, 0
        self._entries: OrderedDict[bytes, StoredReply] = OrderedDict()
        self._tombstones: OrderedDict[bytes, None] = OrderedDict()

    @property
    def store(self) -> Store | None:
        return self._rows.store if self._rows is not None else None

    def get(self, key: bytes) -> StoredReply | Reason:
        """The entry, expired or not, or why there is none."""
        found = self.find(key)
        return self._rows.whole(found) if self._rows and isinstance(found, StoredReply) else found

    def find(self, key: bytes) -> StoredReply | Reason:
        """Like `get`, but `request` may be only a reference: a hit has no need of it."""
        rows = self._rows
        with self.lock:
            if (entry := self._entries.get(key)) and not (
                rows and rows.store.invalidations.is_behind
            ):
                self._entries.move_to_end(key)
                return entry
            if rows is None:
                return Reason.EVICTED if key in self._tombstones else Reason.FIRST_SEEN
            num_changes = self._num_changes
        found = rows.get(key)  # without the lock: hits must not wait for a database
        if isinstance(found, StoredReply):
            with self.lock:
                if num_changes == self._num_changes:  # else it may be out of date already
                    self._keep(found)
        return found

    def is_news(self, entry: StoredReply) -> bool:
        own = self.find(entry.key)
        return isinstance(own, Reason) or own.created_at < entry.created_at

    def is_current(self, entry: StoredReply) -> bool:
        own = self.find(entry.key)
        return isinstance(own, Reason) or own.created_at <= entry.created_at

    def count_use(self, key: bytes) -> None:
        if self._rows is not None:
            self._rows.store.count_use(key)

    def put(self, entry: StoredReply) -> None:
        """When this returns, a stored entry survives the death of the process."""
        self.put_all([entry])

    def put_all(self, entries: Iterable[StoredReply]) -> None:
        for batch in batched_by_size(entries, lambda entry: entry.size_bytes, _BATCH_BYTES, 256):
            self._remember(batch)
            if self._rows is not None:
                self._rows.put(batch)
                self._drop_unshared(batch)

    def _remember(self, entries: Iterable[StoredReply]) -> None:
        with self.lock:
            self._num_changes += 1
            for entry in entries:
                self._keep(entry)

    def _drop_unshared(self, entries: Iterable[StoredReply]) -> None:
        """Kept in memory during an outage, they would never reach another host."""
        if self._rows is not None and self._rows.store.database.is_unreachable:
            for entry in entries:
                self.drop(Scope("key", entry.key.hex()))

    def _keep(self, entry: StoredReply) -> None:
        self._discard(entry.key)
        if entry.size_bytes <= self.memory_bytes:
            self._entries[entry.key] = entry
            self.held_bytes += entry.size_bytes
        max_entries = self.max_entries or len(self._entries)
        while self._entries and (
            self.held_bytes > self.memory_bytes or len(self._entries) > max_entries
        ):
            self._discard(oldest := next(iter(self._entries)))
            if self._rows is None:
                self._tombstones[oldest] = None
                if len(self._tombstones) > _NUM_TOMBSTONES:
                    self._tombstones.popitem(last=False)

    def _discard(self, key: bytes) -> bool:
        self._tombstones.pop(key, None)
        entry = self._entries.pop(key, None)
        self.held_bytes -= entry.size_bytes if entry else 0
        return entry is not None

    def drop(self, scope: Scope) -> int:
        """Drops from memory what the scope covers, and counts it."""
        with self.lock:
            self._num_changes += 1
            if scope.kind == "key":
                return self._discard(bytes.fromhex(scope.subject))
            entries = list(self._entries.values())
            return sum(self._discard(e.key) for e in entries if scope.covers(*e[:3]))

    def newest(self, namespace: str, count: int) -> list[StoredReply]:
        return list(self.read_newest(namespace, count))

    def read_newest(self, namespace: str, count: int) -> Iterator[StoredReply]:
        """One at a time, as each may have a long conversation for its request."""
        if self._rows is not None:
            return islice(self._rows.of_namespace(namespace, newest_first=True), count)
        with self.lock:
            own = (e for e in reversed(self._entries.values()) if e.namespace == namespace)
            return iter(list(islice(own, count)))

    def entries(self) -> Iterator[StoredReply]:
        if self._rows is not None:
            return iter(self._rows)
        with self.lock:
            return iter(list(self._entries.values()))

    def size(self) -> int:
        return self.stats().entries

    def stats(self) -> CacheTierStats:
        if self._rows is None:
            capacity = self.max_entries or self.memory_bytes // ENTRY_OVERHEAD_BYTES
            return CacheTierStats("memo", len(self._entries), capacity, self.held_bytes)
        count, size_bytes = self._rows.totals()
        return CacheTierStats(
            "memo", count, self._rows.store.disk_bytes // ENTRY_OVERHEAD_BYTES, size_bytes
        )


class PendingReplies:
    """The replies of several steps that end in one call, which are written together."""

    def __init__(self) -> None:
        self._held: dict[MemoTable, list[tuple[StoredReply, Origin | None]]] = defaultdict(list)

    def put(self, memo: MemoTable, entry: StoredReply) -> None:
        """Like `MemoTable.put`, but the entry is only in memory until `write`."""
        memo._remember([entry])
        self._held[memo].append((entry, current_origin.get()))

    def write(self) -> None:
        while self._held:
            memo, held = self._held.popitem()
            if memo._rows is not None:
                memo._rows.put_each(held)
                memo._drop_unshared(entry for entry, _ in held)
