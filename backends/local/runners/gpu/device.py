"""A GPU as the engine's device; or the host in its place, under Triton's interpreter."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar
from weakref import WeakKeyDictionary

from continuum.backends.local.device import Device
from continuum.backends.local.kernels import NUMERICS_VERSION
from continuum.backends.local.runners.gpu.hardware import GpuInfo, declared
from continuum.context import Pool, StateSpec
from continuum.errors import InvalidRequest
from continuum.tiers.host_pool import MovablePool

if TYPE_CHECKING:
    from continuum.backends.local.kernels.reference import GpuReference
    from continuum.backends.local.kernels.triton import TritonKernels
    from continuum.backends.local.models.architecture import Architecture
    from continuum.backends.local.models.decoder import Decoder
    from continuum.backends.local.runners.gpu.passes import Passes
    from continuum.backends.local.runners.gpu.pool import DevicePool
    from continuum.backends.local.runners.protocol import Runner


@dataclass(frozen=True)
class GpuDevice(Device):
    """`kernels` is what was asked for: "triton", "reference", or "auto", which may fall back."""

    gpu: GpuInfo | None
    step_tokens: ClassVar[int] = 2048
    rolls_back_state: ClassVar[bool] = False
    # Engines come and go with their work. Graphs last as long as the pool that they point into.
    passes: WeakKeyDictionary[DevicePool, Passes] = field(
        default_factory=WeakKeyDictionary, compare=False, repr=False
    )

    @cached_property
    def _loaded(self) -> TritonKernels | GpuReference:
        from continuum.backends.local.runners.gpu.startup import load_kernels

        return load_kernels(self.kernels.name, self.gpu.ordinal if self.gpu else None)

    @property
    def numerics(self) -> str:
        """Until the kernels are loaded, it assumes that they will pass their check.

        Only probes come so early: `state_shape` loads them before any state is made.
        """
        name = self._loaded.name if "_loaded" in vars(self) else self.kernels.name
        if name == "reference":
            library = f"reference {declared('torch', 'version.py', '__version__')}"
        else:
            library = f"triton {declared('triton', '__init__.py', '__version__')}"
        hardware = f"sm_{self.gpu.capability} bf16" if self.gpu else "interpreter"
        return f"{library} {hardware} v{NUMERICS_VERSION}"

    @property
    def is_exact(self) -> bool:
        return self._loaded.name != "reference"

    def state_shape(self, arch: Architecture) -> tuple[int, int, int, int]:
        kernels = self._loaded
        if kernels.name == "triton" and arch.attention.kv == "q8_0":
            raise InvalidRequest(
                "the Triton kernels hold keys and values in 16 bits; kv='q8_0' needs device='cpu'"
            )
        attention_layers, _, recurrent_layers, state_bytes = arch.state_shape
        page_bytes = sum(map(kernels.page_elements, arch.page_shapes)) * kernels.page_dtype.itemsize
        return attention_layers, page_bytes, recurrent_layers, state_bytes

    def load_kernels(self) -> TritonKernels | GpuReference:
        return self._loaded

    def make_pool(self, spec: StateSpec, max_bytes: int) -> DevicePool:
        from continuum.backends.local.runners.gpu.pool import DevicePool

        return DevicePool(spec, max_bytes, self._loaded)

    def make_runner(
        self, decoder: Decoder, arch: Architecture, spec: StateSpec, pool: Pool
    ) -> Runner:
        from continuum.backends.local.runners.gpu.passes import Passes
        from continuum.backends.local.runners.gpu.pool import DevicePool
        from continuum.backends.local.runners.gpu.runner import DeviceRunner

        if isinstance(pool, MovablePool):
            pool = pool.move(self.make_pool)
        assert isinstance(pool, DevicePool)
        if pool.gpu is not self._loaded.gpu:
            raise InvalidRequest(
                f"this cache holds the model's state on {pool.gpu.device}; a backend on "
                f"{self._loaded.gpu.device} needs a session or KVCacheIndex of its own"
            )
        passes = self.passes.get(pool)
        if self._loaded.name == "triton" and not (passes and passes.decoder is decoder):
            passes = self.passes[pool] = Passes(decoder, arch)
        return DeviceRunner(decoder, arch.rope, pool, passes)
