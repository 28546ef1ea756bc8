"""Any kernels, with each adapter's changes added to its own rows of a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from continuum.backends.local.adapters.deltas import Deltas
from continuum.backends.local.kernels.interface import Array, Kernels, Matrix, Positions


class Share(NamedTuple):
    """One adapter's part of a pass."""

    deltas: Deltas
    rows: slice
    logit_rows: slice
    """Its rows, once only those that need logits are left."""
    table: slice
    """Its entries in the table of pages."""


class Pools:
    """The pages of each share, which a model file indexes as if they were one array."""

    def __init__(self, arrays: list[Array]) -> None:
        self.arrays = arrays

    def __getitem__(self, key: Any) -> Pools:
        return Pools([each[key] for each in self.arrays])


class AdapterKernels:
    """With no `shares`, all rows are of its own adapter."""

    def __init__(self, base: Kernels) -> None:
        self.base = base
        self.deltas: Deltas = {}
        self.shares: Sequence[Share] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    @property
    def threads(self) -> int:
        return self.base.threads

    @threads.setter
    def threads(self, count: int) -> None:
        self.base.threads = count

    def linear(
        self, x: Array, matrix: Matrix, bias: Array | None = None, residual: Array | None = None
    ) -> Array:
        base, out = self.base, self.base.linear(x, matrix, bias, residual)
        parts = [(share.deltas, self._rows(share, x)) for share in self.shares]
        for deltas, rows in parts or [(self.deltas, slice(None))]:
            for outputs, up, down, scale in deltas.get(id(matrix), ()):
                out[rows, outputs] += base.linear(base.linear(x[rows], down) * scale, up)
        return out

    def attention(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        cache: Array,
        positions: Positions,
        *rest: Any,
        **more: Any,
    ) -> Array:
        if not self.shares:
            return self.base.attention(q, k, v, cache, positions, *rest, **more)
        parts, (spans, table, cos, sin) = [], positions
        for share, pages in zip(self.shares, cache.arrays, strict=True):
            if (rows := self._rows(share, q)).start == rows.stop:
                continue
            own = spans[(rows.start <= spans[:, 0]) & (spans[:, 0] < rows.stop)]
            own -= np.array([rows.start, 0, 0, share.table.start], np.int32)
            at = Positions(own, table[share.table], cos[rows], sin[rows])
            keys, values = (None if x is None else x[rows] for x in (k, v))
            parts.append(self.base.attention(q[rows], keys, values, pages, at, *rest, **more))
        return np.concatenate(parts)

    def _rows(self, share: Share, x: Array) -> slice:
        return share.rows if len(x) == self.shares[-1].rows.stop else share.logit_rows
