"""A checkpoint in use by a group of ranks."""

from __future__ import annotations

from contextlib import closing

from continuum.backends.local.device import Device
from continuum.backends.local.files import ModelFiles
from continuum.backends.local.job import Job
from continuum.backends.local.model import LocalModel
from continuum.backends.parallel.handover import Handover, Prefiller
from continuum.backends.parallel.network import GroupNetwork, GroupPool
from continuum.context import ContextCacheCoordinator, StateSpec
from continuum.protocols import Context, Events


class GroupModel(LocalModel):
    network: GroupNetwork

    def __init__(
        self, files: ModelFiles, device: Device, network: GroupNetwork, prefiller: Prefiller | None
    ) -> None:
        super().__init__(files, device, needs_kernels=True)
        self.network, self._prefiller = network, prefiller

    def cache(self, context: Context, spec: StateSpec) -> ContextCacheCoordinator:
        """State that a session has loaded from a snapshot into this process is dealt out first."""
        cache = context.cache.coordinator(spec, self.network.make_pool)
        with cache.lock:
            if not isinstance(loaded := cache.pool, GroupPool):
                pool = self.network.make_pool(spec, cache.budget.max_bytes)
                pool.block_bytes = loaded.block_bytes
                for block in cache.audit():
                    place = (block.is_state, block.handle)
                    pool.write(*place, loaded.read(*place))
                cache.pool = pool
        return cache

    def foresee(self, context: Context, spec: StateSpec) -> None:
        self.cache(context, spec)
        super().foresee(context, spec)

    def start(self, job: Job, spec: StateSpec) -> Events:
        context, cache = job.context, self.cache(job.context, spec)
        wanted = len(job.prompt) - 1
        if self._prefiller and not job.images and context.policy.should_attempt((), wanted):
            held = cache.probe(context.namespace, job.prompt)[1]
            if context.layers and held < wanted:
                held = max(held, context.layers.probe(spec, context.namespace, job.prompt)[1])
            if wanted - held >= self._prefiller.min_tokens and not self._prefiller.is_shunned:
                handover = Handover(self._prefiller, job, self.network, self.files.fingerprint)
                return self._after_prefill(job, spec, handover)
        return super().start(job, spec)

    def _after_prefill(self, job: Job, spec: StateSpec, handover: Handover) -> Events:
        if handover.prefill(job):
            job.context = job.context._replace(layers=handover)
        with closing(super().start(job, spec)) as events:
            for event in events:
                yield handover.honest(event, spec.hybrid)
