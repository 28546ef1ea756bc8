"""The pages and checkpoints of one kind of model state, and the pool that they live in."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from continuum.context.eviction import Budget
from continuum.context.gdn import GdnPrefixStatePolicy
from continuum.context.pages import (
    Block,
    Checkpoint,
    Entry,
    Match,
    Node,
    Page,
    Tokens,
    find_match,
    walk,
)
from continuum.context.planning import PlannedPrefill, plan_prefill
from continuum.context.spec import PAGE_TOKENS, StateSpec, pages_for
from continuum.errors import BackendError, describe
from continuum.keys import chain


class Pool(Protocol):
    """The memory behind handles. Pages and recurrent states are numbered apart, each from 0."""

    block_bytes: tuple[int, int]
    """What a page and a recurrent state really take, padding included."""

    def copy(self, is_state: bool, source: int, destination: int) -> None: ...

    def read(self, is_state: bool, handle: int) -> bytes: ...

    def write(self, is_state: bool, handle: int, data: bytes) -> None: ...

    def discard(self, is_state: bool, handle: int) -> None:
        """Gives the memory back. Its content is undefined when the handle is used again."""

    def synchronize(self) -> None:
        """Waits until the device has finished all that it was given."""


class LeasedEntry(NamedTuple):
    """An entry as it was when it was leased."""

    key: bytes
    parent_key: bytes
    """The key of the last whole page before it."""
    tokens: Tokens
    block: Block


@dataclass(eq=False, slots=True)
class Lease:
    """A lease on a cached prefix: its pages in order, then its checkpoints."""

    coordinator: ContextCacheCoordinator
    namespace: str
    items: list[LeasedEntry]
    generation: int

    @property
    def is_forgotten(self) -> bool:
        return self.generation != self.coordinator.generation(self.namespace)

    def release(self) -> None:
        with self.coordinator.lock:
            items, self.items = self.items, []
            self.coordinator.release(item.block for item in items)


class ContextCacheCoordinator:
    """Owns a pool's blocks and their indexes. `ContextCacheRequest` is the way to use it.

    Methods that take or return blocks and entries expect the caller to hold `lock`.
    """

    def __init__(self, spec: StateSpec, pool: Pool, budget: Budget, lock: threading.RLock) -> None:
        self.spec, self.pool, self.budget, self.lock = spec, pool, budget, lock
        self.num_pages = self.num_checkpoints = self.num_skipped_captures = self.num_preempted = 0
        self._roots: dict[str, Node] = {}
        self._namespaces: dict[Node, str] = {}
        self._blocks: tuple[list[Block], list[Block]] = ([], [])  # by is_state, then by handle
        self._free: tuple[list[Block], list[Block]] = ([], [])
        self._checkpoints: dict[bytes, Checkpoint] = {}
        self._slots = (
            None if spec.gdn_policy == "planned" else GdnPrefixStatePolicy(spec.gdn_policy)
        )
        self._clearings: Counter[str | None] = Counter()
        self._failure: str | None = None

    # Looking

    def match(self, namespace: str, tokens: Sequence[int]) -> Match:
        return find_match(self._roots.get(namespace), tokens)

    def plan(self, namespace: str, tokens: Sequence[int]) -> PlannedPrefill:
        return plan_prefill(self.spec, namespace, tokens, self._slots)

    def resume_point(
        self, tokens: Sequence[int], match: Match, plan: PlannedPrefill
    ) -> tuple[int, Checkpoint | None]:
        """The deepest position that every kind of layer can restore, leaving a token to run."""
        if not self.spec.hybrid:
            return min(match.num_tokens, len(tokens) - 1), None
        usable = (c for c in match.checkpoints(tokens) if plan.can_restore(c.position))
        checkpoint = next(usable, None)
        return (checkpoint.position if checkpoint else 0), checkpoint

    def probe(self, namespace: str, tokens: Sequence[int]) -> tuple[int, int]:
        """The matched and the usable length of a prompt. It changes nothing."""
        with self.lock:
            match = self.match(namespace, tokens)
            return match.num_tokens, self.resume_point(tokens, match, self.plan(namespace, tokens))[
                0
            ]

    def was_evicted(self, namespace: str, tokens: Sequence[int]) -> bool:
        """Whether the first page of these tokens was evicted not long ago."""
        with self.lock:
            key = chain(self.spec.root_key(namespace), tokens[:PAGE_TOKENS])
            return self.budget.order.remembers(key)

    def bytes_for(self, num_tokens: int, num_checkpoints: int = 0) -> int:
        """What one sequence of this length needs in order to run, and to save checkpoints."""
        page_bytes, state_bytes = self.pool.block_bytes
        return pages_for(num_tokens) * page_bytes + (1 + num_checkpoints) * state_bytes

    def has_ample_room(self, num_tokens: int, num_checkpoints: int) -> bool:
        """Whether a request could run and keep all its state beside today's leases."""
        size_bytes = self.bytes_for(num_tokens, num_checkpoints)
        num_entries = pages_for(num_tokens) + num_checkpoints * self.spec.hybrid
        return (
            self.budget.leased_bytes + size_bytes <= self.budget.max_bytes
            and self.budget.num_leased + num_entries <= self.budget.max_entries
        )

    def generation(self, namespace: str) -> int:
        """Changes when the namespace is cleared: what began before must publish nothing."""
        return self._clearings[None] + self._clearings[namespace]

    # Blocks

    def allocate(self, num_pages: int, num_states: int) -> list[Block] | None:
        """Leases new blocks, pages first: all of them, or none and with nothing evicted."""
        self.check_sound()
        sizes = self.pool.block_bytes
        if not self.budget.reserve(num_pages * sizes[0] + num_states * sizes[1]):
            return None
        taken = []
        for is_state in [False] * num_pages + [True] * num_states:
            if not self._free[is_state]:
                self._blocks[is_state].append(
                    Block(len(self._blocks[is_state]), is_state, sizes[is_state])
                )
                self._free[is_state].append(self._blocks[is_state][-1])
            taken.append(self._free[is_state].pop())
        self.lease(taken)
        return taken

    def lease(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.leases += 1
            if block.leases == 1:
                self.budget.leased_bytes += block.size_bytes
                self.budget.num_leased += 1

    def release(self, blocks: Iterable[Block]) -> None:
        if self._failure:
            return  # the device may still be writing to them
        for block in blocks:
            assert block.leases > 0
            block.leases -= 1
            if not block.leases:
                self.budget.leased_bytes -= block.size_bytes
                self.budget.num_leased -= 1
                self._settle(block)

    def _settle(self, block: Block) -> None:
        if block.entry:
            self.budget.order.offer(block.entry)
        elif not block.leases:
            self.pool.discard(block.is_state, block.handle)
            self._free[block.is_state].append(block)
            self.budget.used_bytes -= block.size_bytes

    def drain(self) -> None:
        """Waits for the device. If that fails, no block is ever used again."""
        try:
            self.pool.synchronize()
        except Exception as error:
            self._failure = describe(error)

    def wait_for_device(self) -> None:
        self.drain()
        self.check_sound()

    def check_sound(self) -> None:
        if self._failure:
            raise BackendError(
                f"this cache takes no more work: its device failed ({self._failure})"
            )

    # Entries

    def publish_page(
        self, namespace: str, before: Page | None, tokens: Tokens, block: Block
    ) -> Page | None:
        """The page that now covers `tokens`, perhaps an older one; None if there is no room."""
        parent = before or self._roots.get(namespace)
        page, shared = parent.closest_child(tokens) if parent else (None, 0)
        if page and shared == len(tokens):
            return page
        if page and shared == len(page.tokens):
            self._lengthen(page, tokens, block)
            return page
        if not self.budget.reserve_entry():
            return None
        parent = before or self._root(namespace)  # only now: eviction may have taken the root
        key, end = chain(parent.key, tokens), parent.position + len(tokens)
        page = Page(key, end, parent, tokens, block, self, saves_tokens=len(tokens))
        parent.link(page)
        self.num_pages += 1
        self._record(page)
        return page

    def _root(self, namespace: str) -> Node:
        if namespace not in self._roots:
            self._roots[namespace] = Node(self.spec.root_key(namespace), 0)
            self._namespaces[self._roots[namespace]] = namespace
        return self._roots[namespace]

    def _lengthen(self, page: Page, tokens: Tokens, block: Block) -> None:
        page.parent.unlink(page)
        page.key, page.tokens = chain(page.parent.key, tokens), tokens
        page.position, page.saves_tokens = page.parent.position + len(tokens), len(tokens)
        page.parent.link(page)
        if page.block is not block:
            page.block.entry = None
            self._settle(page.block)
            page.block, block.entry = block, page
        self.budget.order.grew(page)

    def publish_checkpoint(
        self, page: Page, tokens: Tokens, block: Block, saves_tokens: int
    ) -> list[Block]:
        """Files a state that has seen `tokens` of `page`, if it is new and there is room.

        Returns the blocks that a block policy dropped in its favour, leased to the caller.
        """
        anchor = page.parent
        if tokens in anchor.checkpoints:
            return []
        self.lease([page.block])
        has_room = self.budget.reserve_entry()
        if has_room:
            key, end = chain(anchor.key, tokens), anchor.position + len(tokens)
            checkpoint = Checkpoint(key, end, page, tokens, block, self, saves_tokens)
            anchor.checkpoints[tokens] = self._checkpoints[key] = checkpoint
            self.num_checkpoints += 1
            self._record(checkpoint)
        self.release([page.block])
        if not has_room or self._slots is None:
            return []
        dropped = [self._checkpoints[k] for _, k in self._slots.admit([(end // PAGE_TOKENS, key)])]
        retired = [old.block for old in dropped if not old.block.leases]
        self.lease(retired)
        for old in dropped:
            self.remove(old)
        return retired

    def _record(self, entry: Entry) -> None:
        entry.block.entry = entry
        if isinstance(entry.parent, Entry):
            entry.parent.dependents += 1
        self.budget.num_entries += 1
        self.budget.order.add(entry)

    def remove(self, entry: Entry) -> None:
        assert not entry.dependents
        parent = entry.parent
        if isinstance(entry, Checkpoint):
            del entry.anchor.checkpoints[entry.tokens], self._checkpoints[entry.key]
            self.num_checkpoints -= 1
            if self._slots is not None:
                self._slots.forget([(entry.position // PAGE_TOKENS, entry.key)])
        elif isinstance(entry, Page):
            parent.unlink(entry)
            self.num_pages -= 1
        self.budget.num_entries -= 1
        self.budget.order.remove(entry)
        entry.block.entry = None
        self._settle(entry.block)
        if isinstance(parent, Entry):
            parent.dependents -= 1
            self.budget.order.offer(parent)
        elif not parent.children:
            del self._roots[self._namespaces.pop(parent)]

    def clear(self, namespace: str | None = None) -> None:
        with self.lock:
            self._clearings[namespace] += 1
            for name, root in list(self._roots.items()):
                if namespace in (None, name):
                    for entry in reversed(list(walk(root))):
                        self.remove(entry)
                        self.budget.order.forget(entry)

    # For those who do not run a request

    def lease_prefix(self, namespace: str, tokens: Sequence[int]) -> Lease:
        """Leases what is cached of these tokens, so that it can be read at leisure."""
        with self.lock:
            match = self.match(namespace, tokens)
            items = [LeasedEntry(p.key, p.parent.key, p.tokens, p.block) for p in match.pages]
            items += [
                LeasedEntry(c.key, c.anchor.key, c.tokens, c.block)
                for c in match.checkpoints(tokens)
            ]
            self.lease(item.block for item in items)
            return Lease(self, namespace, items, self.generation(namespace))

    hold = lease_prefix
    num_set_aside = property(lambda self: self.num_preempted)

    def want(self, namespace: str, tokens: Sequence[int]) -> Entry | None:
        """Makes a pending prompt's resume point the last to be evicted, until `unwant`."""
        with self.lock:
            match = self.match(namespace, tokens)
            start, checkpoint = self.resume_point(tokens, match, self.plan(namespace, tokens))
            tip = checkpoint or (match.pages[pages_for(start) - 1] if start else None)
            if tip:
                tip.wanted += 1
            return tip

    def unwant(self, entry: Entry) -> None:
        with self.lock:
            entry.wanted -= 1
            self.budget.order.offer(entry)

    def prefixes(self) -> Iterator[tuple[str, list[int]]]:
        """(namespace, tokens) of every cached prefix that no other extends."""
        with self.lock:
            leaves = [
                (namespace, entry)
                for namespace, root in self._roots.items()
                for entry in walk(root)
                if isinstance(entry, Page) and not entry.children
            ]
        for namespace, leaf in leaves:
            parts: list[Tokens] = []
            node: Node = leaf
            while isinstance(node, Page):
                parts.append(node.tokens)
                node = node.parent
            yield namespace, [token for part in reversed(parts) for token in part]

    def audit(self) -> list[Block]:
        """Checks the tree against the blocks, and returns the blocks in use."""
        entries = [entry for root in self._roots.values() for entry in walk(root)]
        dependents = Counter(entry.parent for entry in entries)
        for entry in entries:
            before = entry.anchor if isinstance(entry, Checkpoint) else entry.parent
            assert entry.block.entry is entry and entry.dependents == dependents[entry]
            assert (
                entry.key == chain(before.key, entry.tokens) and before.position % PAGE_TOKENS == 0
            )
            assert entry.ordered == sorted(entry.children)
            if isinstance(entry.parent, Page):
                assert entry.parent.block.entry is entry.parent, "stranded without its prefix"
                assert (
                    before is entry.parent
                    or entry.parent.tokens[: len(entry.tokens)] == entry.tokens
                )
        free = [*self._free[0], *self._free[1]]
        in_use = [b for blocks in self._blocks for b in blocks if b.leases or b.entry]
        assert len(free) == len(set(free)) and not any(b.leases or b.entry for b in free)
        assert len(free) + len(in_use) == sum(map(len, self._blocks)), "a block has leaked"
        assert sum(b.entry is not None for b in in_use) == len(entries)
        assert self.num_pages + self.num_checkpoints == len(entries)
        return in_use
