"""Qwen3.5, dense or with experts: Gated DeltaNet layers, and gated attention every few."""

from __future__ import annotations

from functools import partial

import torch

from continuum.backends.local.kernels.interface import Array
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture, Family
from continuum.backends.local.models.decoder import Batch, Decoder, Mixer, Norm
from continuum.backends.local.models.experts import feed_forward, read_experts

NORM_OFFSET = 1.0  # all norms but the DeltaNet's own scale by 1 + weight


class GatedAttention:
    def __init__(self, arch: Architecture, weights: Weights, layer: int, name: str = "") -> None:
        name, shape = f"{name or f'layers.{layer}'}.self_attn", arch.attention
        self._kernels, self._shape = weights.kernels, shape
        self._index = arch.is_recurrent[:layer].count(False)
        self._q, self._kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        widths = {
            f"{name}.q_proj": 2 * self._q,
            f"{name}.k_proj": self._kv,
            f"{name}.v_proj": self._kv,
        }
        # q_proj holds a query and a gate for each head; all queries are put before all gates.
        order = (
            torch.arange(2 * self._q).unflatten(0, (shape.heads, 2, -1)).transpose(0, 1).flatten()
        )
        parts = [weights.matrix(proj, n, arch.hidden_size) for proj, n in widths.items()]
        parts[0] = parts[0][order]
        if biases := weights.biases(widths):
            biases[0] = biases[0][order]
        self._in = weights.fuse(parts, biases)
        self._out = weights.linear(self._q, {f"{name}.o_proj": arch.hidden_size})
        self._q_norm, self._k_norm = (
            Norm(weights, f"{name}.{which}_norm", shape.head_size, arch.norm_eps, NORM_OFFSET)
            for which in "qk"
        )

    def __call__(self, x: Array, residual: Array, batch: Batch) -> Array:
        kernels, all_four = self._kernels, self._kernels.linear(x, *self._in)
        q, gate = self._q_norm(all_four[:, : self._q]), all_four[:, self._q : 2 * self._q]
        k, v = self._k_norm(all_four[:, 2 * self._q : -self._kv]), all_four[:, -self._kv :]
        mixed = kernels.attention(q, k, v, batch.pages[self._index], batch.positions, self._shape)
        return kernels.linear(kernels.gate(mixed, gate, "sigmoid"), *self._out, residual)


class GatedDeltaNet:
    def __init__(self, arch: Architecture, weights: Weights, layer: int) -> None:
        assert arch.gdn
        name, shape = f"layers.{layer}.linear_attn", arch.gdn
        self._kernels, self._shape = weights.kernels, shape
        self._index = arch.is_recurrent[:layer].count(True)
        heads, self._width = shape.value_heads, shape.value_heads * shape.value_size
        widths = {"qkv": shape.channels, "z": self._width, "a": heads, "b": heads}
        self._in = weights.linear(
            arch.hidden_size, {f"{name}.in_proj_{p}": n for p, n in widths.items()}
        )
        taps = weights.tensor(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)
        self._conv = weights.constant(taps[:, 0].T)
        self._decay = [
            weights.constant(weights.tensor(f"{name}.{p}", heads)) for p in ("A_log", "dt_bias")
        ]
        self._norm = Norm(weights, f"{name}.norm", shape.value_size, arch.norm_eps)
        self._out = weights.linear(self._width, {f"{name}.out_proj": arch.hidden_size})

    def __call__(self, x: Array, residual: Array, batch: Batch) -> Array:
        kernels, shape, states = self._kernels, self._shape, batch.states[self._index]
        heads, (a_log, dt_bias) = shape.value_heads, self._decay
        all_four = kernels.linear(x, *self._in)
        qkv, z = all_four[:, : shape.channels], all_four[:, shape.channels : -2 * heads]
        a, b = all_four[:, -2 * heads : -heads], all_four[:, -heads:]
        if batch.recur:
            mixed = batch.recur(qkv, a, b, self._conv, a_log, dt_bias, states, shape)
        else:
            mixed = self._recur(qkv, a, b, states, batch)
        return kernels.linear(kernels.gate(self._norm(mixed), z, "silu"), *self._out, residual)

    def _recur(self, qkv: Array, a: Array, b: Array, states: Array, batch: Batch) -> Array:
        kernels, shape, (a_log, dt_bias) = self._kernels, self._shape, self._decay
        mixed = kernels.empty(len(qkv), self._width)

        def advance(state: Array, first_row: int, num_rows: int) -> None:
            rows = slice(first_row, first_row + num_rows)
            memory = state[: shape.recurrent_floats].reshape(shape.value_heads, -1)
            last_inputs = state[shape.recurrent_floats : shape.state_floats].reshape(
                shape.taps - 1, shape.channels
            )
            convolved = kernels.causal_conv(qkv[rows], self._conv, last_inputs)
            kernels.gdn(convolved, a[rows], b[rows], a_log, dt_bias, memory, shape, mixed[rows])

        for rows, handle, save_to in batch.runs:
            advance(states[handle], rows.start, rows.stop - rows.start)
            if save_to is not None:
                states[save_to] = states[handle]
        for rows, handle, replays in batch.draft_runs:
            [scratch] = kernels.empty(1, shape.state_floats)
            scratch[:] = states[handle, : shape.state_floats]
            advance(scratch, rows.start, rows.stop - rows.start)
            replays.append(partial(advance, states[handle], rows.start))
        return mixed


def build(arch: Architecture, weights: Weights) -> Decoder:
    def make_mixer(layer: int) -> Mixer:
        return (GatedDeltaNet if arch.is_recurrent[layer] else GatedAttention)(arch, weights, layer)

    return Decoder(arch, weights, make_mixer, NORM_OFFSET, partial(feed_forward, arch, weights))


FAMILY = Family(
    build,
    layer_types=("full_attention", "linear_attention"),
    has_partial_rope=True,
    reads_images=True,
    read_experts=read_experts,
)
