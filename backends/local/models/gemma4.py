"""Gemma 4: Gemma 3 with wider heads in its full layers, and by size, any of three additions.

They are an embedding for each layer, experts beside the feed-forward, and last layers that read
the keys and values of earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from continuum.backends.local.kernels.interface import Array, AttentionShape, Positions
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models import gemma3
from continuum.backends.local.models.architecture import Architecture, ExpertsShape, read_heads
from continuum.backends.local.models.decoder import Batch, GatedMlp, Norm
from continuum.backends.local.models.experts import in_every_layer, mix, route, unstack
from continuum.backends.local.models.llama import with_angles
from continuum.backends.local.models.rope import SCALINGS


def _num_writing_layers(config: Any) -> int:
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


def _layer_input_size(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


class Attention:
    def __init__(self, arch: Architecture, weights: Weights, layer: int) -> None:
        name, shape, kernels = (
            f"layers.{layer}.self_attn",
            arch.attention_of(layer),
            weights.kernels,
        )
        self._kernels, self._shape, self._angles = kernels, shape, arch.angles_of(layer)
        self._q, self._kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        kinds, written = arch.config.layer_types, arch.joined_pages
        writer = max(n for n in range(min(layer + 1, len(written))) if kinds[n] == kinds[layer])
        first = sum(map(kernels.page_elements, written[:writer]))
        self._columns = slice(first, first + kernels.page_elements(shape))

        widths, self._writes = {f"{name}.q_proj": self._q}, writer == layer
        self._q_norm = Norm(weights, f"{name}.q_norm", shape.head_size, arch.norm_eps)
        if self._writes:
            widths[f"{name}.k_proj"] = self._kv
            if shape.window or not arch.config.attention_k_eq_v:  # else the keys are the values
                widths[f"{name}.v_proj"] = self._kv
            self._k_norm = Norm(weights, f"{name}.k_norm", shape.head_size, arch.norm_eps)
            ones = weights.constant(torch.ones(shape.head_size))
            self._v_norm = partial(kernels.rms_norm, weight=ones, eps=arch.norm_eps)
        self._in = weights.linear(arch.hidden_size, widths)
        self._out = weights.linear(self._q, {f"{name}.o_proj": arch.hidden_size})

    def __call__(self, x: Array, residual: Array | None, batch: Batch) -> Array:
        qkv = self._kernels.linear(x, *self._in)
        q, k, v = self._q_norm(qkv[:, : self._q]), None, None
        if self._writes:
            k = self._k_norm(qkv[:, self._q : self._q + self._kv])
            v = self._v_norm(qkv[:, -self._kv :])
        pages, at = batch.pages[0][:, self._columns], with_angles(batch.positions, self._angles)
        mixed = self._kernels.attention(q, k, v, pages, at, self._shape)
        return self._kernels.linear(mixed, *self._out, residual)


class MlpWithExperts:
    def __init__(self, arch: Architecture, weights: Weights, name: str, mlp: GatedMlp) -> None:
        assert arch.experts
        self._kernels, self._shape, self._mlp = weights.kernels, arch.experts, mlp
        count, width = self._shape.num_experts, arch.hidden_size
        scale = weights.tensor(f"{name}.router.scale", width).float() * width**-0.5
        self._router_norm = partial(
            weights.kernels.rms_norm, weight=weights.constant(scale), eps=arch.norm_eps
        )
        self._router = weights.linear(width, {f"{name}.router.proj": count})
        gains = weights.tensor(f"{name}.router.per_expert_scale", count)
        self._gains = gains.float().numpy().copy()
        unstack(weights, f"{name}.experts", count)
        self._experts = [
            GatedMlp(arch, weights, f"{name}.experts.{n}", self._shape.size, "gelu_tanh")
            for n in range(count)
        ]
        self._after_mlp, self._before_experts, self._after_experts = (
            Norm(weights, f"{name}.{when}_feedforward_layernorm_{branch}", width, arch.norm_eps)
            for when, branch in (("post", 1), ("pre", 2), ("post", 2))
        )

    def __call__(self, x: Array, residual: Array) -> Array:
        kernels = self._kernels
        logits = kernels.to_numpy(kernels.linear(self._router_norm(residual), *self._router))
        chosen, shares = route(logits, self._shape)
        inputs = self._before_experts(residual)
        total = mix(kernels, self._experts, inputs, chosen, shares * self._gains[chosen])
        return self._after_mlp(self._mlp(x, None)) + self._after_experts(kernels.array(total))


class LayerInputs:
    """A token's input for each layer: an embedding of its own, and a projection of the main one."""

    def __init__(self, arch: Architecture, weights: Weights) -> None:
        config, width = arch.config, arch.hidden_size
        self._kernels, self._size = weights.kernels, config.hidden_size_per_layer_input
        total, vocabulary = config.num_hidden_layers * self._size, config.vocab_size_per_layer_input
        self._embedding = weights.linear(total, {"embed_tokens_per_layer": vocabulary}).matrix
        self._projection = weights.linear(width, {"per_layer_model_projection": total})
        self._norm = Norm(weights, "per_layer_projection_norm", self._size, arch.norm_eps)
        self._layers = [
            (
                weights.linear(width, {f"layers.{n}.per_layer_input_gate": self._size}),
                weights.linear(self._size, {f"layers.{n}.per_layer_projection": width}),
                Norm(weights, f"layers.{n}.post_per_layer_input_norm", width, arch.norm_eps),
            )
            for n in range(config.num_hidden_layers)
        ]

    def of(self, embeddings: Array, batch: Batch) -> Array:
        """[row][layer][size], as a matrix."""
        own = self._kernels.embed(self._embedding, batch.ids) * self._size**0.5
        projected = self._kernels.linear(embeddings, *self._projection)
        return (self._norm(projected * embeddings.shape[1] ** -0.5) + own) * 2**-0.5

    def add(self, layer: int, x: Array, inputs: Array) -> Array:
        kernels, (gate, out, norm) = self._kernels, self._layers[layer]
        own = inputs[:, layer * self._size : (layer + 1) * self._size]
        gated = kernels.gate(own, kernels.linear(x, *gate), "gelu_tanh")
        return x + norm(kernels.linear(gated, *out))


