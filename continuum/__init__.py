"""Continuum: a runtime for agent pipelines in which no LLM work is paid for twice."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from continuum.calls import Delta, Reason, Reply, Request, ReuseStepRecord, Tier, TierLookup
    from continuum.context import KVCacheIndex
    from continuum.errors import (
        BackendError,
        CacheMiss,
        Cancelled,
        ContinuumError,
        ContinuumWarning,
        CostLimitReached,
        InvalidRequest,
        LifecycleError,
        NodeError,
        Rejected,
        StoreError,
    )
    from continuum.graph import Graph, Node
    from continuum.integrations.hook import disable, enable
    from continuum.integrations.hook.memoising import memo
    from continuum.metrics.observer import NodeEvent, ReuseObserver
    from continuum.metrics.totals import CacheTierStats, ReuseMetrics
    from continuum.pipeline.call import Foreign
    from continuum.pipeline.lookup import Hit, Miss
    from continuum.pipeline.streams import AsyncStream, Stream
    from continuum.policy import ReusePolicy, ReusePolicyKind
    from continuum.prices import Price
    from continuum.protocols import Backend
    from continuum.registry import BackendRegistry
    from continuum.session import Session
    from continuum.tiers.layers import LayerKVCacheIndex
    from continuum.tiers.memo import MemoTable
    from continuum.tiers.memory_graph import Memory, MemoryGraphStore
    from continuum.tiers.semantic import (
        EmbeddingProvider,
        EntailmentVerifier,
        ParaphraseVerifier,
        SemanticCacheIndex,
    )
    from continuum.unordered import Unordered
    from continuum.wrap.blocks import StepBlock

__version__ = "0.1.0"

__all__ = [
    "AsyncStream",
    "Backend",
    "BackendError",
    "BackendRegistry",
    "CacheMiss",
    "CacheTierStats",
    "Cancelled",
    "ContinuumError",
    "ContinuumWarning",
    "CostLimitReached",
    "Delta",
    "EmbeddingProvider",
    "EntailmentVerifier",
    "Foreign",
    "Graph",
    "Hit",
    "InvalidRequest",
    "KVCacheIndex",
    "LayerKVCacheIndex",
    "LifecycleError",
    "MemoTable",
    "Memory",
    "MemoryGraphStore",
    "Miss",
    "Node",
    "NodeError",
    "NodeEvent",
    "ParaphraseVerifier",
    "Price",
    "Reason",
    "Rejected",
    "Reply",
    "Request",
    "ReuseMetrics",
    "ReuseObserver",
    "ReusePolicy",
    "ReusePolicyKind",
    "ReuseStepRecord",
    "SemanticCacheIndex",
    "Session",
    "StepBlock",
    "StoreError",
    "Stream",
    "Tier",
    "TierLookup",
    "Unordered",
    "disable",
    "enable",
    "memo",
]

_EXPORTS = {
    "calls": "Delta Reason Reply Request ReuseStepRecord Tier TierLookup",
    "context": "KVCacheIndex",
    "errors": (
        "BackendError CacheMiss Cancelled ContinuumError ContinuumWarning "
        "CostLimitReached InvalidRequest LifecycleError NodeError Rejected StoreError"
    ),
    "graph": "Graph Node",
    "integrations.hook": "disable enable",
    "integrations.hook.memoising": "memo",
    "metrics.observer": "NodeEvent ReuseObserver",
    "metrics.totals": "CacheTierStats ReuseMetrics",
    "pipeline.call": "Foreign",
    "pipeline.lookup": "Hit Miss",
    "pipeline.streams": "AsyncStream Stream",
    "policy": "ReusePolicy ReusePolicyKind",
    "prices": "Price",
    "protocols": "Backend",
    "registry": "BackendRegistry",
    "session": "Session",
    "tiers.layers": "LayerKVCacheIndex",
    "tiers.memo": "MemoTable",
    "tiers.memory_graph": "Memory MemoryGraphStore",
    "tiers.semantic": "EmbeddingProvider EntailmentVerifier ParaphraseVerifier SemanticCacheIndex",
    "unordered": "Unordered",
    "wrap.blocks": "StepBlock",
}
"""Each is imported when first used: every process under `continuum exec` imports this package."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        if not name.startswith("_"):
            try:
                return import_module(f"{__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{__name__}.{name}":
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
