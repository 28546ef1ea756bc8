"""A mixture of experts, in which a row's bits do not depend on the rows beside it.

Each expert is the kernels' own feed-forward over the rows sent to it. A row's choice and weights
come from its own logits in scalar arithmetic, and its experts are summed in index order.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Array
from continuum.backends.local.kernels.quantised import Weight
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture, ExpertsShape
from continuum.backends.local.models.decoder import FeedForward, SwiGlu
from continuum.errors import InvalidRequest


def read_experts(config: Any) -> ExpertsShape | None:
    """In every layer, and renormalised, as in Qwen3.5."""
    if not (count := getattr(config, "num_experts", 0)):
        return None
    if not 0 < (per_token := config.num_experts_per_tok) <= count:
        raise InvalidRequest(f"it sends each token to {per_token} of {count} experts")
    sizes = (config.moe_intermediate_size, config.shared_expert_intermediate_size)
    return ExpertsShape(frozenset(range(config.num_hidden_layers)), count, per_token, *sizes, True)


class Experts:
    def __init__(self, arch: Architecture, weights: Weights, name: str) -> None:
        assert arch.experts
        self._kernels, self._shape = weights.kernels, arch.experts
        count, size = self._shape.num_experts, self._shape.size
        _unstack(weights, f"{name}.experts", count)
        gates = {f"{name}.gate": count, f"{name}.shared_expert_gate": 1}
        self._router = weights.linear(arch.hidden_size, gates)
        self._experts = [SwiGlu(arch, weights, f"{name}.experts.{n}", size) for n in range(count)]
        self._shared = SwiGlu(arch, weights, f"{name}.shared_expert", self._shape.shared_size)

    def __call__(self, x: Array, residual: Array) -> Array:
        kernels = self._kernels
        logits = kernels.to_numpy(kernels.linear(x, *self._router))
        chosen, shares = route(logits[:, :-1], self._shape)

        # Sorted by expert, so that each one's weights are read once in a step.
        order = np.argsort(chosen, axis=None, kind="stable")
        inputs = x[(order // chosen.shape[1]).tolist()]
        outputs, first = kernels.empty(*inputs.shape), 0
        experts, counts = np.unique(chosen, return_counts=True)
        for expert, count in zip(experts.tolist(), counts.tolist(), strict=True):
            rows = slice(first, first := first + count)
            outputs[rows] = self._experts[expert](inputs[rows], None)

        results, places = kernels.to_numpy(outputs), np.argsort(order).reshape(chosen.shape)
        total = np.zeros(results[: len(x)].shape, np.float32)
        for place, share in zip(places.T, shares.T, strict=True):
            total += results[place] * share[:, None]
        shared_share = np.array([[_sigmoid(z)] for z in logits[:, -1].tolist()], np.float32)
        total += kernels.to_numpy(self._shared(x, None)) * shared_share
        return kernels.array(kernels.to_numpy(residual) + total)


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


def _unstack(weights: Weights, name: str, count: int) -> None:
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
    return (Experts if has_experts else SwiGlu)(arch, weights, f"layers.{layer}.mlp")
