"""Qwen3-MoE: Qwen3's attention, and experts of which none is shared."""

from __future__ import annotations

from functools import partial

from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import SLIDING_OR_FULL, Architecture, Family
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.models.experts import feed_forward, read_sparse_layers
from continuum.backends.local.models.llama import Attention


def build(arch: Architecture, weights: Weights) -> Decoder:
    make_mixer = partial(Attention, arch, weights, norm_offset=0)
    return Decoder(arch, weights, make_mixer, make_mlp=partial(feed_forward, arch, weights))


FAMILY = Family(build, layer_types=SLIDING_OR_FULL, read_experts=read_sparse_layers)
