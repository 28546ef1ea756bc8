"""A checkpoint in use by a group of ranks."""

from __future__ import annotations

from contextlib import closing

from continuum.backends.local.engine.sequence import Sequence
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.model import LocalModel
from continuum.backends.parallel.executor import GroupExecutor, GroupPool
from continuum.backends.parallel.handover import Handover, Prefiller
from continuum.context import ContextCacheCoordinator, StateSpec
from continuum.protocols import Context, Events


class GroupModel(LocalModel):
    executor: GroupExecutor

    def __init__(
        self, source: ModelSource, executor: GroupExecutor, prefiller: Prefiller | None
    ) -> None:
        super().__init__(source, executor)
        self._prefiller = prefiller

    def cache(self, context: Context, spec: StateSpec) -> ContextCacheCoordinator:
        """State that a session has loaded from a snapshot into this process is dealt out first."""
        cache = context.cache.coordinator(spec, self.executor.make_pool)
        with cache.lock:
            if not isinstance(loaded := cache.pool, GroupPool):
                pool = self.executor.make_pool(spec, cache.budget.max_bytes)
                pool.block_bytes = loaded.block_bytes
                for block in cache.audit():
                    place = (block.is_state, block.handle)
                    pool.write(*place, loaded.read(*place))
                cache.pool = pool
        return cache

    def foresee(self, context: Context, spec: StateSpec) -> None:
        self.cache(context, spec)
        super().foresee(context, spec)

    def start(self, seq: Sequence, spec: StateSpec) -> Events:
        context, cache = seq.context, self.cache(seq.context, spec)
        wanted = len(seq.prompt) - 1
        if self._prefiller and not seq.images and context.policy.should_attempt((), wanted):
            held = cache.probe(context.namespace, seq.prompt)[1]
            if context.layers and held < wanted:
                held = max(held, context.layers.probe(spec, context.namespace, seq.prompt)[1])
            if wanted - held >= self._prefiller.min_tokens and not self._prefiller.is_backing_off:
                handover = Handover(self._prefiller, seq, self.executor, self.source.fingerprint)
                return self._after_prefill(seq, spec, handover)
        return super().start(seq, spec)

    def _after_prefill(self, seq: Sequence, spec: StateSpec, handover: Handover) -> Events:
        if handover.prefill(seq):
            seq.context = seq.context._replace(layers=handover)
        with closing(super().start(seq, spec)) as events:
            for event in events:
                yield handover.corrected(event, spec.hybrid)
