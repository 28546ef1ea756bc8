"""The kernels in plain torch: what the others are tested against, and what runs with no compiler.

Torch rounds a row differently depending on the rows beside it, so a warm run is close to a cold
one (log-probabilities within 1e-3), not equal.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from continuum.backends.local.kernels.gpu import GpuArrays
from continuum.backends.local.kernels.interface import (
    STRIP,
    Activation,
    AttentionShape,
    ClampedSilu,
    GdnShape,
    Positions,
)
from continuum.backends.local.kernels.quantised import Weight, join_plain
from continuum.backends.local.kernels.reference_pages import Pages
from continuum.context.spec import PAGE_TOKENS, pages_for


class ReferenceKernels:
    threads = 1  # not used: torch has its own setting

    def matrix(self, *parts: Weight) -> Tensor:
        return join_plain(parts).to(torch.float32, copy=True)

    def array(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values)

    def to_numpy(self, array: Tensor) -> NDArray[np.float32]:
        return array.numpy()

    def empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float32)

    def page_elements(self, shape: AttentionShape) -> int:
        return shape.page_floats

    def embed(self, matrix: Tensor, ids: NDArray[np.int32]) -> Tensor:
        return matrix[torch.from_numpy(ids)].float()

    def linear(
        self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(x.to(matrix.dtype), matrix).float()
        out = out if bias is None else out + bias
        return out if residual is None else out + residual

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        runs = x.unflatten(1, (-1, len(weight)))
        return functional.rms_norm(runs, weight.shape, weight, eps).flatten(1)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        if isinstance(activation, ClampedSilu):
            alpha, limit = activation
            gate = gate.clamp(max=limit)
            return (x.clamp(-limit, limit) + 1) * gate * (alpha * gate).sigmoid()
        if activation == "gelu_tanh":
            return x * functional.gelu(gate, approximate="tanh")
        return x * (functional.silu(gate) if activation == "silu" else gate.sigmoid())

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        return limit * (x / limit).tanh()

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: Tensor,
        positions: Positions,
        shape: AttentionShape,
        sinks: Tensor | None = None,
    ) -> Tensor:
        heads = (-1, shape.head_size)
        q = _rotate(q.unflatten(1, heads), positions)
        if k is not None and v is not None:
            k, v = _rotate(k.unflatten(1, heads), positions), v.unflatten(1, heads)
        held, outputs = Pages(cache, shape), []
        for first_row, num_rows, start, first_page in positions.spans.tolist():
            rows, end = slice(first_row, first_row + num_rows), start + num_rows
            pages = torch.from_numpy(positions.table[first_page : first_page + pages_for(end)])
            pages, new = pages.to(q.device), torch.arange(start, end, device=q.device)
            if k is not None and v is not None:
                held.write(pages[new // PAGE_TOKENS], new % PAGE_TOKENS, k[rows], v[rows])
            seen = (q[rows], *(each[:end] for each in held.read(pages)))
            query, key, value = (x.transpose(0, 1)[None].contiguous() for x in seen)
            behind = new[:, None] - torch.arange(end, device=q.device)
            mask = (behind >= 0) & (behind < (shape.window or end))
            if sinks is not None:  # one more token, all zeros, whose score the mask gives
                key, value = (functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
                added = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
                mask = torch.cat([added, sinks[:, None, None].expand(-1, num_rows, 1)], dim=2)
            out = functional.scaled_dot_product_attention(
                query, key, value, mask, scale=shape.scale or None, enable_gqa=True
            )
            outputs.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
        inputs = torch.cat([state, x])
        state.copy_(inputs[len(x) :])
        return functional.silu((inputs.unfold(0, len(weight), 1) * weight.T).sum(-1))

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
        width = shape.key_heads * shape.key_size
        q, k = (_unit_heads(qkv[:, at : at + width], shape) for at in (0, width))
        q = q * shape.key_size**-0.5
        v = qkv[:, 2 * width :].unflatten(1, (shape.value_heads, -1))
        decay, beta = torch.exp(-a_log.exp() * functional.softplus(a + dt_bias)), b.sigmoid()
        strips = state.unflatten(1, (-1, shape.key_size, STRIP)).transpose(1, 2)
        padded = strips.flatten(2).clone()
        memory = padded[..., : shape.value_size]  # [value head][key_size][value_size]
        for t in range(len(qkv)):
            memory *= decay[t, :, None, None]
            delta = (v[t] - (k[t, :, None] @ memory)[:, 0]) * beta[t, :, None]
            memory += k[t, :, :, None] * delta[:, None]
            out[t] = (q[t, :, None] @ memory).flatten()
        strips.copy_(padded.unflatten(2, (-1, STRIP)))


class GpuReference(GpuArrays, ReferenceKernels):
    """The same on a GPU, with weights in its dtype."""

    name = "reference"
    page_dtype = torch.float32

    def copy_blocks(self, source: Tensor, destination: Tensor, pairs: Tensor) -> None:
        for origin, target in pairs.tolist():  # one by one, which takes no memory
            destination[target] = source[origin] if origin >= 0 else 0


def _rotate(x: Tensor, positions: Positions) -> Tensor:
    cos, sin = positions.cos[:, None], positions.sin[:, None]
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _unit_heads(x: Tensor, shape: GdnShape) -> Tensor:
    heads: Tensor = x.unflatten(1, (shape.key_heads, -1))
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
    return heads.repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
