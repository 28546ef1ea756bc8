"""One LLM call: the tiers in turn, then the backend, then the record."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import orjson

from continuum.calls import Delta, Reason, Reply, Request, ReuseStepRecord, Tier, TierLookup
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, CacheMiss, Rejected, describe
from continuum.keys import digest
from continuum.metrics.differences import closest, first_difference
from continuum.pipeline.call import Call
from continuum.pipeline.lookups import state_lookups
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.similar import Similar
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Backend, Context, Finished, Probe
from continuum.stored import StoredReply
from continuum.tiers.inflight import Claim
from continuum.tiers.question import Outcome

Steps = Generator[Delta, None, Reply]

NEAREST_CANDIDATES = 256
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
    ) -> None:
        self._runtime, self._call, self._on_dispatch = runtime, call, on_dispatch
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

    def _make_key(self) -> bytes:
        draw = "" if self._draw is None else f"draw {self._draw}"
        return digest(self._context.identity, self._call.namespace, draw, self._call.body)

    def _serve(self, is_stored: bool, streams: bool) -> Steps:
        reads = is_stored and self._mode in ("use", "reply", "only")
        reads = reads and self._runtime.policy.kind is not ReusePolicyKind.NEVER
        writes = is_stored and self._mode in ("use", "reply", "refresh")
        if not reads:
            is_sampled = not is_stored and self._mode in ("use", "reply")
            miss = (Reason.SAMPLED, "") if is_sampled else (Reason.POLICY, f"cache={self._mode!r}")
            for tier, attached in ((Tier.MEMO, self._memo), (Tier.SEMANTIC, self._similar)):
                if attached is not None:
                    self._lookups[tier] = TierLookup(tier, *miss)

        reply = self._from_memo() if reads else None
        if reply is None:
            request = self._call.request(self._draw)
            reply = self._from_semantic(request) if reads else None
        if reply is None:
            if self._backend is None or self._mode == "only":
                raise self._cache_miss()
            claim = None
            try:
                self._runtime.active[self] = self._context.cancellation
                if reads and self._memo is not None:
                    cancellation = self._context.cancellation
                    claim = self._runtime.in_flight.claim(
                        self._key, cancellation, self._on_dispatch
                    )
                    self._runtime.catch_up()
                    reply = self._from_memo()
                if reply is None:
                    return (
                        yield from self._from_backend(
                            self._backend, request, writes, streams, claim
                        )
                    )
            finally:
                self._runtime.active.pop(self, None)
                if claim:
                    self._runtime.in_flight.release(claim)
        if streams:
            yield from reply.deltas()
        return reply

    def _from_memo(self) -> Reply | None:
        if self._memo is None:
            return None
        found = self._memo.get(self._key)
        miss: Reason | None
        if isinstance(found, Reason):
            miss = found
        elif not (miss := self._why_unusable(found)):
            self._memo.count_use(self._key)
            self._lookups = {Tier.MEMO: _MEMO_HIT}
            return self._record(
                Reply.from_json(found.reply), Tier.MEMO, self._probe(found.prompt_ids)
            )
        self._lookups[Tier.MEMO] = TierLookup(Tier.MEMO, miss)
        return None

    def _from_semantic(self, request: Request) -> Reply | None:
        if self._similar is None:
            return None
        outcome = self._outcome = self._similar.look_up(request, self._why_unusable)
        self._lookups[Tier.SEMANTIC] = TierLookup(Tier.SEMANTIC, outcome.reason, outcome.detail)
        if outcome.reason is not Reason.HIT or outcome.source is None:
            return None
        self._key = outcome.source.key
        return self._record(
            Reply.from_json(outcome.source.reply), Tier.SEMANTIC, self._probe(request)
        )

    def _why_unusable(self, entry: StoredReply) -> Reason | None:
        if not self._runtime.replays_only and entry.has_expired(
            self._runtime.clock(), self._call.ttl
        ):
            return Reason.EXPIRED
        if self._call.accept and self._objection(Reply.from_json(entry.reply)):
            return Reason.REJECTED
        return None

    def _probe(self, prompt: Request | bytes) -> Probe | None:
        if self._backend is None or not prompt:
            return None
        return self._backend.probe(self._call.model.partition(":")[2], prompt, self._context)

    def _from_backend(
        self, backend: Backend, request: Request, writes: bool, streams: bool, claim: Claim | None
    ) -> Steps:
        self._context.cancellation.check()
        finished, has_streamed = None, False
        # A backend may edit its request, and the tiers must file the reply under what was asked.
        own_copy = (
            copy.deepcopy(request) if self._similar or self._runtime.memory_graph else request
        )
        with closing(backend.submit(own_copy, self._context._replace(streams=streams))) as events:
            self._on_dispatch()
            for event in events:
                if isinstance(event, Finished):
                    finished = event
                elif streams:
                    has_streamed = True
                    yield from _paused(claim, event)
        if finished is None:
            raise BackendError(f"the stream of {self._call.model!r} ended with no reply")

        payload = finished.reply.to_json()
        reply = Reply.from_json(payload)  # exactly what a later hit will give
        if streams and not has_streamed:
            for delta in reply.deltas():
                yield from _paused(claim, delta)
        objection = self._objection(reply)
        if writes and not objection:
            self._publish(request, reply, payload, finished.prompt_ids)
        self._record(reply, None, finished.state, finished)
        if objection:
            raise Rejected(f"accept refused the reply: {objection}", reply)
        return reply

    def _publish(self, request: Request, reply: Reply, payload: bytes, prompt_ids: bytes) -> None:
        call, now = self._call, float(self._runtime.clock())
        expires_at = None if call.ttl is None else now + call.ttl
        owner = (self._key, call.namespace, self._context.identity, self._id)
        entry = StoredReply(*owner, now, expires_at, payload, call.body, prompt_ids)
        if self._memo is not None:
            self._memo.put(entry)
        if self._similar and (outcome := self._similar.learn(request, reply, entry, self._outcome)):
            self._outcome = outcome
            self._lookups[Tier.SEMANTIC] = TierLookup(Tier.SEMANTIC, outcome.reason, outcome.detail)
        if graph := self._runtime.memory_graph:
            graph.add(entry, request, reply, call.sources)

    def _objection(self, reply: Reply) -> str | None:
        try:
            return (
                None
                if self._call.accept is None or self._call.accept(reply)
                else "it returned false"
            )
        except Exception as error:
            return describe(error)

    def _record(
        self, reply: Reply, tier: Tier | None, state: Probe | None, ran: Finished | None = None
    ) -> Reply:
        call, context = self._call, self._context
        outcome = None if tier is Tier.MEMO else self._outcome
        total = state.total_tokens if state else reply.usage["prompt_tokens"]
        skipped = ran.prefix_hit_len if ran else 0
        reply.step = ReuseStepRecord(
            node_name=call.name,
            id=self._id,
            model=call.model,
            namespace=call.namespace,
            key=self._key.hex(),
            started_at=self._started_at,
            seconds=time.perf_counter() - self._began,
            served_by=tier.value if tier else "backend",
            lookups=(
                *state_lookups(state, context.policy, skipped, bool(ran)),
                *self._lookups.values(),
            ),
            total_tokens=total,
            matched_len=state.matched_len if state else 0,
            prefix_hit_len=skipped,
            tokens_saved=skipped if ran else total,
            tokens_sent=(total - skipped if ran.sends_suffix_only else total) if ran else 0,
            output_tokens=reply.usage["completion_tokens"],
            compute_steps=ran.compute_steps if ran else 0,
            semantic_similarity=outcome.similarity if outcome else 0.0,
            semantic_source=outcome.source.step_id if outcome and outcome.source else "",
        )
        if (graph := self._runtime.memory_graph) and self._mode != "off":
            graph.link(self._key, call.sources, call.namespace, context.identity)
        self._runtime.record(reply.step, context.identity)
        return reply

    def _cache_miss(self) -> CacheMiss:
        call = self._call
        why = "; ".join(map(str, self._lookups.values())) or "no memo is attached"
        earlier = self._memo.newest(call.namespace, NEAREST_CANDIDATES) if self._memo else []
        owners = {entry.request: entry.model for entry in reversed(earlier) if entry.request}
        if (nearest := closest(call.body, owners)) is None:
            hint = f"The namespace {call.namespace!r} has no stored replies."
        elif difference := first_difference(orjson.loads(call.body), orjson.loads(nearest)):
            hint = f"Against the nearest stored request, {difference}."
        elif owners[nearest] != self._context.identity:
            hint = "The same request is stored for another model, or another version of this one."
        else:
            hint = "The same request is stored, but expired, refused or for another draw."
        return CacheMiss(f"no stored reply for {call.name!r} ({why}). {hint}")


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
