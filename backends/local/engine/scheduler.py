"""Decides which sequences hold cache resources, and which tokens of theirs run next."""

from __future__ import annotations

from continuum.backends.local.engine.drafts import Draft
from continuum.backends.local.engine.sequence import Rescaling, Sequence
from continuum.backends.local.runners.protocol import Chunk
from continuum.calls import Reason
from continuum.context import (
    PAGE_TOKENS,
    CacheDemand,
    ContextCacheCoordinator,
    ContextCacheRequest,
    GdnCachePlan,
)
from continuum.errors import Cancelled, InvalidRequest
from continuum.keys import common_prefix_len
from continuum.policy import ReusePolicyKind
from continuum.protocols import Finished, Probe
from continuum.sizes import format_size

MAX_RUNNING = 32
MAX_PASSED_OVER = 8
"""How many later sequences may go before one, on the strength of their longer cached prefixes."""
MIN_SHARED_TOKENS = PAGE_TOKENS
"""A sequence waits for another's prefill only to save at least this much."""


class Scheduler:
    def __init__(self, cache: ContextCacheCoordinator) -> None:
        self.cache = cache
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """Both in order of arrival; the last running sequence is the first to be preempted."""
        self.has_changed = True
        """Whether anything has happened that could let a waiting sequence in."""

    def add(self, seq: Sequence) -> None:
        self.waiting.append(seq)
        self.has_changed = True

    def schedule(self) -> dict[Sequence, Chunk]:
        """The next token and the draft of every decoding sequence, and chunks of the prompts."""
        for seq in [seq for seq in (*self.waiting, *self.running) if seq.is_cancelled]:
            self.end(seq, Cancelled("the call was cancelled"), is_settled=not seq.is_prefilling)
        if self.has_changed or not self.running:
            self.has_changed = False
            self._admit()
        chunks, decoding = {}, [seq for seq in self.running if not seq.is_prefilling]
        for seq in decoding:
            if seq.request and self._grow(seq, seq.request, seq.plan_draft(len(decoding))):
                chunks[seq] = _decode_chunk(seq, seq.request)
        # The oldest prompt always advances; shorter ones go along if there is room in the step.
        room = full = 2 * self.cache.spec.step_tokens
        for seq in self.running:
            if seq.request and seq.is_prefilling:
                left = len(seq.history) - seq.request.computed_length(0)
                if left <= room or room == full:
                    chunks[seq] = chunk_of(seq, seq.request, *seq.request.next_prefill_step(0))
                    room -= len(chunks[seq].tokens)
        return chunks

    def commit(self, seq: Sequence) -> None:
        """The sequence's chunk has run, and its next token, if one was due, has been sampled."""
        request = seq.request
        assert request
        seq.compute_steps += 1
        common = len(seq.history)  # a draft head never lags behind the model
        if seq.is_prefilling:
            request.commit_prefill_step(0, common)
            self.has_changed = True
            if request.computed_length(0) == request.prompt_length(0):
                request.complete_prefill(seq.slots, [common])
                seq.is_prefilling = False
        else:
            request.complete_decode_step(seq.slots, [common])
        if seq.finish_reason:
            self.end(seq, seq.finished(), is_settled=True)
        elif seq.rescaling and len(seq.history) > seq.rescaling.after_tokens:
            self.end(seq, seq.rescaling, is_settled=True)

    def end(
        self,
        seq: Sequence,
        outcome: Finished | Rescaling | BaseException,
        *,
        is_settled: bool = False,
    ) -> None:
        """The caller hears of it only once all that it held has been handed on or freed.

        Between steps it leaves by compaction. In a prefill or a failed step, its request aborts.
        """
        (self.running if seq.request else self.waiting).remove(seq)
        self._unwant(seq)
        self.has_changed = True
        try:
            if request := seq.request:
                with request:
                    if seq.context.layers and not isinstance(outcome, BaseException):
                        seq.context.layers.save(request.lease_prefix(0))
                    if is_settled:
                        request.begin_batch_compaction([-1], 0)
                        request.complete_batch_compaction()
        finally:
            seq.request = None
            seq.events.put(outcome)

    def _admit(self) -> None:
        cached = {seq: self._want(seq) for seq in self.waiting}

        def turn(seq: Sequence) -> tuple[bool, int]:
            is_overdue = seq.times_passed_over >= MAX_PASSED_OVER
            return not is_overdue, 0 if is_overdue else -cached[seq]

        for seq in sorted(self.waiting, key=turn):
            if len(self.running) == MAX_RUNNING:
                return
            if self._should_wait(seq, cached[seq]):
                continue
            earlier = self.waiting[: self.waiting.index(seq)]
            try:
                if not self._begin(seq):
                    return  # none may take the room that this one is waiting for
            except Exception as error:
                self.end(seq, error)
            for other in earlier:
                other.times_passed_over += 1

    def _want(self, seq: Sequence) -> int:
        """Keeps a waiting sequence's cached prefix from eviction, and says how long it is."""
        self._unwant(seq)
        if seq.context.policy.kind is not ReusePolicyKind.NEVER:
            seq.wanted = self.cache.want(seq.context.namespace, seq.keyed_history)
        return seq.wanted.position if seq.wanted else 0

    def _unwant(self, seq: Sequence) -> None:
        if seq.wanted:
            self.cache.unwant(seq.wanted)
            seq.wanted = None

    def _should_wait(self, seq: Sequence, cached: int) -> bool:
        """Whether a running sequence is about to compute a prefix of this one."""
        for other in self.running:
            if (
                other.request
                and other.is_prefilling
                and other.context.namespace == seq.context.namespace
            ):
                shared = common_prefix_len(seq.keyed_history, other.keyed_history)
                shared = min(shared, len(seq.history) - 1)
                worth = max(cached + MIN_SHARED_TOKENS, other.request.computed_length(0) + 1)
                is_worth_it = shared >= worth and seq.context.policy.should_attempt((), shared)
                if is_worth_it and other.request.offer_prefix(0, shared) >= worth:
                    return True
        return False

    def _begin(self, seq: Sequence) -> bool:
        context, cache = seq.context, self.cache
        check_fits(cache, seq, len(seq.history) + seq.headroom)
        if context.layers and not cache.has_ample_room(
            len(seq.history), len(seq.resume_points) + 3
        ):
            context.layers.flush()  # state that is waiting to be written cannot be evicted
        was_evicted = cache.was_evicted(context.namespace, seq.keyed_history)
        if (request := begin_request(cache, seq)) is None:
            return False
        self.waiting.remove(seq)
        self.running.append(seq)
        seq.request, seq.is_prefilling = request, True
        self._unwant(seq)
        request.prepare_prefill()
        is_sound = context.layers.restore(request, 0) if context.layers else True
        request.enqueue_prefill_captures()
        if seq.found is None:
            lengths = (len(seq.prompt), request.matched_length(0), request.usable_length(0))
            miss = Reason.EVICTED if was_evicted else Reason.FIRST_SEEN
            seq.found = Probe(*lengths, cache.spec.hybrid, miss if is_sound else Reason.DAMAGED)
            seq.prefix_hit_len = request.reuse_token_length(0)
        # What a sequence that was preempted has to compute again was not saved after all.
        seq.prefix_hit_len = min(seq.prefix_hit_len, request.reuse_token_length(0))
        return True

    def _grow(self, seq: Sequence, request: ContextCacheRequest, draft: Draft) -> bool:
        """Finds room for one more token, if need be at the cost of later sequences or of this one.

        A draft goes along only where there is room to spare.
        """
        if request.prepare_decode_step(seq.slots, 1 + draft.size):
            seq.draft = draft.cut(request.decode_room(0) - 1)
            return True
        seq.draft = Draft()
        if draft.size and request.prepare_decode_step(seq.slots, 1):
            return True
        if seq.context.layers:
            seq.context.layers.flush()
        while seq.request and not request.prepare_decode_step(seq.slots, 1):
            self._preempt(self.running.pop())
        return seq.request is not None

    def _preempt(self, seq: Sequence) -> None:
        assert seq.request
        if seq.is_prefilling:
            seq.request.finish()
        else:
            seq.request.preempt([len(seq.history)])
        seq.request, seq.times_passed_over = None, MAX_PASSED_OVER
        self.waiting.insert(0, seq)
        self.cache.num_preempted += 1


