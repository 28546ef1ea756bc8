"""The pre-norm decoder that all families share. A family supplies each layer's token mixer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Activation, Array, Positions
from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models.architecture import Architecture


class Run(NamedTuple):
    """Rows of one sequence that advance its recurrent state, which is then saved if asked."""

    rows: slice
    state: int
    save_to: int | None


class DraftRun(NamedTuple):
    """Rows that go on from a recurrent state but leave it as it is, since they may be rejected."""

    rows: slice
    state: int
    replays: list[Callable[[int], None]]
    """Each layer adds one. It advances that layer's state by so many of the rows."""


@dataclass(frozen=True, slots=True)
class Batch:
    ids: NDArray[np.int32]
    positions: Positions
    pages: Array
    """[attention layer][page][floats]"""
    states: Array
    """[recurrent layer][handle][floats]"""
    runs: Sequence[Run]
    logit_rows: list[int]
    features: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """(first row, the rows of an image that take the place of embeddings from there on)"""
    recur: Callable[..., Array] | None = None
    """A device's way to advance all runs at once."""
    draft_runs: Sequence[DraftRun] = ()


Mixer = Callable[[Array, Array, Batch], Array]
"""(normalised input, residual, batch) -> the residual plus the mixer's output"""
FeedForward = Callable[[Array, Array], Array]
"""(normalised input, residual) -> the residual plus the output"""


class Norm:
    def __init__(
        self, weights: Weights, name: str, size: int, eps: float, offset: float = 0
    ) -> None:
        self._kernels, self._eps = weights.kernels, eps
        self._weight = weights.constant(weights.tensor(f"{name}.weight", size).float() + offset)

    def __call__(self, x: Array) -> Array:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class GatedMlp:
    """`fused` names the one projection that holds the gate, and below it the other half."""

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        name: str,
        size: int = 0,
        activation: Activation = "silu",
        fused: str | None = None,
    ) -> None:
        self._kernels, self._size = weights.kernels, size or arch.mlp_size
        self._activation = activation
        halves = {f"{name}.gate_proj": self._size, f"{name}.up_proj": self._size}
        halves = {f"{name}.{fused}": 2 * self._size} if fused else halves
        self._in = weights.linear(arch.hidden_size, halves)
        self._out = weights.linear(self._size, {f"{name}.down_proj": arch.hidden_size})

    def __call__(self, x: Array, residual: Array | None) -> Array:
        both = self._kernels.linear(x, *self._in)
        gated = self._kernels.gate(both[:, self._size :], both[:, : self._size], self._activation)
        return self._kernels.linear(gated, *self._out, residual)


class Decoder:
    mlp_norm = "post_attention_layernorm"

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        make_mixer: Callable[[int], Mixer],
        norm_offset: float = 0,
        make_mlp: Callable[[int], FeedForward] | None = None,
    ) -> None:
        def norm(name: str) -> Norm:
            return Norm(weights, name, arch.hidden_size, arch.norm_eps, norm_offset)

        self.kernels = weights.kernels
        self._embedding = weights.linear(arch.hidden_size, {"embed_tokens": arch.vocab_size})
        self._layers = [
            (
                norm(f"layers.{n}.input_layernorm"),
                make_mixer(n),
                norm(f"layers.{n}.{self.mlp_norm}"),
                make_mlp(n) if make_mlp else GatedMlp(arch, weights, f"layers.{n}.mlp"),
            )
            for n in range(len(arch.is_recurrent))
        ]
        self._norm = norm("norm")
        self._head = self._embedding
        if "lm_head.weight" in weights or not arch.ties_embeddings:
            self._head = weights.linear(arch.hidden_size, {"lm_head": arch.vocab_size})

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        x = self.transform(self.embed(batch), batch, batch.logit_rows)
        return self.kernels.to_numpy(self.project(self._norm(x)))

    def logits(self, batch: Batch) -> Array:
        """Those of `batch.logit_rows`."""
        return self.head(self.transform(self.embed(batch), batch), batch)

    def embed(self, batch: Batch) -> Array:
        x = self.kernels.embed(self._embedding.matrix, batch.ids)
        for first, rows in batch.features:
            x[first : first + len(rows)] = self.kernels.array(rows)
        return x

    def transform(self, x: Array, batch: Batch, wanted: list[int] | None = None) -> Array:
        """Rows that are not `wanted` leave their state, and skip the last feed-forward."""
        for mixer_norm, mixer, mlp_norm, mlp in self._layers:
            x = mixer(mixer_norm(x), x, batch)
            if wanted is not None and mlp is self._layers[-1][-1]:
                x = x[wanted]
            x = mlp(mlp_norm(x), x) if len(x) else x
        return x

    def hidden(self, batch: Batch) -> Array:
        """Every row, as the logits are made from it."""
        return self._norm(self.transform(self.embed(batch), batch))

    def head(self, x: Array, batch: Batch) -> Array:
        return self.project(self._norm(x[batch.logit_rows]))

    def project(self, hidden: Array) -> Array:
        return self.kernels.linear(hidden, *self._head)
