"""One rank's part of the state in a pool."""

from __future__ import annotations

import torch

from continuum.backends.local.kernels import NUMERICS_VERSION
from continuum.backends.local.kernels.interface import AttentionShape, GdnShape
from continuum.context import StateSpec
from continuum.tiers.host_pool import HostPool
from continuum.transfer import CacheManager, CacheState

KV_DTYPES = {"f32": "float32", "f16": "float16", "q8_0": "int8"}
"""As a layout names them."""


class Shard:
    """Handles mean the same on every rank. A stage may have no layers of one kind."""

    def __init__(self, layout: CacheState, rank: int, max_bytes: int) -> None:
        self.layout, pp, heads = layout, layout.place(rank).pp, layout.kv_heads_per_rank
        kv = next(kv for kv, name in KV_DTYPES.items() if name == layout.dtype)
        page_floats = AttentionShape(heads, heads, layout.head_size, kv).page_floats
        shape = [layout.layers_per_pp[pp], 4 * page_floats]
        self._gdn = None
        if state := layout.recurrent:
            own_heads = (state.key_heads // layout.tp, state.value_heads // layout.tp)
            self._gdn = GdnShape(*own_heads, state.key_size, state.value_size, state.taps)
            shape += [state.layers_per_pp[pp], 4 * self._gdn.state_floats]
        self.spec = StateSpec("", "", *shape)  # type: ignore[arg-type]
        self.pool = HostPool(self.spec, max_bytes)

    def has(self, is_state: bool) -> bool:
        return self.pool.block_bytes[is_state] > 0

    def manager(self) -> CacheManager:
        """The pool, head by head, as the kernels lay it out."""
        pages = recurrent = conv = None
        if self.has(False):
            pages = self._by_handle(False).view(getattr(torch, self.layout.dtype))
            pages = pages.unflatten(2, (self.layout.kv_heads_per_rank, -1))
        if self.has(True) and (gdn := self._gdn):
            recurrent, conv = self._by_handle(True).tensor_split([gdn.recurrent_floats], dim=2)
            recurrent = recurrent.unflatten(2, (gdn.value_heads, -1))
            conv = conv.unflatten(2, (gdn.taps - 1, gdn.channels))
        return CacheManager(pages, recurrent, conv, f"host v{NUMERICS_VERSION}")

    def _by_handle(self, is_state: bool) -> torch.Tensor:
        return torch.from_numpy(self.pool.by_layer(is_state)).transpose(0, 1)
