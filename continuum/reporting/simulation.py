"""Replays a Mooncake-format trace through the real index and eviction order, and two yardsticks."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from continuum.context import (
    PAGE_TOKENS,
    CacheDemand,
    ContextCacheRequest,
    DecodeContext,
    KVCacheIndex,
    StateSpec,
)
from continuum.errors import InvalidRequest
from continuum.reporting.logs import read_objects

BLOCK_TOKENS = 512


class Traced(NamedTuple):
    num_tokens: int
    blocks: list[int]
    """Each stands for the whole prefix that ends with it."""


def read_trace(path: str) -> list[Traced]:
    trace, prefixes = [], dict[tuple[int, int], int]()
    for line, entry in read_objects(path):
        num_tokens, ids = entry.get("input_length"), entry.get("hash_ids")
        if type(num_tokens) is not int or num_tokens < 0:
            raise InvalidRequest(f"{path}, line {line}: input_length must be a number of tokens")
        if not isinstance(ids, list) or any(type(block) is not int for block in ids):
            raise InvalidRequest(f"{path}, line {line}: hash_ids must be a list of integers")
        blocks = [-1]
        for block in ids:
            blocks.append(prefixes.setdefault((blocks[-1], block), len(prefixes)))
        trace.append(Traced(num_tokens, blocks[1:]))
    if not any(request.num_tokens for request in trace):
        raise InvalidRequest(f"{path} holds no requests")
    return trace


def token_hit_rate(trace: Sequence[Traced], hits: Iterable[int]) -> float:
    """`hits` has, for each request, how many of its first blocks were cached."""
    saved = sum(min(n * BLOCK_TOKENS, r.num_tokens) for r, n in zip(trace, hits, strict=True))
    return saved / sum(request.num_tokens for request in trace)


class NoMemory:
    """A pool with nothing behind its handles."""

    def __init__(self, spec: StateSpec, max_bytes: int) -> None:
        self.block_bytes = (spec.page_bytes, spec.checkpoint_bytes)

    def copy(self, is_state: bool, source: int, destination: int) -> None: ...
    def write(self, is_state: bool, handle: int, data: bytes) -> None: ...
    def discard(self, is_state: bool, handle: int) -> None: ...
    def synchronize(self) -> None: ...

    def read(self, is_state: bool, handle: int) -> bytes:
        return b""


def replay_prompts(prompts: Iterable[Sequence[int]], max_pages: int) -> Iterator[int]:
    """How many tokens of each prompt the real cache would hold, with room for so many pages."""
    cache = KVCacheIndex(max_pages, memory=2**62).coordinator(StateSpec("", "", 1, 1), NoMemory)
    for prompt in prompts:
        # One token more, since a prompt's last is never skipped; it is not published.
        context = DecodeContext([[*prompt, 2**31 - 1]], {0})
        request = ContextCacheRequest.begin(cache, CacheDemand(), context, True, 0)
        assert request
        with request:
            request.prepare_prefill()
            context.histories[0].append(0)
            request.complete_prefill(context, [len(prompt)])
            yield min(request.reuse_token_length(0), len(prompt))


def continuum_hits(trace: Sequence[Traced], capacity: int) -> Iterator[int]:
    """A block is a page. One that the prompt does not fill is a partial page, as in the engine."""

    def prompt(request: Traced) -> list[int]:
        tokens = [block for block in request.blocks for _ in range(PAGE_TOKENS)]
        is_partial = request.num_tokens < len(request.blocks) * BLOCK_TOKENS
        return tokens[: len(tokens) - is_partial]

    return (-(-tokens // PAGE_TOKENS) for tokens in replay_prompts(map(prompt, trace), capacity))


def _leading(blocks: list[int], cached: OrderedDict[int, None] | dict[int, float]) -> int:
    return next((n for n, block in enumerate(blocks) if block not in cached), len(blocks))


def lru_hits(trace: Sequence[Traced], capacity: int) -> Iterator[int]:
    """Of one request's blocks, the last goes first."""
    cached: OrderedDict[int, None] = OrderedDict()
    for _, blocks in trace:
        yield _leading(blocks, cached)
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)


def optimal_hits(trace: Sequence[Traced], capacity: int) -> Iterator[int]:
    """Belady's rule: the block whose next use is furthest away goes first."""
    next_uses, upcoming = [], dict[int, float]()
    for number in reversed(range(len(trace))):
        next_uses.append([upcoming.get(block, math.inf) for block in trace[number].blocks])
        upcoming |= dict.fromkeys(trace[number].blocks, number)
    cached: dict[int, float] = {}
    furthest: list[tuple[float, int, int]] = []
    for (_, blocks), uses in zip(trace, reversed(next_uses), strict=True):
        yield _leading(blocks, cached)
        for depth, (block, use) in enumerate(zip(blocks, uses, strict=True)):
            cached[block] = use
            heapq.heappush(furthest, (-use, -depth, block))
        while len(cached) > capacity:
            use, _, block = heapq.heappop(furthest)
            if cached.get(block) == -use:
                del cached[block]
