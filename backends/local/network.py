"""What computes a checkpoint's logits: a family on the kernels, or else `transformers`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local import models
from continuum.backends.local.architecture import Architecture, NotOnKernels, read_architecture
from continuum.backends.local.device import Device
from continuum.backends.local.files import ModelFiles
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.runner import Chunk
from continuum.backends.local.state_kind import Maker, StateKind
from continuum.backends.local.weights import Weights
from continuum.concurrency import ForkSafe
from continuum.context import StateSpec
from continuum.context.coordinator import Pool

if TYPE_CHECKING:
    from continuum.backends.local.vision import Vision


class RunsChunks(Protocol):
    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        """The logits that the chunks need, in their order."""


class Network(Protocol):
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


class KernelNetwork:
    def __init__(self, files: ModelFiles, arch: Architecture, device: Device) -> None:
        self._files, self._arch, self._device = files, arch, device
        self.vocab_size, self.context_tokens = arch.vocab_size, arch.context_tokens
        self.eos_ids = arch.eos_ids
        self.vision: Vision | None = None
        if arch.multimodal_config is not None:
            from continuum.backends.local import vision

            self.vision = vision.Vision(files, arch.multimodal_config)
        self.known_state_kind = StateKind(Maker.KERNELS, device.state_shape(arch))
        self._loading = ForkSafe(lock_rank=-1)
        self._decoder: Decoder | None = None

    def state_kind(self) -> StateKind:
        return self.known_state_kind

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return self._device.make_pool(spec, max_bytes)

    def make_runner(self, spec: StateSpec, pool: Pool) -> RunsChunks:
        with self._loading.lock:
            if self._decoder is None:
                weights = Weights(self._files, self._device.load_kernels())
                decoder = models.build(self._arch, weights)
                self._files.check_unchanged()
                self._decoder = decoder
        return self._device.make_runner(self._decoder, self._arch, spec, pool)


def open_network(files: ModelFiles, device: Device, needs_kernels: bool) -> Network:
    """Reads the config alone."""
    try:
        if files.runs_own_code:
            raise NotOnKernels(f"{files.folder} does not run on the kernels: it has its own code")
        return KernelNetwork(files, read_architecture(files.folder), device)
    except NotOnKernels as error:
        if needs_kernels:
            raise NotOnKernels(
                f"{error}; with the default device and kernels, transformers would run it"
            ) from None
    from continuum.backends.local.general.network import GeneralNetwork

    return GeneralNetwork(files)
