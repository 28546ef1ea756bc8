"""All that a session and its views share: tiers, store, policy and metrics."""

from __future__ import annotations

import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from continuum import ambient
from continuum.calls import ReuseStepRecord
from continuum.concurrency import Cancellation, ForkSafe
from continuum.context import KVCacheIndex
from continuum.errors import ContinuumWarning, InvalidRequest, StoreError, describe, warn
from continuum.metrics.explain import Explainer
from continuum.metrics.observer import ReuseObserver
from continuum.metrics.summary import Summary
from continuum.metrics.totals import CacheStats, CacheTierStats, ReuseMetrics
from continuum.pipeline.draws import DrawNumbers
from continuum.pipeline.ignoring import Ignored
from continuum.pipeline.models import ModelDirectory
from continuum.pipeline.orders import SentOrders
from continuum.pipeline.prefetched import Prefetched
from continuum.pipeline.sampling import SampledCalls
from continuum.policy import ReusePolicy
from continuum.prices import GivenPrices, Prices
from continuum.prompt_cache import PromptCache
from continuum.registry import BackendRegistry
from continuum.scope import Moment, Origin, Scope
from continuum.spending import CostLimit
from continuum.stored import LoggedStep
from continuum.tiers.inflight import CallsInFlight
from continuum.tiers.layers import LayerKVCacheIndex
from continuum.tiers.memo import MemoTable
from continuum.tiers.memory_graph import MemoryGraphStore
from continuum.tiers.semantic import (
    EmbeddingProvider,
    SemanticCacheIndex,
    SentenceTransformerEmbeddings,
)

if TYPE_CHECKING:
    from continuum.store.rows.history import History
    from continuum.store.rows.journal import Journal
    from continuum.store.store import Store

MAX_ENTRIES = 65_536
MEMO_SHARE, SEMANTIC_SHARE = 32, 8
"""These tiers get one part in this many of a session's memory."""
_JOURNAL_BYTES = 256 * 10**6


