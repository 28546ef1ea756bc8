"""The runner on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.models.decoder import Batch, Decoder
from continuum.backends.local.models.rope import Rope
from continuum.backends.local.runners.gpu.passes import Passes
from continuum.backends.local.runners.gpu.pool import DevicePool
from continuum.backends.local.runners.kernels import KernelRunner
from continuum.backends.local.runners.protocol import Chunk
from continuum.context import GdnCachePlan


class DeviceRunner(KernelRunner):
    """The ordinary runner, on the pool's slab, with each handle replaced by its place there."""

    def __init__(
        self, decoder: Decoder, rope: Rope, pool: DevicePool, passes: Passes | None
    ) -> None:
        super().__init__(decoder, rope, pool.slab)
        self._device_pool, self._passes = pool, passes

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        pages = [page for chunk in chunks for page in chunk.pages]
        states = [state for chunk in chunks for state in _states(chunk)]
        with self._device_pool.gpu.working():
            indexes = self._device_pool.locate(pages, states)
            return super().run([_located(chunk, *indexes) for chunk in chunks], threads)

    def _forward(self, batch: Batch) -> NDArray[np.float32]:
        return self._passes(batch) if self._passes else super()._forward(batch)


def _states(chunk: Chunk) -> list[int]:
    captures = (handle for _, handle in chunk.plan.capture_points)
    return [each for each in (chunk.state, chunk.plan.restore_key, *captures) if each is not None]


def _located(chunk: Chunk, page: Callable[[int], int], state: Callable[[int], int]) -> Chunk:
    """Evictions are left out: those blocks lose their places when the scheduler releases them."""
    restored = chunk.plan.restore_key
    captures = tuple((offset, state(handle)) for offset, handle in chunk.plan.capture_points)
    return chunk._replace(
        pages=list(map(page, chunk.pages)),
        state=None if chunk.state is None else state(chunk.state),
        plan=GdnCachePlan(None if restored is None else state(restored), captures, ()),
    )
