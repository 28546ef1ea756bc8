"""Reads a checkpoint's tensors by name, checks their shapes, and hands them to the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from continuum.backends.local.kernels.interface import Array, Kernels, Matrix
from continuum.backends.local.loading.folder import ModelFiles
from continuum.errors import InvalidRequest

_TRUNKS = ("model.language_model.", "model.", "language_model.model.", "language_model.", "")


class Linear(NamedTuple):
    matrix: Matrix
    bias: Array | None


class Tensors:
    """The text model's names are relative to it, wherever the checkpoint's layout puts that."""

    def __init__(self, files: ModelFiles) -> None:
        self._folder = files.folder
        self._derived: dict[str, Callable[[], torch.Tensor]] = {}
        paths: dict[str, Path] = {}
        for name in files.weights:
            with self._open(files.folder / name) as file:
                paths |= dict.fromkeys(file.keys(), files.folder / name)
        trunk = next((t for t in _TRUNKS if f"{t}embed_tokens.weight" in paths), "model.")
        self._places = {name.removeprefix(trunk): (path, name) for name, path in paths.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._places or name in self._derived

    def derive(self, name: str, make: Callable[[], torch.Tensor]) -> None:
        """Offers a tensor that this checkpoint's layout keeps as a part of another."""
        self._derived[name] = make

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise InvalidRequest(f"{path} is not a readable safetensors file: {error}") from error

    def stored(self, name: str, index: int | None = None) -> torch.Tensor:
        """In whatever shape it has; with `index`, only that one of a stack is read."""
        if name not in self._places:
            raise InvalidRequest(f"the checkpoint in {self._folder} lacks the weight {name}")
        path, full_name = self._places[name]
        # Opened anew each time, so that the file's pages are not held beside the packed copy.
        with self._open(path) as file:
            part = file.get_slice(full_name)
            if index is not None and index >= (part.get_shape() or [0])[0]:
                raise InvalidRequest(f"{full_name} in {path} has fewer parts than config.json says")
            tensor: torch.Tensor = file.get_tensor(full_name) if index is None else part[index]
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise InvalidRequest(
                f"{full_name} in {path} is {tensor.dtype}; quantised weights are not supported"
            )
        return tensor

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._derived[name]() if name in self._derived else self.stored(name)
        if tensor.shape != shape:
            raise InvalidRequest(
                f"{name} in {self._folder} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}"
            )
        return tensor


class Weights(Tensors):
    def __init__(self, files: ModelFiles, kernels: Kernels) -> None:
        super().__init__(files)
        self.kernels = kernels

    def constant(self, tensor: torch.Tensor) -> Array:
        return self.kernels.array(tensor.float().numpy().copy())

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """One product for several projections of the same input; their columns follow in turn."""
        parts = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        return self.fuse(parts, self.biases(outputs))

    def biases(self, outputs: Mapping[str, int]) -> list[torch.Tensor]:
        """One for each projection, or none at all."""
        if not any(f"{name}.bias" in self for name in outputs):
            return []
        return [self.tensor(f"{name}.bias", size) for name, size in outputs.items()]

    def fuse(self, parts: list[torch.Tensor], biases: list[torch.Tensor]) -> Linear:
        matrix = self.kernels.matrix(torch.cat(parts) if len(parts) > 1 else parts[0])
        return Linear(matrix, self.constant(torch.cat(biases)) if biases else None)
