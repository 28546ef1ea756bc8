"""The C kernels. Their arrays are NumPy's, which cost a tenth of torch's to make and slice."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from continuum.backends.local.kernels import _native
from continuum.backends.local.kernels.interface import (
    Array,
    AttentionShape,
    GdnShape,
    Positions,
    round_up,
)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of csrc/kernels.h
_GROUP_COLUMNS = 64
_ARENA_BYTES = 64 << 20


class Packed(NamedTuple):
    panels: NDArray[np.uint8]
    outputs: int
    inputs: int
    dtype: int


class CpuKernels:
    def __init__(self, instruction_set: str) -> None:
        self.threads = 1
        self._isa = _native.instruction_sets().index(instruction_set)
        self._arena = np.empty(0, np.uint8)

    def _allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """Weights lie end to end in large pages, since every token streams through all of them."""
        if len(self._arena) < size_bytes:
            region = mmap.mmap(-1, max(size_bytes, _ARENA_BYTES), access=mmap.ACCESS_COPY)
            if sys.platform == "linux":
                with suppress(OSError):
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._arena = np.frombuffer(region, np.uint8)
        taken, self._arena = self._arena[:size_bytes], self._arena[size_bytes:]
        return taken

    def matrix(self, weight: torch.Tensor) -> Packed:
        outputs, inputs = weight.shape
        panels = self._allocate(round_up(outputs, _GROUP_COLUMNS) * inputs * weight.itemsize)
        packed = Packed(panels, outputs, inputs, _DTYPES.index(weight.dtype))
        # One thread: torch's own are still spinning after the copies that came before.
        _native.pack(1, weight.contiguous().view(torch.uint8).numpy(), *packed)
        return packed

    def array(self, values: NDArray[np.float32]) -> Array:
        return values

    def to_numpy(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        return array

    def empty(self, rows: int, columns: int) -> Array:
        return np.empty((rows, columns), np.float32)

    def embed(self, matrix: Packed, ids: NDArray[np.int32]) -> Array:
        """From the packed matrix, so that tied embeddings are held once."""
        dtype = _DTYPES[matrix.dtype]
        rows = np.empty((len(ids), matrix.inputs), f"f{dtype.itemsize}")
        _native.unpack_rows(*matrix, ids, rows)
        if dtype is torch.bfloat16:
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32, copy=False)

    def linear(
        self, x: Array, matrix: Packed, bias: Array | None = None, residual: Array | None = None
    ) -> Array:
        out = self.empty(len(x), matrix.outputs)
        _native.linear(self._isa, self.threads, x, *matrix, bias, residual, out)
        return out

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        out = self.empty(*x.shape)
        _native.rms_norm(self._isa, self.threads, x, weight, eps, out)
        return out

    def gate(self, x: Array, gate: Array, activation: Literal["silu", "sigmoid"]) -> Array:
        out = self.empty(*x.shape)
        _native.gate(self._isa, self.threads, x, gate, activation == "sigmoid", out)
        return out

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        cache: Array,
        positions: Positions,
        shape: AttentionShape,
    ) -> Array:
        spans, table, cos, sin = positions
        out = self.empty(*q.shape)
        _native.attention(
            self._isa, self.threads, q, k, v, cos, sin, cache, spans, table, shape.head_size, out
        )
        return out

    def causal_conv(self, x: Array, weight: Array, state: Array) -> Array:
        out = self.empty(*x.shape)
        _native.causal_conv(self._isa, self.threads, x, weight, state, out)
        return out

    def gdn(
        self,
        qkv: Array,
        a: Array,
        b: Array,
        a_log: Array,
        dt_bias: Array,
        state: Array,
        shape: GdnShape,
        out: Array,
    ) -> None:
        sizes = (shape.key_heads, shape.key_size, shape.value_size)
        _native.gdn(self._isa, self.threads, qkv, a, b, a_log, dt_bias, state, *sizes, out)
