"""Rotary embeddings, with the same bits for a position however it is reached."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from continuum.errors import InvalidRequest

_BLOCK = 256
_SCALINGS = ("linear", "llama3", "yarn")
LENGTH_DEPENDENT = ("dynamic", "longrope")
"""Scalings under which a position's angles change with the sequence's total length."""


def why_not_tabled(config: Any) -> str | None:
    kind = config.rope_parameters.get("rope_type", "default")
    if kind in LENGTH_DEPENDENT:
        return f"its RoPE scaling, {kind!r}, depends on the total length"
    return None if kind in ("default", *_SCALINGS) else f"its RoPE scaling is {kind!r}"


class Rope:
    def __init__(self, config: Any, head_size: int, is_partial: bool) -> None:
        parameters = config.rope_parameters
        kind = parameters.get("rope_type", "default")
        if kind == "default":
            size = int(
                head_size * (parameters.get("partial_rotary_factor", 1) if is_partial else 1)
            )
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, self._gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[kind](config)
        if divisors := getattr(config, "rope_divisors", None):  # GGUF's form of Llama 3's scaling
            frequencies = frequencies / torch.tensor(divisors)
        self._frequencies = frequencies.float().numpy()
        if 2 * len(self._frequencies) > head_size:
            raise InvalidRequest(f"its head size, {head_size}, is odd")
        self.context_tokens: int = config.max_position_embeddings
        if kind == "yarn":
            stretched = parameters["original_max_position_embeddings"] * (
                parameters.get("factor") or 1
            )
            self.context_tokens = max(self.context_tokens, int(stretched))
        self._table = np.empty((2, 0, len(self._frequencies)), np.float32)
        # M-RoPE deals the frequencies out to time, row and column, until the last two have theirs.
        self._axes = np.zeros(len(self._frequencies), np.intp)
        for axis in (1, 2):
            self._axes[axis : 3 * parameters.get("mrope_section", (11, 11, 10))[axis] : 3] = axis

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """[cos, sin][row][frequency], from [row] or, among images, [time, row, column][row]."""
        table = self._table
        if (last := int(positions.max())) >= table.shape[1]:
            blocks = map(self._block, range(table.shape[1], 2 * last + 1, _BLOCK))
            table = self._table = np.concatenate([table, *blocks], axis=1)
        if positions.ndim == 1:
            return table.take(positions, axis=1)
        mixed = table[:, positions[self._axes].T, np.arange(len(self._axes))]
        return np.ascontiguousarray(mixed)

    def _block(self, start: int) -> NDArray[np.float32]:
        # Fixed blocks: a vector loop and its scalar tail may round differently.
        positions = np.arange(start, start + _BLOCK, dtype=np.float32)
        angles = np.outer(positions, self._frequencies).astype(np.float64)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * self._gain, np.float32)
