"""One LLM call: the tiers in turn, then the backend, then the record."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

from continuum.calls import Delta, Reason, Reply, Request, ReuseStepRecord, Tier, TierLookup
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, Rejected, describe
from continuum.keys import exact
from continuum.pipeline.call import Call
from continuum.pipeline.lookups import cache_miss, state_lookups
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.similar import Similar
from continuum.pipeline.waits import MAY_WAIT
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Backend, Context, Finished, Probe
from continuum.stored import LoggedStep, StoredReply, reply_key
from continuum.tiers.inflight import Claim
from continuum.tiers.question import Outcome

Steps = Generator[Delta, None, Reply]

NUM_DRAFT_SOURCES = 256

_NEVER = ReusePolicy.never()
_MEMO_HIT = TierLookup(Tier.MEMO, Reason.HIT)


def cache_mode(runtime: Runtime, call: Call) -> str:
    if runtime.replays_only:
        return "only"
    is_never = runtime.policy.kind is ReusePolicyKind.NEVER
    return "off" if is_never and call.cache != "only" else call.cache


def make_context(
    runtime: Runtime,
    call: Call,
    identity: str,
    cancellation: Cancellation,
    forecast: Callable[[], Sequence[Request]],
) -> Context:
    uses_state = cache_mode(runtime, call) in ("use", "state", "refresh")
    policy, layers = (runtime.policy, runtime.layers) if uses_state else (_NEVER, None)
    return Context(identity, call.namespace, policy, runtime.cache, layers, cancellation, forecast)


class Step:
    """Plain, streamed and async calls all drive `run`."""

    def __init__(
        self,
        runtime: Runtime,
        call: Call,
        cancellation: Cancellation,
        forecast: Callable[[], Sequence[Request]] = tuple,
        on_dispatch: Callable[[], object] = tuple,
        run: str = "",
    ) -> None:
        self._runtime, self._call, self._on_dispatch, self._run = runtime, call, on_dispatch, run
        self._started_at, self._began = runtime.clock(), time.perf_counter()
        runtime.catch_up()
        self._mode, self._memo = cache_mode(runtime, call), runtime.memo
        self._backend, identity = runtime.models.resolve(
            call.model, self._mode == "only", call.backend
        )
        self._context = make_context(runtime, call, identity, cancellation, forecast)
        self._similar = Similar.attached(runtime, call, identity)
        self._draw = call.draw
        self._id, self._key = runtime.next_step_id(), b""
        self._reads = self._writes = False
        self._outcome: Outcome | None = None
        self._lookups: dict[Tier, TierLookup] = {}

    def run(self, streams: bool) -> Steps:
        call, runtime, number = self._call, self._runtime, None
        is_replayable = not call.is_sampled or call.has_seed or call.draw is not None
        is_stored = is_replayable or runtime.replays_samples or self._mode == "only"
        if call.is_sampled and call.path is not None:
            self._draw = call.path if call.draw is None else f"{call.path}#{call.draw}"
        elif is_stored and not is_replayable:
            number = runtime.draws.take(unnumbered := self._make_key())
            self._draw = f"#{number}"
        self._key = self._make_key()
        try:
            return (yield from self._serve(is_stored, streams))
        except BaseException:
            if number is not None:
                runtime.draws.give_back(unnumbered, number)
            raise

    def _make_key(self, identity: str = "") -> bytes:
        identity = identity or self._context.identity
        return reply_key(identity, self._call.namespace, self._draw, self._call.keyed_body)

    def _serve(self, is_stored: bool, streams: bool) -> Steps:
        is_never = self._runtime.policy.kind is ReusePolicyKind.NEVER
        self._reads = is_stored and self._mode in ("use", "reply", "only") and not is_never
        self._writes = is_stored and self._mode in ("use", "reply", "refresh")
        if not self._reads:
            is_sampled = not is_stored and self._mode in ("use", "reply")
            miss = (Reason.SAMPLED, "") if is_sampled else (Reason.POLICY, f"cache={self._mode!r}")
            for tier, attached in ((Tier.MEMO, self._memo), (Tier.SEMANTIC, self._similar)):
                if attached is not None:
                    self._lookups[tier] = TierLookup(tier, *miss)

        if (reply := self._from_memo()) is None:
            request = self._call.request(self._draw)
            if (reply := self._from_semantic(request)) is None:
                if self._backend is None or self._mode == "only":
                    yield from self._warn_of_wait()
                    raise cache_miss(
                        self._call, self._context.identity, self._lookups.values(), self._memo
                    )
                runtime, claim = self._runtime, None
                runtime.active[self] = self._context.cancellation
                try:
                    claim = yield from self._await_turn()
                    runtime.catch_up()
                    # Whoever had the turn before may have stored the reply.
                    if (reply := self._from_memo()) is None:
                        return (
                            yield from self._from_backend(self._backend, request, streams, claim)
                        )
                finally:
                    runtime.active.pop(self, None)
                    if claim:
                        runtime.in_flight.release(claim)
        if streams:
            reuse = (reply.step.tier, reply.step.tokens_saved)
            yield from (replace(delta, reuse=reuse) for delta in reply.deltas())
        return reply

    def _await_turn(self) -> Generator[Delta, None, Claim | None]:
        """Waits until no identical call is in flight."""
        if not self._reads or self._memo is None:
            return None
        in_flight = self._runtime.in_flight
        if claim := in_flight.try_claim(self._key):
            return claim
        yield from self._warn_of_wait()
        return in_flight.claim(self._key, self._context.cancellation, self._on_dispatch)

    def _warn_of_wait(self) -> tuple[Delta, ...]:
        return (MAY_WAIT,) if self._call.warns_of_waits else ()

    def _from_memo(self) -> Reply | None:
        if self._memo is None or not self._reads:
            return None
        found = self._memo.get(self._key)
        miss = found if isinstance(found, Reason) else self._why_unusable(found)
        if miss is None and isinstance(found, StoredReply):
            self._memo.count_use(self._key)
            self._lookups, self._outcome = {Tier.MEMO: _MEMO_HIT}, None
            return self._served(found, Tier.MEMO, found.prompt_ids)
        if miss is Reason.FIRST_SEEN and (former := self._runtime.models.former(self._call.model)):
            keys = map(self._make_key, former)
            if any(isinstance(self._memo.get(key), StoredReply) for key in keys):
                miss = Reason.MODEL_CHANGED
        self._lookups[Tier.MEMO] = TierLookup(Tier.MEMO, miss or Reason.FIRST_SEEN)
        return None

    def _from_semantic(self, request: Request) -> Reply | None:
        if self._similar is None or not self._reads:
            return None
        outcome = self._outcome = self._similar.look_up(request, self._why_unusable)
        self._lookups[Tier.SEMANTIC] = TierLookup(Tier.SEMANTIC, outcome.reason, outcome.detail)
        if outcome.reason is not Reason.HIT or outcome.source is None:
            return None
        self._key = outcome.source.key
        return self._served(outcome.source, Tier.SEMANTIC, request)

    def _why_unusable(self, entry: StoredReply) -> Reason | None:
        runtime, call = self._runtime, self._call
        if not runtime.replays_only and entry.has_expired(runtime.clock(), call.ttl):
            return Reason.EXPIRED
        if call.accept and self._objection(Reply.from_json(entry.reply)):
            return Reason.REJECTED
        return None

    def _served(self, entry: StoredReply, tier: Tier, prompt: Request | bytes) -> Reply:
        reply, state = Reply.from_json(entry.reply), None
        if self._backend and prompt:
            state = self._backend.probe(self._call.model.partition(":")[2], prompt, self._context)
        step = self._new_record(reply, state, None)
        step.served_by, step.tokens_saved = str(tier), step.total_tokens
        step.seconds_saved = max(0.0, entry.seconds - step.seconds)
        return self._file(reply)

    def _from_backend(
        self, backend: Backend, request: Request, streams: bool, claim: Claim | None
    ) -> Steps:
        self._context.cancellation.check()
        finished, has_streamed, began = None, False, time.perf_counter()
        # A backend may edit its request, and the tiers must file the reply under what was asked.
        is_needed_later = self._similar or self._runtime.memory_graph
        own_copy = copy.deepcopy(request) if is_needed_later else request
        stored = None if self._mode == "off" else self._newest_replies
        context = self._context._replace(streams=streams, stored_replies=stored)
        with closing(backend.submit(own_copy, context)) as events:
            self._on_dispatch()
            for event in events:
                if isinstance(event, Finished):
                    finished = event
                elif streams:
                    has_streamed = True
                    yield from _paused(claim, event)
        if finished is None:
            raise BackendError(f"the stream of {self._call.model!r} ended with no reply")

        seconds = finished.seconds or time.perf_counter() - began
        try:
            payload = exact(finished.reply.to_json())
        except TypeError as error:
            raise BackendError(f"the reply of {self._call.model!r} is not JSON: {error}") from None
        reply = Reply.from_json(payload)  # exactly what a later hit will give
        if streams and not has_streamed:
            for delta in reply.deltas():
                yield from _paused(claim, delta)
        objection = self._call.accept and self._objection(Reply.from_json(payload))
        if self._writes and not objection:
            if self._memo is not None and self._memo.store:
                yield from self._warn_of_wait()
            self._publish(request, reply, payload, finished.prompt_ids, seconds)
        self._new_record(reply, finished.state, finished)
        self._file(reply)
        if objection:
            raise Rejected(f"accept refused the reply: {objection}", reply)
        return reply

    def _newest_replies(self) -> list[StoredReply]:
        return self._memo.newest(self._call.namespace, NUM_DRAFT_SOURCES) if self._memo else []

    def _publish(
        self, request: Request, reply: Reply, payload: bytes, prompt_ids: bytes, seconds: float
    ) -> None:
        call, now = self._call, float(self._runtime.clock())
        expires_at = None if call.ttl is None else now + call.ttl
        owner = (self._key, call.namespace, self._context.identity, self._id)
        entry = StoredReply(*owner, now, expires_at, payload, call.body, prompt_ids, seconds)
        if self._memo is not None:
            self._memo.put(entry)
        if self._similar and (outcome := self._similar.learn(request, entry, self._outcome)):
            self._outcome = outcome
            self._lookups[Tier.SEMANTIC] = TierLookup(Tier.SEMANTIC, outcome.reason, outcome.detail)
        if graph := self._runtime.memory_graph:
            graph.add(entry, request, reply, call.sources)

    def _objection(self, reply: Reply) -> str | None:
        assert self._call.accept
        try:
            return None if self._call.accept(reply) else "it returned false"
        except Exception as error:
            return describe(error)

    def _new_record(
        self, reply: Reply, state: Probe | None, ran: Finished | None
    ) -> ReuseStepRecord:
        call, skipped = self._call, ran.prefix_hit_len if ran else 0
        step = reply.step = ReuseStepRecord(
            node_name=call.name,
            id=self._id,
            model=call.model,
            namespace=call.namespace,
            key=self._key.hex(),
            run=self._run or self._id,
            started_at=self._started_at,
            seconds=time.perf_counter() - self._began,
            lookups=(
                *state_lookups(state, self._context.policy, skipped, bool(ran)),
                *self._lookups.values(),
            ),
            total_tokens=state.total_tokens if state else reply.usage["prompt_tokens"],
            matched_len=state.matched_len if state else 0,
            output_tokens=reply.usage["completion_tokens"],
        )
        if ran:
            step.prefix_hit_len = step.tokens_saved = skipped
            step.tokens_sent = step.total_tokens - skipped * ran.sends_suffix_only
            step.compute_steps, step.seconds_saved = ran.compute_steps, ran.seconds_saved
            step.drafted_tokens, step.accepted_tokens = ran.drafted_tokens, ran.accepted_tokens
        if outcome := self._outcome:
            step.semantic_similarity = outcome.similarity
            step.semantic_source = outcome.source.step_id if outcome.source else ""
        return step

    def _file(self, reply: Reply) -> Reply:
        runtime, call, identity = self._runtime, self._call, self._context.identity
        if runtime.memory_graph and self._mode != "off":
            runtime.memory_graph.link(self._key, call.sources, call.namespace, identity)
        keeps_text = self._mode != "off" and not reply.step.memo_hit
        runtime.record(LoggedStep(reply.step, identity, call.body if keeps_text else b""))
        if runtime.observer and runtime.hears("on_reply"):
            runtime.tell_observer("on_reply", call.request(self._draw), reply)
        return reply


def _paused(claim: Claim | None, delta: Delta) -> Generator[Delta, None, None]:
    """Hands a delta to the reader, and notes for how long the reader keeps the call waiting."""
    if claim:
        claim.paused_at = time.monotonic()
    yield delta
    if claim:
        claim.paused_at = None


def finish(steps: Steps) -> Reply:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        reply: Reply = stop.value
        return reply
