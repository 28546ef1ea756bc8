"""One rank's part of a forward pass."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Array, Kernels, Matrix
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.models.decoder import Batch
from continuum.backends.parallel.ranks import Channel, Ranks
from continuum.backends.parallel.sharding import PartialMatrix, ShardedWeights, Sharding


class SummingKernels:
    """The same kernels, but for the products that a stage's ranks each have a part of."""

    def __init__(self, kernels: Kernels, stage: Channel) -> None:
        self._kernels, self._stage = kernels, stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(
        self, x: Array, matrix: Matrix, bias: Array | None = None, residual: Array | None = None
    ) -> Array:
        kernels = self._kernels
        if not isinstance(matrix, PartialMatrix):
            return kernels.linear(x, matrix, bias, residual)
        total = kernels.array(self._stage.sum(kernels.to_numpy(kernels.linear(x, matrix.matrix))))
        for term in (bias, residual):
            if term is not None:
                total += term
        return total


class Stage:
    """Stands in for a `Decoder`. Rows go from rank 0 through the stages, and logits back to it."""

    def __init__(
        self, source: ModelSource, kernels: Kernels, sharding: Sharding, ranks: Ranks
    ) -> None:
        self.kernels, self.arch = kernels, sharding.architecture(ranks.rank)
        self._ranks = ranks
        if ranks.tp > 1:
            kernels = cast(Kernels, SummingKernels(kernels, ranks.stage))
        weights = ShardedWeights(source, kernels, sharding, ranks.rank)
        self._decoder = self.arch.family.build(self.arch, weights)

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        """On rank 0, the logits of `batch.logit_rows`."""
        rank, tp, size = self._ranks.rank, self._ranks.tp, self._ranks.size
        if rank == 0:
            x = self._decoder.embed(batch)
            for peer in range(1, tp):
                self._send(peer, x)
        else:
            x = self.kernels.array(self._recv(max(0, rank - tp), len(batch.ids)))
        x = self._decoder.transform(x, batch)

        is_last = rank + tp >= size
        if is_last:
            x = self._decoder.head(x, batch)
        if size > tp or rank:
            self._send(0 if is_last else rank + tp, x)
        if rank:
            return np.empty((0, 0), np.float32)
        # Also with no logits due: they are how rank 0 knows that the step has ended.
        parts = [
            self._recv(peer, len(batch.logit_rows)) if peer else self.kernels.to_numpy(x)
            for peer in range(size - tp, size)
        ]
        return np.concatenate(parts, axis=1) if batch.logit_rows else parts[0]

    def _send(self, peer: int, x: Array) -> None:
        self._ranks.steps.send(peer, self.kernels.to_numpy(x).tobytes())

    def _recv(self, peer: int, rows: int) -> NDArray[np.float32]:
        values = np.frombuffer(self._ranks.steps.recv(peer), np.float32)
        return values.reshape(rows, len(values) // max(1, rows))
