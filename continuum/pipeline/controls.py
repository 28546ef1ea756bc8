"""The half of `Session` that sets, inspects and persists its tiers. The other half runs calls."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from continuum.calls import ReuseStepRecord
from continuum.context import KVCacheIndex
from continuum.errors import InvalidRequest
from continuum.metrics.observer import ReuseObserver
from continuum.metrics.totals import CacheTierStats, ReuseMetrics
from continuum.pipeline.call import check_namespace
from continuum.pipeline.runtime import Runtime
from continuum.policy import ReusePolicy
from continuum.scope import Scope
from continuum.tiers.layers import LayerKVCacheIndex
from continuum.tiers.memo import MemoTable
from continuum.tiers.memory_graph import MemoryGraphStore
from continuum.tiers.semantic import EmbeddingProvider, SemanticCacheIndex
from continuum.tiers.semantic.embeddings import as_provider

T = TypeVar("T")
Location = str | os.PathLike[str]


class SessionControls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._namespace, self._is_view = runtime, "", False

    # Policy and tiers

    def _changing(self) -> Runtime:
        if self._is_view:
            raise InvalidRequest(
                "a view cannot be changed; change its session, or make another view"
            )
        return self._runtime

    def policy(self) -> ReusePolicy:
        return self._runtime.policy

    def set_policy(self, policy: ReusePolicy) -> None:
        self._changing().policy = of_type(ReusePolicy, policy, "policy") or ReusePolicy.always()

    def cache_namespace(self) -> str:
        return self._namespace

    def set_cache_namespace(self, namespace: str) -> None:
        self._changing()
        self._namespace = check_namespace(namespace)

    def cache(self) -> KVCacheIndex:
        return self._runtime.cache

    def cache_size(self) -> int:
        """How many pages and checkpoints are in memory."""
        return self._runtime.cache.size()

    def memo_table(self) -> MemoTable | None:
        return self._runtime.memo

    def set_memo_table(self, table: MemoTable | None) -> None:
        self._changing().memo = of_type(MemoTable, table, "table")
        self._runtime.has_chosen_memo = True

    def semantic_cache(self) -> SemanticCacheIndex | None:
        return self._runtime.semantic

    def set_semantic_cache(self, index: SemanticCacheIndex | None) -> None:
        self._changing().semantic = of_type(SemanticCacheIndex, index, "index")

    def set_embedding_provider(
        self, provider: EmbeddingProvider | Callable[..., Any] | None
    ) -> None:
        """The default is all-MiniLM-L6-v2. With None, the semantic tier is skipped."""
        self._changing().embedder = None if provider is None else as_provider(provider)

    def memory_graph(self) -> MemoryGraphStore | None:
        return self._runtime.memory_graph

    def set_memory_graph(self, graph: MemoryGraphStore | None) -> None:
        self._changing().flush()
        self._runtime.memory_graph = of_type(MemoryGraphStore, graph, "graph")

    def layer_cache(self) -> LayerKVCacheIndex | None:
        return self._runtime.layers

    def set_layer_cache(self, index: LayerKVCacheIndex | None) -> None:
        self._changing().flush()
        self._runtime.layers = of_type(LayerKVCacheIndex, index, "index")

    # Inspecting

    def id(self) -> str:
        return self._runtime.metrics.session_id

    def identify(self, model: str) -> str:
        """What the model's replies are filed under. Raises if there is no such model."""
        return self._runtime.models.resolve(model, self._runtime.replays_only)[1]

    def run_count(self) -> int:
        return self._runtime.metrics.run_count

    def metrics(self) -> ReuseMetrics:
        """The live totals."""
        return self._runtime.metrics

    def reset_metrics(self) -> None:
        self._runtime.metrics.reset()

    def cache_stats(self) -> list[CacheTierStats]:
        return self._runtime.stats()

    def observer(self) -> ReuseObserver | None:
        return self._runtime.observer

    def set_observer(self, observer: ReuseObserver | None) -> None:
        self._changing().observer = observer

    # Persisting

    def save_cache_metadata(self, path: Location) -> bool:
        """Writes all tiers to a store, atomically. False, with a warning, if it cannot."""
        from continuum.pipeline import snapshots

        self._runtime.catch_up()
        return snapshots.save(self._runtime, path)

    def load_cache_metadata(self, path: Location) -> bool:
        """Merges a store into the attached tiers. False if there is no such file.

        A session that was never given a memo gets one, also then: it is to be saved next.
        """
        from continuum.pipeline import snapshots

        self._runtime.catch_up()
        if self._runtime.memo is None and not self._runtime.has_chosen_memo:
            self._runtime.memo = MemoTable()
        return snapshots.load(self._runtime, path)

    def forget(
        self,
        step: ReuseStepRecord | str | None = None,
        *,
        namespace: str | None = None,
        model: str | None = None,
        derived: bool = True,
    ) -> int:
        """Removes a step's reply, or all of a namespace or model, in every process's memory too.

        With a memory graph, what was `derived` from the step goes too. Counts the replies.
        """
        runtime = self._runtime
        if sum(subject is not None for subject in (step, namespace, model)) != 1:
            raise InvalidRequest("forget takes exactly one of step, namespace and model")
        steps: dict[str, str] = {}
        with runtime.undisturbed("nothing was forgotten"):
            if namespace is not None:
                doomed = [Scope("namespace", check_namespace(namespace))]
            elif model is not None:
                doomed = [Scope("model", one) for one in runtime.models.identities(model)]
            else:
                record = step if isinstance(step, ReuseStepRecord) else runtime.find_step(str(step))
                graph = runtime.memory_graph if derived else None
                steps = {**(graph.derived(record) if graph else {}), record.key: record.id}
                doomed = [Scope("key", key) for key in steps]
        return runtime.forget(*doomed, step_ids=steps)


def of_type(kind: type[T], value: object, name: str) -> T | None:
    if value is None or isinstance(value, kind):
        return value
    raise InvalidRequest(f"{name} must be a {kind.__name__}, not {value!r:.80}")
