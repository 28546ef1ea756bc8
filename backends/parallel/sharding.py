"""Cuts a model into smaller ones of its own family, so that the model files know of no ranks."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from continuum.backends.local.kernels.interface import AttentionShape, Kernels, Matrix
from continuum.backends.local.kernels.quantised import Quantised, Weight
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.loading.weights import Linear, Tensors, Weights
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.parallel.shard import KV_DTYPES
from continuum.context import PAGE_TOKENS
from continuum.errors import InvalidRequest
from continuum.transfer import CacheState, RecurrentState

_BY_OUTPUTS = {"q_proj", "gate_proj", "up_proj", "in_proj_z", "in_proj_a", "in_proj_b"}
_BY_OUTPUTS |= {"A_log", "dt_bias"}
_BY_KV_HEADS = {"k_proj", "v_proj"}
_BY_SECTIONS = {"in_proj_qkv", "conv1d"}
_BY_INPUTS = {"o_proj", "out_proj", "down_proj"}


class PartialMatrix(NamedTuple):
    """Some of a matrix's inputs: the products of a stage's ranks are to be summed."""

    matrix: Matrix


def _part(total: int, index: int, ways: int) -> range:
    return range(total * index // ways, total * (index + 1) // ways)


@dataclass(frozen=True)
class Sharding:
    """Layers are cut into `pp` stages, and each layer's heads and widths `tp` ways."""

    whole: Architecture
    tp: int
    pp: int

    def __post_init__(self) -> None:
        arch, heads = self.whole, self.whole.attention
        kind, ways = arch.config.model_type, arch.family.splits
        if not ways or arch.rope.long:
            what = "with LongRoPE " if arch.rope.long else ""
            raise InvalidRequest(f"a {kind!r} model {what}does not run on a group of ranks")
        if self.tp > 1 and "tp" not in ways:
            raise InvalidRequest(f"a {kind!r} model cannot be split among tp ranks; use pp")
        if self.pp > len(arch.is_recurrent):
            raise InvalidRequest(f"{len(arch.is_recurrent)} layers do not make {self.pp} stages")
        counts = {"attention heads": heads.heads, "feed-forward columns": arch.mlp_size}
        if self.tp % heads.kv_heads:  # else neighbours hold the same one
            counts["KV heads"] = heads.kv_heads
        if arch.gdn:
            counts["recurrent key heads"] = arch.gdn.key_heads
        if arch.experts:
            counts["expert columns"] = arch.experts.size
            counts["shared expert columns"] = arch.experts.shared_size
        for what, count in counts.items():
            if count % self.tp:
                raise InvalidRequest(
                    f"the model's {count} {what} cannot be split among tp={self.tp} ranks; use pp"
                )

    def layers(self, rank: int) -> range:
        return _part(len(self.whole.is_recurrent), rank // self.tp, self.pp)

    def vocabulary(self, rank: int) -> range:
        """The logits that a rank of the last stage computes."""
        return _part(self.whole.vocab_size, rank % self.tp, self.tp)

    def architecture(self, rank: int) -> Architecture:
        arch, tp, layers = self.whole, self.tp, self.layers(rank)
        gdn, experts = arch.gdn, arch.experts

        def narrowed(shape: AttentionShape) -> AttentionShape:
            return shape._replace(heads=shape.heads // tp, kv_heads=max(1, shape.kv_heads // tp))

        return replace(
            arch,
            vocab_size=len(self.vocabulary(rank)),
            mlp_size=arch.mlp_size // tp,
            ties_embeddings=arch.ties_embeddings and tp == self.pp == 1,
            is_recurrent=arch.is_recurrent[layers.start : layers.stop],
            attention=narrowed(arch.attention),
            layer_attention=tuple(map(narrowed, arch.layer_attention[layers.start : layers.stop])),
            gdn=gdn
            and gdn._replace(key_heads=gdn.key_heads // tp, value_heads=gdn.value_heads // tp),
            experts=experts
            and experts._replace(
                layers=frozenset(n - layers.start for n in experts.layers if n in layers),
                size=experts.size // tp,
                shared_size=experts.shared_size // tp,
            ),
        )

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        """Of all ranks together: within a layer, their shards lie one after another."""
        attention_layers, _, recurrent_layers, _ = self.whole.state_shape
        _, page_bytes, _, state_bytes = self.architecture(0).state_shape
        return attention_layers, self.tp * page_bytes, recurrent_layers, self.tp * state_bytes

    @property
    def layout(self) -> CacheState:
        stages, gdn = [self.architecture(pp * self.tp) for pp in range(self.pp)], self.whole.gdn
        return CacheState(
            [stage.is_recurrent.count(False) for stage in stages],
            stages[0].attention.kv_heads,
            self.tp,
            head_size=self.whole.attention.head_size,
            tokens_per_block=PAGE_TOKENS,
            dtype=KV_DTYPES[self.whole.attention.kv],
            recurrent=RecurrentState([sum(stage.is_recurrent) for stage in stages], *gdn)
            if gdn
            else None,
        )


class ShardedWeights(Weights):
    """One rank's part of a checkpoint, under the names and shapes of its smaller model."""

    def __init__(
        self, source: ModelSource, kernels: Kernels, sharding: Sharding, rank: int
    ) -> None:
        self.kernels, self._whole = kernels, Tensors(source)
        self._quantize, self.matrices = source.precision.quantize, []
        self._sharding, self._rank = sharding, rank

    def _renamed(self, name: str) -> str:
        first = self._sharding.layers(self._rank).start
        return re.sub(r"(?<=^layers\.)\d+", lambda number: str(first + int(number[0])), name)

    def __contains__(self, name: str) -> bool:
        return self._renamed(name) in self._whole

    def derive(self, name: str, make: Callable[[], Weight]) -> None:
        self._whole.derive(self._renamed(name), make)

    def stored(self, name: str, index: int | None = None) -> Weight:
        return self._whole.stored(self._renamed(name), index)

    def weight(self, name: str, *shape: int) -> Weight:
        arch, tp, t = self._sharding.whole, self._sharding.tp, self._rank % self._sharding.tp
        name, module = self._renamed(name), _module(name)
        if module == "lm_head":
            is_tied = arch.ties_embeddings and name not in self._whole
            name = "embed_tokens.weight" if is_tied else name
            rows = self._sharding.vocabulary(self._rank)
            return self._whole.weight(name, arch.vocab_size, *shape[1:])[rows.start : rows.stop]
        if module in _BY_INPUTS and len(shape) == 2:
            return _columns(self._whole.weight(name, shape[0], shape[1] * tp), t, tp)
        if module in _BY_OUTPUTS | _BY_KV_HEADS:
            ways = min(tp, arch.attention.kv_heads) if module in _BY_KV_HEADS else tp
            whole = self._whole.weight(name, shape[0] * ways, *shape[1:])
            return whole[(first := t * ways // tp * shape[0]) : first + shape[0]]
        if module in _BY_SECTIONS:
            state = self._sharding.layout.recurrent
            assert state
            whole = self._whole.weight(name, shape[0] * tp, *shape[1:])
            sections = torch.arange(len(whole)).split(state.sections)
            return whole[torch.cat([section.chunk(tp)[t] for section in sections])]
        return self._whole.weight(name, *shape)

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """Only rank 0 embeds, and only the last stage has a head."""
        sharding, module = self._sharding, _module(next(iter(outputs)))
        is_last = self._rank // sharding.tp == sharding.pp - 1
        if (module == "embed_tokens" and self._rank) or (module == "lm_head" and not is_last):
            return Linear(None, None)
        if module == "embed_tokens":
            outputs = {module: sharding.whole.vocab_size}
        linear = super().linear(inputs, outputs)
        is_partial = module in _BY_INPUTS and sharding.tp > 1
        return Linear(PartialMatrix(linear.matrix), linear.bias) if is_partial else linear


def _columns(weight: Weight, index: int, ways: int) -> Weight:
    """A cut through blocks, or through columns that are out of order, gives plain weights."""
    if ways == 1:
        return weight
    if not isinstance(weight, Quantised):
        return weight.chunk(ways, dim=1)[index]
    if weight.input_order is not None or weight.blocks_per_row % ways:
        return _columns(weight.float(), index, ways)
    return replace(weight, blocks=np.hsplit(weight.blocks, ways)[index])


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
