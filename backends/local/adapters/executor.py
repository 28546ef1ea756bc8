"""A base model's executor, with an adapter's changes on top."""

from __future__ import annotations

from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.adapters.deltas import StandIns, read_factors
from continuum.backends.local.adapters.kernels import AdapterKernels
from continuum.backends.local.adapters.passes import JointPasses
from continuum.backends.local.kernels.interface import Kernels
from continuum.backends.local.loading.adapter import Adapted
from continuum.backends.local.models.decoder import Batch, Decoder
from continuum.backends.local.runners.executor import KernelExecutor
from continuum.backends.local.runners.kernels import KernelRunner
from continuum.backends.local.runners.protocol import Executor, Runner
from continuum.concurrency import ForkSafe
from continuum.context import Pool, StateSpec
from continuum.tiers.host_pool import HostPool

_passes: WeakKeyDictionary[KernelExecutor, JointPasses] = WeakKeyDictionary()


class AdapterExecutor(Executor):
    def __init__(self, source: Adapted, base: Executor) -> None:
        if not isinstance(base, KernelExecutor):
            source.refuse()
        self._source, self.base = source, base
        self.vocab_size, self.context_tokens = base.vocab_size, base.context_tokens
        self.eos_ids, self.vision, self.draft_costs = base.eos_ids, base.vision, base.draft_costs
        self.known_state_kind = base.known_state_kind
        self.long_rope_after = base.long_rope_after
        self._factors = read_factors(source, base.vision is not None)
        # Experts get their rows in an order of their own, and recurrences are run by their pool.
        has_experts = any(".experts." in name for name in self._factors)
        is_apart = has_experts or base.arch.gdn or base.device.kernels.name != "cpu"
        self._passes = None if is_apart else _passes.setdefault(base, JointPasses())
        self._loading = ForkSafe(lock_rank=-2)
        self._decoder: Decoder | None = None

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return self.base.make_pool(spec, max_bytes)

    def make_runner(self, spec: StateSpec, pool: Pool) -> Runner:
        loaded, arch = self.base.load(), self.base.arch
        with self._loading.lock:
            if self._decoder is None:
                kernels = AdapterKernels(loaded.decoder.kernels)
                weights = StandIns(
                    self._source,
                    cast(Kernels, kernels),
                    loaded.matrices,
                    self._factors,
                    kernels.deltas,
                )
                decoder = arch.family.build(arch, weights)
                weights.check_all_used()
                self._source.check_unchanged()
                self._decoder, self._factors = decoder, {}
        if not self._passes:
            return self.base.runner_of(self._decoder, spec, pool)
        assert isinstance(pool, HostPool)
        runner = _JointRunner(self._decoder, self.base.arch_for(spec).rope, pool)
        runner.passes = self._passes
        return runner


class _JointRunner(KernelRunner):
    passes: JointPasses

    def _forward(self, batch: Batch) -> NDArray[np.float32]:
        return self.passes.forward(self._decoder, batch)
