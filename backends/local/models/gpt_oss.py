"""gpt-oss: sliding and full attention in turn, with sinks, and experts with a clamped gate."""

from __future__ import annotations

from functools import partial
from typing import Any

from continuum.backends.local.kernels.interface import Array, ClampedSilu
from continuum.backends.local.kernels.quantised import Quantised, Weight
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import (
    SLIDING_OR_FULL,
    Architecture,
    ExpertsShape,
    Family,
)
from continuum.backends.local.models.decoder import Decoder, GatedMlp
from continuum.backends.local.models.experts import in_every_layer, mix, route
from continuum.backends.local.models.llama import Attention

_ROWS = {
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}


class Experts:
    def __init__(self, arch: Architecture, weights: Weights, layer: int) -> None:
        assert arch.experts
        self._kernels, self._shape, name = weights.kernels, arch.experts, f"layers.{layer}.mlp"
        count, size = self._shape.num_experts, self._shape.size
        _unstack(weights, f"{name}.experts", count)
        self._router = weights.linear(arch.hidden_size, {f"{name}.router": count})
        activation = ClampedSilu(arch.config.swiglu_alpha, arch.config.swiglu_limit)
        self._experts = [
            GatedMlp(arch, weights, f"{name}.experts.{n}", size, activation) for n in range(count)
        ]

    def __call__(self, x: Array, residual: Array) -> Array:
        kernels = self._kernels
        logits = kernels.to_numpy(kernels.linear(x, *self._router))
        total = mix(kernels, self._experts, x, *route(logits, self._shape))
        return kernels.array(kernels.to_numpy(residual) + total)


def _unstack(weights: Weights, name: str, count: int) -> None:
    """Plain stacks are [expert][input][output], and MXFP4 ones [expert][output][input]."""

    def read(stack: str, index: int, rows: slice) -> Weight:
        stored = weights.stored(stack, index)
        return (stored if isinstance(stored, Quantised) else stored.t())[rows]

    for n in range(count if f"{name}.gate_up_proj" in weights else 0):
        for part, (stack, rows) in _ROWS.items():
            weights.derive(f"{name}.{n}.{part}.weight", partial(read, f"{name}.{stack}", n, rows))
            weights.derive(
                f"{name}.{n}.{part}.bias", partial(read, f"{name}.{stack}_bias", n, rows)
            )


def build(arch: Architecture, weights: Weights) -> Decoder:
    make_mixer = partial(Attention, arch, weights, has_sinks=True)
    return Decoder(arch, weights, make_mixer, make_mlp=partial(Experts, arch, weights))


def _read_experts(config: Any) -> ExpertsShape:
    return in_every_layer(config, config.num_experts_per_tok, config.intermediate_size)


FAMILY = Family(build, layer_types=SLIDING_OR_FULL, read_experts=_read_experts, splits=("pp",))
