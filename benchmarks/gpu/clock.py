"""Times work on a GPU, and measures what the GPU can do at most."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from benchmarks.gpu.scale import Scale
from continuum.backends.local.kernels.gpu import Gpu

Work = Callable[[], Tensor]


class Clock:
    def __init__(self, gpu: Gpu, scale: Scale) -> None:
        self.gpu, self._scale = gpu, scale
        self._generator = torch.Generator(gpu.device).manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Never zeros: a GPU multiplies those faster."""
        like = {"dtype": dtype or self.gpu.dtype, "device": self.gpu.device}
        return torch.randn(shape, generator=self._generator, **like)

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """So many that using them in turn reads memory, and not a cache."""
        count = min(64, self._scale.past_cache_bytes // tensor.nbytes)
        return [tensor, *(tensor.clone() for _ in range(count))]

    def launched(self, work: Callable[[], object], times: int = 1) -> float:
        """Median seconds, with what it costs to launch the work from Python."""
        figures = []
        with self.gpu.working():
            for _ in range(self._scale.rounds + self._scale.is_real):
                self.gpu.synchronize()
                began = time.perf_counter()
                for _ in range(times):
                    work()
                self.gpu.synchronize()
                figures.append((time.perf_counter() - began) / times)
        return statistics.median(figures[-self._scale.rounds :])

    def replayed(self, turns: Sequence[Work]) -> float:
        """Median seconds for one of the turns, as part of a graph."""
        repeats, replays = (-(-16 // len(turns)), 8) if self._scale.is_real else (1, 1)

        def all_turns() -> Tensor:
            for work in [*turns] * repeats:
                result = work()
            return result

        with self.gpu.working():
            turns[0]()
            graph = self.gpu.capture(all_turns, None)
        return self.launched(graph.replay, replays) / (len(turns) * repeats)

    @cached_property
    def bytes_per_second(self) -> float:
        """Of a large copy, read and written."""
        with self.gpu.working():
            source = self.random(2 * self._scale.past_cache_bytes)
            copy = partial(torch.empty_like(source).copy_, source)
            return 2 * source.nbytes / self.launched(copy, 20)

    @cached_property
    def flops(self) -> float:
        side = self._scale.square
        with self.gpu.working():
            product = partial(torch.mm, self.random(side, side), self.random(side, side).T)
            return 2 * side**3 / self.launched(product, 10)

    def floor_seconds(self, size_bytes: float, operations: float) -> float:
        return max(size_bytes / self.bytes_per_second, operations / self.flops)
