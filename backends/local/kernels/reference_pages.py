"""The layout of keys and values in a page, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from continuum.backends.local.kernels.interface import KV_BLOCK, AttentionShape
from continuum.context.spec import PAGE_TOKENS

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "q8_0": torch.int8}
_LARGEST_HALF = torch.finfo(torch.float16).max


class Pages:
    """Views of one layer's pages, each as [page][token][KV head][dimension or block]."""

    def __init__(self, cache: Tensor, shape: AttentionShape) -> None:
        self._shape, size = shape, shape.head_size
        heads = cache.view(_DTYPES[shape.kv]).unflatten(1, (shape.kv_heads, -1))
        ends = [size * PAGE_TOKENS, (size + shape.padded) * PAGE_TOKENS]
        keys, values, steps = heads.tensor_split(ends, dim=2)
        self._items = (
            keys.unflatten(2, (size, -1)).permute(0, 3, 1, 2),
            values.unflatten(2, (PAGE_TOKENS, -1))[..., :size].transpose(1, 2),
        )
        if shape.kv_blocks:
            steps = steps.view(torch.float16).unflatten(2, (2, -1, PAGE_TOKENS))
            self._steps = steps.permute(2, 0, 4, 1, 3)

    def write(self, pages: Tensor, tokens: Tensor, keys: Tensor, values: Tensor) -> None:
        size, num_blocks = self._shape.head_size, self._shape.kv_blocks
        for which, (items, new) in enumerate(zip(self._items, (keys, values), strict=True)):
            if num_blocks:
                blocks = functional.pad(new, (0, -size % KV_BLOCK)).unflatten(2, (num_blocks, -1))
                largest = blocks.abs().amax(3)
                self._steps[which, pages, tokens] = _to_half(largest / 127)
                inverse = torch.where(largest > 1e-30, 127 / largest, 0)
                new = (blocks * inverse[..., None]).round().flatten(2)[..., :size]
            items[pages, tokens] = _to_half(new) if self._shape.kv == "f16" else new.to(items.dtype)

    def read(self, pages: Tensor) -> list[Tensor]:
        """The keys and the values, as [token][KV head][dimension]."""
        both = [items[pages].float() for items in self._items]
        if self._shape.kv_blocks:
            steps = self._steps[:, pages].repeat_interleave(KV_BLOCK, dim=4)
            both = list(torch.stack(both) * steps[..., : self._shape.head_size])
        return [each.flatten(0, 1) for each in both]


def _to_half(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()
