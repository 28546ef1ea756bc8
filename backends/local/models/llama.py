"""Llama, Qwen2 (which adds biases) and Qwen3 (which normalises each head's queries and keys)."""

from __future__ import annotations

from functools import partial

from continuum.backends.local.kernels.interface import Array
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture, Family
from continuum.backends.local.models.decoder import Batch, Decoder, Norm


class Attention:
    def __init__(self, arch: Architecture, weights: Weights, layer: int) -> None:
        name, shape = f"layers.{layer}.self_attn", arch.attention
        self._kernels, self._shape, self._layer = weights.kernels, shape, layer
        self._q, self._kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        widths = {f"{name}.q_proj": self._q, f"{name}.k_proj": self._kv, f"{name}.v_proj": self._kv}
        self._in = weights.linear(arch.hidden_size, widths)
        self._out = weights.linear(self._q, {f"{name}.o_proj": arch.hidden_size})
        self._norms = [
            Norm(weights, f"{name}.{which}_norm", shape.head_size, arch.norm_eps)
            for which in ("qk" if arch.config.model_type == "qwen3" else "")
        ]

    def __call__(self, x: Array, residual: Array, batch: Batch) -> Array:
        qkv = self._kernels.linear(x, *self._in)
        q, k, v = qkv[:, : self._q], qkv[:, self._q : -self._kv], qkv[:, -self._kv :]
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        mixed = self._kernels.attention(
            q, k, v, batch.pages[self._layer], batch.positions, self._shape
        )
        return self._kernels.linear(mixed, *self._out, residual)


def build(arch: Architecture, weights: Weights) -> Decoder:
    return Decoder(arch, weights, partial(Attention, arch, weights))


FAMILY = Family(build)
