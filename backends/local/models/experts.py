"""A mixture of experts, in which a row's bits do not depend on the rows beside it.

Each expert is the kernels' own feed-forward over the rows sent to it. A row's choice and weights
come from its own logits in scalar arithmetic, and its experts are summed in index order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Array, Kernels
from continuum.backends.local.kernels.quantised import Weight
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture, ExpertsShape
from continuum.backends.local.models.decoder import FeedForward, GatedMlp
from continuum.errors import InvalidRequest


def in_every_layer(config: Any, per_token: int, size: int, shared_size: int = 0) -> ExpertsShape:
    """With weights that are renormalised."""
    if not 0 < per_token <= (count := config.num_experts):
        raise InvalidRequest(f"it sends each token to {per_token} of {count} experts")
    layers = frozenset(range(config.num_hidden_layers))
    return ExpertsShape(layers, count, per_token, size, shared_size, True)


def read_experts(config: Any) -> ExpertsShape | None:
    """As in Qwen3.5."""
    if not getattr(config, "num_experts", 0):
        return None
    sizes = (config.moe_intermediate_size, getattr(config, "shared_expert_intermediate_size", 0))
    return in_every_layer(config, config.num_experts_per_tok, *sizes)


def read_sparse_layers(config: Any) -> ExpertsShape | None:
    """As in Qwen3-MoE and Qwen3-Next, where some layers may have a plain feed-forward."""
    if (shape := read_experts(config)) is None:
        return None
    every, plain = config.decoder_sparse_step, config.mlp_only_layers
    layers = frozenset(n for n in shape.layers if (n + 1) % every == 0 and n not in plain)
    return shape._replace(layers=layers, renormalises=config.norm_topk_prob)


class Experts:
    """Qwen's, with or without a shared expert."""

    def __init__(self, arch: Architecture, weights: Weights, name: str) -> None:
        assert arch.experts
        self._kernels, self._shape = weights.kernels, arch.experts
        count, size = self._shape.num_experts, self._shape.size
        unstack(weights, f"{name}.experts", count)
        gates, self._shared = {f"{name}.gate": count}, None
        if shared_size := self._shape.shared_size:
            gates[f"{name}.shared_expert_gate"] = 1
            self._shared = GatedMlp(arch, weights, f"{name}.shared_expert", shared_size)
        self._router = weights.linear(arch.hidden_size, gates)
        self._experts = [GatedMlp(arch, weights, f"{name}.experts.{n}", size) for n in range(count)]

    def __call__(self, x: Array, residual: Array) -> Array:
        kernels, experts = self._kernels, self._experts
        logits = kernels.to_numpy(kernels.linear(x, *self._router))
        total = mix(kernels, experts, x, *route(logits[:, : len(experts)], self._shape))
        if self._shared:
            shared_share = np.array([[_sigmoid(z)] for z in logits[:, -1].tolist()], np.float32)
            total += kernels.to_numpy(self._shared(x, None)) * shared_share
        return kernels.array(kernels.to_numpy(residual) + total)


def mix(
    kernels: Kernels,
    experts: Sequence[GatedMlp],
    x: Array,
    chosen: NDArray[np.intp],
    shares: NDArray[np.float32],
) -> NDArray[np.float32]:
    """The sum of each row's chosen experts, by their shares."""
    if len(x) == 1:  # the same sum, without the cost of sorting
        total = np.zeros(x.shape, np.float32)
        launched = [experts[expert](x, None) for expert in chosen[0].tolist()]
        for output, share in zip(launched, shares[0], strict=True):
            total += kernels.to_numpy(output) * share
        return total

    # Sorted by expert, so that each one's weights are read once in a step.
    order = np.argsort(chosen, axis=None, kind="stable")
    inputs = x[(order // chosen.shape[1]).tolist()]
    outputs, first = kernels.empty(*inputs.shape), 0
    used, counts = np.unique(chosen, return_counts=True)
    for expert, count in zip(used.tolist(), counts.tolist(), strict=True):
        rows = slice(first, first := first + count)
        outputs[rows] = experts[expert](inputs[rows], None)

    results, places = kernels.to_numpy(outputs), np.argsort(order).reshape(chosen.shape)
    total = np.zeros(results[: len(x)].shape, np.float32)
    for place, share in zip(places.T, shares.T, strict=True):
        total += results[place] * share[:, None]
    return total


def route(
    logits: NDArray[np.float32], shape: ExpertsShape
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Each row's experts in index order, and their weights. Ties go to the lowest index."""
    chosen = np.sort(np.argsort(-logits, axis=1, kind="stable")[:, : shape.per_token], axis=1)
    shifted = logits - logits.max(axis=1, keepdims=True)
    # Not NumPy's exp and sum, which may round by where a number lies in its array.
    shares = []
    for row, picks in zip(shifted, chosen, strict=True):
        powers = list(map(math.exp, row[picks].tolist()))
        total = math.fsum(powers if shape.renormalises else map(math.exp, row.tolist()))
        shares.append([power / total for power in powers])
    return chosen, np.array(shares, np.float32)


def _sigmoid(z: float) -> float:
    return 0.5 + 0.5 * math.tanh(0.5 * z)  # this form cannot overflow


def unstack(weights: Weights, name: str, count: int) -> None:
    """Some checkpoints stack a layer's experts in two tensors, each one's gate above its up."""

    def half(index: int, which: int) -> Weight:
        both = weights.stored(f"{name}.gate_up_proj", index)
        return both[which * len(both) // 2 : (which + 1) * len(both) // 2]

    for n in range(count if f"{name}.gate_up_proj" in weights else 0):
        weights.derive(f"{name}.{n}.gate_proj.weight", partial(half, n, 0))
        weights.derive(f"{name}.{n}.up_proj.weight", partial(half, n, 1))
        weights.derive(
            f"{name}.{n}.down_proj.weight", partial(weights.stored, f"{name}.down_proj", n)
        )


def feed_forward(arch: Architecture, weights: Weights, layer: int) -> FeedForward:
    has_experts = arch.experts is not None and layer in arch.experts.layers
    return (Experts if has_experts else GatedMlp)(arch, weights, f"layers.{layer}.mlp")
