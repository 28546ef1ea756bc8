"""Where a model runs: its kernels, the memory for its state, and the worker that joins them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from continuum.backends.local.kernels import KernelChoice, choose_kernels
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.errors import InvalidRequest
from continuum.tiers.host_pool import HostPool

if TYPE_CHECKING:
    from continuum.backends.local.architecture import Architecture
    from continuum.backends.local.kernels.interface import Kernels
    from continuum.backends.local.models.decoder import Decoder
    from continuum.backends.local.runner import Runner


@dataclass(frozen=True)
class Device:
    """The host. Choosing it and asking for its numerics loads no torch."""

    kernels: KernelChoice
    step_tokens: ClassVar[int] = 256
    """The size of a chunk of prefill, unless the user gives one."""

    @property
    def numerics(self) -> str:
        return self.kernels.numerics

    def state_shape(self, arch: Architecture) -> tuple[int, int, int, int]:
        return arch.state_shape

    def load_kernels(self) -> Kernels:
        return self.kernels.load()

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return HostPool(spec, max_bytes)

    def make_runner(
        self, decoder: Decoder, arch: Architecture, spec: StateSpec, pool: Pool
    ) -> Runner:
        from continuum.backends.local.runner import Runner

        assert isinstance(pool, HostPool)
        return Runner(decoder, arch.rope, pool)


def choose_device(device: str, kernels: str) -> Device:
    if device not in ("auto", "cpu"):
        raise InvalidRequest(f"device must be 'auto' or 'cpu', not {device!r}")
    return Device(choose_kernels(kernels))