class Runtime(ForkSafe):
    def __init__(
        self, session_id: str, backends: BackendRegistry, cache: KVCacheIndex | int
    ) -> None:
        """Given a number of entries, it makes an index of its own."""
        super().__init__(lock_rank=0)
        self._owns_cache = not isinstance(cache, KVCacheIndex)
        self.cache = cache if isinstance(cache, KVCacheIndex) else KVCacheIndex(cache)
        self.cache.sessions.add(self)
        self.moment = Moment()
        self.clock: Callable[[], float] = time.time
        self.models = ModelDirectory(backends)
        self.metrics = ReuseMetrics(session_id)
        self.prices = Prices()
        self.limit: CostLimit | None = None
        self.explainer = Explainer()
        self.policy = ReusePolicy.always()
        self.observer: ReuseObserver | None = None
        self.memo: MemoTable | None = None
        self.has_chosen_memo = False
        self.layers: LayerKVCacheIndex | None = None
        self.semantic: SemanticCacheIndex | None = None
        self.embedder: EmbeddingProvider | None = SentenceTransformerEmbeddings()
        self.memory_graph: MemoryGraphStore | None = None
        self.in_flight = CallsInFlight()
        self.draws = DrawNumbers()
        self.prompt_cache = PromptCache()
        self.orders, self.prefetched = SentOrders(), Prefetched()
        self.token_counts: dict[bytes, int] = {}
        """For `trim`, by a digest of what was counted."""
        self.store: Store | None = None
        self.history: History | None = None
        self.sampled, self.sampled_calls = "fresh", SampledCalls()
        weakref.finalize(self, self.sampled_calls.tell)
        self.ignored: Ignored | None = None
        self.replays_only = self.is_closed = False
        self.active: dict[object, Cancellation] = {}
        """The steps that are waiting for a backend."""
        self._journal: Journal | None = None
        self._observer_has_failed = False
        self._outages_made_good = 0
        self.after_fork()

    def attach_store(self, store: Store, memory_bytes: int, semantic_mode: str | None) -> None:
        from continuum.store.rows.facts import FactRows
        from continuum.store.rows.history import History
        from continuum.store.rows.journal import Journal
        from continuum.store.rows.replies import ReplyRows

        memo_bytes = max(1, memory_bytes // MEMO_SHARE)
        semantic_bytes = max(1, memory_bytes // SEMANTIC_SHARE) if semantic_mode else 0
        self.store, self.clock = store, store.clock
        self.cache = KVCacheIndex(
            MAX_ENTRIES, memory=max(1, memory_bytes - memo_bytes - semantic_bytes)
        )
        if semantic_mode:
            self.semantic = SemanticCacheIndex(
                mode=semantic_mode, memory=semantic_bytes, store=store
            )
            self.memory_graph = MemoryGraphStore(store=store)
        self.memo = MemoTable(memory=memo_bytes, rows=ReplyRows(store))
        self.layers = LayerKVCacheIndex(store=store)
        self.history = History(store, self.cache.budget.evictions)
        self._journal = Journal(store)
        self.models.rows = FactRows(store)
        self.explainer = Explainer(self.history)
        if not store.readonly:
            self.in_flight = CallsInFlight(store.database)
        store.invalidations.listen(self.drop_from_memory)

    def after_fork(self) -> None:
        self._step_ids = map(f"{os.urandom(6).hex()}-{{}}".format, itertools.count(1))
        self.active = {}

    def next_step_id(self) -> str:
        return next(self._step_ids)

    def catch_up(self) -> None:
        """To be called before any tier is read: other processes may have had things forgotten."""
        if self.is_closed:
            raise InvalidRequest("the session is closed")
        if self.store:
            self.store.invalidations.deliver()
            database = self.store.database
            if database.num_outages != self._outages_made_good and not database.is_unreachable:
                self._outages_made_good = database.num_outages
                self.models.refile()

    def origin(self, namespace: str, moment: Moment | None = None) -> Origin:
        """Of work that begins now, or in this process began at `moment`. It catches up first."""
        self.catch_up()
        invalidation = self.store.invalidations.last_heard if self.store else 0
        return Origin(moment or self.moment, self.store, invalidation, namespace)

    def journal(self) -> Journal:
        """The store's; a session with no store keeps one in memory."""
        from continuum.store.rows.journal import Journal
        from continuum.store.store import Store

        with self.lock:
            self._journal = self._journal or Journal(Store(None, _JOURNAL_BYTES))
            return self._journal

    def set_money(self, prices: GivenPrices | None, max_cost: float | None) -> None:
        if prices is not None:
            self.prices = Prices(prices)
            weakref.finalize(self, self.prices.warn_of_unmatched)
        if max_cost is not None:
            self.limit = CostLimit(max_cost)

    def limits(self) -> list[CostLimit]:
        return [self.limit, *ambient.limits] if self.limit else ambient.limits

    def record(self, logged: LoggedStep) -> None:
        step = logged.step
        step.explainer = self.explainer
        self.metrics.record(step)
        self.explainer.add(logged)
        ambient.announce(step)
        if step.served_by == "backend":
            for limit in self.limits():
                limit.count(step)
        if self.history:
            self.history.add(logged)
        if self.observer:
            for lookup in step.lookups:
                self.tell_observer("on_lookup", step, lookup)

    def find_step(self, step_id: str) -> ReuseStepRecord:
        if step := next((step for step in self.metrics.steps if step.id == step_id), None):
            return step
        if self.history and (logged := self.history.find(step_id)):
            return logged.step
        raise InvalidRequest(f"there is no step with the id {step_id!r}")

    def hears(self, method: str) -> bool:
        """Whether the observer has a method of its own for this."""
        own = getattr(getattr(self.observer, method, None), "__func__", None)
        return own is not None and own is not getattr(ReuseObserver, method)

    def tell_observer(self, method: str, *arguments: object) -> None:
        try:
            if hear := getattr(self.observer, method, None):
                hear(*arguments)
        except Exception as error:
            if not self._observer_has_failed:
                self._observer_has_failed = True
                message = f"the observer failed in {method}, and the run goes on: {describe(error)}"
                with suppress(ContinuumWarning):  # even where warnings are errors
                    warn(message)

    def stats(self) -> CacheStats:
        if not self.is_closed:
            self.catch_up()
        attached = (self.memo, self.semantic, self.layers, self.memory_graph)
        in_memory = [self._state_stats("prefix_kv", False), self._state_stats("gdn_state", True)]
        return CacheStats([*in_memory, *(tier.stats() for tier in attached if tier is not None)])

    def _state_stats(self, tier: str, is_state: bool) -> CacheTierStats:
        kept = [
            (each.num_checkpoints if is_state else each.num_pages, each.pool.block_bytes[is_state])
            for each in self.cache.coordinators()
        ]
        size_bytes = sum(count * size for count, size in kept)
        return CacheTierStats(
            tier, sum(count for count, _ in kept), self.cache.max_entries, size_bytes
        )

    def summary(self) -> Summary:
        place = self.store.name if self.store else "memory"
        title = f"Session {self.metrics.session_id!r} on {place}"
        return (
            Summary(f"{title}, closed", [])
            if self.is_closed
            else Summary(
                title, [*self.metrics.summary().rows, *map(CacheTierStats.row, self.stats())]
            )
        )

    def drop_from_memory(self, scope: Scope) -> int:
        self.explainer.drop(scope)
        if scope.kind != "key":
            self.cache.clear(**({} if scope.kind == "all" else {scope.kind: scope.subject}))
        return max(
            (tier.drop(scope) for tier in (self.memo, self.semantic) if tier is not None), default=0
        )

    @contextmanager
    def undisturbed(self, consequence: str) -> Iterator[None]:
        """For work that must not take an outage's empty answers for the truth."""
        database = self.store and self.store.database
        num_outages = database.num_outages if database else 0

        def check() -> None:
            if database and (database.is_unreachable or database.num_outages != num_outages):
                raise StoreError(f"{consequence}: {database.name} cannot be reached")

        check()
        try:
            yield
        except InvalidRequest:
            check()
            raise
        check()

    def forget(self, *scopes: Scope, step_ids: Mapping[str, str] | None = None) -> int:
        """Counts the replies that it removed."""
        self.catch_up()
        in_memory = 0
        for scope in () if self.store and self.store.readonly else scopes:
            with self.lock:
                self.moment.later = scope, (later := Moment())
                self.moment = later
            in_memory += self.drop_from_memory(scope)
        self.flush()
        keepers = (self, self.layers, self.memory_graph, self._journal)
        stores = dict.fromkeys(keeper.store for keeper in keepers if keeper is not None and scopes)
        return max(in_memory, sum(s.forget(*scopes, step_ids=step_ids) for s in stores if s))

    def flush(self) -> None:
        for writer in (self.layers, self.memory_graph, self.history):
            if writer is not None:
                writer.flush()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.sampled_calls.tell()
        self.prices.warn_of_unmatched()
        for cancellation in list(self.active.values()):
            cancellation.request()
        self.flush()
        self.cache.sessions.discard(self)
        if self._owns_cache and not self.cache.sessions:
            self.cache.release_pools()
        if store := self.store:
            if self.memo is not None and self.memo.store is store:
                self.memo.drop(Scope("all"))
            if store.reopen:
                self.explainer.open_archive = partial(_history_of, store.reopen)
                store.close()
            else:  # its history is all that explains its steps, and goes with the last of them
                store.drop_tensors()


@contextmanager
def _history_of(reopen: Callable[[], Store]) -> Iterator[History | None]:
    from continuum.store.rows.history import History

    try:
        store = reopen()
    except StoreError:
        yield None
    else:
        with store:
            yield History(store)
