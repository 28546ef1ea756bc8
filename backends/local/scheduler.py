"""Decides which jobs hold cache resources, and which tokens of theirs run next."""

from __future__ import annotations

from continuum.backends.local.drafts import Draft
from continuum.backends.local.job import Job
from continuum.backends.local.runner import Chunk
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
"""How many later jobs may go before one, on the strength of their longer cached prefixes."""
MIN_SHARED_TOKENS = PAGE_TOKENS
"""A job waits for another's prefill only to save at least this much."""


class Scheduler:
    def __init__(self, cache: ContextCacheCoordinator) -> None:
        self.cache = cache
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        """Both in order of arrival; the last running job is the first to be set aside."""
        self.has_changed = True
        """Whether anything has happened that could let a waiting job in."""

    def add(self, job: Job) -> None:
        self.waiting.append(job)
        self.has_changed = True

    def schedule(self) -> dict[Job, Chunk]:
        """The next token and the draft of every decoding job, and chunks of the prompts."""
        for job in [job for job in (*self.waiting, *self.running) if job.is_cancelled]:
            self.end(job, Cancelled("the call was cancelled"))
        if self.has_changed or not self.running:
            self.has_changed = False
            self._admit()
        chunks, decoding = {}, [job for job in self.running if not job.is_prefilling]
        for job in decoding:
            if job.request and self._grow(job, job.request, job.plan_draft(len(decoding))):
                chunks[job] = _decode_chunk(job, job.request)
        # The oldest prompt always advances; shorter ones go along if there is room in the step.
        room = full = 2 * self.cache.spec.step_tokens
        for job in self.running:
            if job.request and job.is_prefilling:
                left = len(job.history) - job.request.computed_length(0)
                if left <= room or room == full:
                    chunks[job] = _chunk(job, job.request, *job.request.next_prefill_step(0))
                    room -= len(chunks[job].tokens)
        return chunks

    def commit(self, job: Job) -> None:
        """The job's chunk has run, and its next token, if one was due, has been sampled."""
        request = job.request
        assert request
        job.compute_steps += 1
        common = len(job.history)  # a draft head never lags behind the model
        if job.is_prefilling:
            request.commit_prefill_step(0, common)
            self.has_changed = True
            if request.computed_length(0) == request.prompt_length(0):
                request.complete_prefill(job.slots, [common])
                job.is_prefilling = False
        else:
            request.complete_decode_step(job.slots, [common])
        if job.finish_reason:
            self.end(job, job.finished())

    def end(self, job: Job, outcome: Finished | BaseException) -> None:
        """The caller hears of it only once all that the job held has been handed on or freed."""
        (self.running if job.request else self.waiting).remove(job)
        self._unwant(job)
        self.has_changed = True
        try:
            if request := job.request:
                with request:
                    if job.context.layers and isinstance(outcome, Finished):
                        job.context.layers.save(request.hold(0))
        finally:
            job.request = None
            job.events.put(outcome)

    def _admit(self) -> None:
        cached = {job: self._want(job) for job in self.waiting}

        def turn(job: Job) -> tuple[bool, int]:
            is_overdue = job.times_passed_over >= MAX_PASSED_OVER
            return not is_overdue, 0 if is_overdue else -cached[job]

        for job in sorted(self.waiting, key=turn):
            if len(self.running) == MAX_RUNNING:
                return
            if self._should_wait(job, cached[job]):
                continue
            earlier = self.waiting[: self.waiting.index(job)]
            try:
                if not self._begin(job):
                    return  # none may take the room that this one is waiting for
            except Exception as error:
                self.end(job, error)
            for other in earlier:
                other.times_passed_over += 1

    def _want(self, job: Job) -> int:
        """Keeps a waiting job's cached prefix from eviction, and says how long it is."""
        self._unwant(job)
        if job.context.policy.kind is not ReusePolicyKind.NEVER:
            job.wanted = self.cache.want(job.context.namespace, job.keyed_history)
        return job.wanted.position if job.wanted else 0

    def _unwant(self, job: Job) -> None:
        if job.wanted:
            self.cache.unwant(job.wanted)
            job.wanted = None

    def _should_wait(self, job: Job, cached: int) -> bool:
        """Whether a running job is about to compute a prefix of this one."""
        for other in self.running:
            if (
                other.request
                and other.is_prefilling
                and other.context.namespace == job.context.namespace
            ):
                shared = common_prefix_len(job.keyed_history, other.keyed_history)
                shared = min(shared, len(job.history) - 1)
                worth = max(cached + MIN_SHARED_TOKENS, other.request.computed_length(0) + 1)
                is_worth_it = shared >= worth and job.context.policy.should_attempt((), shared)
                if is_worth_it and other.request.offer_prefix(0, shared) >= worth:
                    return True
        return False

    def _begin(self, job: Job) -> bool:
        context, cache = job.context, self.cache
        self._check_fits(job, len(job.history) + job.headroom)
        if context.layers and not cache.has_ample_room(
            len(job.history), len(job.resume_points) + 3
        ):
            context.layers.flush()  # state that is waiting to be written cannot be evicted
        was_evicted = cache.was_evicted(context.namespace, job.keyed_history)
        media, media_ids = job.images.media(job.history) if job.images else ((), ())
        demand = CacheDemand(context.namespace, context.policy, [job.resume_points], [media])
        request = ContextCacheRequest.begin(
            cache, demand, job.slots, job.drafter is not None, job.headroom, media_ids
        )
        if request is None:
            return False
        self.waiting.remove(job)
        self.running.append(job)
        job.request, job.is_prefilling = request, True
        self._unwant(job)
        request.prepare_prefill()
        is_sound = context.layers.restore(request, 0) if context.layers else True
        request.enqueue_prefill_captures()
        if job.found is None:
            lengths = (len(job.prompt), request.matched_length(0), request.usable_length(0))
            miss = Reason.EVICTED if was_evicted else Reason.FIRST_SEEN
            job.found = Probe(*lengths, cache.spec.hybrid, miss if is_sound else Reason.DAMAGED)
            job.prefix_hit_len = request.reuse_token_length(0)
        # What a job that was set aside has to compute again was not saved after all.
        job.prefix_hit_len = min(job.prefix_hit_len, request.reuse_token_length(0))
        return True

    def _check_fits(self, job: Job, num_tokens: int) -> None:
        needed, budget = self.cache.bytes_for(num_tokens), self.cache.budget.max_bytes
        if needed > budget:
            num_generated = len(job.history) - len(job.prompt)
            reply = f" and a reply past {num_generated}" if num_generated else ""
            raise InvalidRequest(
                f"a prompt of {len(job.prompt)} tokens{reply} needs {format_size(needed)} of model "
                f"state, but the memory budget leaves {format_size(budget)}; raise `memory`"
            )

    def _grow(self, job: Job, request: ContextCacheRequest, draft: Draft) -> bool:
        """Finds room for one more token, if need be at the cost of later jobs or of this one.

        A draft goes along only where there is room to spare.
        """
        if request.prepare_decode_step(job.slots, 1 + draft.size):
            job.draft = draft.cut(request.decode_room(0) - 1)
            return True
        job.draft = Draft()
        if draft.size and request.prepare_decode_step(job.slots, 1):
            return True
        if job.context.layers:
            job.context.layers.flush()
        while job.request and not request.prepare_decode_step(job.slots, 1):
            self._set_aside(self.running.pop())
        return job.request is not None

    def _set_aside(self, job: Job) -> None:
        assert job.request
        if job.is_prefilling:
            job.request.finish()
        else:
            job.request.set_aside([len(job.history)])
        job.request, job.times_passed_over = None, MAX_PASSED_OVER
        self.waiting.insert(0, job)
        self.cache.num_set_aside += 1


def _chunk(job: Job, request: ContextCacheRequest, end: int, plan: GdnCachePlan) -> Chunk:
    start = request.computed_length(0)
    pages, state = request.page_table(0), request.state_handle(0)
    return Chunk(job.history[start:end], start, pages, state, plan, int(end == len(job.history)))


def _decode_chunk(job: Job, request: ContextCacheRequest) -> Chunk:
    chunk, draft = _chunk(job, request, len(job.history), request.decode_plan(0)), job.draft
    # The head's guesses take the place of the zeros just before the pass.
    tokens = [*chunk.tokens, *draft.tokens, *[0] * draft.num_from_head]
    return chunk._replace(tokens=tokens, num_logits=len(tokens), num_drafts=draft.size)
