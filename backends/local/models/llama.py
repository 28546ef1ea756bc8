"""Llama, Qwen2 (which adds biases) and Qwen3 (which normalises each head's queries and keys)."""

from __future__ import annotations

from functools import partial

from continuum.backends.local.kernels.interface import Array, Positions
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture, Family
from continuum.backends.local.models.decoder import Batch, Decoder, Norm


class Attention:
    """`norm_offset` is that of its heads' norms, if it has any. `fused` names its one input."""

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        layer: int,
        *,
        norm_offset: float | None = None,
        fused: str | None = None,
        has_sinks: bool = False,
    ) -> None:
        name, shape = f"layers.{layer}.self_attn", arch.attention_of(layer)
        self._kernels, self._shape, self._layer = weights.kernels, shape, layer
        self._q, self._kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        widths = {f"{name}.q_proj": self._q, f"{name}.k_proj": self._kv, f"{name}.v_proj": self._kv}
        widths = {f"{name}.{fused}": sum(widths.values())} if fused else widths
        self._in = weights.linear(arch.hidden_size, widths)
        self._out = weights.linear(self._q, {f"{name}.o_proj": arch.hidden_size})
        self._norms = [
            Norm(weights, f"{name}.{which}_norm", shape.head_size, arch.norm_eps, norm_offset)
            for which in "qk"
            if norm_offset is not None
        ]
        self._sinks = None
        if has_sinks:
            self._sinks = weights.constant(weights.tensor(f"{name}.sinks", shape.heads))
        self._angles, self._query_scales = arch.angles_of(layer), arch.rope.query_scales

    def __call__(self, x: Array, residual: Array | None, batch: Batch) -> Array:
        qkv = self._kernels.linear(x, *self._in)
        q, k, v = qkv[:, : self._q], qkv[:, self._q : -self._kv], qkv[:, -self._kv :]
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        if self._query_scales:
            q = q * batch.positions.cos[:, self._query_scales]
        at = with_angles(batch.positions, self._angles)
        mixed = self._kernels.attention(
            q, k, v, batch.pages[self._layer], at, self._shape, self._sinks
        )
        return self._kernels.linear(mixed, *self._out, residual)


def with_angles(positions: Positions, columns: slice | None) -> Positions:
    if columns is None:
        return positions
    return positions._replace(cos=positions.cos[:, columns], sin=positions.sin[:, columns])


def build(arch: Architecture, weights: Weights, norm_offset: float | None = None) -> Decoder:
    return Decoder(arch, weights, partial(Attention, arch, weights, norm_offset=norm_offset))


FAMILY = Family(build)
QWEN3 = Family(partial(build, norm_offset=0))
