"""The bookkeeping of model state, over token ids and digests. No tensors and no I/O."""

from continuum.context.coordinator import ContextCacheCoordinator, Hold, Pool
from continuum.context.gdn import GdnCachePlan
from continuum.context.index import KVCacheIndex
from continuum.context.media import MediaItem
from continuum.context.request import CacheDemand, ContextCacheRequest, DecodeContext
from continuum.context.spec import PAGE_TOKENS, StateSpec

__all__ = [
    "PAGE_TOKENS",
    "CacheDemand",
    "ContextCacheCoordinator",
    "ContextCacheRequest",
    "DecodeContext",
    "GdnCachePlan",
    "Hold",
    "KVCacheIndex",
    "MediaItem",
    "Pool",
    "StateSpec",
]
