"""What computes a checkpoint's logits: a family on the kernels, or else `transformers`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local import models
from continuum.backends.local.device import Device
from continuum.backends.local.engine.drafts import Costs
from continuum.backends.local.loading.folder import ModelFiles
from continuum.backends.local.loading.weights import Tensors, Weights
from continuum.backends.local.models.architecture import (
    Architecture,
    NotOnKernels,
    read_architecture,
)
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.models.mtp import MtpHead, has_head, head_cost
from continuum.backends.local.runners import mtp
from continuum.backends.local.runners.kernels import Chunk
from continuum.backends.local.state_kind import Maker, StateKind
from continuum.concurrency import ForkSafe
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.tiers.host_pool import HostPool

if TYPE_CHECKING:
    from continuum.backends.local.chat.vision import Vision


class RunsChunks(Protocol):
    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        """The logits that the chunks need, in their order."""


class Executor(Protocol):
    vocab_size: int
    context_tokens: int
    eos_ids: frozenset[int]
    vision: Vision | None

    @property
    def known_state_kind(self) -> StateKind | None:
        """None while it would take the weights to find out."""

    def state_kind(self) -> StateKind: ...

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool: ...

    def make_runner(self, spec: StateSpec, pool: Pool) -> RunsChunks: ...


class KernelExecutor:
    def __init__(
        self, files: ModelFiles, arch: Architecture, device: Device, drafts: bool = False
    ) -> None:
        self._files, self._arch, self._device = files, arch, device
        self.vocab_size, self.context_tokens = arch.vocab_size, arch.context_tokens
        self.eos_ids = arch.eos_ids
        self.vision: Vision | None = None
        if arch.multimodal_config is not None:
            from continuum.backends.local.chat import vision

            self.vision = vision.Vision(files, arch.multimodal_config)
        self.draft_costs = _draft_costs(files, arch, device) if drafts else None
        self._has_head = self.draft_costs is not None and self.draft_costs.head is not None
        shape = mtp.state_shape(arch) if self._has_head else device.state_shape(arch)
        self.known_state_kind = StateKind(Maker.KERNELS, shape)
        self._loading = ForkSafe(lock_rank=-1)
        self._decoder: Decoder | None = None
        self._head: MtpHead | None = None

    def state_kind(self) -> StateKind:
        return self.known_state_kind

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return self._device.make_pool(spec, max_bytes)

    def make_runner(self, spec: StateSpec, pool: Pool) -> RunsChunks:
        with self._loading.lock:
            if self._decoder is None:
                weights = Weights(self._files, self._device.load_kernels())
                decoder = models.build(self._arch, weights)
                head = MtpHead(self._arch, weights) if self._has_head else None
                self._files.check_unchanged()
                self._decoder, self._head = decoder, head
        if self._head:
            assert isinstance(pool, HostPool)
            return mtp.MtpRunner(self._decoder, self._head, self._arch, pool)
        return self._device.make_runner(self._decoder, self._arch, spec, pool)


def _draft_costs(files: ModelFiles, arch: Architecture, device: Device) -> Costs | None:
    """None where drafts could change a reply's bits, or recurrent state cannot be rolled back."""
    if not device.is_exact or (arch.gdn and type(device) is not Device):
        return None
    row_cost = 0.5 if arch.experts else 0.2  # each row reads experts of its own
    return Costs(row_cost, head_cost(arch) if arch.gdn and has_head(Tensors(files)) else None)


def open_executor(files: ModelFiles, device: Device, needs_kernels: bool, drafts: bool) -> Executor:
    """Reads the config alone."""
    try:
        if files.runs_own_code:
            raise NotOnKernels(f"{files.folder} does not run on the kernels: it has its own code")
        return KernelExecutor(files, read_architecture(files.folder), device, drafts)
    except NotOnKernels as error:
        if needs_kernels:
            raise NotOnKernels(
                f"{error}; with the default device and kernels, transformers would run it"
            ) from None
    from continuum.backends.local.runners.transformers.executor import TransformersExecutor

    return TransformersExecutor(files)