class Gemma4(gemma3.Gemma):
    def __init__(self, arch: Architecture, weights: Weights) -> None:
        config, self._last_writer = arch.config, len(arch.joined_pages) - 1

        def make_mlp(layer: int) -> Callable[[Array, Array], Array]:
            name, is_wide = (
                f"layers.{layer}",
                config.use_double_wide_mlp and layer > self._last_writer,
            )
            mlp = GatedMlp(arch, weights, f"{name}.mlp", arch.mlp_size << is_wide, "gelu_tanh")
            if arch.experts:
                return MlpWithExperts(arch, weights, name, mlp)
            return lambda x, residual: mlp(x, None)

        super().__init__(arch, weights, partial(Attention, arch, weights), 0, make_mlp)
        self._inputs = LayerInputs(arch, weights) if _layer_input_size(config) else None
        names = (f"layers.{n}.layer_scalar" for n in range(config.num_hidden_layers))
        self._scalars = [float(weights.tensor(name, 1)) for name in names]

    def transform(self, x: Array, batch: Batch, wanted: list[int] | None = None) -> Array:
        """Rows that are not `wanted` stop at the last layer that writes keys and values."""
        inputs = self._inputs.of(x, batch) if self._inputs else x
        for n, (mixer_norm, mixer, mlp_norm, mlp) in enumerate(self._layers):
            x = mixer(mixer_norm(x), x, batch)
            if wanted is not None and n == self._last_writer and len(wanted) < len(x):
                x, inputs = x[wanted], inputs[wanted]
                if not wanted:
                    break
                batch = replace(batch, positions=_positions_of(batch.positions, wanted))
            x = mlp(mlp_norm(x), x)
            x = (self._inputs.add(n, x, inputs) if self._inputs else x) * self._scalars[n]
        return x


def _positions_of(positions: Positions, rows: list[int]) -> Positions:
    """Each row as a span of its own."""
    spans = np.repeat(positions.spans, positions.spans[:, 1], axis=0)[rows]
    spans[:, 2] += np.array(rows, np.int32) - spans[:, 0]
    spans[:, 0], spans[:, 1] = np.arange(len(rows)), 1
    return Positions(spans, positions.table, positions.cos[rows], positions.sin[rows])


def _read_heads(config: Any, layer: int) -> AttentionShape:
    return read_heads(config.per_layer_config[layer], layer)._replace(scale=1)


def _read_experts(config: Any) -> ExpertsShape | None:
    if not getattr(config, "enable_moe_block", False):
        return None
    return in_every_layer(config, config.top_k_experts, config.moe_intermediate_size)


def _objection(config: Any) -> str | None:
    if set(config.layer_types[: _num_writing_layers(config)]) != set(config.layer_types):
        return "some of its layers have no keys and values to share"
    if _layer_input_size(config) and config.vocab_size_per_layer_input < config.vocab_size:
        return "some of its tokens have no embedding for each layer"
    return None


FAMILY = gemma3.FAMILY._replace(
    build=Gemma4,
    rope_scalings=(*SCALINGS, "proportional"),
    read_heads=_read_heads,
    read_experts=_read_experts,
    num_joined_layers=_num_writing_layers,
    objection=_objection,
    splits=(),
)
