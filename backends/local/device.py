"""Where a model runs: its kernels, the memory for its state, and the runner that joins them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

from continuum.backends.local.kernels import KernelChoice, choose_kernels
from continuum.backends.local.runners.gpu.hardware import find_gpu
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.errors import InvalidRequest
from continuum.tiers.host_pool import HostPool

if TYPE_CHECKING:
    from continuum.backends.local.kernels.interface import Kernels
    from continuum.backends.local.models.architecture import Architecture
    from continuum.backends.local.models.decoder import Decoder
    from continuum.backends.local.runners.protocol import Runner


@dataclass(frozen=True)
class Device:
    """The host. Choosing it and asking for its numerics loads no torch."""

    kernels: KernelChoice
    step_tokens: ClassVar[int] = 256
    """The size of a chunk of prefill, unless the user gives one."""
    rolls_back_state: ClassVar[bool] = True
    """Whether its runner can take rejected drafts out of a recurrent state."""

    @property
    def numerics(self) -> str:
        return self.kernels.numerics

    @property
    def is_exact(self) -> bool:
        """Whether a row's bits do not depend on the rows beside it."""
        return self.kernels.name != "reference"

    def state_shape(self, arch: Architecture) -> tuple[int, int, int, int]:
        return arch.state_shape

    def load_kernels(self) -> Kernels:
        return self.kernels.load()

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return HostPool(spec, max_bytes)

    def make_runner(
        self, decoder: Decoder, arch: Architecture, spec: StateSpec, pool: Pool
    ) -> Runner:
        from continuum.backends.local.runners.kernels import KernelRunner

        assert isinstance(pool, HostPool)
        return KernelRunner(decoder, arch.rope, pool)


def choose_device(device: str, kernels: str) -> Device:
    """For "auto", the first GPU if it can be used, unless the kernels are the host's own."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,3}))?", str(device))):
        raise InvalidRequest(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    gpu, suits_a_gpu = None, kernels in ("auto", "triton", "reference")
    if match[0].startswith("cuda"):
        if not suits_a_gpu:
            raise InvalidRequest(
                f"on a GPU, kernels must be auto, triton or reference, not {kernels!r}"
            )
        gpu = find_gpu(int(match[1] or 0))
    elif device == "auto" and suits_a_gpu:
        with suppress(InvalidRequest):
            gpu = find_gpu(0)
    if kernels == "triton":
        if not find_spec("triton"):
            raise InvalidRequest(
                "kernels='triton' needs the triton package, which is not installed"
            )
        if not gpu and os.environ.get("TRITON_INTERPRET") != "1":
            raise InvalidRequest(
                "with no GPU, kernels='triton' runs only in Triton's interpreter, which is for "
                "tests; start Python with TRITON_INTERPRET=1"
            )
    elif not gpu:
        return Device(choose_kernels(kernels))

    from continuum.backends.local.runners.gpu.device import GpuDevice

    return GpuDevice(KernelChoice(kernels), gpu)
