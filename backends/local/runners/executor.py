"""What computes a checkpoint's logits: a family on the kernels, or else `transformers`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from continuum.backends.local.device import Device
from continuum.backends.local.engine.drafts import Costs
from continuum.backends.local.kernels.interface import Matrix
from continuum.backends.local.loading.precision import Precision
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.loading.weights import Tensors, Weights
from continuum.backends.local.models.architecture import (
    Architecture,
    NotOnKernels,
    read_architecture,
)
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.models.mtp import MtpHead, has_head, head_cost
from continuum.backends.local.runners import mtp
from continuum.backends.local.runners.protocol import Executor, Runner
from continuum.backends.local.state_kind import LONG_ROPE, Maker, StateKind
from continuum.concurrency import ForkSafe
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.tiers.host_pool import HostPool


class Loaded(NamedTuple):
    decoder: Decoder
    head: MtpHead | None
    matrices: list[Matrix]


class KernelExecutor(Executor):
    def __init__(self, source: ModelSource, device: Device, drafts: bool = False) -> None:
        self._source, self.device = source, device
        self.arch = arch = read_architecture(source)
        self.vocab_size, self.context_tokens = arch.vocab_size, arch.context_tokens
        self.eos_ids = arch.eos_ids
        self.long_rope_after = arch.rope.long[0] if arch.rope.long else None
        if arch.multimodal_config is not None:
            from continuum.backends.local.chat import vision

            self.vision = vision.Vision(source, arch.multimodal_config)
        self.draft_costs = _draft_costs(source, arch, device) if drafts else None
        self._has_head = self.draft_costs is not None and self.draft_costs.head is not None
        shape = mtp.state_shape(arch) if self._has_head else device.state_shape(arch)
        self.known_state_kind = StateKind(Maker.KERNELS, shape)
        self._loading = ForkSafe(lock_rank=-1)
        self._loaded: Loaded | None = None

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return self.device.make_pool(spec, max_bytes)

    def load(self) -> Loaded:
        with self._loading.lock:
            if self._loaded is None:
                weights = Weights(self._source, self.device.load_kernels())
                decoder = self.arch.family.build(self.arch, weights)
                head = MtpHead(self.arch, weights) if self._has_head else None
                self._source.check_unchanged()
                self._loaded = Loaded(decoder, head, weights.matrices)
            return self._loaded

    def make_runner(self, spec: StateSpec, pool: Pool) -> Runner:
        return self.runner_of(self.load().decoder, spec, pool)

    def runner_of(self, decoder: Decoder, spec: StateSpec, pool: Pool) -> Runner:
        if head := self.load().head:
            assert isinstance(pool, HostPool)
            return mtp.MtpRunner(decoder, head, self.arch, pool)
        return self.device.make_runner(decoder, self.arch_for(spec), spec, pool)

    def arch_for(self, spec: StateSpec) -> Architecture:
        if self.arch.rope.long and spec.numerics.endswith(LONG_ROPE):
            return replace(self.arch, rope=self.arch.rope.long[1])
        return self.arch


def _draft_costs(source: ModelSource, arch: Architecture, device: Device) -> Costs | None:
    """None where drafts could change a reply's bits, or recurrent state cannot be rolled back."""
    if not device.is_exact or (arch.gdn and not device.rolls_back_state):
        return None
    row_cost = 0.5 if arch.experts else 0.2  # each row reads experts of its own
    return Costs(row_cost, head_cost(arch) if arch.gdn and has_head(Tensors(source)) else None)


def open_executor(
    source: ModelSource, device: Device, needs_kernels: bool, drafts: bool
) -> Executor:
    """Reads the config alone."""
    try:
        if device.kernels.name == "transformers":
            raise NotOnKernels("kernels='transformers' was asked for")
        return KernelExecutor(source, device, drafts)
    except NotOnKernels as error:
        if source.precision != Precision():
            raise NotOnKernels(f"{error}; only the kernels take `quantize` and `kv`") from None
        if needs_kernels and device.kernels.name != "transformers":
            raise NotOnKernels(
                f"{error}; with the default device and kernels, transformers would run it"
            ) from None
    from continuum.backends.local.runners.transformers.executor import TransformersExecutor

    return TransformersExecutor(source)
