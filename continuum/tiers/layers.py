"""The layer tier: model state that outlives eviction and the process."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from continuum.concurrency import Worker
from continuum.context import (
    CacheDemand,
    ContextCacheCoordinator,
    ContextCacheRequest,
    DecodeContext,
    KVCacheIndex,
    Lease,
    StateSpec,
)
from continuum.context.planning import plan_prefill
from continuum.context.spec import PAGE_TOKENS
from continuum.metrics.totals import CacheTierStats
from continuum.protocols import StateStore
from continuum.scope import Origin
from continuum.sizes import parse_size
from continuum.tiers.host_pool import MovablePool, read_ahead

if TYPE_CHECKING:
    from continuum.store.store import Store
    from continuum.store.tensors.segments import Found

MAX_PENDING_WRITES = 8
CONTINUED = (2**31 - 1,) * 2
"""Makes a prompt of a prefix: it leaves tokens to run after the prefix, and matches no page."""


class LayerKVCacheIndex:
    """Pages and checkpoints, layer by layer, in a store; with none, in `memory` of its own."""

    def __init__(self, memory: int | str = "2GB", *, store: Store | None = None) -> None:
        from continuum.store.store import Store
        from continuum.store.tensors.segments import SegmentRows

        self.store = store or Store(None, parse_size(memory, "memory"))
        self._rows = SegmentRows(self.store)
        self._writer = Worker("continuum-layer-writer", MAX_PENDING_WRITES)
        self._origin: Origin | None = None

    def for_origin(self, origin: Origin) -> Self:
        """A view for one call, which saves nothing once that has been forgotten."""
        view = copy.copy(self)
        view._origin = origin
        return view

    def _find(
        self, spec: StateSpec, namespace: str, tokens: Sequence[int], first_page: int = 0
    ) -> tuple[Found, int]:
        found = self._rows.find(spec, namespace, tokens, first_page)
        if not spec.hybrid:
            return found, min(found.num_tokens, len(tokens) - 1)
        plan = plan_prefill(spec, namespace, tokens)
        return found, max(filter(plan.can_restore, found.checkpoints), default=0)

    def probe(self, spec: StateSpec, namespace: str, tokens: Sequence[int]) -> tuple[int, int]:
        found, usable_len = self._find(spec, namespace, tokens)
        return found.num_tokens, usable_len

    def restore(self, request: ContextCacheRequest, slot: int) -> bool:
        from continuum.store.tensors.reading import Reader

        tokens, num_damaged = request.keyed_prompt(slot), self.store.num_damaged
        if (computed_len := request.computed_length(slot)) < len(tokens) - 1:
            first = computed_len // PAGE_TOKENS
            spec, namespace = request.coordinator.spec, request.demand.namespace
            found, usable_len = self._find(spec, namespace, tokens, first)
            rows = found.pages[: max(0, -(-usable_len // PAGE_TOKENS) - first)]
            rows += [state] if (state := found.checkpoints.get(usable_len)) else []
            read = partial(self._rows.read_or_drop, Reader(self.store.blobs, rows))
            request.adopt(
                slot,
                found.num_tokens,
                usable_len,
                lambda page: read(page - first),
                lambda: read(len(rows) - 1),
            )
        return self.store.num_damaged == num_damaged

    def read_layers(
        self, spec: StateSpec, namespace: str, tokens: Sequence[int], layers: range
    ) -> list[bytes | None]:
        """A run of attention layers from each stored page of these tokens, and nothing else."""
        from continuum.store.tensors.reading import read_layers

        pages = self._rows.find(spec, namespace, tokens).pages
        return [read_layers(self.store.blobs, row, layers) for row in pages]

    def save(self, hold: Lease) -> None:
        if self.store.readonly or not hold.items:
            hold.release()
        else:
            write, origin = partial(self._write, hold), self._origin
            self._writer.submit(partial(origin.run, write) if origin else write, hold.release)

    def _write(self, lease: Lease) -> None:
        from continuum.store.tensors.segments import Item

        reader = _Reader(lease)
        items = [
            Item(key, parent_key, tokens, block.is_state, partial(reader.read, number))
            for number, (key, parent_key, tokens, block) in enumerate(lease.items)
        ]
        self._rows.write(lease.coordinator.spec, lease.namespace, items, lambda: lease.is_forgotten)

    def flush(self) -> None:
        self._writer.flush()

    def merge(self, source: LayerKVCacheIndex) -> None:
        source.flush()
        self._rows.copy_from(source._rows)

    def save_all(self, index: KVCacheIndex) -> None:
        for coordinator in index.coordinators():
            for namespace, tokens in coordinator.prefixes():
                self.save(coordinator.lease_prefix(namespace, tokens))
        self.flush()

    def load_all(self, index: KVCacheIndex) -> None:
        """Reads into memory as much as its limits keep."""
        for spec, namespace, tokens in self._rows.prefixes():
            coordinator = index.coordinator(spec, MovablePool)
            ends = [len(tokens)]
            if spec.hybrid:
                ends = sorted(self._rows.find(spec, namespace, tokens).checkpoints)
            for end in ends:
                prefetch(self, coordinator, namespace, tokens[:end])

    def size(self) -> int:
        return self.stats().entries

    def stats(self) -> CacheTierStats:
        self.flush()
        count, size_bytes = self._rows.totals()
        return CacheTierStats("layer_kv", count, self._rows.capacity, size_bytes)


class _Reader:
    """Reads a lease's blocks when they are asked for. After one page, the next ones will be."""

    def __init__(self, lease: Lease) -> None:
        self._pool, self._blocks = lease.coordinator.pool, [item.block for item in lease.items]
        self._pages = [block.handle for block in self._blocks if not block.is_state]
        self._ahead: dict[int, bytes] = {}

    def read(self, number: int) -> bytes:
        if (block := self._blocks[number]).is_state:
            return self._pool.read(True, block.handle)
        if number not in self._ahead:
            self._ahead = dict(
                enumerate(read_ahead(self._pool, False, self._pages[number:]), number)
            )
        return self._ahead.pop(number)


def prefetch(
    layers: StateStore, coordinator: ContextCacheCoordinator, namespace: str, tokens: Sequence[int]
) -> None:
    """Brings the stored state of a prefix into memory, where there is room."""
    context = DecodeContext([[*tokens, *CONTINUED]])
    if request := ContextCacheRequest.begin(coordinator, CacheDemand(namespace), context, False, 0):
        with request:
            request.prepare_prefill()
            layers.restore(request, 0)
