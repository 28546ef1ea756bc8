"""Continuum: a runtime for agent pipelines in which no LLM work is paid for twice."""

from continuum.calls import Delta, Reason, Reply, Request, ReuseStepRecord, Tier, TierLookup
from continuum.context import KVCacheIndex
from continuum.errors import (
    BackendError,
    CacheMiss,
    Cancelled,
    ContinuumError,
    ContinuumWarning,
    InvalidRequest,
    LifecycleError,
    NodeError,
    Rejected,
    StoreError,
)
from continuum.graph import Graph, Node
from continuum.metrics.observer import NodeEvent, ReuseObserver
from continuum.metrics.totals import CacheTierStats, ReuseMetrics
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Hit, Miss
from continuum.pipeline.streams import AsyncStream, Stream
from continuum.policy import ReusePolicy, ReusePolicyKind
from continuum.protocols import Backend
from continuum.registry import BackendRegistry
from continuum.session import Session
from continuum.tiers.layers import LayerKVCacheIndex
from continuum.tiers.memo import MemoTable
from continuum.tiers.memory_graph import Memory, MemoryGraphStore
from continuum.tiers.semantic import EmbeddingProvider, EntailmentVerifier, SemanticCacheIndex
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
]
