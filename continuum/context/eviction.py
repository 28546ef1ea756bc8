"""Which entry goes next: the one expected to save the least work for each byte and moment held.

Entries are sorted into a few classes, by what was known when they were last used. For each class
the order learns how likely a reuse is at each age, also from entries that came back after their
eviction. Until it has seen enough, and wherever classes do not differ, it acts as LRU does.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from continuum.context.pages import Checkpoint, Entry
from continuum.context.reuse_model import ReuseModel
from continuum.context.spec import PAGE_TOKENS

MAX_TURNS = 4
GHOSTS_PER_ENTRY = 8


@dataclass(slots=True)
class _Use:
    """What is known of an entry. It outlives the entry for a while, as a ghost."""

    time: int
    count: int
    turns: int
    """How often its line of requests had been continued; for a conversation, its turns."""
    kind: int
    ticket: int | None = None
    """Which of its places in the queues is the current one."""


_FULL, _PARTIAL, _CHECKPOINT = range(3)
_WANTED = (-1, 0, 0)


def _kind(entry: Entry) -> int:
    if isinstance(entry, Checkpoint):
        return _CHECKPOINT
    return _FULL if len(entry.tokens) == PAGE_TOKENS else _PARTIAL


class EvictionOrder:
    """Time is counted in uses of entries, so that it passes with the load."""

    def __init__(self) -> None:
        self._now = 0
        self._model = ReuseModel()
        self._uses: dict[Entry, _Use] = {}
        self._ghosts: OrderedDict[tuple[bytes, bool], _Use] = OrderedDict()
        self._queues: dict[tuple[int, int, int], list[tuple[int, int, Entry]]] = {}
        """The evictable entries, oldest first, by class and by the magnitude of their worth."""
        self._num_queued = 0
        self._tickets = itertools.count()

    def add(self, entry: Entry) -> None:
        self._now += 1
        if ghost := self._ghosts.pop((entry.key, entry.block.is_state), None):
            self._uses[entry] = ghost
            self._reused(ghost)
            return
        before = self._uses.get(entry.parent)  # type: ignore[call-overload]
        # A prefix that many share says nothing of the requests that branch from it.
        turns = before.turns if before and before.count <= 2 else 0
        use = self._uses[entry] = _Use(self._now, 1, turns, _kind(entry))
        self._model.begin((use.kind, use.turns), use.time)

    def grew(self, entry: Entry) -> None:
        """A partial page has become longer."""
        use = self._uses[entry]
        self._model.abandon((use.kind, use.turns), use.time, use.time)
        use.kind, use.time, use.ticket = _kind(entry), self._now, None
        self._model.begin((use.kind, use.turns), use.time)

    def use(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._now += 1
            self._reused(self._uses[entry])

    def _reused(self, use: _Use) -> None:
        self._model.reuse((use.kind, use.turns), use.time, self._now)
        use.time, use.count, use.ticket = self._now, use.count + 1, None
        use.turns = min(use.turns + 1, MAX_TURNS)
        self._model.begin((use.kind, use.turns), use.time)

    def remove(self, entry: Entry) -> None:
        use = self._ghosts[entry.key, entry.block.is_state] = self._uses.pop(entry)
        use.ticket = None
        while len(self._ghosts) > GHOSTS_PER_ENTRY * max(len(self._uses), 128):
            _, old = self._ghosts.popitem(last=False)
            self._model.abandon((old.kind, old.turns), old.time, self._now)

    def forget(self, entry: Entry) -> None:
        if old := self._ghosts.pop((entry.key, entry.block.is_state), None):
            self._model.abandon((old.kind, old.turns), old.time, self._now)

    def remembers(self, page_key: bytes) -> bool:
        return (page_key, False) in self._ghosts

    def offer(self, entry: Entry) -> None:
        """Queues the entry, if it can be evicted."""
        if not entry.evictable:
            return
        use = self._uses[entry]
        use.ticket = next(self._tickets)
        group = _WANTED if entry.wanted else (use.kind, use.turns, _worth(entry).bit_length())
        heapq.heappush(self._queues.setdefault(group, []), (use.time, use.ticket, entry))
        self._num_queued += 1
        if self._num_queued > 2 * len(self._uses) + 64:
            for queue in self._queues.values():
                queue[:] = sorted(item for item in queue if self._is_current(item))
            self._num_queued = sum(map(len, self._queues.values()))

    def offers(self, entry: Entry) -> bool:
        return any(i[2] is entry and self._is_current(i) for q in self._queues.values() for i in q)

    def _is_current(self, item: tuple[int, int, Entry]) -> bool:
        _, ticket, entry = item
        return entry.evictable and self._uses[entry].ticket == ticket

    def _oldest(self, group: tuple[int, int, int]) -> Entry | None:
        queue = self._queues.get(group, [])
        while queue:
            is_current, entry = self._is_current(queue[0]), queue[0][2]
            if is_current and (group is _WANTED or not entry.wanted):
                return entry
            heapq.heappop(queue)
            self._num_queued -= 1
            if is_current:
                self.offer(entry)
        return None

    def victim(self) -> Entry | None:
        oldest = [e for g in list(self._queues) if g is not _WANTED and (e := self._oldest(g))]
        return min(oldest, key=self._rank) if oldest else self._oldest(_WANTED)

    def _rank(self, entry: Entry) -> tuple[float, int]:
        use = self._uses[entry]
        density = self._model.hit_density((use.kind, use.turns), use.time, self._now)
        return density * _worth(entry), use.time


def _worth(entry: Entry) -> int:
    """Tokens saved by a hit, for each GiB that they take.

    In a hybrid model, pages and checkpoints save nothing without each other, so both are charged
    for the pages. A page left with no checkpoint only shows that a prefix has been seen before.
    """
    spec = entry.owner.spec
    if isinstance(entry, Checkpoint):
        size_bytes = spec.checkpoint_bytes + entry.saves_tokens * spec.page_bytes // PAGE_TOKENS
        return int((entry.saves_tokens << 30) // size_bytes)
    return int((PAGE_TOKENS << 30) // (spec.page_bytes * (4 if spec.hybrid else 1)))


class Budget:
    """The bytes and entries that all coordinators of an index share."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self.max_entries, self.max_bytes = max_entries, max_bytes
        self.num_entries = self.used_bytes = self.num_leased = self.leased_bytes = 0
        self.evictions: Counter[str] = Counter()
        """By tier."""
        self.order = EvictionOrder()

    def reserve(self, size_bytes: int) -> bool:
        """Makes room and takes it. Evicts nothing for a demand that cannot be met."""
        if self.leased_bytes + size_bytes > self.max_bytes:
            return False
        while self.used_bytes + size_bytes > self.max_bytes:
            if not self._evict():
                return False
        self.used_bytes += size_bytes
        return True

    def reserve_entry(self) -> bool:
        return self.num_entries < self.max_entries or self._evict()

    def _evict(self) -> bool:
        if victim := self.order.victim():
            victim.owner.remove(victim)
            self.evictions["gdn_state" if victim.block.is_state else "prefix_kv"] += 1
        return victim is not None
