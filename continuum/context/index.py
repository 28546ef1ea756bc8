"""One budget and one eviction order for the model state of every model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

from continuum.concurrency import ForkSafe
from continuum.context.coordinator import ContextCacheCoordinator, Pool
from continuum.context.eviction import Budget
from continuum.context.spec import StateSpec
from continuum.sizes import check_count, parse_size


class Mirror(Protocol):
    """Model state that a backend keeps in other processes, and that is forgotten with ours."""

    def clear(self, *, namespace: str | None = None, model: str | None = None) -> None: ...


class KVCacheIndex(ForkSafe):
    """Tiers 1 and 2: pages of 16 tokens and checkpoints, in memory. Sessions may share one.

    `max_entries` limits what is kept. `memory` limits that and running requests together.
    """

    def __init__(self, max_entries: int = 8192, memory: int | str = "2GB") -> None:
        super().__init__()
        self.max_entries = check_count(max_entries, "max_entries", minimum=0)
        self.memory_bytes = parse_size(memory, "memory")
        self.budget = Budget(self.max_entries, self.memory_bytes)
        self._coordinators: dict[StateSpec, ContextCacheCoordinator] = {}
        self._mirrors: WeakSet[Mirror] = WeakSet()
        self.sessions: WeakSet[object] = WeakSet()
        """Those that use it and are open."""

    def coordinator(
        self, spec: StateSpec, make_pool: Callable[[StateSpec, int], Pool]
    ) -> ContextCacheCoordinator:
        """The coordinator of this kind of state; `make_pool` gets the most bytes it may hold."""
        with self.lock:
            if spec not in self._coordinators:
                pool = make_pool(spec, self.memory_bytes)
                self._coordinators[spec] = ContextCacheCoordinator(
                    spec, pool, self.budget, self.lock
                )
            return self._coordinators[spec]

    def find(self, spec: StateSpec) -> ContextCacheCoordinator | None:
        return self._coordinators.get(spec)

    def coordinators(self) -> list[ContextCacheCoordinator]:
        with self.lock:
            return list(self._coordinators.values())

    def size(self) -> int:
        """How many pages and checkpoints are kept."""
        return self.budget.num_entries

    def clear(self, *, namespace: str | None = None, model: str | None = None) -> None:
        """Drops all entries, or those of a namespace or of a model's identity."""
        for coordinator in self.coordinators():
            if model in (None, coordinator.spec.model):
                coordinator.clear(namespace)
        with self.lock:
            mirrors = list(self._mirrors)
        for mirror in mirrors:
            mirror.clear(namespace=namespace, model=model)

    def release_pools(self) -> None:
        """Gives all memory back, that of running requests as they end. Mirrors keep theirs."""
        for coordinator in self.coordinators():
            coordinator.clear()
        with self.lock:
            self._coordinators.clear()

    def add_mirror(self, mirror: Mirror) -> None:
        with self.lock:
            self._mirrors.add(mirror)

    def audit(self) -> None:
        """Checks that the budget adds up and holds, and each coordinator's own books."""
        with self.lock:
            blocks = [block for c in self._coordinators.values() for block in c.audit()]
            leased = [block for block in blocks if block.leases]
            budget = self.budget
            assert budget.used_bytes == sum(b.size_bytes for b in blocks) <= self.memory_bytes
            assert (
                budget.num_entries == sum(b.entry is not None for b in blocks) <= self.max_entries
            )
            assert budget.leased_bytes == sum(b.size_bytes for b in leased)
            assert budget.num_leased == len(leased)
            assert all(
                budget.order.offers(b.entry) for b in blocks if b.entry and b.entry.evictable
            )
