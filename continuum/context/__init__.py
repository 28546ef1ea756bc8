"""The bookkeeping of model state, over token ids and digests. No tensors and no I/O."""

from continuum.context.coordinator import ContextCacheCoordinator, Lease, Pool
from continuum.context.demand import CacheDemand, DecodeContext, HiddenRows
from continuum.context.gdn import GdnCachePlan
from continuum.context.index import KVCacheIndex
from continuum.context.media import MediaItem
from continuum.context.request import ContextCacheRequest
from continuum.context.spec import PAGE_TOKENS, StateSpec

Hold = Lease

__all__ = [
    "PAGE_TOKENS",
    "CacheDemand",
    "ContextCacheCoordinator",
    "ContextCacheRequest",
    "DecodeContext",
    "GdnCachePlan",
    "HiddenRows",
    "Hold",
    "KVCacheIndex",
    "Lease",
    "MediaItem",
    "Pool",
    "StateSpec",
]
