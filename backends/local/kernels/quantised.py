"""Weights in GGUF's blocks, as a source gives them to the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

BlockType = gguf.GGMLQuantizationType
TUNED_TYPES = (
    BlockType.Q8_0,
    BlockType.Q4_0,
    BlockType.Q5_0,
    BlockType.MXFP4,
    BlockType.Q4_K,
    BlockType.Q5_K,
    BlockType.Q6_K,
)
"""Those that the C kernels multiply, in the order of csrc/kernels.h."""


@dataclass(frozen=True)
class Quantised:
    """A matrix [outputs][inputs]. Like a tensor, it has a shape and its rows can be picked."""

    blocks: NDArray[np.uint8]
    """[outputs][the bytes of a row]"""
    type: BlockType
    input_order: NDArray[np.intp] | None = None
    """Column n as stored multiplies input `input_order[n]`. Blocks cannot be cut to undo that."""

    ndim = 2

    @classmethod
    def of(cls, weight: torch.Tensor, type: BlockType) -> Quantised:
        """Rounds to one of the types that `gguf` can write."""
        parts = weight.split(max(1, 2**15 // weight.shape[1]))  # each stays in the cache
        return cls(np.concatenate([gguf.quantize(x.float().numpy(), type) for x in parts]), type)

    @property
    def blocks_per_row(self) -> int:
        return int(self.blocks.shape[1]) // gguf.GGML_QUANT_SIZES[self.type][1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.blocks_per_row * gguf.GGML_QUANT_SIZES[self.type][0]

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Any) -> Quantised:
        """By a slice or an array of indexes."""
        picked = rows if isinstance(rows, slice) else np.asarray(rows)
        return replace(self, blocks=self.blocks[picked])

    def float(self) -> torch.Tensor:
        values = gguf.dequantize(np.ascontiguousarray(self.blocks), self.type)
        if self.input_order is not None:
            values = values[:, np.argsort(self.input_order)]
        return torch.from_numpy(np.ascontiguousarray(values, np.float32))


Weight = torch.Tensor | Quantised


def join_plain(parts: Sequence[Weight]) -> torch.Tensor:
    """For kernels that have no integer product."""
    plain = [part.float() if isinstance(part, Quantised) else part for part in parts]
    return torch.cat(plain) if len(plain) > 1 else plain[0]
