"""Reads a checkpoint's tensors by name, checks their shapes, and hands them to the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from continuum.backends.local.kernels.interface import Array, Kernels, Matrix
from continuum.backends.local.kernels.quantised import BlockType, Quantised, Weight
from continuum.backends.local.loading.source import ModelSource
from continuum.errors import InvalidRequest

TRUNKS = ("model.language_model.", "model.", "language_model.model.", "language_model.", "")
_NEVER_ROUNDED = {"gate", "shared_expert_gate", "router", "proj", "in_proj_a", "in_proj_b"}
"""Routers and decays are small, and an error in them costs much."""
_EMBEDDINGS = {"embed_tokens", "embed_tokens_per_layer", "lm_head"}


class Linear(NamedTuple):
    matrix: Matrix
    bias: Array | None


class Tensors:
    """The text model's names are relative to it, wherever the checkpoint's layout puts that."""

    def __init__(self, source: ModelSource) -> None:
        self._path, readers = source.path, source.weights()
        self._derived: dict[str, Callable[[], Weight]] = {}
        trunk = next((t for t in TRUNKS if f"{t}embed_tokens.weight" in readers), "model.")
        self._readers = {name.removeprefix(trunk): read for name, read in readers.items()}
        if head := readers.get("language_model.lm_head.weight"):
            self._readers["lm_head.weight"] = head

    def __contains__(self, name: str) -> bool:
        return name in self._readers or name in self._derived

    def derive(self, name: str, make: Callable[[], Weight]) -> None:
        """Offers a tensor that this checkpoint's layout keeps as a part of another."""
        self._derived[name] = make

    def stored(self, name: str, index: int | None = None) -> Weight:
        """In whatever shape it has; with `index`, only that one of a stack is read."""
        if name not in self._readers:
            raise InvalidRequest(f"the checkpoint in {self._path} lacks the weight {name}")
        tensor: Weight = self._readers[name](index)
        return tensor

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        weight = self.weight(name, *shape)
        return weight.float() if isinstance(weight, Quantised) else weight

    def weight(self, name: str, *shape: int) -> Weight:
        """As it is stored, which may be in blocks."""
        tensor = self._derived[name]() if name in self._derived else self.stored(name)
        if tensor.shape != shape:
            raise InvalidRequest(
                f"{name} in {self._path} has the shape {tuple(tensor.shape)}, "
                f"but its config implies {shape}"
            )
        return tensor


class Weights(Tensors):
    def __init__(self, source: ModelSource, kernels: Kernels) -> None:
        super().__init__(source)
        self.kernels, self._quantize = kernels, source.precision.quantize
        self.matrices: list[Matrix] = []
        """All that it has made, in order."""

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        """Rounded as `quantize` asks, if its rows are whole blocks. Embeddings keep 8 bits."""
        weight, kind = self.weight(f"{module}.weight", outputs, inputs), module.rpartition(".")[2]
        is_kept = not self._quantize or kind in _NEVER_ROUNDED or inputs % 32
        if is_kept or isinstance(weight, Quantised):
            return weight
        has_4_bits = self._quantize == "q4_0" and kind not in _EMBEDDINGS
        return Quantised.of(weight, BlockType.Q4_0 if has_4_bits else BlockType.Q8_0)

    def constant(self, tensor: torch.Tensor) -> Array:
        return self.kernels.array(tensor.float().numpy().copy())

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """One product for several projections of the same input; their columns follow in turn."""
        parts = [self.matrix(name, size, inputs) for name, size in outputs.items()]
        return self.fuse(parts, self.biases(outputs))

    def biases(self, outputs: Mapping[str, int]) -> list[torch.Tensor]:
        """One for each projection, or none at all."""
        if not any(f"{name}.bias" in self for name in outputs):
            return []
        return [self.tensor(f"{name}.bias", size) for name, size in outputs.items()]

    def fuse(self, parts: list[Weight], biases: list[torch.Tensor]) -> Linear:
        self.matrices.append(matrix := self.kernels.matrix(*parts))
        return Linear(matrix, self.constant(torch.cat(biases)) if biases else None)
