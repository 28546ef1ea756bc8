"""The Triton kernels. Products read the GPU's dtype and sum in fp32; all else is fp32.

So norms, gates and attention, whose results go into products, return the GPU's dtype, while the
residual stream, recurrent states and logits stay in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import JITFunction

from continuum.backends.local.kernels.gpu import Gpu, GpuArrays
from continuum.backends.local.kernels.interface import (
    STRIP,
    Activation,
    AttentionShape,
    ClampedSilu,
    GdnShape,
    Positions,
)
from continuum.backends.local.kernels.triton import attention, gdn, matmul, pointwise, tables
from continuum.backends.local.kernels.triton.matmul import TILES, Tile
from continuum.backends.local.kernels.triton.tables import Layout, Recurrences

IS_INTERPRETED = not isinstance(matmul.linear_kernel, JITFunction)


class TritonKernels(GpuArrays):
    """Neither the choice of `tiles` nor `splits_attention` may change a bit of the results."""

    name = "triton"

    def __init__(
        self,
        gpu: Gpu,
        tiles: Sequence[Tile] = TILES,
        splits_attention: bool = True,
        gdn_columns: int = 8,
    ) -> None:
        super().__init__(gpu)
        self.page_dtype = gpu.dtype
        self.tiles, self.splits_attention, self._gdn_columns = tiles, splits_attention, gdn_columns

    @classmethod
    def for_interpreter(cls, gpu: Gpu) -> TritonKernels:
        """One tile, since NumPy sums each shape in its own order; and few programs, for speed."""
        return cls(gpu, [Tile(32, 128, 128, 4, 1)], gdn_columns=STRIP)

    page_elements = staticmethod(attention.page_elements)
    copy_blocks = staticmethod(pointwise.copy_blocks)

    def embed(self, matrix: Tensor, ids: NDArray[np.int32] | Tensor) -> Tensor:
        out = self.empty(len(ids), matrix.shape[1])
        pointwise.embed(matrix, ids if isinstance(ids, Tensor) else self.gpu.upload(ids), out)
        return out

    def linear(
        self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows, outputs = x.shape[0], matrix.shape[0]
        assert x.shape[1] == matrix.shape[1]
        out = self.empty(rows, outputs)
        if rows:
            tile = matmul.choose_tile(self.tiles, rows, outputs, self.gpu.processors)
            matmul.linear(x.to(matrix.dtype), matrix, bias, residual, out, tile)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._for_product(x)
        if x.shape[0]:
            pointwise.rms_norm(x, weight, eps, out)
        return out

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        assert x.shape == gate.shape
        out = self._for_product(x)
        if isinstance(activation, ClampedSilu):
            pointwise.gate(x, gate, "clamped_silu", out, *activation)
        else:
            pointwise.gate(x, gate, activation, out)
        return out

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        out = self.empty(x.shape[0], x.shape[1])
        if x.shape[0]:
            pointwise.gate(x, x, "soft_cap", out, limit=limit)
        return out

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: Tensor,
        positions: Positions | Layout,
        shape: AttentionShape,
        sinks: Tensor | None = None,
    ) -> Tensor:
        layout = positions if isinstance(positions, Layout) else self.lay_out(positions, shape)
        queries, out = self._for_product(q), self._for_product(q)
        attention.rope(q, k, v, cache, layout, shape, queries)
        split = self.splits_attention and attention.gains_by_splitting(q.shape[0], layout, shape)
        attention.attend(queries, cache, layout, shape, sinks, split, out)
        return out

    def lay_out(self, positions: Positions, shape: AttentionShape) -> Layout:
        spans, table, cos, sin = positions
        tiles = tables.tiles_of(spans, tables.tile_tokens(shape))
        places, tiles_there, table_there = map(
            self.gpu.upload, (tables.places_of(spans), tiles, table)
        )
        cos, sin = (self.array(each).contiguous() for each in (cos, sin))
        return Layout(places, tiles_there, table_there, cos, sin, tables.count_windows(spans))

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
        out = self.empty(x.shape[0], x.shape[1])
        gdn.causal_conv(x, weight, _only(state), self._alone(x.shape[0]), out)
        return out

    def gdn(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        shape: GdnShape,
        out: Tensor,
    ) -> None:
        runs = self._alone(qkv.shape[0])
        gdn.gdn(qkv, a, b, a_log, dt_bias, _only(state), runs, shape, self._gdn_columns, out)

    def recur(
        self,
        runs: Recurrences,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor,
        shape: GdnShape,
    ) -> Tensor:
        """`causal_conv`, then `gdn`, for many sequences; `states` is [state][floats]."""
        convolved = self.empty(qkv.shape[0], shape.channels)
        out = self.empty(qkv.shape[0], shape.value_heads * shape.value_size)
        gdn.causal_conv(qkv, conv, states[:, shape.recurrent_floats :], runs, convolved)
        gdn.gdn(convolved, a, b, a_log, dt_bias, states, runs, shape, self._gdn_columns, out)
        return out

    def _for_product(self, like: Tensor) -> Tensor:
        return self.empty(like.shape[0], like.shape[1], self.gpu.dtype)

    def _alone(self, rows: int) -> Recurrences:
        sequences, saves = np.array([[0, rows, 0]], np.int32), np.full(rows, tables.NOWHERE, "i4")
        return Recurrences(self.gpu.upload(sequences), self.gpu.upload(saves))


def _only(state: Tensor) -> Tensor:
    """A pool of one. Its stride is aligned like a real pool's, so the same code is compiled."""
    assert state.is_contiguous()
    return state.as_strided((1, state.numel()), (0, 1))
