"""Phi-3 and Phi-4: Llama with fused projections, and a RoPE that may be partial or LongRoPE."""

from __future__ import annotations

from functools import partial

from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import SLIDING_OR_FULL, Architecture, Family
from continuum.backends.local.models.decoder import Decoder, GatedMlp
from continuum.backends.local.models.llama import Attention


def build(arch: Architecture, weights: Weights) -> Decoder:
    def make_mlp(layer: int) -> GatedMlp:
        return GatedMlp(arch, weights, f"layers.{layer}.mlp", fused="gate_up_proj")

    make_mixer = partial(Attention, arch, weights, fused="qkv_proj")
    return Decoder(arch, weights, make_mixer, make_mlp=make_mlp)


FAMILY = Family(
    build,
    layer_types=SLIDING_OR_FULL,
    has_partial_rope=True,
    rope_scalings=("default", "longrope"),
    splits=("pp",),
)
