"""One LLM call's dealings with the tiers: looking its reply up, storing it, and its record."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from functools import partial
from typing import cast

import orjson

from continuum.calls import Reason, Reply, Request, ReuseStepRecord, Tier, TierLookup
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, InvalidRequest, Rejected, describe
from continuum.keys import exact
from continuum.metrics.money import find_price, set_costs
from continuum.pipeline.arranging import arrange, stored_arrangement
from continuum.pipeline.call import Call
from continuum.pipeline.masking import Masking, without_thinking
from continuum.pipeline.next_turn import after_reply
from continuum.pipeline.orders import Arrangement
from continuum.pipeline.reasons import STATELESS, cache_miss, state_lookups
from continuum.pipeline.records import count_work, report, warn_if_only_thought
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.similar import Similar
from continuum.policy import CacheMode, ReusePolicy, ReusePolicyKind
from continuum.protocols import Context, Events, Finished, HostedBackend, Probe
from continuum.stored import LoggedStep, StoredReply, reply_key
from continuum.tiers.inflight import Claim
from continuum.tiers.memo import MemoTable, PendingReplies
from continuum.tiers.question import Outcome
from continuum.wire.usage import billed

NUM_DRAFT_SOURCES = 256

_NEVER = ReusePolicy.never()
_MEMO_HIT = TierLookup(Tier.MEMO, Reason.HIT)
_WITHOUT_REPLIES = (CacheMode.OFF, CacheMode.STATE)


def cache_mode(runtime: Runtime, call: Call) -> CacheMode:
    if runtime.replays_only or call.cache is CacheMode.ONLY:
        return CacheMode.ONLY
    return CacheMode.OFF if runtime.policy.kind is ReusePolicyKind.NEVER else call.cache


def make_context(
    runtime: Runtime, call: Call, identity: str, cancellation: Cancellation
) -> Context:
    uses_state = cache_mode(runtime, call).uses_state
    policy, layers = (runtime.policy, runtime.layers) if uses_state else (_NEVER, None)
    cache = runtime.cache
    return Context(identity, call.namespace, policy, cache, layers, cancellation, call.forecast)


class Step:
    """`look_up`, on a miss `commit`, and in any case `end`. See `lookup`, its only user."""

    pending: PendingReplies | None = None
    """Where its reply waits to be written with others."""

    def __init__(self, runtime: Runtime, call: Call, cancellation: Cancellation) -> None:
        self._runtime, self._call, self._cancellation = runtime, call, cancellation
        self._started_at, self._began = runtime.clock(), time.perf_counter()
        self._mode, self._memo = cache_mode(runtime, call), runtime.memo
        self._id, self._key, self._draw = runtime.next_step_id(), b"", call.draw
        self.claim: Claim | None = None
        """Made for a miss."""
        self._numbered: tuple[bytes, int] | None = None
        """The draw's number, until it is used, with the request that it was taken for."""
        self._has_ended = False
        self._outcome: Outcome | None = None
        self._lookups: dict[Tier, TierLookup] = {}
        self._parsed: tuple[StoredReply, Reply] | None = None
        self._arrangement: Arrangement | None = None
        self.masking: Masking | None = None

    def look_up(self) -> Reply | None:
        runtime, call, is_replay = self._runtime, self._call, self._mode is CacheMode.ONLY
        self._origin = origin = runtime.origin(call.namespace, call.moment)
        self._backend, identity = runtime.models.resolve(call.model, is_replay, call.backend)
        if HostedBackend in type(self._backend).__mro__:  # isinstance is slow on a protocol
            hosted = cast("HostedBackend", self._backend)
            call.is_finished, name = hosted.is_finished, call.model.partition(":")[2]
            call.rests_on_state = hosted.rests_on_state(name, orjson.loads(call.body))
        prints_date = call.backend is None and getattr(self._backend, "prints_date", None)
        if prints_date and prints_date(call.model.partition(":")[2], call.body):
            call.add_option("date", str(date.fromtimestamp(self._started_at)), runtime.ignored)
        self._identity, self._similar = identity, Similar.attached(runtime, call, identity)
        if call.mask and self._memo is not None and self._mode not in _WITHOUT_REPLIES:
            self.masking = Masking.of(call)
        self._choose_tiers(is_stored=self._choose_draw())
        origin.model, origin.key = identity, self._key
        if run := call.run_origin:
            origin.moment, origin.invalidation = run.moment, run.invalidation
        if (reply := self._from_memo()) is not None:
            return reply
        self._request = call.request(self._draw)
        if (reply := self._from_semantic(self._request)) is not None:
            return reply
        if is_replay:
            miss = cache_miss(call, identity, self._all_lookups(), self._memo)
            raise miss from (self.masking.conflict if self.masking else None)
        self.claim = Claim()
        runtime.active[self] = self._cancellation
        if self._reads and call.waits and self._memo is not None:
            runtime.in_flight.take(self.claim, self._key, self._wait)
        runtime.catch_up()
        reply = self._from_memo()  # whoever had the turn before may have stored it
        for limit in runtime.limits() if reply is None else ():
            limit.check()
        self._missed_at = time.perf_counter()
        return reply

    @property
    def _context(self) -> Context:
        return make_context(self._runtime, self._call, self._identity, self._cancellation)

    def _wait(self) -> None:
        self._call.on_dispatch()
        self._cancellation.check()

    def _choose_draw(self) -> bool:
        """Makes the key, and says whether a reply may be stored under it."""
        call, runtime = self._call, self._runtime
        is_replayable = not call.is_sampled or call.has_seed or call.draw is not None
        is_stored = is_replayable or runtime.sampled != "fresh" or self._mode is CacheMode.ONLY
        if call.is_sampled and call.path is not None:
            self._draw = call.path if call.draw is None else f"{call.path}#{call.draw}"
        elif not is_replayable and runtime.sampled == "same":
            self._draw = "#0"
        elif is_stored and not is_replayable:
            self._numbered = (unnumbered := self._make_key()), runtime.draws.take(unnumbered)
            self._draw = f"#{self._numbered[1]}"
        self._key = self._make_key()
        return is_stored

    def _make_key(self, identity: str = "") -> bytes:
        identity, body = identity or self._identity, (self.masking or self._call).keyed_body
        return reply_key(identity, self._call.namespace, self._draw, body)

    def _choose_tiers(self, is_stored: bool) -> None:
        mode, is_never = self._mode, self._runtime.policy.kind is ReusePolicyKind.NEVER
        is_stored = is_stored and not self._call.rests_on_state
        self._reads = is_stored and mode.reads_replies and not is_never
        self._writes = is_stored and mode.writes_replies
        if not self._reads:
            is_sampled = not is_stored and mode.reads_replies
            miss = (Reason.SAMPLED, "") if is_sampled else (Reason.POLICY, f"cache='{mode}'")
            if self._call.rests_on_state:
                miss = Reason.NOT_APPLICABLE, "the request rests on state that the provider keeps"
            for tier, attached in ((Tier.MEMO, self._memo), (Tier.SEMANTIC, self._similar)):
                if attached is not None:
                    self._lookups[tier] = TierLookup(tier, *miss)

    def _from_memo(self) -> Reply | None:
        if self._memo is None or not self._reads:
            return None
        found = self._memo.find(self._key)
        if self.masking:
            found = self._under_masks(found, self.masking, self._memo)
        miss = found if isinstance(found, Reason) else self._why_unusable(found)
        if miss is None and isinstance(found, StoredReply):
            self._key = found.key
            self._memo.count_use(self._key)
            self._lookups, self._outcome = {Tier.MEMO: _MEMO_HIT}, None
            return self._served(found, Tier.MEMO, found.prompt_ids)
        if miss is Reason.FIRST_SEEN and (former := self._runtime.models.former(self._call.model)):
            keys = map(self._make_key, former)
            if any(isinstance(self._memo.find(key), StoredReply) for key in keys):
                miss = Reason.MODEL_CHANGED
        self._lookups[Tier.MEMO] = TierLookup(Tier.MEMO, miss or Reason.FIRST_SEEN)
        return None

    def _under_masks(
        self, found: StoredReply | Reason, masking: Masking, memo: MemoTable
    ) -> StoredReply | Reason:
        if isinstance(found, StoredReply):
            return masking.to_serve(found) or Reason.MASK_CONFLICT
        if found is not Reason.FIRST_SEEN:
            return found
        call = self._call  # this very request may have been stored before the masks were on
        plain = memo.find(reply_key(self._identity, call.namespace, self._draw, call.keyed_body))
        return plain if isinstance(plain, StoredReply) else found

    def _all_lookups(self) -> Iterable[TierLookup]:
        if self.masking and (memo := self._lookups.get(Tier.MEMO)):
            detail = self.masking.detail(memo.reason in (Reason.HIT, Reason.MASK_CONFLICT))
            memo = memo._replace(detail="; ".join(filter(None, (memo.detail, detail))))
            return (self._lookups | {Tier.MEMO: memo}).values()
        return self._lookups.values()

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
        self._parsed = entry, Reply.from_json(entry.reply)
        # Earlier versions stored such replies.
        return Reason.UNFINISHED if self._may_be_failure(self._parsed[1]) else None

    def _may_be_failure(self, reply: Reply) -> bool:
        is_finished = self._call.is_finished
        return bool(is_finished and reply.raw and not is_finished(reply.raw))

    def _served(self, entry: StoredReply, tier: Tier, prompt: Request | bytes) -> Reply:
        parsed, state = self._parsed, None
        reply = parsed[1] if parsed and parsed[0] is entry else Reply.from_json(entry.reply)
        if self._backend and prompt:
            state = self._backend.probe(self._call.model.partition(":")[2], prompt, self._context)
        if self._call.documents and tier is Tier.MEMO:
            self._arrangement = stored_arrangement(self._runtime, self._call.documents, entry)
        step = self._new_record(reply, state, None)
        step.served_by, step.tokens_saved = str(tier), step.total_tokens
        step.seconds_saved = max(0.0, entry.seconds - step.seconds)
        self._file(reply)
        return self._succeed(reply)

    def arrange(self) -> list[list[int]]:
        """For a miss that is about to be sent: chooses the order of each unordered part."""
        if self._arrangement is None:
            self._arrangement = arrange(self._runtime, self._call, self._backend, self._context)
        return self._arrangement.orders

    def submit(self, streams: bool) -> Events:
        self._cancellation.check()
        assert self._backend
        # A backend may edit its request, and the tiers must file the reply under what was asked.
        is_needed_later = self._similar or self._runtime.memory_graph
        request = copy.deepcopy(self._request) if is_needed_later else self._request
        if self._call.documents:
            self.arrange()
            request = self._call.request(self._draw)
        if self.masking and self.masking.has_dropped_thinking:
            request = replace(request, messages=without_thinking(request.messages))
        stored = None if self._mode is CacheMode.OFF else self._newest_replies
        context = self._context
        layers = self._runtime.layers if context.layers else None
        own_layers = layers.for_origin(replace(self._origin, key=b"")) if layers else None
        context = context._replace(
            streams=streams,
            stored_replies=stored,
            layers=own_layers,
            format_class=self._call.format_class,
        )
        return self._backend.submit(request, context)

    def commit(self, finished: Finished) -> Reply:
        if self._has_ended:
            raise InvalidRequest("this miss has already been committed or abandoned")
        seconds = finished.seconds or time.perf_counter() - self._missed_at
        try:
            payload = exact(finished.reply.to_json())
        except TypeError as error:
            raise BackendError(f"the reply of {self._call.model!r} is not JSON: {error}") from None
        reply = Reply.from_json(payload)  # exactly what a later hit will give
        objection = self._call.accept and self._objection(Reply.from_json(payload))
        if self._may_be_failure(reply):
            self._writes = False
            self._give_back_draw()
        if self._writes and not objection:
            self._origin.run(partial(self._publish, reply, payload, finished.prompt_ids, seconds))
        self._new_record(reply, finished.state, finished)
        self._file(reply)
        if forgotten := self._origin.forgotten():  # what this call has put in memory goes too
            self._runtime.drop_from_memory(forgotten)
        if objection:
            raise Rejected(f"accept refused the reply: {objection}", reply)
        if (
            self._call.prefetch
            and self._mode.uses_state
            and not (forgotten or self._call.prefetches)
        ):
            after_reply(self._runtime, self._backend, self._call.request(), reply, self._context)
        return self._succeed(reply)

    def end(self, error: BaseException | None = None) -> None:
        """May be repeated, also after it was interrupted."""
        runtime = self._runtime
        self._give_back_draw()
        if self.claim and self.claim.key:
            runtime.in_flight.release(self.claim)
        runtime.active.pop(self, None)
        if self._arrangement:
            self._arrangement.is_running = False
        has_ended, self._has_ended = self._has_ended, True
        if runtime.observer and not has_ended and isinstance(error, Exception):
            report(runtime, self._call, self._began, error)

    def _give_back_draw(self) -> None:
        """A call that failed has drawn nothing: its retry takes the same number."""
        numbered, self._numbered = self._numbered, None
        if numbered:
            self._runtime.draws.give_back(*numbered)

    def _succeed(self, reply: Reply) -> Reply:
        self._numbered, self._has_ended = None, True
        if self.claim:
            self.end()
        if self._call.path is None:
            self._runtime.metrics.count_run()
        if self._runtime.observer:
            report(self._runtime, self._call, self._began, reply.step)
        if reply.finish_reason == "length" and not self._call.prefetches:
            warn_if_only_thought(self._call.model, reply)
        return reply

    def _newest_replies(self) -> list[StoredReply]:
        memo, namespace = self._memo, self._call.namespace
        newest = memo.read_newest(namespace, NUM_DRAFT_SOURCES) if memo else ()
        return [entry._replace(request=b"") for entry in newest]

    def _publish(self, reply: Reply, payload: bytes, prompt_ids: bytes, seconds: float) -> None:
        call, request, now = self._call, self._request, float(self._runtime.clock())
        expires_at = None if call.ttl is None else now + call.ttl
        owner = (self._key, call.namespace, self._identity, self._id)
        payload = self.masking.to_store(payload) if self.masking else payload
        entry = StoredReply(*owner, now, expires_at, payload, call.body, prompt_ids, seconds)
        if self._memo is not None:
            self.pending.put(self._memo, entry) if self.pending else self._memo.put(entry)
        if self._similar and (outcome := self._similar.learn(request, entry, self._outcome)):
            self._outcome = outcome
            self._lookups[Tier.SEMANTIC] = TierLookup(Tier.SEMANTIC, outcome.reason, outcome.detail)
        if (graph := self._runtime.memory_graph) and not call.is_embedding:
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
            run=call.run or self._runtime.draws.run or self._id,
            started_at=self._started_at,
            seconds=time.perf_counter() - self._began,
            lookups=(
                *(
                    state_lookups(state, self._context.policy, skipped, bool(ran))
                    if state
                    else STATELESS
                ),
                *self._all_lookups(),
            ),
            total_tokens=state.total_tokens if state else reply.usage["prompt_tokens"],
            matched_len=state.matched_len if state else 0,
            output_tokens=reply.usage["completion_tokens"],
            usage=billed(reply),
            call_site=call.site,
        )
        if ran:
            count_work(self._runtime, call, self._identity, step, ran)
        if self._arrangement:
            step.order = copy.deepcopy(self._arrangement.orders) or None
        if self.masking:
            step.masked = self.masking.counts
        if outcome := self._outcome:
            step.semantic_similarity = outcome.similarity
            step.semantic_source = outcome.source.step_id if outcome.source else ""
        return step

    def _file(self, reply: Reply) -> None:
        runtime, call, identity = self._runtime, self._call, self._identity
        listed = getattr(self._backend, "has_listed_prices", True)
        set_costs(reply.step, find_price(runtime.prices, reply.step, reply, listed))
        leaves_trace = self._mode is not CacheMode.OFF and not call.rests_on_state
        if runtime.memory_graph and leaves_trace:
            runtime.memory_graph.link(
                self._key, call.sources, call.namespace, identity, self._origin
            )
        text = call.body if leaves_trace and not reply.step.memo_hit else b""
        runtime.record(LoggedStep(reply.step, identity, text, self._origin))
        if isinstance(call.backend, str) and not call.is_embedding:
            memo = self._lookups.get(Tier.MEMO)
            runtime.sampled_calls.note(memo is not None and memo.reason is Reason.SAMPLED)
        for records in call.records:
            records.append(reply.step)
        if runtime.observer and runtime.hears("on_reply"):
            runtime.tell_observer("on_reply", call.request(self._draw), reply)
