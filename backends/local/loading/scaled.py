"""Safetensors whose matrices come with scales, as gpt-oss (MXFP4) and Ministral 3 (FP8) do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from continuum.backends.local.kernels.quantised import BlockType, Quantised
from continuum.errors import InvalidRequest

Reader = Callable[..., Any]
"""(index, dtypes that the tensor may have) -> the tensor"""


def with_scales(
    readers: dict[str, tuple[Reader, int]], settings: dict[str, Any]
) -> dict[str, tuple[Reader, int]]:
    """Each scaled matrix as one, under its name in a plain checkpoint. Sizes are kept."""
    joined, block = dict(readers), settings.get("weight_block_size")
    for name, (read, size) in readers.items():
        stem = name.removesuffix("_blocks")
        if stem != name and (scales := joined.pop(f"{stem}_scales", None)):
            del joined[name]
            joined[stem] = partial(_mxfp4, name, read, scales[0]), size
        elif scales := joined.pop(f"{name}_scale_inv", None):
            joined[name] = partial(_fp8, name, read, scales[0], block), size
    return joined


def _mxfp4(name: str, read: Reader, read_scales: Reader, index: int | None) -> Quantised:
    """The same numbers in GGUF's blocks, where a byte has weights n and n + 16, not neighbours."""
    pairs, scales = (each(index, ("U8",)).numpy() for each in (read, read_scales))
    if scales.ndim != 2 or pairs.shape != (*scales.shape, 16):
        raise InvalidRequest(f"{name} has blocks of {pairs.shape}, and scales of {scales.shape}")
    first, second = pairs[..., :8], pairs[..., 8:]
    blocks = np.empty((*scales.shape, 17), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2] = first & 0x0F | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return Quantised(blocks.reshape(len(blocks), -1), BlockType.MXFP4)


def _fp8(
    name: str, read: Reader, read_scales: Reader, block: list[int] | None, index: int | None
) -> torch.Tensor:
    """In fp16. There is a scale for the whole matrix, or for each block of it."""
    weight: torch.Tensor = read(index, ("F8_E4M3",)).float()
    scales = read_scales(index).float()
    if scales.numel() > 1:
        grid = [-(-size // step) for size, step in zip(weight.shape, block or (), strict=False)]
        if not block or weight.ndim != 2 or list(scales.shape) != grid:
            raise InvalidRequest(
                f"{name} has scales of {tuple(scales.shape)}, against weight_block_size {block}"
            )
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        scales = scales[: weight.shape[0], : weight.shape[1]]
    return weight.mul_(scales.squeeze() if scales.numel() == 1 else scales).half()
