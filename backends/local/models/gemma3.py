"""Gemma 3: a norm after each branch as well as before it, and mostly sliding windows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from continuum.backends.local.kernels.interface import Array, AttentionShape
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import (
    SLIDING_OR_FULL,
    Architecture,
    Family,
    read_heads,
)
from continuum.backends.local.models.decoder import (
    Batch,
    Decoder,
    FeedForward,
    GatedMlp,
    Mixer,
    Norm,
)
from continuum.backends.local.models.llama import Attention

NORM_OFFSET = 1.0


class Gemma(Decoder):
    """`make_attention` and `make_mlp` give branches without their residual and their last norm."""

    mlp_norm = "pre_feedforward_layernorm"

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        make_attention: Callable[[int], Callable[[Array, None, Batch], Array]],
        norm_offset: float,
        make_mlp: Callable[[int], Callable[[Array, Array], Array]],
    ) -> None:
        def norm(name: str) -> Norm:
            return Norm(weights, name, arch.hidden_size, arch.norm_eps, norm_offset)

        def mixer(layer: int) -> Mixer:
            attend, after = make_attention(layer), norm(f"layers.{layer}.post_attention_layernorm")
            return lambda x, residual, batch: residual + after(attend(x, None, batch))

        def feed_forward(layer: int) -> FeedForward:
            mlp, after = make_mlp(layer), norm(f"layers.{layer}.post_feedforward_layernorm")
            return lambda x, residual: residual + after(mlp(x, residual))

        super().__init__(arch, weights, mixer, norm_offset, feed_forward)
        self._embedding_scale: float = arch.hidden_size**0.5
        self._logit_limit: float | None = arch.config.final_logit_softcapping

    def embed(self, batch: Batch) -> Array:
        return super().embed(batch) * self._embedding_scale

    def project(self, hidden: Array) -> Array:
        logits = super().project(hidden)
        return self.kernels.soft_cap(logits, self._logit_limit) if self._logit_limit else logits


def build(arch: Architecture, weights: Weights) -> Decoder:
    def make_mlp(layer: int) -> Callable[[Array, Array], Array]:
        mlp = GatedMlp(arch, weights, f"layers.{layer}.mlp", activation="gelu_tanh")
        return lambda x, residual: mlp(x, None)

    make_attention = partial(Attention, arch, weights, norm_offset=NORM_OFFSET)
    return Gemma(arch, weights, make_attention, NORM_OFFSET, make_mlp)


def _read_heads(config: Any, layer: int) -> AttentionShape:
    return read_heads(config, layer)._replace(scale=config.query_pre_attn_scalar**-0.5)


def _objection(config: Any) -> str | None:
    return "its attention is bidirectional" if config.use_bidirectional_attention else None


FAMILY = Family(
    build,
    layer_types=SLIDING_OR_FULL,
    activations=("gelu_pytorch_tanh", "gelu_new"),
    read_heads=_read_heads,
    objection=_objection,
    splits=("pp",),
)
