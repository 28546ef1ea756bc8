"""Qwen3-Next: Qwen3.5 with experts, but for how a DeltaNet's projections are stored."""

from __future__ import annotations

from functools import partial

import torch

from continuum.backends.local.kernels.quantised import Weight
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models import qwen3_5
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.models.experts import read_sparse_layers
from continuum.errors import InvalidRequest


def _regrouped(weights: Weights, name: str, sizes: list[int], wanted: slice) -> Weight:
    """The rows lie key head by key head, as parts of these sizes. Gives whole parts in turn."""
    fused = weights.stored(name)
    if fused.ndim != 2 or len(fused) % sum(sizes):
        raise InvalidRequest(f"{name} has the shape {tuple(fused.shape)}, against config.json")
    parts = torch.arange(len(fused)).unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
    return fused[torch.cat([part.flatten() for part in parts[wanted]])]


def build(arch: Architecture, weights: Weights) -> Decoder:
    if shape := arch.gdn:
        group = shape.value_heads // shape.key_heads
        qkvz, ba = [shape.key_size] * 2 + [group * shape.value_size] * 2, [group] * 2
        sources = {
            "qkv": ("qkvz", qkvz, slice(0, 3)),
            "z": ("qkvz", qkvz, slice(3, 4)),
            "b": ("ba", ba, slice(0, 1)),
            "a": ("ba", ba, slice(1, 2)),
        }
        for layer in range(len(arch.is_recurrent)):
            name = f"layers.{layer}.linear_attn.in_proj"
            for part, (fused, sizes, wanted) in sources.items():
                make = partial(_regrouped, weights, f"{name}_{fused}.weight", sizes, wanted)
                weights.derive(f"{name}_{part}.weight", make)
    return qwen3_5.build(arch, weights)


FAMILY = qwen3_5.FAMILY._replace(build=build, read_experts=read_sparse_layers)