def check_fits(cache: ContextCacheCoordinator, seq: Sequence, num_tokens: int) -> None:
    needed, budget = cache.bytes_for(num_tokens), cache.budget.max_bytes
    if needed > budget:
        num_generated = len(seq.history) - len(seq.prompt)
        reply = f" and a reply past {num_generated}" if num_generated else ""
        raise InvalidRequest(
            f"a prompt of {len(seq.prompt)} tokens{reply} needs {format_size(needed)} of model "
            f"state, but the memory budget leaves {format_size(budget)}; raise `memory`"
        )


def begin_request(cache: ContextCacheCoordinator, seq: Sequence) -> ContextCacheRequest | None:
    """None if there is no room."""
    media, media_ids = seq.images.media(seq.history) if seq.images else ((), ())
    demand = CacheDemand(seq.context.namespace, seq.context.policy, [seq.resume_points], [media])
    return ContextCacheRequest.begin(
        cache, demand, seq.slots, seq.drafter is not None, seq.headroom, media_ids
    )


def chunk_of(seq: Sequence, request: ContextCacheRequest, end: int, plan: GdnCachePlan) -> Chunk:
    start = request.computed_length(0)
    pages, state = request.page_table(0), request.state_handle(0)
    return Chunk(seq.history[start:end], start, pages, state, plan, int(end == len(seq.history)))


def _decode_chunk(seq: Sequence, request: ContextCacheRequest) -> Chunk:
    chunk, draft = chunk_of(seq, request, len(seq.history), request.decode_plan(0)), seq.draft
    # The head's guesses take the place of the zeros just before the pass.
    tokens = [*chunk.tokens, *draft.tokens, *[0] * draft.num_from_head]
    return chunk._replace(tokens=tokens, num_logits=len(tokens), num_drafts=draft.size)
