"""Rotary embeddings, with the same bits for a position however it is reached."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from continuum.errors import InvalidRequest

_BLOCK = 256
SCALINGS = ("default", "linear", "llama3", "yarn")
LENGTH_DEPENDENT = ("dynamic", "longrope")
"""Scalings under which a position's angles change with the sequence's total length."""


def _by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    """Under None if all layers have the same."""
    given = config.rope_parameters
    kinds = dict.fromkeys(getattr(config, "layer_types", None) or ())
    return {kind: given[kind] for kind in kinds if kind in given} or {None: given}


def why_not_tabled(config: Any, scalings: Collection[str]) -> str | None:
    for parameters in _by_layer_type(config).values():
        if (kind := parameters.get("rope_type", "default")) not in scalings:
            if kind in LENGTH_DEPENDENT:
                return f"its RoPE scaling, {kind!r}, depends on the total length"
            return f"its RoPE scaling is {kind!r}"
    return None


class Rope:
    """A table with a row for each position. Each type of layer may have its own columns of it."""

    def __init__(
        self, config: Any, head_sizes: Mapping[str, int], is_partial: bool, length: int = 0
    ) -> None:
        """`head_sizes` are by layer type. LongRoPE's angles are those of a sequence of `length`."""
        self.columns: dict[str | None, slice] = {}
        self.context_tokens: int = config.max_position_embeddings
        frequencies, gains = list[float](), list[float]()
        for layer_type, parameters in _by_layer_type(config).items():
            head_size = head_sizes[layer_type] if layer_type else max(head_sizes.values())
            own, gain = _frequencies(config, layer_type, head_size, is_partial, length)
            self.columns[layer_type] = slice(len(gains), len(gains) + len(own))
            frequencies, gains = frequencies + own, gains + [gain] * len(own)
            self.context_tokens = max(self.context_tokens, _stretched_tokens(parameters))

        self.query_scales: slice | None = None
        """A last column of the cosines, by which Ministral 3 scales its queries."""
        if config.model_type == "ministral3" and parameters.get("llama_4_scaling_beta"):
            self.query_scales = slice(len(gains), len(gains) + 1)
            self._query_growth = float(parameters["llama_4_scaling_beta"])
            self._query_period = int(parameters["original_max_position_embeddings"])
            frequencies, gains = [*frequencies, 0], [*gains, 1]

        self.long: tuple[int, Rope] | None = None
        """LongRoPE: the length past which all of a sequence has other angles, and those."""
        if parameters.get("rope_type") == "longrope" and not length:
            limit = parameters["original_max_position_embeddings"]
            self.long = limit, Rope(config, head_sizes, is_partial, limit + 1)

        self._frequencies, self._gains = np.array(frequencies, np.float32), np.array(gains, float)
        self._table = np.empty((2, 0, len(frequencies)), np.float32)
        # M-RoPE deals the frequencies out to time, row and column, until the last two have theirs.
        self._axes = np.zeros(len(frequencies), np.intp)
        for axis in (1, 2):
            self._axes[axis : 3 * parameters.get("mrope_section", (11, 11, 10))[axis] : 3] = axis

    def columns_of(self, layer_type: str) -> slice | None:
        """None for all of them."""
        own = self.columns.get(layer_type) or self.columns[None]
        return None if own == slice(0, len(self._frequencies)) else own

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
        block = np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * self._gains, np.float32)
        if self.query_scales:
            periods = np.arange(start, start + _BLOCK) // self._query_period
            block[0, :, -1] = 1 + self._query_growth * np.log1p(periods)
        return block


def _stretched_tokens(parameters: dict[str, Any]) -> int:
    if parameters.get("rope_type") != "yarn":
        return 0
    return int(parameters["original_max_position_embeddings"] * (parameters.get("factor") or 1))


def _frequencies(
    config: Any, layer_type: str | None, head_size: int, is_partial: bool, length: int
) -> tuple[list[float], float]:
    """And the gain of their sines and cosines."""
    parameters = _by_layer_type(config)[layer_type]
    if (kind := parameters.get("rope_type", "default")) == "default":
        size = int(head_size * (parameters.get("partial_rotary_factor", 1) if is_partial else 1))
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](
            config, seq_len=length or None, layer_type=layer_type
        )
    divisors = getattr(config, "rope_divisors", None)  # GGUF's form of some scalings
    if divisors and layer_type != "sliding_attention":
        frequencies = frequencies / torch.tensor(divisors)
    if 2 * len(frequencies) > head_size:
        raise InvalidRequest(f"its head size, {head_size}, is odd")
    return frequencies.float().tolist(), gain
