"""Prefills prompts that are expected, in small steps, while the engine has nothing else to do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

from continuum.backends.local.engine.scheduler import begin_request, check_fits, chunk_of
from continuum.backends.local.engine.sequence import Sequence
from continuum.backends.local.runners.protocol import Chunk
from continuum.concurrency import ForkSafe
from continuum.context import ContextCacheCoordinator
from continuum.keys import common_prefix_len

MAX_WAITING = 64
STEP_SHARE = 8
"""A step is this many times shorter than a call's, since a call that arrives waits for it."""
MAX_UNUSED_TOKENS = 2**20


@dataclass(eq=False)
class Prefill:
    """The first `end` tokens of a sequence that will never be sampled from."""

    seq: Sequence
    end: int
    on_computed: Callable[[int], object]
    done: Future[int]
    """Gives the number of tokens computed."""
    generation: int = 0
    num_computed: int = 0


@dataclass(eq=False)
class _Span:
    namespace: str
    start: int
    before: int
    """A hash of the tokens before `start`."""
    tokens: list[int]


class UnusedTokens(ForkSafe):
    """What was prefetched and has served no call yet. To skip it is no saving."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: deque[_Span] = deque()

    def add(self, namespace: str, tokens: list[int], start: int) -> None:
        span = _Span(namespace, start, hash(tuple(tokens[:start])), tokens[start:])
        with self.lock:
            self._spans.append(span)
            while sum(len(each.tokens) for each in self._spans) > MAX_UNUSED_TOKENS:
                self._spans.popleft()

    def use(self, namespace: str, prompt: list[int], skipped: int) -> int:
        """Counts those among a prompt's first `skipped`. Any that it computed again go too."""
        used = set[int]()
        with self.lock:
            for span in [span for span in self._spans if span.namespace == namespace]:
                start = span.start
                shared = common_prefix_len(span.tokens, prompt[start : start + len(span.tokens)])
                if shared and span.before == hash(tuple(prompt[:start])):
                    used.update(range(start, min(start + shared, skipped)))
                    span.start, span.tokens = start + shared, span.tokens[shared:]
                    span.before = hash(tuple(prompt[: span.start]))
                    if not span.tokens:
                        self._spans.remove(span)
        return len(used)


class IdleWork:
    """Only the first prefill ever holds memory, and not while there is a call."""

    def __init__(self, cache: ContextCacheCoordinator, unused: UnusedTokens) -> None:
        self._cache, self._unused = cache, unused
        self._waiting: deque[Prefill] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, prefill: Prefill) -> None:
        if len(self._waiting) == MAX_WAITING:
            self._end(self._waiting[0])
        self._waiting.append(prefill)

    def give_way(self, seq: Sequence) -> None:
        """To a call, which gets what has been computed, and ends the prefills that it covers."""
        for prefill in list(self._waiting):
            self._pause(prefill)
            own, is_same = prefill.seq, prefill.seq.context.namespace == seq.context.namespace
            if is_same and common_prefix_len(own.keyed_history, seq.keyed_history) >= prefill.end:
                self._end(prefill)

    def schedule(self) -> tuple[Sequence, Chunk] | None:
        prefill, cache = self._waiting[0], self._cache
        seq = prefill.seq
        is_forgotten = prefill.generation != cache.generation(seq.context.namespace)
        if not (seq.is_cancelled or prefill.done.cancelled() or is_forgotten):
            if seq.request is None:
                check_fits(cache, seq, len(seq.history))
                seq.request = begin_request(cache, seq)
                if seq.request:
                    seq.request.prepare_prefill()
                    if seq.context.layers:
                        seq.context.layers.restore(seq.request, 0)
                    seq.request.enqueue_prefill_captures()
            if seq.request and (start := seq.request.computed_length(0)) < prefill.end:
                limit = min(prefill.end, start + max(1, cache.spec.step_tokens // STEP_SHARE))
                return seq, chunk_of(seq, seq.request, *seq.request.next_prefill_step(0, limit))
        self._end(prefill)
        return None

    def commit(self, chunk: Chunk) -> None:
        prefill = self._waiting[0]
        assert prefill.seq.request
        prefill.seq.request.commit_prefill_step(0, len(prefill.seq.history))
        prefill.num_computed += len(chunk.tokens)
        prefill.on_computed(len(chunk.tokens))

    def fail(self, error: BaseException) -> None:
        """Ends the one that was running."""
        prefill = self._waiting.popleft()
        if request := prefill.seq.request:
            request.abort()
        with suppress(InvalidStateError):  # it has been cancelled
            prefill.done.set_exception(error)

    def _pause(self, prefill: Prefill) -> None:
        seq = prefill.seq
        if request := seq.request:
            start, end = request.reuse_token_length(0), request.computed_length(0)
            seq.request = None
            with request:
                if start < end:
                    self._unused.add(seq.context.namespace, seq.keyed_history[:end], start)
                    request.stop_prefill(0)

    def _end(self, prefill: Prefill) -> None:
        self._pause(prefill)
        self._waiting.remove(prefill)
        with suppress(InvalidStateError):
            prefill.done.set_result(prefill.num_computed)
