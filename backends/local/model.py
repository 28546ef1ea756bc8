"""A checkpoint in use: its tokenizer at once, its weights when a step must compute."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch

from continuum.backends.local.chat.images import PromptImages, image_urls
from continuum.backends.local.chat.outputs import Outputs
from continuum.backends.local.chat.prompts import Prompts
from continuum.backends.local.engine.drafts import Costs, Drafter
from continuum.backends.local.engine.earlier import EarlierReplies, sketch, stored_exchanges
from continuum.backends.local.engine.idle import IdleWork, Prefill, UnusedTokens
from continuum.backends.local.engine.logprobs import Spellings
from continuum.backends.local.engine.loop import Engine, Item, PrefillSpeed
from continuum.backends.local.engine.options import read_options
from continuum.backends.local.engine.prefetch import Prefetcher
from continuum.backends.local.engine.scheduler import Scheduler
from continuum.backends.local.engine.sequence import Rescaling, Sequence
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.rewrites import template_rewrite
from continuum.backends.local.runners.protocol import Executor
from continuum.calls import Reason, Request
from continuum.concurrency import ForkSafe
from continuum.context import ContextCacheCoordinator, KVCacheIndex, StateSpec
from continuum.errors import InvalidRequest
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Context, Events, Finished, Probe

MAX_THREADS = 256


class LocalModel(ForkSafe):
    def __init__(self, source: ModelSource, executor: Executor) -> None:
        super().__init__()
        self.source, self.executor = source, executor
        self.prompts = Prompts(
            source, executor.vocab_size, executor.context_tokens, executor.vision
        )
        source.check_unchanged()
        eos_ids = executor.eos_ids | self.prompts.eos_ids
        self._outputs = Outputs(
            self.prompts.tokenizer, self.prompts.template, executor.vocab_size, eos_ids
        )
        self._spellings = Spellings(self.prompts.tokenizer, executor.vocab_size)
        self._speed = PrefillSpeed()
        self._engines: dict[ContextCacheCoordinator, Engine] = {}
        self._earlier: WeakKeyDictionary[KVCacheIndex, EarlierReplies] = WeakKeyDictionary()
        self._unused: WeakKeyDictionary[KVCacheIndex, UnusedTokens] = WeakKeyDictionary()

    def prepare(self, request: Request, context: Context, threads: int | None) -> Sequence:
        """Checks and tokenises on the caller's thread, so that the engine's is kept for compute."""
        options = read_options(request, self.executor.vocab_size)
        encoded = self.prompts.encode(request)
        detokenizer, parser, constraint = self._outputs.prepare(request, encoded.text)
        kind, vision = self.executor.state_kind(), self.executor.vision
        if not kind.is_reusable:
            context = context._replace(policy=ReusePolicy.never(), layers=None)
        plans_checkpoints = (
            kind.has_checkpoints and context.policy.kind is not ReusePolicyKind.NEVER
        )
        forecast = context.forecast() if plans_checkpoints else ()
        return Sequence(
            prompt=encoded.ids,
            context=context,
            options=options,
            max_tokens=min(options.max_tokens, self.executor.context_tokens - len(encoded.ids)),
            eos_ids=self._outputs.eos_ids(request),
            resume_points=self.prompts.resume_points(request, encoded, forecast)
            if plans_checkpoints
            else (),
            threads=min(threads or torch.get_num_threads(), MAX_THREADS),
            detokenizer=detokenizer,
            parser=parser,
            constraint=constraint,
            images=PromptImages(vision, encoded.images, encoded.keyed_ids)
            if vision and encoded.images
            else None,
            spellings=None if options.top_logprobs is None else self._spellings.load(),
            found=None if kind.is_reusable else Probe(len(encoded.ids), miss=Reason.NOT_APPLICABLE),
        )

    def start(self, seq: Sequence, spec: StateSpec) -> Events:
        if self.executor.draft_costs:
            self._add_drafter(seq, self.executor.draft_costs)
        self._post(seq, seq.context, spec)
        return seq.read_events()

    def allow_rescaling(self, seq: Sequence, long_spec: StateSpec) -> None:
        assert self.executor.long_rope_after
        resubmit = partial(self._post, seq, seq.context, long_spec)
        seq.rescaling = Rescaling(self.executor.long_rope_after, resubmit)

    def with_causes(self, events: Events, request: Request, seq: Sequence) -> Events:
        """Says what a prefetch did for the call, and whether the template cut its prefix short."""
        num_prefetched = None
        with closing(events):
            for event in events:
                if num_prefetched is None:
                    unused, namespace = self._unused.get(seq.context.cache), seq.context.namespace
                    prompt, skipped = seq.keyed_history[: len(seq.prompt)], seq.prefix_hit_len
                    num_prefetched = unused.use(namespace, prompt, skipped) if unused else 0
                if isinstance(event, Finished):
                    event = self._explained(event, request, num_prefetched)
                elif event.reuse and num_prefetched:
                    event = replace(event, reuse=(event.reuse[0], event.reuse[1] - num_prefetched))
                yield event

    def _explained(self, finished: Finished, request: Request, num_prefetched: int) -> Finished:
        if num_prefetched := min(num_prefetched, finished.prefix_hit_len):
            seconds = finished.seconds_saved * (1 - num_prefetched / finished.prefix_hit_len)
            return replace(finished, prefetched_tokens=num_prefetched, seconds_saved=seconds)
        state = finished.state
        cause = state and state.matched_len and template_rewrite(self.prompts, request, state)
        return (
            replace(finished, state=replace(state, diagnosis=cause))
            if state and cause
            else finished
        )

    def count_tokens(self, request: Request) -> int:
        if self.prompts.template is None:
            raise InvalidRequest(f"{self.source.path} has no tokenizer to count messages with")
        text = self.prompts.template.render(request.messages, request.options, quiet=True)
        num_tokens = len(self.prompts.tokenizer.encode(text, add_special_tokens=False))
        if vision := self.executor.vision:
            for where, url in image_urls(request.messages).items():
                num_tokens += vision.measure(url, where).num_tokens - 1
        return num_tokens

    def known_tokens(self, request: Request) -> list[int]:
        """Those that are sure to begin the prompt of a foreseen request."""
        return next(iter(self.prompts.known_prefixes([request])), [])

    def prefetch(
        self,
        seq: Sequence,
        spec: StateSpec,
        end: int,
        on_computed: Callable[[int], object],
        done: Future[int],
    ) -> None:
        if costs := self.executor.draft_costs:  # a draft head has state to keep too
            seq.drafter = Drafter(seq.prompt, [], costs)
        del seq.history[end + 1 :]  # a block policy saves state by where a prompt ends
        cache = self.cache(seq.context, spec)
        prefill = Prefill(seq, end, on_computed, done, cache.generation(seq.context.namespace))
        self._post(prefill, seq.context, spec)

    def cache(self, context: Context, spec: StateSpec) -> ContextCacheCoordinator:
        return context.cache.coordinator(spec, self.executor.make_pool)

    def _add_drafter(self, seq: Sequence, costs: Costs) -> None:
        context, replies = seq.context, []
        # A reply's first and last tokens are never drafted.
        if context.stored_replies and seq.max_tokens > 2:
            with self.lock:
                if context.cache not in self._earlier:
                    self._earlier[context.cache] = EarlierReplies()
                earlier = self._earlier[context.cache]
            context.cache.add_mirror(earlier)
            owner, prompt = (context.identity, context.namespace), sketch(seq.keyed_history)
            replies = earlier.closest(owner, prompt, stored_exchanges(context))
            seq.remember = partial(earlier.add, owner, prompt)
        seq.drafter = Drafter(seq.prompt, replies, costs)

    def foresee(self, context: Context, spec: StateSpec) -> None:
        self._post(context, context, spec)

    def _post(self, item: Item, context: Context, spec: StateSpec) -> None:
        cache = context.cache.coordinator(spec, self.executor.make_pool)
        with self.lock:
            if cache not in self._engines:
                self._engines[cache] = Engine(
                    Scheduler(cache),
                    Prefetcher(cache, self.prompts),
                    IdleWork(cache, self._unused.setdefault(context.cache, UnusedTokens())),
                    partial(self.executor.make_runner, spec, cache.pool),
                    self._speed,
                    self.lock,
                    partial(self._retire, cache),
                )
            self._engines[cache].post(item)

    def _retire(self, cache: ContextCacheCoordinator, engine: Engine) -> None:
        if self._engines.get(cache) is engine:  # an interrupt may have kept it from being listed
            del self._engines[cache]

    def after_fork(self) -> None:
        while self._engines:
            self._engines.popitem()[1].abandon()
