"""The C kernels. Their arrays are NumPy's, which cost a tenth of torch's to make and slice."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from continuum.backends.local.kernels import _native
from continuum.backends.local.kernels.interface import (
    Activation,
    Array,
    AttentionShape,
    ClampedSilu,
    GdnShape,
    Positions,
    round_up,
)
from continuum.backends.local.kernels.quantised import TUNED_TYPES, Quantised, Weight

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TYPES = (*_DTYPES, *TUNED_TYPES)  # in the order of csrc/kernels.h
_KV_TYPES = {"f32": 0, "f16": 2, "q8_0": 3}
_ACTIVATIONS = {"silu": 0, "sigmoid": 1, "gelu_tanh": 2}
_CLAMPED_SILU, _SOFT_CAP = 3, 4
_GROUP_COLUMNS = 64
_ARENA_BYTES = 64 << 20


class Packed(NamedTuple):
    panels: NDArray[np.uint8]
    outputs: int
    inputs: int
    dtype: int


class Joined(NamedTuple):
    """A matrix whose outputs are of several types, or whose inputs are stored out of order."""

    parts: list[tuple[slice, NDArray[np.intp] | None, Packed]]
    """(its outputs, the order of its inputs, its weights)"""
    outputs: int


class CpuKernels:
    def __init__(self, instruction_set: str, dot_product: str | None = None) -> None:
        self.threads = 1
        self._isa = _native.instruction_sets().index(instruction_set)
        # Unless a slower instruction set was asked for, the fastest.
        dot_product = dot_product or (instruction_set if self._isa else None)
        self._dot = _native.dot_products().index(dot_product) if dot_product else 0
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

    def matrix(self, *parts: Weight) -> Packed | Joined:
        packed, end = [], 0
        for _, group in groupby(parts, _kind):
            alike = list(group)
            outputs = slice(end, end := end + sum(map(len, alike)))
            packed.append((outputs, getattr(alike[0], "input_order", None), self._pack(alike)))
        is_plain = len(packed) == 1 and packed[0][1] is None
        return packed[0][2] if is_plain else Joined(packed, end)

    def _pack(self, parts: list[Weight]) -> Packed:
        stored = [
            part.blocks
            if isinstance(part, Quantised)
            else part.contiguous().view(torch.uint8).numpy()
            for part in parts
        ]
        rows = np.concatenate(stored) if len(stored) > 1 else np.ascontiguousarray(stored[0])
        panels = self._allocate(round_up(len(rows), _GROUP_COLUMNS) * rows.shape[1])
        packed = Packed(panels, len(rows), parts[0].shape[1], _kind(parts[0])[0])
        # After a copy in torch, its own threads are still spinning.
        threads = min(torch.get_num_threads(), 16) if isinstance(parts[0], Quantised) else 1
        _native.pack(threads, rows, *packed)
        return packed

    def array(self, values: NDArray[np.float32]) -> Array:
        return values

    def to_numpy(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        return array

    def empty(self, rows: int, columns: int) -> Array:
        return np.empty((rows, columns), np.float32)

    def page_elements(self, shape: AttentionShape) -> int:
        return shape.page_floats

    def embed(self, matrix: Packed, ids: NDArray[np.int32]) -> Array:
        """From the packed matrix, so that tied embeddings are held once."""
        dtype = _DTYPES[matrix.dtype] if matrix.dtype < len(_DTYPES) else torch.float32
        rows = np.empty((len(ids), matrix.inputs), f"f{dtype.itemsize}")
        _native.unpack_rows(*matrix, ids, rows)
        if dtype is torch.bfloat16:
            return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32, copy=False)

    def linear(
        self,
        x: Array,
        matrix: Packed | Joined,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        out = self.empty(len(x), matrix.outputs)
        if isinstance(matrix, Packed):
            _native.linear(self._isa, self._dot, self.threads, x, *matrix, bias, residual, out)
            return out
        for outputs, order, packed in matrix.parts:
            inputs = x if order is None else x.take(order, axis=1)
            own = [None if each is None else each[..., outputs] for each in (bias, residual, out)]
            _native.linear(self._isa, self._dot, self.threads, inputs, *packed, *own)
        return out

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        out = self.empty(*x.shape)
        _native.rms_norm(self._isa, self.threads, x, weight, eps, out)
        return out

    def gate(self, x: Array, gate: Array, activation: Activation) -> Array:
        out = self.empty(*x.shape)
        if isinstance(activation, ClampedSilu):
            _native.gate(self._isa, self.threads, x, gate, _CLAMPED_SILU, out, *activation)
        else:
            _native.gate(self._isa, self.threads, x, gate, _ACTIVATIONS[activation], out)
        return out

    def soft_cap(self, x: Array, limit: float) -> Array:
        out = self.empty(*x.shape)
        _native.gate(self._isa, self.threads, x, x, _SOFT_CAP, out, 0, limit)
        return out

    def attention(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        cache: Array,
        positions: Positions,
        shape: AttentionShape,
        sinks: Array | None = None,
    ) -> Array:
        spans, table, cos, sin = positions
        out = self.empty(*q.shape)
        pages = (cache, spans, table, shape.head_size, _KV_TYPES[shape.kv])
        scoring = (shape.window, shape.scale, sinks)
        _native.attention(self._isa, self.threads, q, k, v, cos, sin, *pages, out, *scoring)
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


def _kind(weight: Weight) -> tuple[int, int]:
    """Parts of one kind can be packed as one."""
    if isinstance(weight, Quantised):
        return _TYPES.index(weight.type), id(weight.input_order)
    return _TYPES.index(weight.dtype), 0
