"""What one sequence of a request holds, and how it becomes cache entries."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from continuum.context.coordinator import ContextCacheCoordinator
from continuum.context.gdn import GdnCachePlan
from continuum.context.pages import Block, Page
from continuum.context.spec import PAGE_TOKENS, pages_for
from continuum.errors import LifecycleError
from continuum.policy import ReusePolicy, ReusePolicyKind


class Slot:
    """Only `ContextCacheRequest` uses this, with the coordinator's lock held."""

    def __init__(
        self, cache: ContextCacheCoordinator, namespace: str, policy: ReusePolicy, tokens: list[int]
    ) -> None:
        self.cache, self.namespace = cache, namespace
        self.tokens = tokens
        """The prompt with its media keyed, then the reply's tokens as they are consumed."""
        self.prompt_len = len(tokens)
        self.plan = cache.plan(namespace, tokens)
        self.shares = policy.kind is not ReusePolicyKind.NEVER
        self._generation = cache.generation(namespace)

        match = cache.match(namespace, tokens if self.shares else ())
        self.matched_len = match.num_tokens
        self.start, self.checkpoint = cache.resume_point(tokens, match, self.plan)
        self.usable_len = self.start
        self.hit = match.pages[: pages_for(self.start)]
        if not policy.should_attempt(tokens, self.start):
            self.go_cold()

        self.length = 0
        """How many tokens the pages and the recurrent state have seen."""
        self.pages: list[Block] = []
        self.state: Block | None = None
        self.sources: list[Block] = []
        """Shared blocks that are still to be copied from."""
        self.restore_from: Block | None = None
        self.captures: dict[int, Block] = {}
        self.retired: list[Block] = []
        self.step_end: int | None = None
        self.is_finished = False
        self._last_whole: Page | None = None
        self._last_saved = 0

    @property
    def may_publish(self) -> bool:
        return self.shares and self._generation == self.cache.generation(self.namespace)

    def go_cold(self) -> None:
        self.start, self.checkpoint, self.hit = 0, None, []

    def pin_hit(self) -> None:
        whole = self.start // PAGE_TOKENS
        self.pages = [page.block for page in self.hit[:whole]]
        self.sources = [page.block for page in self.hit[whole:]]
        if self.checkpoint:
            self.restore_from = self.checkpoint.block
            self.sources += [self.checkpoint.block, self.checkpoint.page.block]
        self._last_whole = self.hit[whole - 1] if whole else None
        self.length = self._last_saved = self.start
        self.cache.lease([*self.pages, *self.sources])

    def count_hit(self) -> None:
        self.cache.budget.order.use([*self.hit, self.checkpoint] if self.checkpoint else self.hit)
        if self.checkpoint:
            self.plan.restored(self.start)

    def blocks(self) -> list[Block]:
        """Every lease of this slot."""
        state = [self.state] if self.state else []
        return [*self.pages, *state, *self.sources, *self.captures.values(), *self.retired]

    def release(self) -> None:
        self.cache.release(self.blocks())
        self.pages, self.state, self.sources, self.captures, self.retired = [], None, [], {}, []
        self.restore_from = None

    def reserve_capture(self, position: int) -> bool:
        if position not in self.captures:
            if not (blocks := self.cache.allocate(0, 1)):
                self.cache.num_skipped_captures += 1
                return False
            self.captures[position] = blocks[0]
        return True

    @property
    def _captures_in_decode(self) -> bool:
        spec = self.cache.spec
        is_planned = spec.hybrid and spec.gdn_policy == "planned"
        return is_planned and self.shares and self.plan.alignment > 1

    def most_decode_tokens(self) -> int:
        """Only a step's first token is sure to be kept, so only that may reach a capture."""
        if not self._captures_in_decode:
            return sys.maxsize
        return self.plan.alignment - (self.length + 1) % self.plan.alignment

    def reserve_aligned_capture(self) -> None:
        """Where checkpoints must be aligned, a reply keeps the last such state that it passed."""
        position = self.length + 1
        if self._captures_in_decode and position % self.plan.alignment == 0:
            if self.captures:
                self.captures[position] = self.captures.popitem()[1]
            self.reserve_capture(position)

    def states_at(self, length: int) -> list[Block]:
        assert self.state and self.step_end is not None
        if not self.length < length <= self.step_end:
            raise LifecycleError(
                f"this step runs from {self.length} to {self.step_end} tokens, not to {length}"
            )
        return [self.state, *filter(None, [self.captures.get(length)])]

    def gdn_plan(self, capture_at: Sequence[int]) -> GdnCachePlan:
        return GdnCachePlan(
            self.restore_from.handle if self.restore_from else None,
            tuple((at - self.length, self.captures[at].handle) for at in capture_at),
            tuple(block.handle for block in self.retired),
        )

    def advance(self, length: int) -> None:
        """The worker has obeyed the last plan, and computed this far."""
        self.cache.release([*self.sources, *self.retired])
        self.length, self.step_end = length, None
        self.sources, self.retired, self.restore_from = [], [], None

    def publish(self, limit: int, donate_state: bool = False) -> None:
        """Makes the first `limit` tokens' pages and captures findable, as far as there is room."""
        if not self.may_publish:
            return
        if donate_state and self.state and self.length == limit and limit not in self.captures:
            self.captures[limit], self.state = self.state, None
        last = self._publish_pages(limit)
        for position in sorted(at for at in self.captures if at <= limit):
            block = self.captures.pop(position)
            if last and position <= last.position:
                self._publish_checkpoint(last, position, block)
            self.cache.release([block])

    def _publish_pages(self, limit: int) -> Page | None:
        """Returns the last page. A page in part is shared as it is: later writes lie beyond it."""
        page = self._last_whole
        for start in range(page.position if page else 0, limit, PAGE_TOKENS):
            tokens = tuple(self.tokens[start : min(start + PAGE_TOKENS, limit)])
            own = self.pages[start // PAGE_TOKENS]
            page = self.cache.publish_page(self.namespace, self._last_whole, tokens, own)
            if page is None:
                return self._last_whole
            if len(tokens) == PAGE_TOKENS:
                self._last_whole = page
                if page.block is not own:  # it was there already, with the same content
                    self.cache.budget.order.use([page])
                    self.cache.lease([page.block])
                    self.cache.release([own])
                    self.pages[start // PAGE_TOKENS] = page.block
        return page

    def _publish_checkpoint(self, page: Page, position: int, block: Block) -> None:
        if page.block.entry is not page:
            return  # a partial page, evicted to make room for an earlier checkpoint
        while page.parent.position >= position:
            assert isinstance(page.parent, Page)
            page = page.parent
        tokens = tuple(self.tokens[page.parent.position : position])
        saves_tokens = max(1, position - self._last_saved)
        self.retired += self.cache.publish_checkpoint(page, tokens, block, saves_tokens)
        self._last_saved = position


def lease_all(coordinator: ContextCacheCoordinator, slots: list[Slot], headroom: int) -> bool:
    """Pins the hits before anything is evicted to make room for the rest."""
    for slot in slots:
        slot.pin_hit()
    needs = [pages_for(slot.prompt_len + headroom) - len(slot.pages) for slot in slots]
    blocks = coordinator.allocate(sum(needs), len(slots) * coordinator.spec.hybrid)
    if blocks is None:
        for slot in slots:
            slot.release()
        return False
    fresh = iter(blocks)
    for slot, need in zip(slots, needs, strict=True):
        slot.pages += [next(fresh) for _ in range(need)]
    for slot in slots:
        slot.state = next(fresh, None)
    return True
