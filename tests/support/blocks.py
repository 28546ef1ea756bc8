"""Matrices in any of GGUF's types, also those that `gguf` can only read."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as BlockType


def quantise(values, type):
    """The bytes of each row. A type with no quantiser here gets seeded blocks instead."""
    rows = np.ascontiguousarray(values, np.float32)
    if type in (BlockType.Q4_K, BlockType.Q5_K):
        blocks = _with_minimums(rows.reshape(-1, 8, 32), 31 if type is BlockType.Q5_K else 15)
    elif type is BlockType.Q6_K:
        blocks = _q6_k(rows.reshape(-1, 16, 16))
    else:
        try:
            return gguf.quantize(rows, type)
        except NotImplementedError:
            pool, count = _sound_blocks(type), rows.size // gguf.GGML_QUANT_SIZES[type][0]
            blocks = pool[np.random.default_rng(rows.shape).integers(len(pool), size=count)]
    return blocks.reshape(*rows.shape[:-1], -1)


@cache
def _sound_blocks(type):
    """Of random bytes, those whose scales happen to give weights of a usual size."""
    size_bytes = gguf.GGML_QUANT_SIZES[type][1]
    count = 2**16 if type is BlockType.NVFP4 else 2**9  # it has four scales in a block
    blocks = np.random.default_rng(0).integers(256, size=(count, size_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, type)).max(axis=1)
    return blocks[(largest > 0.01) & (largest < 0.5)]


def _steps(values, step, low, high):
    return np.divide(values, step, np.zeros_like(values), where=step != 0).round().clip(low, high)


def _in_steps(scales, most):
    """One fp16 step for a block, and each part's scale as a count of it."""
    step = (scales.max(axis=1) / most).astype(np.float16)
    counts = _steps(scales, step[:, None].astype(np.float32), 0, most)
    return step[:, 0, None].view(np.uint8), counts[..., 0].astype(np.uint8), counts * step[:, None]


def _with_minimums(parts, most):
    low = parts.min(axis=2, keepdims=True).clip(max=0)
    d_min, mins, offsets = _in_steps(-low, 63)
    d, scales, steps = _in_steps((parts.max(axis=2, keepdims=True) - low) / most, 63)
    q = _steps(parts + offsets, steps, 0, most).astype(np.uint8)
    fields = [d, d_min, *(six[:, :4] | six[:, 4:] >> 4 << 6 for six in (scales, mins))]
    fields.append(scales[:, 4:] & 15 | mins[:, 4:] << 4)
    if most == 31:
        fields.append(sum(q[:, n] >> 4 << n for n in range(8)))
    fields.append((q[:, 0::2] & 15 | q[:, 1::2] << 4).reshape(len(q), -1))
    return np.concatenate(fields, axis=1)


def _q6_k(parts):
    d, scales, steps = _in_steps(np.abs(parts).max(axis=2, keepdims=True) / 31, 127)
    q = (_steps(parts, steps, -32, 31) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
    low, high = q[:, :, :2] & 15 | q[:, :, 2:] << 4, sum(q[:, :, n] >> 4 << 2 * n for n in range(4))
    return np.concatenate([low.reshape(len(q), -1), high.reshape(len(q), -1), scales, d], axis=1)
