"""How a slot in prefill skips ahead with state from a store or from other ranks."""

from __future__ import annotations

from collections.abc import Callable

from continuum.context.slot import Slot
from continuum.context.spec import PAGE_TOKENS, pages_for
from continuum.policy import ReusePolicy

Fill = Callable[[list[int], int | None], bool]
"""Writes the pages from the first that is not whole, and the recurrent state; False on failure."""


def adopt(
    slot: Slot,
    policy: ReusePolicy,
    matched_len: int,
    usable_len: int,
    read_page: Callable[[int], bytes | None],
    read_state: Callable[[], bytes | None],
) -> None:
    """A dense model keeps the pages that came before a damaged one."""
    pool = slot.cache.pool
    slot.matched_len = max(slot.matched_len, matched_len)
    slot.usable_len = max(slot.usable_len, usable_len)
    if usable_len <= slot.length or not policy.should_attempt((), usable_len):
        return
    length = slot.length
    while length < usable_len and (data := read_page(length // PAGE_TOKENS)) is not None:
        pool.write(False, slot.pages[length // PAGE_TOKENS].handle, data)
        length = min(usable_len, (length // PAGE_TOKENS + 1) * PAGE_TOKENS)
    if slot.state:
        if length < usable_len or (data := read_state()) is None:
            return
        pool.write(True, slot.state.handle, data)
    if length > slot.length and policy.should_attempt((), length):
        with slot.cache.lock:
            _skip_to(slot, length)


def receive(slot: Slot, policy: ReusePolicy, usable_len: int, fill: Fill, is_exact: bool) -> bool:
    """All or nothing: spare blocks stand in for the page in part and the state until the end."""
    cache, first = slot.cache, slot.length // PAGE_TOKENS
    if usable_len <= slot.length or not policy.should_attempt((), usable_len):
        return False
    with cache.lock:
        if (spare := cache.allocate(1, cache.spec.hybrid)) is None:
            return False
    try:
        pages = [spare[0], *slot.pages[first + 1 : pages_for(usable_len)]]
        if not fill([page.handle for page in pages], spare[1].handle if slot.state else None):
            return False
        with cache.lock:
            slot.pages[first], spare[0] = spare[0], slot.pages[first]
            if slot.state:
                slot.state, spare[1] = spare[1], slot.state
            slot.shares &= is_exact
            slot.matched_len = max(slot.matched_len, usable_len)
            slot.usable_len = max(slot.usable_len, usable_len)
            _skip_to(slot, usable_len)
        return True
    finally:
        with cache.lock:
            cache.release(spare)


def _skip_to(slot: Slot, length: int) -> None:
    slot.advance(length)
    slot.start = length
    if slot.state and slot.shares and slot.reserve_capture(length):
        slot.cache.pool.copy(True, slot.state.handle, slot.captures[length].handle)
    slot.cache.wait_for_device()
    slot.publish(length)
